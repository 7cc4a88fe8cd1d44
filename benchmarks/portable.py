"""A cold start from a portable bundle, against a plain session."""

import statistics
import sys

from benchmarks.bundles import gains
from benchmarks.common import row, target
from tests.support.providers import Provider


def main() -> None:
    row("Entry", "Model", "Plain", "From a bundle", "Speed-up", "Same bits")
    cpu = Provider("CPUExecutionProvider", sys.executable)
    found = gains("portable", cpu, flags=("--portable",))
    target("speed-up", statistics.geometric_mean(found), least=2.5)
