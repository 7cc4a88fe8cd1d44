"""Decides which models that apps pass as bytes get a copy in the store, and deletes old copies.

The client writes the copy, and then looks it up like any other file.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ortcache.compiler.targets import Target
from ortcache.config.reading import LiveSettings
from ortcache.daemon import benefit, policy
from ortcache.daemon.collector import Collector
from ortcache.daemon.state import State
from ortcache.daemon.timers import Timers
from ortcache.daemon.tracker import Tracker
from ortcache.store.disk import Disk

SWEEP_SECONDS = 5.0
INVALID = "its bytes are not a complete model; they may refer to external data"


@dataclass(kw_only=True)
class Copies:
    state: State
    tracker: Tracker
    collector: Collector
    timers: Timers
    disk: Disk
    settings: LiveSettings
    clock: Callable[[], float]
    _next_sweep: float = -math.inf

    def __post_init__(self) -> None:
        self._view = self.state.view

    def refusal(self, target: Target, *, size: int, seconds: float | None) -> str | None:
        """Return why the client should write no copy, or None after creating the folder for it."""
        if target.refusal:
            return target.refusal[1]
        if target.plan and target.plan.defect:
            return target.plan.defect
        reason = benefit.refuse_copy(
            size,
            seconds,
            min_saving=self.settings.current.build.min_saving,
            cap=self.collector.cap() + self._evictable_bytes(),
            spare=self.collector.spare(),
        )
        if not reason:
            self.disk.create_copies_folder()
        return reason

    def deleted(self, size: int) -> dict[str, str]:
        """Return the paths, by name, of the copies of this size that were invalid or evicted."""
        evicted = (
            demand.path
            for demand in self._view.index.demands
            if any(one.is_evicted for one in demand.wants.values())
        )
        paths = (*self._view.memory.invalid_copies, *evicted)
        by_name = {self.disk.paths.copy_name(path): path for path in paths}
        return {name: path for name, path in by_name.items() if name.startswith(f"{size}-")}

    def readmit(self, path: str, target: Target, *, is_explicit: bool) -> str | None:
        """Return why a deleted copy should not be written again, or None if it may be.

        An evicted copy returns under the same rule as the evicted artifact of a file.
        """
        if path in self._view.memory.invalid_copies:
            return INVALID
        subscription = self._view.subscriptions(path).get(target.ask.id)
        if subscription and subscription.keys and subscription.is_evicted and not is_explicit:
            self.state.count_request(subscription.keys)
            if not self.collector.may_return(path, subscription.keys):
                return policy.EVICTED.text
        self.state.copy_readmitted(path)
        return None

    def tick(self) -> None:
        if self.clock() >= self._next_sweep:
            self._next_sweep = self.clock() + SWEEP_SECONDS
            self.sweep()

    def sweep(self) -> None:
        if self._view.index.is_unread:
            return  # every copy would look unclaimed
        max_size = self.settings.current.store.max_size
        for path, written in self.disk.copies().items():
            if (model := self.tracker.current(path)) and model.problem:
                self.state.copy_was_invalid(path)
            elif benefit.keeps_copy(
                self._view.subscriptions(path).values(),
                has_artifact=self._has_artifact(path),
                fits=benefit.copy_fits(self.tracker.size(path) or 0, cap=max_size),
                written=written,
                now=self._view.now(),
            ):
                continue
            self.disk.delete_copy(path)
            self.timers.add(path)

    def _has_artifact(self, path: str) -> bool:
        return any(self._view.artifact(one.keys) for one in self._view.subscriptions(path).values())

    def _evictable_bytes(self) -> int:
        """The size of the copies that would go with their artifacts if gc needed the space."""
        built = filter(self._has_artifact, self.disk.copies())
        return sum(self.tracker.size(path) or 0 for path in built)
