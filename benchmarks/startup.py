"""What an enabled environment, importing the client and running `status` cost."""

import os
import statistics
import sys

from benchmarks.common import in_turns, ms, scratch, target, whole
from tests.support.environments import layered
from tests.support.graphs import save, seeded
from tests.support.harness import ORTCACHE, app, cli, until

ROUNDS = 31


def importing(names: str) -> float:
    clock = "time.perf_counter()"
    return app(sys.executable, f"import time; t = {clock}; import {names}; print({clock} - t)")


def import_share() -> float:
    """The client's import over onnxruntime's, in one process and in an app's order."""
    code = """from time import perf_counter as clock
start = clock(); import onnxruntime; middle = clock(); import ortcache
print((clock() - middle) / (middle - start))"""
    return app(sys.executable, code)


def hook_cost() -> None:
    """What `enable` adds to a start of Python that never imports onnxruntime."""
    with scratch() as (_, folder):
        plain, enabled = (layered(folder / name) for name in ("plain", "enabled"))
        cli("enable", enabled)
        found = in_turns(
            10 * ROUNDS,
            plain=lambda: whole(plain, "-c", "pass"),
            enabled=lambda: whole(enabled, "-c", "pass"),
        )
    added = 1000 * (found["enabled"] - found["plain"])
    target(f"ms that `enable` adds to a start of {ms(found['plain'])} ms", added, most=1)


def main() -> None:
    hook_cost()
    share = statistics.median(import_share() for _ in range(ROUNDS))
    target("import ortcache, in % of import onnxruntime", 100 * share, most=5)
    found = in_turns(
        ROUNDS, ours=lambda: importing("ortcache"), base=lambda: importing("socket, json, pathlib")
    )
    target(
        f"import ortcache ({ms(found['ours'])} ms) over socket, json, pathlib",
        found["ours"] / found["base"],
        most=1.5,
    )
    with scratch() as (cache, folder):
        first = save(seeded(0), folder / "models/0.onnx")
        for made, count in ((1, 5), (5, 5000)):
            for number in range(made, count):
                os.link(first, first.with_name(f"{number}.onnx"))
            cli("watch", first.parent)
            until(lambda n=count: cache.call("status", limit=0)["totals"] == {"ready": n}, 600)
            for state in ("running", "stopped"):
                found = in_turns(
                    ROUNDS,
                    ours=lambda: whole(ORTCACHE, "status"),
                    base=lambda: whole(sys.executable, "-c", "import typer"),
                )
                name = f"status of {count:,}, {state} ({ms(found['ours'])} ms), over import typer"
                target(name, found["ours"] / found["base"], most=2.5)
                cache.stop()
