"""What it costs to leave ortcache on where it has little or nothing to give."""

import statistics
import subprocess
import sys

from benchmarks.common import in_turns, ms, quiet, real_models, scratch, script, target, whole
from tests.support.graphs import save, seeded
from tests.support.harness import ORTCACHE, app, cli

RUN = (ORTCACHE, "run", "--")
LOOP = """import os, sys, tempfile, time, onnxruntime
data, started = open(sys.argv[1], "rb").read(), time.perf_counter()
for _ in range(500):
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        file.write(data[:1000] + os.urandom(4) + data[1004:])
        file.flush()
        onnxruntime.InferenceSession(file.name)
print(time.perf_counter() - started)"""


def main() -> None:
    nothing = (sys.executable, "-c", "pass")
    with scratch() as (cache, folder):
        path = save(seeded(0), folder / "tiny.onnx")
        for state in ("stopped", "running"):
            found = in_turns(101, ours=lambda: whole(*RUN, *nothing), bare=lambda: whole(*nothing))
            name = f"`run` of an empty program ({ms(found['ours'])} ms), daemon {state}, over bare"
            target(name, found["ours"] / found["bare"], most=2.5)
            cli("daemon", "start")

        summary = (ORTCACHE, "run", "--summary", "--", "true")
        found = in_turns(
            101,
            ours=lambda: whole(*summary, stderr=subprocess.DEVNULL),
            plain=lambda: whole(*RUN, "true"),
        )
        name = f"`run --summary -- true` ({ms(found['ours'])} ms) over `run -- true`"
        target(name, found["ours"] / found["plain"], most=2.5)

        found = in_turns(
            7,
            ours=lambda: float(cli("run", "--", sys.executable, "-c", LOOP, path).stdout),
            plain=lambda: app(sys.executable, LOOP, path),
        )
        name = f"500 tiny temporary models ({ms(found['ours'])} ms), over plain"
        target(name, found["ours"] / found["plain"], most=2)
        work = cache.status()["counters"]
        target("builds and hashed bytes for those", work["builds"] + work["hashed_bytes"], most=0)

        for _, model in real_models("MiniLM"):
            cli("build", model)
            quiet(cache)
            job = {"path": str(model), "providers": [["CPUExecutionProvider", {}]]}
            ratios = []
            for _ in range(15):
                cache.stop()
                plain = script(sys.executable, "load_once.py", job)["load"]
                ours = script(sys.executable, "load_once.py", job | {"cached": True})["load"]
                ratios.append(ours / plain)
            target("MiniLM with no daemon yet, over plain", statistics.median(ratios), most=0.35)
