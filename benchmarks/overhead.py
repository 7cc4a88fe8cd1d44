"""What ortcache adds where it has nothing to give.

`run` costs one more start of Python. The loop creates 500 sessions for tiny temporary models, none
of which is hashed or built.
"""

import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.common import in_turns, quiet, real_models, scratch, script, whole
from benchmarks.results import figure, target
from ortcache.cli import preload
from tests.support.environments import layered
from tests.support.graphs import save, seeded
from tests.support.harness import ORTCACHE, app, cli

RUN = (ORTCACHE, "run", "--")
LOOP = """import os, sys, tempfile, time, onnxruntime
data, started = open(sys.argv[1], "rb").read(), time.perf_counter()
for _ in range(500):
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        file.write(data[:1000] + os.urandom(4) + data[1004:])
        file.flush()
        onnxruntime.InferenceSession(file.name)
print(time.perf_counter() - started)"""
IMPORT = """import time, onnxruntime
started = time.perf_counter()
import ortcache
print(time.perf_counter() - started)"""


def added_ms(rounds: int, plain: Sequence[object], ours: Sequence[object]) -> float:
    found = in_turns(
        rounds,
        plain=lambda: whole(*plain),
        ours=lambda: whole(*ours, stderr=subprocess.DEVNULL),
    )
    return 1000 * (found["ours"] - found["plain"])


def starts(folder: Path) -> None:
    nothing = (sys.executable, "-c", "pass")
    figure("`run` adds to a command", added_ms(101, nothing, (*RUN, *nothing)), " ms")
    summary = (ORTCACHE, "run", "--summary", "--", *nothing)
    figure("`run --summary` adds", added_ms(101, nothing, summary), " ms")

    loop = ("sh", "-c", "for i in $(seq 200); do /bin/true; done")
    added = added_ms(9, ("env", *loop), ("env", f"LD_PRELOAD={preload.library()}", *loop)) / 200
    target("The preloaded library adds to each process", added, " ms", most=0.3)

    plain, enabled = (layered(folder / name) for name in ("plain", "enabled"))
    cli("enable", enabled)
    added = added_ms(301, (plain, "-c", "pass"), (enabled, "-c", "pass"))
    target("`enable` adds to a start of Python", added, " ms", most=1)
    importing = statistics.median(app(sys.executable, IMPORT) for _ in range(31))
    figure("Importing the client, after onnxruntime", 1000 * importing, " ms")


def main() -> None:
    with scratch() as (_, folder):
        starts(folder)
    with scratch() as (cache, folder):
        path = save(seeded(0), folder / "tiny.onnx")
        cli("daemon", "start")
        found = in_turns(
            7,
            ours=lambda: float(cli("run", "--", sys.executable, "-c", LOOP, path).stdout),
            plain=lambda: app(sys.executable, LOOP, path),
        )
        assert cache.counter("builds") == cache.counter("hashed_bytes") == 0
        target("The loop, against plain", found["ours"] / found["plain"], "×", most=2)

        for _, model in real_models("MiniLM"):
            cli("build", model)
            quiet(cache)
            job = {"path": str(model), "providers": [["CPUExecutionProvider", {}]]}
            ratios = []
            for _ in range(15):
                cache.stop()
                plain = script(sys.executable, "load_once.py", job)["load"]
                ours = script(sys.executable, "load_once.py", job | {"cached": True})["load"]
                ratios.append(ours / plain)
            name = "MiniLM's hit while no daemon runs, against plain"
            target(name, statistics.median(ratios), "×", most=0.35)
