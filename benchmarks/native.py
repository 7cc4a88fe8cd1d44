"""Measures hits in native apps and for models passed as bytes, and what other programs pay."""

import json
import sys
from pathlib import Path

from benchmarks.common import in_turns, ms, quiet, real_models, row, scratch, target, whole
from ortcache.cli import preload
from tests.support import native
from tests.support.harness import ORTCACHE, ROOT, app, cli, cli_json, run

ROUNDS = 9
RUN = (ORTCACHE, "run", "--")
BYTES = """import sys, time, onnxruntime
data = open(sys.argv[1], "rb").read()
started = time.perf_counter()
onnxruntime.InferenceSession(data)
print(time.perf_counter() - started)"""


def seconds(*command: object) -> float:
    return float(run(*command).stdout)


def c_app(program: Path, path: Path, name: str) -> None:
    start = (program, "timed", f"library={(library := native.library('native-apps'))}")
    commands = {how: (*start, f"{how}={path}") for how in ("path", "bytes")}
    for command in (*commands.values(), (sys.executable, "-c", BYTES, path)):
        cli("run", "--wait", "--", *command)
    hit = cli_json("lookup", path, "--python", library)
    entries = (f"entry={k}={v}" for k, v in hit["load_options"]["config_entries"].items())
    by_hand = (*start, "level=0", *entries, f"path={hit['artifact']}")
    found = in_turns(
        ROUNDS,
        plain=lambda: seconds(*commands["path"]),
        hit=lambda: seconds(*RUN, *commands["path"]),
        hand=lambda: seconds(*by_hand),
        bytes=lambda: seconds(*commands["bytes"]),
        bytes_hit=lambda: seconds(*RUN, *commands["bytes"]),
        python=lambda: app(sys.executable, BYTES, path),
        python_hit=lambda: json.loads(run(*RUN, sys.executable, "-c", BYTES, path).stdout),
    )
    pairs = (f"{ms(found[way])} → {ms(found[way + '_hit'])}" for way in ("bytes", "python"))
    row(name, *(ms(found[way]) for way in ("plain", "hit", "hand")), *pairs)
    target(
        f"{name}: hit over (1.1 x by hand + 3 ms)",
        found["hit"] / (1.1 * found["hand"] + 0.003),
        most=1,
    )
    for way, label in (("bytes", "C"), ("python", "Python")):
        target(f"{name}: bytes from {label}", found[f"{way}_hit"] / found[way], most=0.5)
    if name == "Piper":
        target("Piper's speed-up in C", found["plain"] / found["hit"], least=4)


def main() -> None:
    row("Model", "Plain", "Hit", "By hand", "Bytes from C", "Bytes from Python")
    with scratch() as (cache, folder):
        program = native.compile_c(folder / "app", "-O2", ROOT / "tests/native/app.c")
        for name, path in real_models():
            cli("build", path)
            quiet(cache)
            c_app(program, path, name)
        ((_, piper),) = real_models("Piper")
        apps = {
            "onnxruntime-node": native.node_command(piper),
            "sherpa-onnx": native.sherpa_command(folder),
        }
        for name, command in apps.items():
            cli("run", "--wait", "--", *command, "timed")
            quiet(cache)
            found = in_turns(
                5,
                plain=lambda command=command: seconds(*command, "timed"),
                hit=lambda command=command: seconds(*RUN, *command, "timed"),
            )
            row(f"Piper under {name}", ms(found["plain"]), ms(found["hit"]))
            target(f"Piper's speed-up under {name}", found["plain"] / found["hit"], least=4)
    other_programs()


def other_programs() -> None:
    """The cost of the preloaded library to a process that never loads onnxruntime."""
    loop = ("sh", "-c", "for i in $(seq 200); do /bin/true; done")
    found = in_turns(
        ROUNDS,
        plain=lambda: whole("env", *loop),
        ours=lambda: whole("env", f"LD_PRELOAD={preload.library()}", *loop),
    )
    target(
        "ms for a process that never loads ORT",
        (found["ours"] - found["plain"]) / 200 * 1000,
        most=0.3,
    )
