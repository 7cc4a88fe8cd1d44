"""Milliseconds to create a session under `ortcache run`, plain → hit.

The C app passes the model's path or its bytes. The time for sherpa-onnx is until its voice is
ready.
"""

import sys
from functools import partial
from pathlib import Path

from benchmarks.common import change, in_turns, quiet, real_models, scratch
from benchmarks.results import row, table, target
from tests.support import native
from tests.support.harness import ORTCACHE, ROOT, cli, run

ROUNDS = 9
RUN = (ORTCACHE, "run", "--")
BYTES = """import sys, time, onnxruntime
data = open(sys.argv[1], "rb").read()
started = time.perf_counter()
onnxruntime.InferenceSession(data)
print(time.perf_counter() - started)"""


def seconds(*command: object) -> float:
    return float(run(*command).stdout)


def c_app(program: Path, path: Path) -> dict[str, tuple[float, float]]:
    """Return the plain and the cached seconds for each column."""
    start = (program, "timed", f"library={native.library('native-apps')}")
    commands = {
        "C, by path": (*start, f"path={path}"),
        "C, as bytes": (*start, f"bytes={path}"),
        "Python, as bytes": (sys.executable, "-c", BYTES, path),
    }
    for command in commands.values():
        cli("run", "--wait", "--", *command)
    return {name: plain_and_hit(ROUNDS, *command) for name, command in commands.items()}


def plain_and_hit(rounds: int, *command: object) -> tuple[float, float]:
    found = in_turns(rounds, plain=partial(seconds, *command), hit=partial(seconds, *RUN, *command))
    return found["plain"], found["hit"]


def main() -> None:
    table("Model", "C, by path", "C, as bytes", "Python, as bytes")
    gains_as_bytes = []
    with scratch() as (cache, folder):
        program = native.compile_c(folder / "app", "-O2", ROOT / "tests/native/app.c")
        for name, path in real_models():
            cli("build", path)
            quiet(cache)
            found = c_app(program, path)
            row(name, *(change(*times) for times in found.values()))
            gains = {column: plain / hit for column, (plain, hit) in found.items()}
            gains_as_bytes += [gains["C, as bytes"], gains["Python, as bytes"]]
            if name == "Piper":
                target("Piper's speed-up from C", gains["C, by path"], "×", least=4)
        target("Speed-up as bytes, worst case", min(gains_as_bytes), "×", least=2)

        ((_, piper),) = real_models("Piper")
        apps = {
            "onnxruntime-node 1.31": native.node_command(piper),
            "sherpa-onnx 2.0": native.sherpa_command(folder),
        }
        table("App", "Piper")
        for name, command in apps.items():
            cli("run", "--wait", "--", *command, "timed")
            quiet(cache)
            plain, hit = plain_and_hit(5, *command, "timed")
            row(name, change(plain, hit))
            target(f"Piper's speed-up under {name}", plain / hit, "×", least=4)
