"""The same from an entry that was exported with `--portable`."""

import statistics
import sys

from benchmarks.bundles import gains
from benchmarks.common import MODELS
from benchmarks.results import table, target
from tests.support.providers import Provider


def main() -> None:
    table("Provider", *MODELS, "Same bits")
    cpu = Provider("CPUExecutionProvider", sys.executable)
    found = gains("CPU", cpu, flags=("--portable",))
    target("Speed-up", statistics.geometric_mean(found), "×", least=2.5)
