"""Demonstrates ortcache on a Piper voice, in a temporary cache. `make demo` runs it.

It watches a folder, compares a cached load with a plain one, and shows that touching or copying the
model causes no new build, whereas changing one bit of it does.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import hf_hub_download

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# Prints the time that creating a session takes, and a hash of its output.
LOAD = """import hashlib, sys, time, numpy as np, onnxruntime, ortcache
create = ortcache.session if sys.argv[1] == "cached" else onnxruntime.InferenceSession
started = time.perf_counter()
session = create(sys.argv[2])
seconds = time.perf_counter() - started
feed = dict(input=[[1, 20, 30, 2]], input_lengths=[4], scales=np.float32([0, 1, 0]))
print(seconds, hashlib.sha256(session.run(None, feed)[0]).hexdigest())"""


def ortcache(*arguments: object, show: bool = True) -> str:
    """Run an ortcache command, and return its output."""
    command = [sys.executable, "-m", "ortcache.cli", *map(str, arguments)]
    output = subprocess.check_output(command, text=True)
    if show:
        print("$ ortcache", *arguments, "\n" + output, flush=True)
    return output


def await_builds(*, models: int, builds: int) -> int:
    """Wait for this many ready models and at least this many builds. Return the builds so far."""
    deadline = time.monotonic() + 300
    while time.monotonic() < deadline:
        status = json.loads(ortcache("status", "--json", show=False))
        if status["totals"] == {"ready": models} and status["counters"]["builds"] >= builds:
            return status["counters"]["builds"]
        time.sleep(0.2)
    sys.exit("the model was not built:\n" + ortcache("status", show=False))


def compare(model: Path) -> None:
    """Time plain and cached loads in new processes, and check that their results are equal."""
    seconds, results = {}, set()
    for mode in ("plain", "cached"):
        command = [sys.executable, "-c", LOAD, mode, model]
        runs = [subprocess.check_output(command).split() for _ in range(3)]
        seconds[mode] = statistics.median(float(elapsed) for elapsed, _ in runs)
        results |= {digest for _, digest in runs}
    if len(results) != 1:
        sys.exit("the results differ")
    plain, cached = seconds["plain"], seconds["cached"]
    print(
        f"plain {plain * 1000:.0f} ms, cached {cached * 1000:.0f} ms: {plain / cached:.1f}x faster"
    )
    print("The results are the same, bit for bit.\n")


def demonstrate(models: Path) -> None:
    model = models / "piper.onnx"
    models.mkdir()
    shutil.copy(hf_hub_download("rhasspy/piper-voices", VOICE), model)
    ortcache("watch", models)
    ortcache("status")
    await_builds(models=1, builds=1)
    compare(model)

    model.touch()
    shutil.copy(model, models / "copy.onnx")
    print("Builds after touching and copying the model:", await_builds(models=2, builds=1))
    with model.open("r+b") as file:
        file.seek(model.stat().st_size // 2)
        file.write(bytes([file.peek(1)[0] ^ 1]))
    print("Builds after changing one bit of one weight:", await_builds(models=2, builds=2), "\n")
    ortcache("explain", model)
    ortcache("status")


with tempfile.TemporaryDirectory(prefix="ortcache-demo-") as scratch:
    os.environ.update(ORTCACHE_DIR=f"{scratch}/cache", ORTCACHE_CONFIG=f"{scratch}/config.toml")
    for name in ("ORTCACHE_REMOTE", "ORTCACHE_DISABLE"):
        os.environ.pop(name, None)
    try:
        demonstrate(Path(scratch, "models"))
    finally:
        ortcache("daemon", "stop")
