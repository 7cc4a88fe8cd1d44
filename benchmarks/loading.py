"""Milliseconds to create a session in a fresh process, including the lookup but no imports.

*By hand* loads the artifact without ortcache, which is the most that a hit could gain. Most of that
time is ORT packing and hashing each weight again, which it does even if the packed form is stored.
"""

import statistics
import sys
from collections.abc import Sequence
from typing import Any

from benchmarks.common import ms, quiet, real_models, scratch, script
from benchmarks.results import bar, figure, row, table, target
from tests.support.harness import cli_json

ROUNDS = 11


def compare(
    python: str,
    rounds: int,
    providers: list[Any],
    under: Sequence[str] = (),
    **jobs: dict[str, Any],
) -> dict[str, Any]:
    runs = [
        {
            name: script(python, "load_once.py", {"providers": providers, **job}, under)
            for name, job in jobs.items()
        }
        for _ in range(rounds + 1)
    ][1:]
    medians = {
        name: {
            key: statistics.median(r[name][key] for r in runs)
            for key in ("load", "with_import", "first", "memory", "peak")
        }
        for name in jobs
    }
    same = {r[name]["digest"] for r in runs for name in ("plain", "hit")}
    return {**medians, "same": "yes" if len(same) == 1 else "no"}


def main() -> None:
    found = {}
    table(
        "Model",
        "Plain",
        "Hit",
        "By hand",
        "First result",
        "Private MB",
        "Artifact MB",
        "Same bits",
    )
    with scratch() as (cache, _):
        for name, path in real_models():
            hit = cli_json("lookup", path, "--wait")
            quiet(cache)
            claimed = cache.status()["seconds_saved"]
            found[name] = r = compare(
                sys.executable,
                ROUNDS,
                [["CPUExecutionProvider", {}]],
                plain={"path": str(path)},
                hit={"path": str(path), "cached": True},
                hand={"path": hit["artifact"], "load_options": hit["load_options"]},
            )
            size = cache.status()["store"]["bytes"] - sum(
                one.get("size", 0) for one in found.values()
            )
            r["size"] = size
            bar(name, r["plain"]["load"], r["hit"]["with_import"])
            r["claimed"] = (cache.status()["seconds_saved"] - claimed) / (ROUNDS + 1)
            row(
                name,
                *(ms(r[way]["load"]) for way in ("plain", "hit", "hand")),
                f"{ms(r['plain']['first'])} → {ms(r['hit']['first'])}",
                f"{r['plain']['memory'] / 1000:.0f} → {r['hit']['memory'] / 1000:.0f}",
                f"{size / 1e6:.0f}",
                r["same"],
            )

    def gain(way: str, key: str) -> float:
        return statistics.geometric_mean(r[way][key] / r["hit"][key] for r in found.values())

    target("Speed-up, with the client's import", gain("plain", "with_import"), "×", least=5)
    figure("Speed-up to the first result", gain("plain", "first"), "×")
    worst = max(r["hit"]["memory"] / r["plain"]["memory"] for r in found.values())
    target("Share of private memory, worst model", 100 * worst, "%", most=40)
    saved = sum(r["plain"]["load"] - r["hit"]["load"] for r in found.values())
    error = abs(sum(r["claimed"] for r in found.values()) / saved - 1)
    target("Error of the time saved that `status` shows", 100 * error, "%", most=20)
    if "Whisper" in found:
        target("Whisper's artifact", found["Whisper"]["size"] / 1e6, " MB", most=320)
