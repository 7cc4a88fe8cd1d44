"""Models whose artifacts gain little or nothing: a default session must still be no slower."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.helper import make_node as node

from benchmarks.common import Skipped, ms, quiet, row, scratch, target
from benchmarks.loading import compare
from tests.support.graphs import biases, model, rand, save, tensor, value
from tests.support.harness import ROOT, Cache, cli, run, tool

ROUNDS = 11
CPU = [["CPUExecutionProvider", {}]]
LOAD = "import sys, onnxruntime; print(onnxruntime.InferenceSession(sys.argv[1]).ortcache.state)"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDTH, BLOCK = 4096, 32


def int4_layers(path: Path, count: int) -> Path:
    """Each layer has 10.5 MB of external data, and there is nothing to optimize."""
    names = ["x", *(f"t{i}" for i in range(1, count)), "y"]
    shape = {"K": WIDTH, "N": WIDTH, "bits": 4, "block_size": BLOCK, "accuracy_level": 4}
    nodes, weights = [], []
    for i in range(count):
        inputs = [names[i], f"w{i}", f"s{i}"]
        nodes.append(node("MatMulNBits", inputs, [names[i + 1]], domain="com.microsoft", **shape))
        packed = np.random.default_rng(i).integers(0, 256, (WIDTH, WIDTH // BLOCK, 16), np.uint8)
        weights += [tensor(f"w{i}", packed), tensor(f"s{i}", rand(i, WIDTH * WIDTH // BLOCK))]
    made = model(nodes, weights, inputs=[value("x", (1, WIDTH))])
    made.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(made, path, save_as_external_data=True, location=f"{path.name}.data")
    return path


def smollm() -> Path:
    """Made once by onnxruntime-genai's builder, and kept beside the tools."""
    folder = ROOT / ".tools/smollm2-int4"
    if not (folder / "genai_config.json").exists():
        builder = (tool("model-builder"), "-m", "onnxruntime_genai.models.builder")
        how: tuple[object, ...] = ("-p", "int4", "-e", "cpu", "-c", folder / "downloads")
        how += ("--extra_options", "hf_token=false")
        # conda's torch needs its own C++ library, and not the system's that numpy would load.
        env = {"LD_LIBRARY_PATH": str(ROOT / ".tools/model-builder/lib")}
        run(*builder, "-m", SMOLLM, "-o", folder, *how, env=env)
    return folder / "model.onnx"


def default_sessions(cache: Cache, name: str, path: Path) -> dict[str, Any]:
    """Compare once the first default sessions have had their effect."""
    for _ in range(2):
        state = cli("run", "--wait", "--", sys.executable, "-c", LOAD, path).stdout.strip()
    quiet(cache)
    job = {"path": str(path), "run": False}
    found = compare(
        sys.executable, ROUNDS, CPU, plain=job, hit=job | {"cached": True, "state": state}
    )
    plain, ours = found["plain"], found["hit"]
    found["stored"] = cache.status()["store"]["bytes"]
    memory = f"{plain['memory'] / 1000:.0f} → {ours['memory'] / 1000:.0f}"
    row(name, state, f"{ms(plain['load'])} → {ms(ours['load'])}", memory, found["stored"] // 10**6)
    target(
        f"{name}: over (1.1 x plain + 3 ms)", ours["load"] / (1.1 * plain["load"] + 0.003), most=1
    )
    return found


def decoder(name: str, path: Path, *, has_targets: bool) -> None:
    for setting, least in (("auto", 1.5), ("always", 2)):
        with scratch() as (cache, _):
            cache.configure(f"build.prepacked_weights = '{setting}'")
            found = default_sessions(cache, f"{name}, {setting}", path)
        if not has_targets:
            continue
        plain, ours = found["plain"], found["hit"]
        target(f"{name}, {setting}: speed-up", plain["load"] / ours["load"], least=least)
        if setting == "auto":
            target("bytes stored for it", found["stored"], most=0)
        else:
            target("its share of private memory", ours["memory"] / plain["memory"], most=0.25)


def main() -> None:
    row("Model", "Served as", "Plain → default, ms", "Private MB", "Stored MB")
    for count, kilobytes in ((1000, 16), (1000, 100), (10, 1)):
        with scratch() as (cache, folder):
            path = save(biases(count, width=kilobytes * 125), folder / "biases.onnx")
            cli("build", path)
            default_sessions(cache, f"{count:,} tensors of {kilobytes} kB, built", path)
    with scratch() as (_, folder):
        decoder("int4 layers", int4_layers(folder / "int4.onnx", 48), has_targets=True)
    try:
        decoder("SmolLM2-135M", smollm(), has_targets=False)
    except Skipped as reason:
        print(f"left out: {reason}")
