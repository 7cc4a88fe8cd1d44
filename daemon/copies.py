"""Decides which models that apps pass as bytes get a copy in the store, and deletes old copies.

The client writes the copy, and then looks it up like any other file. Copies are identified by
name here, since apps may spell the path of the store in different ways.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ortcache.compiler.targets import Target
from ortcache.config.reading import LiveSettings
from ortcache.daemon import benefit, policy
from ortcache.daemon.builds import BuildQueue
from ortcache.daemon.collector import Collector
from ortcache.daemon.state import State
from ortcache.daemon.timers import Timers
from ortcache.daemon.tracker import Tracker
from ortcache.store.disk import Disk
from ortcache.store.paths import copy_name
from ortcache.store.records import Subscription

SWEEP_SECONDS = 5.0
INVALID = "its bytes are not a complete model; they may refer to external data"


@dataclass(kw_only=True)
class Copies:
    state: State
    tracker: Tracker
    builds: BuildQueue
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

    def deleted(self, size: int) -> list[str]:
        """Return the names of the copies of this size that were invalid, evicted or declined."""
        names = set(self._view.memory.invalid_copies)
        for name, paths in self._paths_by_name().items():
            subscriptions = self._subscriptions(paths)
            if any(one.is_evicted or self._view.declined(one) for one in subscriptions):
                names.add(name)
        return sorted(name for name in names if name.startswith(f"{size}-"))

    def readmit(self, name: str, target: Target, *, size: int, is_explicit: bool) -> str | None:
        """Return why a deleted copy should not be written again, or None if it may be.

        An evicted copy returns under the same rule as the evicted artifact of a file.
        """
        if name in self._view.memory.invalid_copies:
            return INVALID
        for path in self._paths_by_name()[name]:
            subscription = self._view.subscriptions(path).get(target.ask.id)
            if subscription and not is_explicit and (declined := self._view.declined(subscription)):
                return benefit.reason(declined)
            if subscription and subscription.keys and subscription.is_evicted and not is_explicit:
                self.state.count_request(subscription.keys)
                if not self.collector.may_return(path, subscription.keys, copy_size=size):
                    return policy.EVICTED.text
            self.state.copy_readmitted(path)
        return None

    def tick(self) -> None:
        if self.clock() >= self._next_sweep:
            self._next_sweep = self.clock() + SWEEP_SECONDS
            self.sweep()

    def sweep(self) -> None:
        # Without the index, every copy would look unclaimed.
        if self._view.index.is_unread or not (copies := self.disk.copies()):
            return
        max_size, paths_by_name = self.settings.current.store.max_size, self._paths_by_name()
        for copy, written in copies.items():
            paths = {copy, *paths_by_name[copy_name(copy)]}
            # In this order, since a build leaves the queue only once its artifact is stored.
            is_being_built, has_artifact = self._is_being_built(paths), self._has_artifact(paths)
            if any(model and model.problem for model in map(self.tracker.current, paths)):
                self.state.copy_was_invalid(copy_name(copy))
            elif benefit.keeps_copy(
                [one for one in self._subscriptions(paths) if not self._view.declined(one)],
                has_artifact=has_artifact,
                is_being_built=is_being_built,
                fits=benefit.copy_fits(self.tracker.size(copy) or 0, cap=max_size),
                written=written,
                now=self._view.now(),
            ):
                continue
            self.disk.delete_copy(copy)
            self.timers.add_all(paths)

    def _paths_by_name(self) -> defaultdict[str, list[str]]:
        """The paths under which apps have requested each copy."""
        found = defaultdict(list)
        for path in list(self._view.index.demands.rows):
            if name := copy_name(path):
                found[name].append(path)
        return found

    def _subscriptions(self, paths: Iterable[str]) -> list[Subscription]:
        return [one for path in paths for one in self._view.subscriptions(path).values()]

    def _is_being_built(self, paths: Iterable[str]) -> bool:
        with self.state.lock:
            return any(map(self.builds.of_model, paths))

    def _has_artifact(self, paths: Iterable[str]) -> bool:
        return any(self._view.artifact(one.keys) for one in self._subscriptions(paths))

    def _evictable_bytes(self) -> int:
        """The size of the copies that would go with their artifacts if gc needed the space."""
        paths_by_name = self._paths_by_name()
        built = (
            one for one in self.disk.copies() if self._has_artifact(paths_by_name[copy_name(one)])
        )
        return sum(self.tracker.size(copy) or 0 for copy in built)
