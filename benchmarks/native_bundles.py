"""Milliseconds to create a session from a C app while no daemon runs.

A hit from a bundle includes hashing the model. A hit from the store goes by its ready record.
"""

import statistics
from functools import partial
from pathlib import Path

from benchmarks.cold import matrices
from benchmarks.common import in_turns, ms, quiet, real_models, scratch
from benchmarks.native import seconds
from benchmarks.results import figure, row, table, target
from ortcache._common import paths
from ortcache.cli import preload
from tests.support import native
from tests.support.harness import ROOT, cli, run

ROUNDS = 9
CHECK = """#include <stdio.h>
#include "content.h"
#include "files.h"
#include <string.h>
int main(int count, char **words) {
    struct contents all = {0};
    struct text status = {0};
    double started = read_clock(CLOCK_MONOTONIC);
    content_request(&all, content_of_file(&all, words[1]));
    contents_start(&all);
    contents_wait(&all);
    read_start("/proc/self/status", 4096, &status);
    int kilobytes = 0;
    sscanf(strstr(status.data, "VmHWM:"), "VmHWM: %d", &kilobytes);
    printf("%f %d", read_clock(CLOCK_MONOTONIC) - started, kilobytes);
    return all.first->error;
}"""


def served(folder: Path, *command: object, has_bundle: bool = True) -> float:
    """The seconds of a load that must be a hit. No daemon can start."""
    (report := folder / "report").write_text("")
    env = {"LD_PRELOAD": preload.library(), paths.REPORT: str(report)}
    env |= {paths.DAEMON_PYTHON: "/bin/true", paths.BUNDLE: str(folder / "bundle") * has_bundle}
    found = float(run(*command, env=env).stdout)
    assert '"state":"hit"' in report.read_text()
    return found


def c_apps(program: Path) -> None:
    library = native.library("native-apps")
    gains: dict[str, list[float]] = {"path": [], "bytes": []}
    for name, path in real_models():
        with scratch() as (cache, folder):
            load = {how: (program, "timed", f"library={library}", f"{how}={path}") for how in gains}
            cli("export", folder / "bundle", path, "--python", library)
            cli("run", "--require-hit", "--", *load["path"])
            quiet(cache)
            cache.stop()
            found = in_turns(
                ROUNDS,
                path=partial(seconds, *load["path"]),
                path_hit=partial(served, folder, *load["path"]),
                bytes=partial(seconds, *load["bytes"]),
                bytes_hit=partial(served, folder, *load["bytes"]),
                record=partial(served, folder, *load["path"], has_bundle=False),
            )
        for how, some in gains.items():
            some.append(found[how] / found[f"{how}_hit"])
        times = (ms(found[way]) for way in ("path", "path_hit", "record"))
        row(name, *times, f"{ms(found['bytes'])} → {ms(found['bytes_hit'])}")
    for how, some in gains.items():
        target(
            f"Speed-up from a bundle, given the {how}",
            statistics.geometric_mean(some),
            "×",
            least=3,
        )


def node() -> None:
    for _, piper in real_models("Piper"):
        with scratch() as (cache, folder):
            command = (*native.node_command(piper), "timed")
            cli("run", "--wait", "--", *command)
            cli("export", folder / "bundle", piper)
            quiet(cache)
            cache.stop()
            found = in_turns(
                ROUNDS, plain=partial(seconds, *command), hit=partial(served, folder, *command)
            )
        row("Piper under onnxruntime-node", ms(found["plain"]), ms(found["hit"]), "", "")
        target("Piper's speed-up under Node", found["plain"] / found["hit"], "×", least=5)


def large_model(folder: Path) -> None:
    """The memory of the check is the peak of a program that does nothing else."""
    check = native.compile_text(folder / "check", CHECK, "-O2", *native.CORE)
    matrices(folder, 32, inline=False)
    largest = max(folder.iterdir(), key=lambda file: file.stat().st_size)
    took, kilobytes = map(float, run(check, largest).stdout.split())
    figure(f"Hashing a model of {largest.stat().st_size / 1e9:.1f} GB", took, " s")
    target("Memory for that", kilobytes / 1000, " MB", most=50)


def main() -> None:
    table("Model", "Plain", "From a bundle", "From the store", "Bytes, plain → bundle")
    with scratch() as (_, folder):
        c_apps(native.compile_c(folder / "app", "-O2", ROOT / "tests/native/app.c"))
        node()
        large_model(folder)
