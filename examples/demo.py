"""The whole story on a real model, in a scratch cache. `make demo` runs it."""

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
LOAD = """import hashlib, sys, time, numpy as np, onnxruntime, ortcache
create = ortcache.session if sys.argv[1] == "cached" else onnxruntime.InferenceSession
started = time.perf_counter()
session = create(sys.argv[2])
seconds = time.perf_counter() - started
feed = dict(input=[[1, 20, 30, 2]], input_lengths=[4], scales=np.float32([0, 1, 0]))
print(seconds, hashlib.sha256(session.run(None, feed)[0]).hexdigest())"""


def ortcache(*arguments: object, show: bool = True) -> str:
    command = [sys.executable, "-m", "ortcache.cli", *map(str, arguments)]
    output = subprocess.check_output(command, text=True)
    if show:
        print("$ ortcache", *arguments, "\n" + output, flush=True)
    return output


def builds_once_ready(models: int, at_least: int) -> int:
    deadline = time.monotonic() + 300
    while time.monotonic() < deadline:
        status = json.loads(ortcache("status", "--json", show=False))
        if status["totals"] == {"ready": models} and status["counters"]["builds"] >= at_least:
            return status["counters"]["builds"]
        time.sleep(0.2)
    sys.exit("the model was not built:\n" + ortcache("status", show=False))


def compare(model: Path) -> None:
    seconds, results = {}, set()
    for way in ("plain", "cached"):
        command = [sys.executable, "-c", LOAD, way, model]
        runs = [subprocess.check_output(command).split() for _ in range(3)]
        seconds[way] = statistics.median(float(run[0]) for run in runs)
        results |= {run[1] for run in runs}
    if len(results) != 1:
        sys.exit("the results differ")
    plain, cached = seconds.values()
    print(
        f"plain {plain * 1000:.0f} ms, cached {cached * 1000:.0f} ms: {plain / cached:.1f}x faster"
    )
    print("The results are the same, bit for bit.\n")


def story(models: Path) -> None:
    model = models / "piper.onnx"
    models.mkdir()
    shutil.copy(hf_hub_download("rhasspy/piper-voices", VOICE), model)
    ortcache("watch", models)
    ortcache("status")
    builds_once_ready(1, 1)
    compare(model)

    model.touch()
    shutil.copy(model, models / "copy.onnx")
    print("Builds after touching and copying the model:", builds_once_ready(2, 1))
    with model.open("r+b") as file:
        file.seek(model.stat().st_size // 2)
        file.write(bytes([file.peek(1)[0] ^ 1]))
    print("Builds after changing one bit of one weight:", builds_once_ready(2, 2), "\n")
    ortcache("explain", model)
    ortcache("status")


with tempfile.TemporaryDirectory(prefix="ortcache-demo-") as scratch:
    os.environ.update(ORTCACHE_DIR=f"{scratch}/cache", ORTCACHE_CONFIG=f"{scratch}/config.toml")
    for name in ("ORTCACHE_REMOTE", "ORTCACHE_DISABLE"):
        os.environ.pop(name, None)
    try:
        story(Path(scratch, "models"))
    finally:
        ortcache("daemon", "stop")
