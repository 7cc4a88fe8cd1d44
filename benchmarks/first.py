"""Seconds for an app's first session on an empty store, which waits for the build.

Besides compiling, the provider saves its result, a worker loads that for the trial, and the app
loads it again. The app also waits for the trial's runs, which the last column gives separately;
QNN's are on a simulator. OpenVINO as shipped cannot load what it saves, so nothing is built for it.
The allowance is 1.3 times the plain load plus 1 s, or 1.2 times where nothing is built.
"""

import dataclasses
import os
import re
import statistics
from typing import Any

from benchmarks.common import real_models, scratch, script
from benchmarks.plugins import job_for
from benchmarks.results import row, table, target
from ortcache.config.units import parse_duration
from tests.support.harness import ORTCACHE, cli, tool
from tests.support.providers import Provider, provider

ROUNDS = 3


def first_start(chosen: Provider, job: dict[str, Any], daemon: bool) -> tuple[float, float]:
    """Its seconds without the trial's runs, and those."""
    with scratch() as (cache, _):
        if daemon:
            cli("daemon", "start")
        under = [ORTCACHE, "run", "--"]
        found = script(chosen.python, "load_once.py", job | {"cached": True}, under)
        told = re.search(r"\(([^(]*) of it trial runs", cache.history(job["path"]))
    os.sync()
    trial = parse_duration(told[1]) if told else 0.0
    return found["load"] - trial, trial


def main() -> None:
    openvino = provider("openvino")
    shipped = dataclasses.replace(openvino, python=tool("openvino-shipped"))
    late = 0
    table("Provider", "Model", "Plain", "First start", "With no daemon yet", "Trial runs")
    for label, chosen, names in (
        ("OpenVINO as shipped", shipped, ["MiniLM", "Piper"]),
        ("OpenVINO", openvino, ["MiniLM", "Piper", "Whisper"]),
        ("QNN", provider("qnn"), ["MiniLM"]),
    ):
        for name, path in real_models(*names):
            job = job_for(chosen) | {"path": str(path)}
            job["state"] = "failed" if chosen is shipped else "hit"
            rounds = [
                (
                    script(chosen.python, "load_once.py", job)["load"],
                    first_start(chosen, job, daemon=False)[0],
                    *first_start(chosen, job, daemon=True),
                )
                for _ in range(ROUNDS)
            ]
            plain, alone, first, trial = map(statistics.median, zip(*rounds, strict=True))
            row(label, name, *(f"{seconds:.2f}" for seconds in (plain, first, alone, trial)))
            most = 1.2 * plain if chosen is shipped else 1.3 * plain + 1
            late += (first > most) + (alone > most)
    target("First starts that exceed the allowance", late, most=0)
