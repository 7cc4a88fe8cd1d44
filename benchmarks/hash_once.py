"""Reads one model in one way. Imports are not timed."""

import json
import os
import sys
import time

import xxhash

from ortcache._common.buffers import read_buffer
from ortcache.model import fingerprint


def read_and_hash(paths: list[str]) -> None:
    buffer, state = read_buffer(256 << 10), xxhash.xxh3_128()
    for path in paths:
        fd, offset = os.open(path, os.O_RDONLY), 0
        while count := os.preadv(fd, [buffer], offset):
            state.update(buffer[:count])
            offset += count


job = json.loads(sys.argv[1])
ways = {"ours": lambda paths: fingerprint(paths[0]), "read": read_and_hash}
started = time.perf_counter()
ways[job["way"]](job["paths"])
seconds = time.perf_counter() - started
with open("/proc/self/status") as status:
    print(json.dumps([seconds, next(int(line.split()[1]) for line in status if "VmHWM" in line)]))
