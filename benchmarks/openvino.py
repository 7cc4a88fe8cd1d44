"""Milliseconds to create a session with onnxruntime-openvino 1.24.1 and `device_type=CPU`."""

import statistics

from benchmarks.common import ms, real_models, scratch
from benchmarks.loading import compare
from benchmarks.results import bar, row, table, target
from tests.support.harness import cli, tool

ROUNDS = 3
EP = "OpenVINOExecutionProvider"


def main() -> None:
    python, gains = tool("openvino"), []
    table("Model", "Plain", "Its own `cache_dir`", "Hit", "First result", "Same bits")
    with scratch() as (_, folder):
        for name, path in real_models("MiniLM", "Piper", "Whisper"):
            cli("build", path, "--python", python, "-p", "openvino", "-o", "device_type=CPU")
            own = [[EP, {"device_type": "CPU", "cache_dir": str(folder / name)}]]
            r = compare(
                python,
                ROUNDS,
                [[EP, {"device_type": "CPU"}]],
                plain={"path": str(path)},
                own={"path": str(path), "providers": own},
                hit={"path": str(path), "cached": True},
            )
            first = f"{ms(r['plain']['first'])} → {ms(r['hit']['first'])}"
            row(name, *(ms(r[way]["load"]) for way in ("plain", "own", "hit")), first, r["same"])
            gains.append(r["plain"]["load"] / r["hit"]["load"])
            bar(name, r["plain"]["load"], r["hit"]["with_import"])
    target("Speed-up", statistics.geometric_mean(gains), "×", least=5)
