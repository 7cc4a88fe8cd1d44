"""A hit against a plain session, on the CPU provider."""

import statistics
import sys
from collections.abc import Sequence
from typing import Any

import onnx

from benchmarks.common import ms, quiet, real_models, row, scratch, script, target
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
    row(
        "Model",
        "Plain",
        "External data",
        "Hit",
        "By hand",
        "First result",
        "Private MB",
        "Artifact MB",
        "Same bits",
    )
    with scratch() as (cache, folder):
        for name, path in real_models():
            hit = cli_json("lookup", path, "--wait")
            saved = folder / f"{name}.onnx"
            onnx.save(onnx.load(path), saved, save_as_external_data=True, location=f"{name}.data")
            quiet(cache)
            claimed = cache.status()["seconds_saved"]
            found[name] = r = compare(
                sys.executable,
                ROUNDS,
                [["CPUExecutionProvider", {}]],
                plain={"path": str(path)},
                external={"path": str(saved)},
                hit={"path": str(path), "cached": True},
                hand={"path": hit["artifact"], "load_options": hit["load_options"]},
            )
            size = cache.status()["store"]["bytes"] - sum(
                one.get("size", 0) for one in found.values()
            )
            r["size"] = size
            r["claimed"] = (cache.status()["seconds_saved"] - claimed) / (ROUNDS + 1)
            row(
                name,
                *(ms(r[way]["load"]) for way in ("plain", "external", "hit", "hand")),
                f"{ms(r['plain']['first'])} → {ms(r['hit']['first'])}",
                f"{r['plain']['memory'] / 1000:.0f} → {r['hit']['memory'] / 1000:.0f}",
                f"{size / 1e6:.0f}",
                r["same"],
            )

    def gain(way: str, key: str) -> float:
        return statistics.geometric_mean(r[way][key] / r["hit"][key] for r in found.values())

    target("speed-up over plain, with the client's import", gain("plain", "with_import"), least=5)
    print(f"       speed-up without it: {gain('plain', 'load'):.3g}")
    print(f"       speed-up over external data: {gain('external', 'load'):.3g}")
    print(f"       speed-up to the first result: {gain('plain', 'first'):.3g}")
    worst = max(r["hit"]["memory"] / r["plain"]["memory"] for r in found.values())
    target("share of private memory, worst model", worst, most=0.4)
    for name, r in found.items():
        target(
            f"{name}: hit over (1.1 x by hand + 3 ms)",
            r["hit"]["load"] / (1.1 * r["hand"]["load"] + 0.003),
            most=1,
        )
    truth = {name: r["plain"]["load"] - r["hit"]["load"] for name, r in found.items()}
    ratios = ", ".join(f"{name} {r['claimed'] / truth[name]:.2f}" for name, r in found.items())
    claimed = sum(r["claimed"] for r in found.values()) / sum(truth.values())
    print(f"       time saved as claimed, over the truth: {ratios}; together {claimed:.2f}")
    target("error of the time saved that `status` claims", abs(claimed - 1), most=0.2)
    if "Whisper" in found:
        target("Whisper's artifact, MB", found["Whisper"]["size"] / 1e6, most=320)
