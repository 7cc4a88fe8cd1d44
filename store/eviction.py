"""The space that artifacts take together, and which to evict to get below a limit. No I/O.

Artifacts share tensors, so their sizes cannot simply be added, and evicting one may free little.
"""

from collections import Counter
from collections.abc import Callable, Container, Iterable

from ortcache.store.records import Artifact


class Space:
    """The size of a set of artifacts, counting each shared tensor once."""

    def __init__(self, artifacts: Iterable[Artifact] = ()) -> None:
        self.bytes = 0
        self._users = Counter[str]()
        for artifact in artifacts:
            self.add(artifact)

    def add(self, artifact: Artifact) -> None:
        self.bytes += self._unshared(artifact, own_uses=0)
        self._users.update(artifact.tensors().keys())

    def remove(self, artifact: Artifact) -> None:
        self.bytes -= self.own(artifact)
        self._users.subtract(artifact.tensors().keys())

    def own(self, artifact: Artifact) -> int:
        """What removing it would free."""
        return self._unshared(artifact, own_uses=1)

    def share(self, artifact: Artifact) -> float:
        """Its size, with each shared tensor divided among the artifacts that use it."""
        shared = artifact.tensors().items()
        return artifact.size - sum(file.size * (1 - 1 / self._users[name]) for name, file in shared)

    def _unshared(self, artifact: Artifact, own_uses: int) -> int:
        shared = artifact.tensors().items()
        return artifact.size - sum(
            file.size for name, file in shared if self._users[name] > own_uses
        )


def choose(
    order: list[Artifact], doomed: Container[str], limit: int, may_go: Callable[[Artifact], bool]
) -> tuple[list[Artifact], list[Artifact]]:
    """Return the artifacts to evict to get down to ``limit`` bytes, and those that were spared.

    ``order`` starts with the least valuable. The ``doomed`` keys are evicted in any case.
    """
    space, taken, spared = Space(order), [], []
    for artifact in sorted(order, key=lambda artifact: artifact.key not in doomed):
        if space.bytes <= limit and artifact.key not in doomed:
            break
        if may_go(artifact):
            taken.append(artifact)
            space.remove(artifact)
        else:
            spared.append(artifact)
    # Put back any whose eviction made no difference, as when it is small or shares its bytes.
    needed = []
    for artifact in reversed(taken):
        space.add(artifact)
        if space.bytes > limit or artifact.key in doomed:
            space.remove(artifact)
            needed.append(artifact)
    return needed[::-1], spared
