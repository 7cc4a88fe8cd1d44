"""Everything at once: writers of every kind, clients, a tight cap, and SIGKILL.

The choices are seeded; their interleaving is the machine's. `make soak` runs the long version.
"""

import contextlib
import mmap
import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

import ortcache
from tests.support.graphs import dense, external, save
from tests.support.harness import LONG, PATIENCE, cli, until

SESSIONS, KILLS = (20_000, 220) if LONG else (500, 8)
VERSIONS = 5
ONES = {"x": np.ones((2, 32), np.float32)}


def version(number):
    return dense(np.full((32, 64), number, np.float32))


class Slot:
    """A model that one writer keeps replacing. Each result tells the version that gave it."""

    def __init__(self, folder, outside):
        self.path, self.outside = folder / "model.onnx", outside
        save(external(version(0)) if outside else version(0), self.path)
        self.written, self.finished = [0], 0

    def replace(self, rng):
        number = rng.randrange(VERSIONS)
        target, data = self.path, version(number).SerializeToString()
        if self.outside:
            target, data = (
                target.with_name("model.data"),
                external(version(number))[1]["model.data"],
            )
        how = rng.choice(("in place", "mtime restored", "mmap", "rename", "symlink", "truncate"))
        self.written.append(number)
        fresh = target.with_name("fresh.tmp")
        if how == "symlink":
            blob = target.with_name(f"{len(self.written)}.blob")
            blob.write_bytes(data)
            fresh.symlink_to(blob.name)
            fresh.replace(target)
        elif how == "rename":
            fresh.write_bytes(data)
            fresh.replace(target)
        elif how == "truncate" and not self.outside:  # a plain session would die of SIGBUS
            target.write_bytes(data)
        else:
            before = target.stat()
            with target.open("r+b") as file:
                if how == "mmap":
                    with mmap.mmap(file.fileno(), 0) as mapped:
                        mapped[:] = data
                else:
                    file.write(data)
            if how == "mtime restored":
                os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))
        self.finished += 1

    def check(self, wait):
        options = ortcache.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        first = self.finished
        try:
            session = ortcache.session(self.path, options, wait=wait)
        except Exception as error:
            assert "ONNXRuntimeError" in str(error)
            assert len(self.written) > first + 1, "only a model that is being written may fail"
            return "torn"
        result = session.run(None, ONES)[0]
        held = self.written[first:]
        if not any((result == 32 * number).all() for number in held):
            assert session.ortcache.state != "hit", (result, held)
            assert len(held) > 1, (result, held, session.ortcache)
            return "torn"
        return session.ortcache.state


def test_soak(cache, models, tmp_path):
    cache.configure("[store]\nmax_size = 70000")  # four of the five contents
    slots = [Slot(root / str(i), bool(i)) for root in (models, tmp_path / "loose") for i in (0, 1)]
    cli("watch", models)
    stop, seen, slowest = threading.Event(), [], [0.0]
    kills = []

    def write(rng):
        while not stop.wait(rng.expovariate(8)):
            rng.choice(slots).replace(rng)

    def ask(rng):
        while not stop.wait(0.005):
            started = time.monotonic()
            seen.append(rng.choice(slots).check(rng.choice((False, False, False, 0.2, True))))
            slowest[0] = max(slowest[0], time.monotonic() - started)

    def collect(rng):
        while not stop.wait(rng.uniform(2, 6)):
            with contextlib.suppress(ortcache.protocol.Unreachable):
                ortcache.connection.call("gc", {"max_size": rng.choice((0, 20_000, 40_000))})

    def kill(rng):
        while not stop.wait(rng.uniform(0.3, 2.5)):
            with contextlib.suppress(psutil.Error, IndexError):
                victim = rng.choice(cache.processes())
                kind = "daemon" if "ortcache.daemon" in victim.cmdline() else "worker"
                victim.kill()
                kills.append(kind)

    with ThreadPoolExecutor(8) as pool:
        actors = enumerate((write, collect, kill, ask, ask, ask))
        running = [pool.submit(actor, random.Random(seed)) for seed, actor in actors]
        try:
            until(
                lambda: (
                    (len(seen) >= SESSIONS and len(kills) >= KILLS)
                    or any(f.done() for f in running)
                ),
                seconds=3600 if LONG else 2 * PATIENCE,
            )
        finally:
            stop.set()
        for actor in running:
            actor.result(timeout=PATIENCE)

    writes = sum(slot.finished for slot in slots)
    print(f"\n{len(seen)} sessions {dict(Counter(seen))}, {writes} writes")
    print(f"{len(kills)} kills {dict(Counter(kills))}, slowest session {slowest[0]:.1f} s")
    assert seen.count("hit") > len(seen) / 5
    assert slowest[0] < PATIENCE
    for slot in slots:
        cli("build", slot.path)
        assert slot.check(wait=True) == "hit"
    cli("verify")
    until(lambda: not cache.workers() and not cache.staged())
    assert len(cache.processes()) == 1
    assert len(cache.folders()) == cache.status()["store"]["artifacts"]
