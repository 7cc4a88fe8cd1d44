"""Runs the named benchmarks, or all, and then writes the manual's page and chart again."""

import importlib
import os
import platform
import sys
from importlib.metadata import version
from pathlib import Path

from benchmarks import SUITES, common, publish, results


def describe_machine() -> str:
    cpu = platform.processor() or platform.machine()
    if platform.system() == "Linux":
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next((line.split(": ")[1] for line in lines if line.startswith("model name")), cpu)
    python = ".".join(platform.python_version_tuple()[:2])
    return (
        f"{platform.system()} with {os.cpu_count()} {cpu} cores, Python {python}, "
        f"onnxruntime {version('onnxruntime')} and ortcache {version('ortcache')}"
    )


def main() -> None:
    chosen, missed = sys.argv[1:] or list(SUITES), []
    if unknown := [name for name in chosen if name not in SUITES]:
        sys.exit(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(SUITES)}")
    for name in chosen:
        print(f"\n## {name}\n", flush=True)
        section = results.begin(describe_machine())
        try:
            importlib.import_module(f"benchmarks.{name}").main()
        except common.Skipped as reason:
            print(f"skipped, so its earlier figures stay: {reason}")
            continue
        results.save(name, section)
        missed += [f"{name}: {figure.name}" for figure in section.figures if figure.is_missed]
    publish.main()
    print("\nmissed:", *missed or ["no target"], sep="\n  ")
    sys.exit(bool(missed))


main()
