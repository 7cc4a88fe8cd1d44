"""Milliseconds to create a session with two plugin providers.

QNN compiles for its simulator, with a batch of 1 and a length of 128. Its hit is spent in the
plugin: about a third each to load the SDK, to read the context and to restore it. WebGPU runs on
Mesa's software GPU.
"""

import statistics
from typing import Any

from benchmarks.common import in_turns, ms, quiet, real_models, scratch, script
from benchmarks.loading import compare
from benchmarks.results import row, table, target
from tests.support import native
from tests.support.harness import ROOT, cli, run
from tests.support.providers import Provider, provider

ROUNDS = 5
# QNN takes only fixed shapes. This is the length that MiniLM was trained with.
FIXED = {"batch_size": 1, "sequence_length": 128}


def job_for(chosen: Provider) -> dict[str, Any]:
    job: dict[str, Any] = {"providers": [[chosen.name, chosen.options]], "env": chosen.env}
    if chosen.name.startswith("QNN"):
        job |= {"plugin": "onnxruntime_qnn", "dimensions": FIXED}
    elif chosen.name.startswith("WebGpu"):
        job |= {"plugin": "onnxruntime_ep_webgpu"}
    return job


def qnn_from_c() -> None:
    qnn = provider("qnn")
    for name, path in real_models("MiniLM"):
        with scratch() as (cache, folder):
            command = (
                native.compile_c(folder / "app", "-O2", ROOT / "tests/native/app.c"),
                *("timed", f"library={native.library('plugins')}", *native.plugin_steps(qnn)),
                *(f"dimension={dimension}={size}" for dimension, size in FIXED.items()),
                f"path={path}",
            )
            cli("run", "--wait", "--", *command)
            quiet(cache)
            found = in_turns(
                ROUNDS,
                plain=lambda command=command: float(run(*command).stdout.split()[-1]),
                hit=lambda command=command: float(
                    cli("run", "--require-hit", "--", *command).stdout.split()[-1]
                ),
            )
        gain = found["plain"] / found["hit"]
        row("QNN from C", name, ms(found["plain"]), ms(found["hit"]), "", f"{gain:.1f}", "")
        target("QNN's speed-up from C", gain, "×", least=8)


def main() -> None:
    table("Provider", "Model", "Plain", "Hit", "By hand", "Speed-up", "Same bits")
    gains: dict[str, list[float]] = {"QNN": [], "WebGPU": []}
    for label, names in (("QNN", ["MiniLM"]), ("WebGPU", ["MiniLM", "Piper", "Whisper"])):
        chosen = provider(label.lower())
        with scratch() as (cache, _):
            cli("daemon", "start")
            for name, path in real_models(*names):
                plain = job_for(chosen) | {"path": str(path)}
                hit = plain | {"cached": True}
                built = script(chosen.python, "load_once.py", hit | {"wait": True})
                hand = plain | {"path": built["artifact"], "load_options": built["load_options"]}
                quiet(cache)
                r = compare(chosen.python, ROUNDS, [], plain=plain, hit=hit, hand=hand)
                gains[label].append(gain := r["plain"]["load"] / r["hit"]["load"])
                times = (ms(r[way]["load"]) for way in ("plain", "hit", "hand"))
                row(label, name, *times, f"{gain:.1f}", r["same"])
    qnn_from_c()
    target("QNN's speed-up", statistics.geometric_mean(gains["QNN"]), "×", least=15)
    target("WebGPU's speed-up", statistics.geometric_mean(gains["WebGPU"]), "×", least=2)
