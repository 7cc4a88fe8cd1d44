"""What the daemon costs: a hit, a restart over a large tree, a rebuild, and idling."""

import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import onnxruntime
import psutil

import ortcache
from benchmarks.common import in_turns, ms, quiet, real_models, scratch, target, timed
from ortcache._common.protocol import frame
from ortcache._ort import describing
from ortcache._resolvers import connection
from ortcache.cli import control
from ortcache.compiler.ask import Ask, Runtime, interpreter
from ortcache.compiler.plan import make_plan
from ortcache.compiler.sessions import Sessions
from ortcache.compiler.trial import Trial
from ortcache.workers.process import Pool, WorkerGroup
from tests.support.graphs import save, seeded
from tests.support.harness import Cache, cli, until

IDLE_SECONDS = 30
ECHO = """import json, socket, sys
listener = socket.socket(socket.AF_UNIX)
listener.bind(sys.argv[1])
listener.listen()
print(flush=True)
client, _ = listener.accept()
for line in client.makefile("rb"):
    client.sendall(json.dumps({"id": 1, "result": json.loads(line)}).encode() + b"\\n")"""


class Line:
    """The same bare client for the daemon and for the echo."""

    def __init__(self, address: Path) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(str(address))
        self.replies = self.socket.makefile("rb")
        self.ask = describing.describe(None, None, None, {})

    def trip(self, path: Path) -> float:
        started = time.perf_counter()
        self.socket.sendall(
            frame(id=1, method="lookup", params={"path": str(path), "ask": self.ask})
        )
        result = json.loads(self.replies.readline())["result"]
        assert result.get("state", "hit") == "hit", result
        return time.perf_counter() - started

    def median(self, paths: list[Path]) -> float:
        return statistics.median(map(self.trip, paths))


def after_pauses(call: Callable[[Path], object], path: Path) -> float:
    """An app does other work between lookups, so each finds the daemon asleep."""
    seconds = []
    for _ in range(100):
        time.sleep(0.001)
        seconds.append(timed(partial(call, path)))
    return statistics.median(seconds)


def settled(cache: Cache, count: int) -> bool:
    time.sleep(0.5)
    return cache.call("status", limit=0)["totals"] == {"ready": count}


def restart(cache: Cache, tree: Path, probe: Path) -> tuple[float, float, float]:
    def walk() -> None:
        for folder, _, names in os.walk(tree):
            for name in names:
                os.stat(f"{folder}/{name}")

    before = cache.counter("hashed_bytes")
    cache.stop()
    started = time.perf_counter()
    assert ortcache.lookup(probe).state == "hit"
    answered = time.perf_counter() - started
    connection.call("watch", {"folders": []})  # returns when the first scan has ended
    scanned = time.perf_counter() - started
    assert cache.status()["watched"][0]["scanned"]
    assert cache.counter("hashed_bytes") == before, "a model was read again"
    return answered, scanned, timed(walk)


def large_tree(cache: Cache, tree: Path) -> list[Path]:
    """10,000 files, each of them read, over ten contents."""
    paths, scans = [], {}
    tree.mkdir()
    cli("watch", tree)
    for count in (1000, 10_000):
        for i in range(len(paths), count):
            paths.append(save(seeded(i % 10), tree / str(i // 20) / f"{i}.onnx"))
        until(partial(settled, cache, count), 900)
        runs = [restart(cache, tree, paths[0]) for _ in range(5)]
        answered, scans[count], walked = map(statistics.median, zip(*runs, strict=True))
        times = " / ".join(map(ms, (answered, scans[count], walked)))
        print(f"restart over {count:,}, ms to a hit / to the scan's end / of a walk: {times}")
    target("seconds from a restart to a hit", answered, most=1)
    target("seconds to the end of the scan", scans[10_000], most=3 * walked + 1)
    target("scan of 10,000 over that of 1,000", scans[10_000] / scans[1000], most=10)
    return paths


def hits(cache: Cache, folder: Path, paths: list[Path], real: list[Path]) -> None:
    daemon = Line(cache.root / "daemon.sock")
    with subprocess.Popen(
        [sys.executable, "-c", ECHO, folder / "echo"], stdout=subprocess.PIPE
    ) as server:
        server.stdout.readline()
        echo = Line(folder / "echo")
        found = in_turns(
            15,
            echo=partial(echo.median, paths[::20]),
            small=partial(daemon.median, paths[::20]),
            large=partial(daemon.median, real[-1:] * 500),
            client=lambda: statistics.median(
                timed(partial(ortcache.lookup, p)) for p in paths[::20]
            ),
        )
        paused = in_turns(
            15,
            echo=partial(after_pauses, echo.trip, paths[0]),
            client=partial(after_pauses, ortcache.lookup, paths[0]),
        )
        server.kill()
    name = f"ortcache.lookup after a pause ({paused['client'] * 1e6:.0f} µs), over an echo"
    target(name, paused["client"] / paused["echo"], most=3)
    print("p50 in µs:", ", ".join(f"{name} {seconds * 1e6:.0f}" for name, seconds in found.items()))
    target("a hit over an echo", max(found["small"], found["large"]) / found["echo"], most=3)

    builds, trips = cache.counter("builds"), []
    copies = [shutil.copy(path, folder / f"busy{i}.onnx") for i, path in enumerate(real)]
    with subprocess.Popen(
        [
            sys.executable,
            "-m",
            "ortcache.cli",
            "build",
            *copies,
            "-o",
            "session.disable_quant_qdq=1",
        ],
        stdout=subprocess.DEVNULL,
    ) as busy:
        while busy.poll() is None:
            trips.append(daemon.trip(paths[len(trips) % len(paths)]))
            time.sleep(0.001)
    assert cache.counter("builds") == builds + len(real)
    target(
        f"p99 in ms while it hashes and builds, of {len(trips):,}",
        statistics.quantiles(trips, n=100)[98] * 1000,
        most=5,
    )
    with ThreadPoolExecutor(64) as pool:
        lines = [Line(cache.root / "daemon.sock") for _ in range(64)]
        errors = [pool.submit(line.median, paths[::50]) for line in lines]
    target("errors of 64 clients at once", sum(bool(e.exception()) for e in errors), most=0)


def idle(cache: Cache, when: str) -> None:
    quiet(cache)
    daemon = psutil.Process(cache.pid())

    def nanoseconds() -> int:
        tasks = Path(f"/proc/{daemon.pid}/task").glob("*/schedstat")
        return sum(int(task.read_text().split()[0]) for task in tasks)

    time.sleep(3)
    before = nanoseconds()
    time.sleep(IDLE_SECONDS)
    target(f"idle {when}: % of a core", (nanoseconds() - before) / 1e7 / IDLE_SECONDS, most=0.1)
    target(f"idle {when}: MB resident", daemon.memory_info().rss / 1e6, most=70)
    target(f"idle {when}: workers", len(cache.workers()), most=0)


def rebuild(cache: Cache, folder: Path, name: str, source: Path) -> None:
    """The baseline is the session workers' part alone: the compile, the load and the trial."""
    path = folder / "watched" / "model.onnx"
    path.parent.mkdir(exist_ok=True)
    shutil.copy(source, path)
    cli("watch", path.parent)
    cli("build", path)
    os.sync()
    runtime = Runtime(**describing.describe(None, None, None, {})["runtime"])
    plan = make_plan(Ask(python=sys.executable), runtime, quantize=False)

    def after_a_write() -> float:
        builds = cache.counter("builds")
        quiet(cache)
        with path.open("r+b") as file:
            file.seek(path.stat().st_size * 2 // 3)
            file.write(os.urandom(4))
        return timed(lambda: until(lambda: cache.counter("builds") > builds))

    syncs = []

    def by_hand() -> float:
        quiet(cache)
        sessions = Sessions(plan, WorkerGroup(Pool(), urgent=True), 600, copies=Path())
        shutil.rmtree(built := str(folder / "hand"), ignore_errors=True)
        os.mkdir(built)
        started = time.perf_counter()
        for model, options in (
            (str(path), next(plan.kinds[0].save_options(plan.source_options(), built))),
            (f"{built}/model.onnx", plan.load_options(plan.kinds[0], built)),
        ):
            with sessions.workers.session_worker(interpreter(plan.ask)) as worker:
                cases = sessions.open(worker, model, options)["cases"]
                if model == str(path):
                    trial = Trial(sessions, plan.kinds[0], random=name in ("Piper", "Kokoro"))
                    trial.observe(worker, cases, model)
                else:
                    trial.compare(worker)
        seconds = time.perf_counter() - started
        syncs.append(timed(os.sync))
        return seconds

    found = in_turns(5, ours=after_a_write, hand=by_hand)
    print(f"       {name}: flushing the build's output takes {statistics.median(syncs):.2f} s")
    target(
        f"{name}: seconds from a write to ready, beyond the build's {found['hand']:.2f}",
        found["ours"] - found["hand"],
        most=1,
    )


def miss(cache: Cache, folder: Path) -> None:
    """A miss while the build goes on, which is held up here so that it takes no core."""
    path = save(seeded(99), folder / "miss.onnx")
    assert ortcache.lookup(path).state == "building"
    for worker in until(lambda: [w for w in cache.workers() if "session.py" in w.cmdline()[-1]]):
        worker.suspend()
    found = in_turns(
        101,
        plain=lambda: timed(lambda: onnxruntime.InferenceSession(path)),
        ours=lambda: timed(lambda: ortcache.session(path)),
    )
    assert ortcache.lookup(path).state == "building"
    target(
        "ms that a miss adds to a plain session", (found["ours"] - found["plain"]) * 1000, most=10
    )
    control.stop()


def main() -> None:
    real = dict(real_models())
    with scratch() as (cache, folder):
        for name, path in real.items():
            rebuild(cache, folder, name, path)
        idle(cache, "after builds")
        miss(cache, folder)
    with scratch() as (cache, folder):
        paths = large_tree(cache, folder / "tree")
        cli("build", real["Kokoro"])
        quiet(cache)
        hits(cache, folder, paths, list(real.values()))
        idle(cache, "with 10,000 models")
