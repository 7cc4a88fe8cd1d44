"""A hit against a plain session under `ortcache run`, for each release of onnxruntime."""

import statistics

from benchmarks.common import ms, real_models, row, scratch, script, target
from benchmarks.loading import compare
from tests.support.harness import ORTCACHE, cli
from tests.support.releases import RELEASES, python_of

ROUNDS = 5
UNDER = (ORTCACHE, "run", "--")


def main() -> None:
    row("Release", "Model", "Plain", "Hit", "Inference", "Peak MB", "Same bits")
    for release in RELEASES:
        python, found = python_of(release), []
        with scratch():
            for name, path in real_models():
                cli("build", path, "--python", python)
                # The second run is the first with a memory pattern.
                job = {"path": str(path), "more_runs": 1}
                cpu = [["CPUExecutionProvider", {}]]
                r = compare(python, ROUNDS, cpu, UNDER, plain=job, hit={**job, "cached": True})
                r["inference"] = script(python, "load_once.py", {**job, "inference": True}, UNDER)
                found.append(r)
                row(
                    release,
                    name,
                    *(ms(r[way]["load"]) for way in ("plain", "hit")),
                    f"{r['inference']:.3f}",
                    f"{r['plain']['peak'] / 1000:.0f} → {r['hit']['peak'] / 1000:.0f}",
                    r["same"],
                )
        gain = statistics.geometric_mean(r["plain"]["load"] / r["hit"]["load"] for r in found)
        peak = max(r["hit"]["peak"] / r["plain"]["peak"] for r in found)
        target(f"{release}: speed-up over plain", gain, least=4.5)
        target(f"{release}: inference, worst model", max(r["inference"] for r in found), most=1.03)
        target(f"{release}: peak memory, worst model", peak, most=1.05)
        target(f"{release}: models with other bits", sum(r["same"] != "yes" for r in found), most=0)
