"""gc: keeps the store under its cap and the disk above its floor.

An artifact is spared while a session holds it, and for a moment after it was handed out, until the
app can take its hold. Removing one all the same would harm nobody: a live session keeps its
mappings, and a load that fails falls back to the source.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ortcache.config.reading import LiveSettings
from ortcache.daemon.policy import EVICTED
from ortcache.daemon.state import Cause, State
from ortcache.store import eviction
from ortcache.store.disk import Disk
from ortcache.store.records import Artifact

# For a client that takes its hold at once, and for a program that was only given the path.
HOLDER_GRACE_SECONDS = 1.0
GRACE_SECONDS = 5.0
# Other programs fill the disk too.
CHECK_SECONDS = 60.0
# While spared artifacts keep the store over its cap.
RETRY_SECONDS = 2.0


@dataclass
class Collector:
    state: State
    disk: Disk
    settings: LiveSettings
    clock: Callable[[], float]
    _promised: dict[str, float] = field(default_factory=dict)
    _due: float = -math.inf
    _retry: float = RETRY_SECONDS

    def promise(self, key: str, seconds: float) -> None:
        self._promised[key] = max(self.clock() + seconds, self._promised.get(key, -math.inf))

    def floor(self) -> int:
        return self.settings.current.store.floor(self.disk.total)

    def tick(self) -> None:
        if self.clock() >= self._due:
            self.collect()

    def discard(self, doomed: list[Artifact], cause: Cause) -> list[Artifact]:
        gone = self.state.discarded(doomed, cause) if doomed else []
        for artifact in gone:
            self._promised.pop(artifact.key, None)
            self.disk.remove(artifact)
        return gone

    def collect(
        self,
        max_size: int | None = None,
        older_than: float | None = None,
        dry_run: bool = False,
        room: int = 0,
    ) -> dict[str, Any]:
        """``room`` is how much more than the floor the disk should have free."""
        cap, stored = self.settings.current.store.max_size, list(self.state.index.artifacts)
        limits = eviction.Limits(
            cap if max_size is None else max_size,
            self.floor() + room - self.disk.free(),
            -math.inf if older_than is None else self.state.now() - older_than,
        )
        taken: list[Artifact] = []
        spared: list[Artifact] = []
        total = sum(artifact.size for artifact in stored)
        if total > limits.max_bytes or limits.shortfall > 0 or older_than is not None:
            wanted = self.state.wanted()

            def may_go(artifact: Artifact) -> bool:
                promised = self._promised.get(artifact.key, -math.inf) > self.clock()
                return not (promised and artifact.key in wanted) and not self.disk.is_held(artifact)

            taken, spared = eviction.choose(stored, wanted, limits, may_go)
        if taken and not dry_run:
            taken = self.discard(taken, ("evicted", EVICTED))
            self.state.counted("evictions", len(taken))
        freed = sum(artifact.size for artifact in taken)
        over = bool(spared) and total - freed > cap
        self._retry = min(self._retry * 1.5, CHECK_SECONDS) if over and not taken else RETRY_SECONDS
        self._due = self.clock() + (self._retry if over else CHECK_SECONDS)
        return {
            "removed": [{"key": a.key, "label": a.label, "bytes": a.size} for a in taken],
            "freed_bytes": freed,
            "spared": len(spared),
            "bytes": total - freed,
            "dry_run": dry_run,
        }
