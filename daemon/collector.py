"""gc: keeps the store under its cap and the disk above its floor.

An artifact is spared while a session holds the lock on its folder, and for a moment after it was
handed out, until the app can take that lock. Removing one all the same would harm nobody: a live
session keeps its mappings, and a load that fails falls back to the source.
"""

import math
import shutil
import time
from pathlib import Path
from typing import Any

from ortcache.daemon.demands import Demands
from ortcache.daemon.resources import Resources
from ortcache.daemon.shelf import Shelf
from ortcache.store import artifacts, eviction
from ortcache.store.records import Artifact
from ortcache.store.summary import EVICTED

# For a client that takes the lock at once, and for a program that was only given the path.
HOLDER_GRACE_SECONDS = 1.0
GRACE_SECONDS = 5.0
# Other programs fill the disk too.
CHECK_SECONDS = 60.0
# While spared artifacts keep the store over its cap.
RETRY_SECONDS = 2.0


class Collector:
    def __init__(self, resources: Resources, shelf: Shelf, demands: Demands) -> None:
        self._resources = resources
        self._shelf = shelf
        self._demands = demands
        self._promised: dict[str, float] = {}
        self._disk_bytes = shutil.disk_usage(resources.layout.root).total
        self._due = 0.0
        self._retry = RETRY_SECONDS

    def promise(self, key: str, seconds: float) -> None:
        until = time.monotonic() + seconds
        if until > self._promised.get(key, 0):
            self._promised[key] = until

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._resources.layout.root).free

    def floor(self) -> int:
        return self._resources.settings.store.floor(self._disk_bytes)

    def tick(self) -> None:
        if time.monotonic() >= self._due:
            self.collect()

    def collect(
        self,
        max_size: int | None = None,
        older_than: float | None = None,
        dry_run: bool = False,
        room: int = 0,
    ) -> dict[str, Any]:
        """``room`` is how much more than the floor the disk should have free."""
        settings, index = self._resources.settings.store, self._resources.index
        limits = eviction.Limits(
            settings.max_size if max_size is None else max_size,
            self.floor() + room - self.free_bytes(),
            -math.inf if older_than is None else time.time() - older_than,
        )
        taken: list[Artifact] = []
        spared: list[Artifact] = []
        with self._shelf.lock:
            total = sum(artifact.size for artifact in index.artifacts)
            if total > limits.max_bytes or limits.shortfall > 0 or older_than is not None:
                wanted = self._demands.wanted()

                def take(artifact: Artifact) -> bool:
                    promised = self._promised.get(artifact.key, 0) > time.monotonic()
                    if promised and artifact.key in wanted:
                        return False
                    with artifacts.unused(
                        self._resources.layout, Path(self._shelf.folder(artifact))
                    ) as unused:
                        if unused and not dry_run:
                            self._shelf.remove(artifact)
                        return unused

                taken, spared = eviction.evict(index.artifacts, wanted, limits, take)
            if taken and not dry_run:
                self._shelf.discard(taken, ("evicted", EVICTED))
                index.count("evictions", len(taken))
                for artifact in taken:
                    self._promised.pop(artifact.key, None)
        freed = sum(artifact.size for artifact in taken)
        over = bool(spared) and total - freed > settings.max_size
        self._retry = min(self._retry * 1.5, CHECK_SECONDS) if over and not taken else RETRY_SECONDS
        self._due = time.monotonic() + (self._retry if over else CHECK_SECONDS)
        return {
            "removed": [{"key": a.key, "label": a.label, "bytes": a.size} for a in taken],
            "freed_bytes": freed,
            "spared": len(spared),
            "bytes": total - freed,
            "dry_run": dry_run,
        }
