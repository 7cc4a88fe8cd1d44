"""Milliseconds to create a session from a bundle in a fresh process, plain → hit.

No daemon runs, and each hit includes hashing the model. A CPU without instructions for SHA-256
takes longer for that. The last figure is for a small model, and a bundle of its fine-tunes.
"""

import shutil
import statistics
import sys
from pathlib import Path
from typing import Any

from benchmarks.cold import matrices
from benchmarks.common import MODELS, change, quiet, real_models, scratch, script
from benchmarks.loading import compare
from benchmarks.plugins import job_for
from benchmarks.results import figure, row, table, target
from tests.support.graphs import layers, save
from tests.support.harness import ORTCACHE, app, cli, tool
from tests.support.providers import Provider, provider

ROUNDS = 7
UNDER = (ORTCACHE, "run", "--")
LARGE = """import sys, time, onnxruntime, ortcache
kilobytes = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
before, started = kilobytes(), time.perf_counter()
assert ortcache.lookup(sys.argv[1]).state == "hit"
print([time.perf_counter() - started, (kilobytes() - before) / 1000])"""


def gains(label: str, chosen: Provider, *names: str, flags: tuple[str, ...] = ()) -> list[float]:
    """``flags`` are for `export`."""
    found, cells, is_same = [], dict.fromkeys(MODELS, ""), True
    for name, path in real_models(*names):
        with scratch() as (cache, folder):
            plain = job_for(chosen) | {"path": str(path)}
            hit = plain | {"cached": True}
            script(chosen.python, "load_once.py", hit | {"wait": True}, UNDER)
            cli(
                "export", folder / "bundle", path, "--python", chosen.python, *flags, env=chosen.env
            )
            quiet(cache)
            cache.stop()
            hit["env"] = chosen.env | in_image(folder)
            r = compare(chosen.python, ROUNDS, [], UNDER, plain=plain, hit=hit)
        found.append(r["plain"]["load"] / r["hit"]["load"])
        cells[name] = change(r["plain"]["load"], r["hit"]["load"])
        is_same &= r["same"] == "yes"
    row(label, *cells.values(), "yes" if is_same else "no")
    return found


def among_fine_tunes(count: int) -> None:
    """The fine-tunes differ in one layer of eight. All but one are only there to be passed over."""
    with scratch() as (cache, folder):
        paths = [save(layers(*range(7), 100 + n), folder / f"{n}/model.onnx") for n in range(count)]
        cli("export", folder / "alone/bundle", paths[0])
        for start in range(0, count, 50):  # each command must end within the harness's time limit
            cli("export", folder / "among/bundle", *paths[start : start + 50])
        quiet(cache)
        cache.stop()
        job = {"path": str(paths[0]), "cached": True, "run": False}
        found = compare(
            sys.executable,
            31,
            [["CPUExecutionProvider", {}]],
            plain=job | {"env": in_image(folder / "alone")},
            hit=job | {"env": in_image(folder / "among")},
        )
    alone, among = found["plain"]["load"], found["hit"]["load"]
    target(f"A hit among {count:,} entries, against one alone", among / alone, "×", most=1.2)


def in_image(folder: Path) -> dict[str, Any]:
    return {"ORTCACHE_BUNDLE": str(folder / "bundle"), "ORTCACHE_DIR": "/proc/none"}


def main() -> None:
    table("Provider", *MODELS, "Same bits")
    for label, python in (
        ("CPU", sys.executable),
        ("CPU, onnxruntime 1.24", tool("onnxruntime-1.24")),
    ):
        found = gains(label, Provider("CPUExecutionProvider", python))
        target(f"{label}: speed-up", statistics.geometric_mean(found), "×", least=3)
        target(f"{label}: speed-up of the worst model", min(found), "×", least=1.5)
    for label, names in (("OpenVINO", ("MiniLM", "Piper", "Whisper")), ("QNN", ("MiniLM",))):
        found = gains(label, provider(label.lower()), *names)
        target(f"{label}: speed-up", statistics.geometric_mean(found), "×", least=6)
    with scratch() as (cache, folder):
        cli("export", folder / "bundle", path := matrices(folder, 32, inline=False))
        cache.stop()
        shutil.rmtree(cache.root)
        seconds, megabytes = app(sys.executable, LARGE, path, env=in_image(folder))
    figure("Hashing a model of 2.1 GB", seconds, " s")
    target("Memory for that", megabytes, " MB", most=50)
    among_fine_tunes(1000)
