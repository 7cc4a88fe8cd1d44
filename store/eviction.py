"""Which artifacts gc removes, and in what order. No I/O."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, replace

from ortcache.store.records import Artifact


@dataclass(frozen=True)
class Limits:
    max_bytes: int
    # How much the disk lacks of its floor of free space.
    shortfall: int = 0
    # Whatever was last used before this time goes, whatever the size.
    used_after: float = 0.0


def choose(
    artifacts: Iterable[Artifact],
    wanted: Container[str],
    limits: Limits,
    may_go: Callable[[Artifact], bool],
) -> tuple[list[Artifact], list[Artifact]]:
    """Return those to remove so that the limits hold, and those that were spared on the way.

    The expired go first, then those whose content no model has any more, then the rest,
    and within each group the least recently used.
    """
    order = sorted(artifacts, key=lambda a: (a.used >= limits.used_after, a.key in wanted, a.used))
    excess = max(sum(artifact.size for artifact in order) - limits.max_bytes, limits.shortfall)
    taken, spared = [], []
    for artifact in order:
        if excess <= 0 and artifact.used >= limits.used_after:
            break
        if may_go(artifact):
            taken.append(artifact)
            excess -= artifact.size
        else:
            spared.append(artifact)
    if sum(artifact.size for artifact in taken) < limits.shortfall:
        # The disk would still be short, and the store empty too.
        return choose(order, wanted, replace(limits, shortfall=0), may_go)
    return taken, spared
