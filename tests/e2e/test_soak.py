"""Everything at once: writers of every kind, clients, a tight cap, and SIGKILL.

The choices are seeded; their interleaving is the machine's. `make soak` runs the long version.
"""

import contextlib
import json
import mmap
import os
import random
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil

import ortcache
from ortcache import host
from tests.support.graphs import dense, external, node, rand, save, tensor, value
from tests.support.harness import LONG, ORTCACHE, PATIENCE, ROOT, cli, until
from tests.support.releases import python_of
from tests.support.systems import WINDOWS

SESSIONS, KILLS = (250_000, 220) if LONG else (500, 8)
VERSIONS = 5
RELEASES = ("1.24", "newest")


def version(number, sharing=False):
    """With ``sharing`` it has a large tensor in common with the others, which leaves y alone."""
    made = dense(np.full((32, 64), number, np.float32))
    if sharing:
        made.graph.initializer.append(tensor("table", rand(0, 2048, 32)))
        made.graph.node.extend(
            [node("ArgMax", ["x"], ["i"]), node("Gather", ["table", "i"], ["z"])]
        )
        made.graph.output.append(value("z", None))
    return made


class Slot:
    """A model that one writer keeps replacing. Each result tells the version that gave it."""

    def __init__(self, folder, outside):
        self.path, self.outside = folder / "model.onnx", outside
        save(external(version(0)) if outside else version(0, sharing=True), self.path)
        self.written, self.finished = [0], 0

    def replace(self, rng):
        number = rng.randrange(VERSIONS)
        target, data = self.path, version(number, sharing=True).SerializeToString()
        if self.outside:
            target, data = (
                target.with_name("model.data"),
                external(version(number))[1]["model.data"],
            )
        how = rng.choice(("in place", "mtime restored", "mmap", "rename", "symlink", "truncate"))
        self.written.append(number)
        # On Windows an app's own plain load keeps writers out for a moment.
        host.retry_if_locked(self._write, target, data, how)
        self.finished += 1

    def _write(self, target, data, how):
        fresh = target.with_name("fresh.tmp")
        if how == "symlink" and not WINDOWS:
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

    def check(self, app, wait):
        first = self.finished
        print(json.dumps([str(self.path), wait]), file=app.stdin, flush=True)
        state, result = json.loads(app.stdout.readline())
        held = self.written[first:]
        if result in ([32.0 * number] for number in held):
            return state
        assert state != "hit", (result, held)
        assert state != "refused" or "ONNXRuntimeError" in result, result
        assert len(held) > 1, "only a model that is being written may be torn"
        return "torn"


def start_app(release):
    command = [ORTCACHE, "run", "--", python_of(release), ROOT / "tests/support/soak_app.py"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_soak(cache, models, tmp_path):
    cache.configure("[store]\nmax_size = 530000\n[build]\nmin_saving = 0")  # 16 of the 20 artifacts
    slots = [Slot(root / str(i), bool(i)) for root in (models, tmp_path / "loose") for i in (0, 1)]
    cli("watch", models)
    # Kills and gc keep pace with the machine, or on a slow one no build would ever end.
    started = time.monotonic()
    cli("build", slots[-1].path, "--python", python_of(RELEASES[0]))
    pace = max(1, time.monotonic() - started)
    stop, seen, slowest = threading.Event(), [], [0.0]
    kills = []

    def write(rng):
        while not stop.wait(rng.expovariate(8)):
            rng.choice(slots).replace(rng)

    def ask(release, rng):
        with start_app(release) as app:
            while not stop.wait(0.001):
                started = time.monotonic()
                wait = rng.choice((False, None) * 4 + (0.2, True))
                seen.append((release, rng.choice(slots).check(app, wait)))
                slowest[0] = max(slowest[0], time.monotonic() - started)

    def collect(rng):
        while not stop.wait(pace * rng.uniform(2, 6)):
            with contextlib.suppress(ortcache._common.protocol.Unreachable):
                ortcache._resolvers.connection.call(
                    "gc", {"max_size": rng.choice((0, 80_000, 400_000))}
                )

    def kill(rng):
        while not stop.wait(pace * rng.uniform(0.3, 2.5)):
            with contextlib.suppress(psutil.Error, IndexError):
                victim = rng.choice(cache.processes())
                kind = "daemon" if "ortcache.daemon" in victim.cmdline() else "worker"
                victim.kill()
                kills.append(kind)

    with ThreadPoolExecutor(8) as pool:
        actors = enumerate((write, collect, kill, *(partial(ask, r) for r in RELEASES * 2)))
        running = [pool.submit(actor, random.Random(seed)) for seed, actor in actors]
        try:
            until(
                lambda: (
                    (len(seen) >= SESSIONS and len(kills) >= KILLS)
                    or any(f.done() for f in running)
                ),
                seconds=3600 if LONG else 2 * PATIENCE * pace,
            )
        finally:
            stop.set()
        for actor in running:
            actor.result(timeout=PATIENCE)

    writes = sum(slot.finished for slot in slots)
    print(f"\n{len(seen)} sessions {dict(Counter(seen))}, {writes} writes")
    print(f"{len(kills)} kills {dict(Counter(kills))}, slowest session {slowest[0]:.1f} s")
    for release in RELEASES:
        states = [state for of, state in seen if of == release]
        assert states.count("hit") > len(states) / 5
        # Only a plain load can meet a file in mid-write, and that takes a moment.
        assert states.count("torn") <= 2 + writes / 50
    assert slowest[0] < PATIENCE
    for release in RELEASES:
        with start_app(release) as app:
            for slot in slots:
                cli("build", slot.path, "--python", python_of(release))
                assert slot.check(app, wait=True) == "hit"
    cli("verify")
    until(lambda: not cache.workers() and not cache.staged())
    assert len(cache.processes()) == 1
    assert len(cache.folders()) == cache.status()["store"]["artifacts"]
    graphs = len(list(cache.root.glob("tensors-v1/*.onnx")))
    assert graphs == sum(not list(folder.glob("*.onnx")) for folder in cache.folders())
