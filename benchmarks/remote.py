"""Moving an artifact of 2 GB to and from SeaweedFS, an S3 server, on loopback.

*By hand* is a plain download with obstore, its SHA-256, and one load.
"""

import contextlib
import hashlib
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import obstore
import psutil
from onnx import TensorProto
from onnx.helper import make_node

from benchmarks.common import in_turns, scratch, timed
from benchmarks.results import figure, target
from tests.support import s3
from tests.support.graphs import model, outside, save, value
from tests.support.harness import Cache, cli, cli_json, run, tool, until

ROWS, WIDTH = 2000, 250_000
LOAD = """import sys, onnxruntime as ort
options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
ort.InferenceSession(sys.argv[1], options)"""


def peak_of_file_workers(cache: Cache, *command: object) -> float:
    """The high-water mark, in MB, of the workers that move the bytes."""
    peak, daemon = 0, psutil.Process(cache.pid())
    with ThreadPoolExecutor() as pool:
        running = pool.submit(cli, *command)
        while not running.done():
            with contextlib.suppress(psutil.Error, OSError, IndexError, TimeoutError):
                for worker in daemon.children():
                    if "workers.files" in worker.cmdline()[-1]:
                        status = Path(f"/proc/{worker.pid}/status").read_text()
                        peak = max(peak, int(status.split("VmHWM:")[1].split()[0]))
                running.result(0.05)
        running.result()
    return peak / 1000


def main() -> None:
    with scratch() as (cache, folder):
        (folder / "s3").mkdir()
        server = s3.Seaweed(tool("seaweedfs", "weed"), folder / "s3", until)
        try:
            measure(cache, folder, server)
        finally:
            server.kill()


def measure(cache: Cache, folder: Path, server: s3.Seaweed) -> None:
    weight, index = outside("w", [ROWS, WIDTH], "data"), value("x", (1,), TensorProto.INT64)
    path = save(
        model([make_node("Gather", ["w", "x"], ["y"])], [weight], [index]), folder / "m.onnx"
    )
    with (folder / "data").open("wb") as data:
        for _ in range(ROWS):
            data.write(os.urandom(WIDTH * 4))
    artifact = Path(cli_json("lookup", path, "--wait")["artifact"])
    (folder / "hand").mkdir()
    weights = folder / "hand" / next(artifact.parent.glob("*.tensor")).name
    graph = shutil.copy(artifact, folder / "hand")
    os.environ.update(s3.variables(server.port), ORTCACHE_REMOTE="s3://cache/bench")
    peaks = {"push": peak_of_file_workers(cache, "push", path)}
    store = server.store("bench")
    blob = max(
        (item for page in obstore.list(store) for item in page), key=lambda item: item["size"]
    )

    def forget() -> None:
        until(lambda: not cache.call("gc", max_size=0)["bytes"])
        weights.unlink(missing_ok=True)
        os.sync()

    def by_hand() -> None:
        with weights.open("w+b") as file:
            for chunk in obstore.get(store, blob["path"]).stream():
                file.write(chunk)
            file.seek(0)
            assert hashlib.file_digest(file, "sha256").hexdigest() in blob["path"]
        run(sys.executable, "-c", LOAD, graph)

    found = in_turns(
        3,
        ours=lambda: forget() or timed(lambda: cli("pull", path)),
        hand=lambda: forget() or timed(by_hand),
    )
    forget()
    peaks["pull"] = peak_of_file_workers(cache, "pull", path)
    figure("`pull`", found["ours"], " s")
    target("`pull` against by hand", found["ours"] / found["hand"], "×", most=1.5)
    for name, peak in peaks.items():
        target(f"Peak memory of `{name}`", peak, " MB", most=200)
