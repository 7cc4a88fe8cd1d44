"""What a second model costs if it differs from a stored one in one matrix and one vector.

Each percentage is the cost beyond those two tensors, as a share of the model. *Mapped* is the files
that its session maps and the base model's does not.
"""

import os
import sys
from pathlib import Path

import numpy as np
import onnx

from benchmarks.common import real_models, scratch
from benchmarks.results import row, table, target
from tests.support.harness import Cache, app, cli, run

MAPPED = """import json, sys, ortcache
sessions = [ortcache.session(path, wait=True) for path in sys.argv[1:]]
files = {line.split()[-1] for line in open("/proc/self/maps") if "/tensors-v1/" in line}
print(json.dumps(sorted(files)))"""


def fine_tune(source: Path, into: Path) -> int:
    """Change the last matrix of a MatMul and the last vector, and return their size."""
    model = onnx.load(source)
    multiplied = {node.input[-1] for node in model.graph.node if node.op_type == "MatMul"}
    floats = [t for t in model.graph.initializer if t.data_type == 1 and len(t.raw_data) > 1024]
    large = [t for t in floats if len(t.raw_data) > 256 << 10]
    matrices = [t for t in large if t.name in multiplied] or [
        min(large, key=lambda t: t.ByteSize())
    ]
    for tensor in (changed := (matrices[-1], [t for t in floats if len(t.dims) == 1][-1])):
        tensor.raw_data = (np.frombuffer(tensor.raw_data, "f") * np.float32(1.01)).tobytes()
    onnx.save(model, into)
    return sum(len(tensor.raw_data) for tensor in changed)


def disk(folder: Path) -> int:
    return int(run("du", "-sB1", folder).stdout.split()[0])


def main() -> None:
    table("Model", "Changed MB", "Disk", "Mapped", "push", "pull")
    worst = 0.0
    for name, base in real_models():
        with scratch() as (cache, folder):
            changed, remote = fine_tune(base, tuned := folder / "tuned.onnx"), folder / "remote"
            env = {"ORTCACHE_REMOTE": remote.as_uri()}
            cli("push", base, env=env)
            known, sent = set(remote.glob("v1/files/*")), disk(remote)
            stored = disk(cache.root)
            cli("push", tuned, env=env)
            mapped = [set(app(sys.executable, MAPPED, *some)) for some in ([base], [base, tuned])]
            costs = [
                disk(cache.root) - stored,
                sum(map(os.path.getsize, mapped[1] - mapped[0])),
                disk(remote) - sent,
                _pulled(folder, env, base, tuned, known),
            ]
            shares = [max(0, cost - changed) / base.stat().st_size for cost in costs]
            worst = max(worst, *shares)
            row(name, f"{changed / 1e6:.1f}", *(f"{share:.1%}" for share in shares))
    target("The worst case", 100 * worst, "%", most=2)


def _pulled(folder: Path, env: dict[str, str], base: Path, tuned: Path, known: set[Path]) -> int:
    """The remote loses all that the base has, so a pull that works has taken only what is left."""
    other = Cache(folder / "other", folder / "config.toml")
    try:
        cli("pull", base, env=env | other.env)
        for file in known:
            if file.stat().st_size > 4096:
                file.unlink()
        cli("pull", tuned, env=env | other.env)
    finally:
        other.close()
    return sum(file.stat().st_size for file in (folder / "remote").glob("v1/files/*"))
