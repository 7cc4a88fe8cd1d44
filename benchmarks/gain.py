"""Milliseconds to create a session for a model that an artifact helps little or not at all.

The first three are chains of additions, built with `ortcache build`. *int4 layers* is 48
`MatMulNBits` nodes with 503 MB of external data. SmolLM2-135M is an int4 decoder from
onnxruntime-genai's builder. `auto` and `always` are values of `build.prepacked_weights`.
A bypassed session loads the source model, and packs its weights in parallel.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.helper import make_node as node

from benchmarks.common import Skipped, ms, quiet, scratch
from benchmarks.loading import compare
from benchmarks.results import row, table, target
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
    found["is_slower"] = ours["load"] > 1.1 * plain["load"] + 0.003
    return found


def decoder(name: str, path: Path) -> dict[str, dict[str, Any]]:
    found = {}
    for setting in ("auto", "always"):
        with scratch() as (cache, _):
            cache.configure(f"build.prepacked_weights = '{setting}'")
            found[setting] = default_sessions(cache, f"{name}, `{setting}`", path)
    return found


def main() -> None:
    table("Model", "State", "Plain → ortcache", "Private MB", "Stored MB")
    found = []
    for count, kilobytes in ((10, 1), (1000, 16), (1000, 100)):
        with scratch() as (cache, folder):
            path = save(biases(count, width=kilobytes * 125), folder / "biases.onnx")
            cli("build", path)
            found.append(default_sessions(cache, f"{count:,} tensors of {kilobytes} kB", path))
    with scratch() as (_, folder):
        int4 = decoder("int4 layers", int4_layers(folder / "int4.onnx", 48))
    found += int4.values()
    try:
        found += decoder("SmolLM2-135M", smollm()).values()
    except Skipped as reason:
        print(f"left out: {reason}")

    slower = sum(r["is_slower"] for r in found)
    target("Sessions that take over 10% and 3 ms longer than plain", slower, most=0)
    for setting, least in (("auto", 1.5), ("always", 2)):
        gain = int4[setting]["plain"]["load"] / int4[setting]["hit"]["load"]
        target(f"int4 layers, `{setting}`: speed-up", gain, "×", least=least)
    target("int4 layers, `auto`: stored", int4["auto"]["stored"] / 1e6, " MB", most=0)
    share = int4["always"]["hit"]["memory"] / int4["always"]["plain"]["memory"]
    target("int4 layers, `always`: share of private memory", 100 * share, "%", most=25)
