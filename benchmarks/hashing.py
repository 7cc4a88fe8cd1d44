"""The fingerprint against the cost of merely reading the file."""

import itertools
import os
import sys
from functools import partial
from pathlib import Path

from onnx import TensorProto
from onnx.helper import make_node

from benchmarks.common import in_turns, ms, real_models, row, scratch, script, target, timed
from ortcache.model import wire
from ortcache.workers.process import file_worker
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


def compare(name: str, paths: list[Path], *ways: str) -> tuple[dict[str, float], float]:
    peaks = {}

    def once(way: str) -> float:
        seconds, peaks[way] = script(
            sys.executable, "hash_once.py", {"way": way, "paths": list(map(str, paths))}
        )
        return seconds

    found = in_turns(ROUNDS, **{way: partial(once, way) for way in ways if way in ("ours", "xxh3")})
    rounds = 5 if paths[-1].stat().st_size < LARGE_BYTES else 1
    found |= in_turns(rounds, **{way: partial(once, way) for way in ways if way not in found})
    row(
        name,
        *(ms(found[way]) if way in found else "" for way in WAYS),
        f"{peaks['ours'] / 1000:.0f}",
    )
    return found, peaks["ours"] / 1000


WAYS = ("ours", "xxh3", "sha256", "onnx")


def worker_start() -> float:
    def start_and_answer() -> None:
        worker.append(file_worker(dict(os.environ), urgent=True))
        worker[0].call({"task": "check", "files": {}}, 10)

    worker = []
    seconds = timed(start_and_answer)
    worker[0].close()
    return seconds


def main() -> None:
    row("Model", "ortcache", "preadv + xxh3", "SHA-256", "onnx.load + SHA-256", "Peak MB")
    real = {name: compare(name, [path], *WAYS)[0] for name, path in real_models()}
    large, chains = {}, {}
    for count, inline in itertools.product((1, 1000), (True, False)):
        with scratch() as (_, folder):
            name = f"2 GB in {count}, {'inline' if inline else 'external'}"
            large[name] = compare(name, write_large(folder / "m.onnx", count, inline), *WAYS)
    with scratch() as (_, folder):
        for length in (20_000, 200_000):
            names = ["x", *map(str, range(length - 1)), "y"]
            chain = model([make_node("Relu", [a], [b]) for a, b in itertools.pairwise(names)])
            found = compare(
                f"A chain of {length:,} nodes", [save(chain, folder / "m.onnx")], "ours"
            )
            chains[length] = found[0]["ours"] / length
    for name, (found, _) in large.items():
        target(f"{name}, over one thread's read and hash", found["ours"] / found["xxh3"], most=1)
    target("peak MB for 2 GB", max(peak for _, peak in large.values()), most=150)
    if kokoro := real.get("Kokoro"):
        target(
            "Kokoro, speed-up over onnx.load + SHA-256", kokoro["onnx"] / kokoro["ours"], least=7
        )
    target(
        "seconds until a worker is ready", in_turns(ROUNDS, start=worker_start)["start"], most=0.3
    )
    target("time a node at 200,000 over that at 20,000", chains[200_000] / chains[20_000], most=1.5)
