"""Milliseconds to create a CPU session under `ortcache run`, plain → hit.

Inference is the time of a run, in alternating pairs on one thread. Peak memory is that of a load
and two runs. Both compare a hit with a plain session, for the worst model and release.
"""

import statistics

from benchmarks.common import MODELS, change, real_models, scratch, script
from benchmarks.loading import compare
from benchmarks.results import row, table, target
from tests.support.harness import ORTCACHE, cli
from tests.support.releases import RELEASES, python_of

ROUNDS = 5
UNDER = (ORTCACHE, "run", "--")


def main() -> None:
    table("onnxruntime", *MODELS)
    everything = []
    for release in RELEASES:
        python, found = python_of(release), []
        with scratch():
            for _, path in real_models():
                cli("build", path, "--python", python)
                # The second run is the first with a memory pattern.
                job = {"path": str(path), "more_runs": 1}
                cpu = [["CPUExecutionProvider", {}]]
                r = compare(python, ROUNDS, cpu, UNDER, plain=job, hit={**job, "cached": True})
                r["inference"] = script(python, "load_once.py", {**job, "inference": True}, UNDER)
                found.append(r)
        row(release, *(change(r["plain"]["load"], r["hit"]["load"]) for r in found))
        gain = statistics.geometric_mean(r["plain"]["load"] / r["hit"]["load"] for r in found)
        target(f"Speed-up on {release}", gain, "×", least=4.5)
        everything += found
    target("Inference time", max(r["inference"] for r in everything), "×", most=1.03)
    peak = max(r["hit"]["peak"] / r["plain"]["peak"] for r in everything)
    target("Peak memory", peak, "×", most=1.05)
    target("Hits whose results differ", sum(r["same"] != "yes" for r in everything), most=0)
