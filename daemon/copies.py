"""Decides which models that apps pass as bytes get a copy in the store, and deletes old copies.

The client writes the copy, and then looks it up like any other file.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ortcache.compiler.targets import Target
from ortcache.config.reading import LiveSettings
from ortcache.daemon import benefit
from ortcache.daemon.collector import Collector
from ortcache.daemon.state import State
from ortcache.daemon.timers import Timers
from ortcache.daemon.tracker import Tracker
from ortcache.store.disk import Disk

SWEEP_SECONDS = 5.0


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
            cap=self.collector.cap(),
            spare=self.collector.spare(),
        )
        if not reason:
            self.disk.create_copies_folder()
        return reason

    def tick(self) -> None:
        if self.clock() >= self._next_sweep:
            self._next_sweep = self.clock() + SWEEP_SECONDS
            self.sweep()

    def sweep(self) -> None:
        for path, written in self.disk.copies().items():
            subscriptions = self._view.subscriptions(path).values()
            has_artifact = any(self._view.artifact(one.keys) for one in subscriptions)
            if (model := self.tracker.current(path)) and model.problem:
                self.state.copy_was_invalid(path)
            elif benefit.keeps_copy(
                subscriptions, has_artifact=has_artifact, written=written, now=self._view.now()
            ):
                continue
            self.disk.delete_copy(path)
            self.timers.add(path)
