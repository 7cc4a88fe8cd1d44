"""Milliseconds to fingerprint a model in a fresh process, without imports.

*Read* is one thread that only reads the file and passes it to xxh3. The walk over the graph is in
Python, so it dominates for a model with many nodes and few bytes, such as Piper with 6,400 nodes.
"""

import itertools
import os
import sys
from functools import partial
from pathlib import Path

from onnx import TensorProto
from onnx.helper import make_node

from benchmarks.common import in_turns, ms, real_models, scratch, script
from benchmarks.results import row, table, target
from ortcache.config.units import plural
from ortcache.model import wire
from tests.support.graphs import model, outside, save

LARGE_BYTES = 2_000_000_000
ROUNDS = 11


def write_large(path: Path, count: int, inline: bool) -> list[Path]:
    """Without ever holding it in memory: protobuf merges a graph that comes in parts."""
    size, names = LARGE_BYTES // count, [f"w{i}" for i in range(count)]
    away = [
        outside(n, [size], "data", TensorProto.UINT8, offset=i * size, length=size)
        for i, n in enumerate(names)
    ]
    save(model([make_node("Concat", names, ["y"], axis=0)], [] if inline else away), path)
    target_file, block = path if inline else path.with_name("data"), os.urandom(1 << 20)
    with target_file.open("ab") as file:
        for name in names:
            head = TensorProto(
                name=name, dims=[size], data_type=TensorProto.UINT8
            ).SerializeToString()
            head += wire._header(wire.RAW_DATA, size)
            for number in (5, 7):
                head = wire._header(number, len(head) + size) + head
            file.write(head if inline else b"")
            for at in range(0, size, len(block)):
                file.write(block[: size - at])
    os.sync()
    return list(dict.fromkeys((path, target_file)))


def compare(name: str, paths: list[Path]) -> tuple[float, float]:
    """Return our time against a plain read's, and our peak memory in MB."""
    peaks = {}

    def once(way: str) -> float:
        job = {"way": way, "paths": list(map(str, paths))}
        seconds, peaks[way] = script(sys.executable, "hash_once.py", job)
        return seconds

    found = in_turns(ROUNDS, ours=partial(once, "ours"), read=partial(once, "read"))
    row(name, ms(found["ours"]), ms(found["read"]), f"{peaks['ours'] / 1000:.0f}")
    return found["ours"] / found["read"], peaks["ours"] / 1000


def main() -> None:
    table("Model", "ortcache", "Read", "Peak MB")
    for name, path in real_models():
        compare(name, [path])
    large = []
    for count, inline in itertools.product((1, 1000), (True, False)):
        with scratch() as (_, folder):
            name = f"2 GB in {plural(count, 'tensor')}, {'inline' if inline else 'external'}"
            large.append(compare(name, write_large(folder / "m.onnx", count, inline)))
    with scratch() as (_, folder):
        names = ["x", *map(str, range(199_999)), "y"]
        chain = model([make_node("Relu", [a], [b]) for a, b in itertools.pairwise(names)])
        compare("A chain of 200,000 nodes", [save(chain, folder / "m.onnx")])
    ratios, peaks = zip(*large, strict=True)
    target("2 GB against the read, worst case", max(ratios), "×", most=1)
    target("Peak memory for 2 GB", max(peaks), " MB", most=150)
