"""What the daemon costs to keep running, to ask, and to restart.

The large tree has 10,000 watched files with ten contents. The table gives the seconds from the end
of a write to a watched model until its artifact is ready. *ORT's part* is compiling, loading and
the trial. The rest is waiting for the file to settle, hashing and copying it, and then repairing,
splitting, checksumming and measuring the artifact.
"""

import os
import shutil
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import onnxruntime
import psutil

import ortcache
from benchmarks.common import in_turns, quiet, real_models, scratch, timed, whole
from benchmarks.results import figure, row, table, target
from ortcache._ort import describing
from ortcache._resolvers import connection
from ortcache.cli import control
from ortcache.compiler.ask import Ask, Runtime, interpreter
from ortcache.compiler.plan import make_plan
from ortcache.compiler.sessions import Sessions
from ortcache.compiler.trial import Trial
from ortcache.workers.process import Pool, WorkerGroup
from tests.support.graphs import save, seeded
from tests.support.harness import ORTCACHE, Cache, cli, until

IDLE_SECONDS = 30


def settled(cache: Cache, count: int) -> bool:
    time.sleep(0.5)
    return cache.call("status", limit=0)["totals"] == {"ready": count}


def restart(cache: Cache, probe: Path) -> tuple[float, float]:
    """Return the seconds to the first hit, and to the end of the first scan."""
    before = cache.counter("hashed_bytes")
    cache.stop()
    started = time.perf_counter()
    assert ortcache.lookup(probe).state == "hit"
    answered = time.perf_counter() - started
    connection.call("watch", {"folders": []})  # returns when the first scan has ended
    scanned = time.perf_counter() - started
    assert cache.status()["watched"][0]["scanned"]
    assert cache.counter("hashed_bytes") == before, "a model was read again"
    return answered, scanned


def large_tree(cache: Cache, tree: Path) -> list[Path]:
    paths = [save(seeded(i % 10), tree / str(i // 20) / f"{i}.onnx") for i in range(10_000)]
    cli("watch", tree)
    until(partial(settled, cache, len(paths)), 900)
    runs = [restart(cache, paths[0]) for _ in range(5)]
    answered, scanned = map(statistics.median, zip(*runs, strict=True))
    target("From a restart to a hit, with the large tree", answered, " s", most=1)
    target("From a restart to the end of its scan", scanned, " s", most=1)
    seconds = in_turns(15, status=partial(whole, ORTCACHE, "status"))["status"]
    figure("`ortcache status` with the large tree", 1000 * seconds, " ms")
    return paths


def hit_ms(path: Path) -> float:
    """An app does other work between lookups, so each finds the daemon asleep."""
    time.sleep(0.001)
    started = time.perf_counter()
    assert ortcache.lookup(path).state == "hit"
    return 1000 * (time.perf_counter() - started)


def hits(cache: Cache, folder: Path, paths: list[Path], real: list[Path]) -> None:
    figure("A lookup that hits", statistics.median(map(hit_ms, paths[::5])), " ms")
    builds, times = cache.counter("builds"), []
    copies = [shutil.copy(path, folder / f"busy{i}.onnx") for i, path in enumerate(real)]
    command = [ORTCACHE, "build", *copies, "-o", "session.disable_quant_qdq=1"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as busy:
        while busy.poll() is None:
            times.append(hit_ms(paths[len(times) % len(paths)]))
    assert cache.counter("builds") == builds + len(real)
    slowest = statistics.quantiles(times, n=100)[98]
    figure("Its 99th percentile while the daemon hashes and builds", slowest, " ms")


def idle(cache: Cache, when: str) -> None:
    quiet(cache)
    daemon = psutil.Process(cache.pid())

    def nanoseconds() -> int:
        tasks = Path(f"/proc/{daemon.pid}/task").glob("*/schedstat")
        return sum(int(task.read_text().split()[0]) for task in tasks)

    time.sleep(3)
    before = nanoseconds()
    time.sleep(IDLE_SECONDS)
    share = (nanoseconds() - before) / 1e7 / IDLE_SECONDS
    target(f"Idle {when}: share of a core", share, "%", most=0.1)
    target(f"Idle {when}: resident memory", daemon.memory_info().rss / 1e6, " MB", most=70)


def rebuild(cache: Cache, folder: Path, name: str, source: Path) -> float:
    """Return the seconds from a write to a ready artifact, beyond ORT's part."""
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
        os.sync()
        return seconds

    found = in_turns(5, ours=after_a_write, hand=by_hand)
    row(name, f"{found['ours']:.1f}", f"{found['hand']:.1f}")
    return found["ours"] - found["hand"]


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
        "A miss adds to a plain session", (found["ours"] - found["plain"]) * 1000, " ms", most=10
    )
    control.stop()


def main() -> None:
    real = dict(real_models())
    with scratch() as (cache, folder):
        table("Model", "Until ready", "ORT's part")
        rest = max(rebuild(cache, folder, name, path) for name, path in real.items())
        target("Until ready, beyond ORT's part, worst model", rest, " s", most=1)
        idle(cache, "after builds")
        miss(cache, folder)
    with scratch() as (cache, folder):
        paths = large_tree(cache, folder / "tree")
        cli("build", real["Kokoro"])
        quiet(cache)
        hits(cache, folder, paths, list(real.values()))
        idle(cache, "with the large tree")
