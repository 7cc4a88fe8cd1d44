"""Seconds to the first result, after the model and the store were dropped from the page cache.

The models have nothing but `MatMul` nodes. A virtual machine's host may still cache the files.
"""

import os
import sys
from pathlib import Path

import numpy as np
from onnx import numpy_helper
from onnx.helper import make_node

from benchmarks.common import in_turns, quiet, scratch
from benchmarks.results import row, table, target
from tests.support.graphs import model, outside, save, value
from tests.support.harness import app, cli

WIDTH = 4096
APP = """import sys, time, numpy, onnxruntime, ortcache
started = time.perf_counter()
session = (ortcache.session if sys.argv[2] == "hit" else onnxruntime.InferenceSession)(sys.argv[1])
session.run(None, {"x": numpy.ones((1, 4096), "f")})
assert sys.argv[2] != "hit" or session.ortcache.state == "hit", session.ortcache
print(time.perf_counter() - started)"""


def matrices(folder: Path, layers: int, inline: bool) -> Path:
    """Nothing but MatMul, which leaves ORT least to optimize and most to read."""
    names = ["x", *(f"t{i}" for i in range(1, layers)), "y"]
    nodes = [make_node("MatMul", [names[i], f"w{i}"], [names[i + 1]]) for i in range(layers)]
    weights, rng = [], np.random.default_rng(0)
    with (folder / "data").open("wb") as data:
        for i in range(layers):
            values = rng.random((WIDTH, WIDTH), np.float32) / WIDTH
            if inline:
                weights.append(numpy_helper.from_array(values, f"w{i}"))
            else:
                place = {"offset": data.tell(), "length": data.write(values.tobytes())}
                weights.append(outside(f"w{i}", [WIDTH, WIDTH], "data", **place))
    return save(model(nodes, weights, [value("x", (1, WIDTH))]), folder / "model.onnx")


def first_result(folder: Path, path: Path, how: str) -> float:
    for file in (one for one in folder.rglob("*") if one.is_file()):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return app(sys.executable, APP, path, how)


def measure(layers: int, inline: bool) -> float:
    with scratch() as (cache, folder):
        cli("build", path := matrices(folder, layers, inline))
        quiet(cache)
        found = in_turns(
            5,
            plain=lambda: first_result(folder, path, "plain"),
            hit=lambda: first_result(folder, path, "hit"),
        )
        name = f"{layers * WIDTH**2 * 4 / 1e9:.1f} GB, {'inline' if inline else 'external data'}"
        size = cache.status()["store"]["bytes"] / 1e9
        row(name, f"{found['plain']:.2f}", f"{found['hit']:.2f}", f"{size:.1f}")
        return found["hit"] / found["plain"]


def main() -> None:
    table("Model", "Plain", "Hit", "Artifact GB")
    worst = max(measure(12, inline=True), measure(12, inline=False), measure(36, inline=False))
    target("A hit against plain, worst model", worst, "×", most=1.05)
