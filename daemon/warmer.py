"""Bringing a model's artifacts up to date before anybody asks.

A path that may have changed is noticed, left alone until it has been quiet for a moment, and then
looked at. Noticing too much is harmless: an unchanged file costs one stat.
"""

import heapq
import logging
import threading
import time
from dataclasses import dataclass

from ortcache.daemon.catalog import Catalog
from ortcache.daemon.demands import Demands
from ortcache.daemon.planner import REFUSAL_SECONDS, Planned, Planner
from ortcache.daemon.resources import Resources
from ortcache.daemon.scheduler import Priority, Scheduler
from ortcache.daemon.shelf import Shelf
from ortcache.daemon.watchlist import WatchList
from ortcache.store.records import Model, Want
from ortcache.store.signature import COARSE_TICK_SECONDS, signature, unchanged
from ortcache.workers.process import WorkerError

log = logging.getLogger(__name__)

# Lets an exporter finish the model and its data file; open writers are detected in any case.
SETTLE_SECONDS = 0.1
# A file that stays open for writing is looked at less and less often, down to this.
MAX_RECHECK_SECONDS = 600.0
# Polling what apps asked for takes at most this share of a core, however much that is.
POLL_SHARE = 0.0003
EXPIRE_SECONDS = 600.0
# A failure that may pass is tried again unasked this much later than it would be on request.
RETRY_SECONDS = 300.0


@dataclass
class Warmer:
    resources: Resources
    catalog: Catalog
    planner: Planner
    demands: Demands
    shelf: Shelf
    scheduler: Scheduler
    watchlist: WatchList

    def __post_init__(self) -> None:
        self._due: dict[str, float] = {}
        self._heap: list[tuple[float, str]] = []
        self._wakeup = threading.Condition()
        self._current: str | None = None
        self._rechecks: dict[str, float] = {}
        self._poll_at = self._expire_at = 0.0

    def notice(self, path: str, delay: float = 0.0) -> None:
        due = time.monotonic() + delay
        with self._wakeup:
            # A later time needs no entry of its own: the earlier one is put back when it comes up.
            if due < self._due.get(path, due + 1):
                heapq.heappush(self._heap, (due, path))
                self._wakeup.notify()
            self._due[path] = due

    def notice_all(self, paths: list[str]) -> None:
        for path in paths:
            self.notice(path)

    def unread(self) -> set[str]:
        """The files that are waiting their turn, and about which the index is out of date."""
        waiting = filter(None, [*list(self._due), self._current])
        known = self.resources.index.models.get
        return {
            path
            for path in waiting
            if not ((model := known(path)) and unchanged(model.files)) and signature(path)
        }

    def is_warm(self, path: str, wanted: list[Planned]) -> bool:
        """Whether a scan can pass over this file."""
        model = self.catalog.current(path)
        return model is not None and not any(
            self._needs_work(model, self.demands.note(model, planned, asked=False, watched=True))
            for planned in wanted
        )

    def tick(self) -> None:
        """Poll the files that apps asked for, wherever they are, and let old demand expire."""
        now, index = time.monotonic(), self.resources.index
        if now < self._poll_at:
            return
        before = time.thread_time()
        expiring = now >= self._expire_at
        for demand in index.demands:
            path = demand.path
            if path not in self._due and any(want.asked for want in demand.wants.values()):
                model = index.models.get(path)
                if expiring or (not unchanged(model.files) if model else signature(path)):
                    self.notice(path, SETTLE_SECONDS)
        self._poll_at = now + (time.thread_time() - before) / POLL_SHARE
        if expiring:
            self._expire_at = now + min(EXPIRE_SECONDS, self.resources.settings.build.remember)
            self.demands.sweep()

    def run(self) -> None:
        while True:
            path = self._next()
            try:
                self._warm(path)
            except (WorkerError, OSError) as error:
                log.warning("%s: %s", path, error)
            except Exception:
                log.exception("while looking at %s", path)

    def _next(self) -> str:
        with self._wakeup:
            self._current = None
            while True:
                wait = self._heap[0][0] - time.monotonic() if self._heap else None
                if wait is None or wait > 0:
                    self._wakeup.wait(wait)
                    continue
                at, path = heapq.heappop(self._heap)
                due = self._due.get(path)
                if due == at:
                    self._current = path
                    del self._due[path]
                    return path
                if due is not None and due > at:
                    heapq.heappush(self._heap, (due, path))

    def _warm(self, path: str) -> None:
        exists = signature(path) is not None
        bodies = self.watchlist.asks_for(path, self.resources.settings) if exists else []
        watching = {planned.ask.id: planned for planned in map(self.planner.get, bodies)}
        if not (self.demands.prune(path, watching) or watching) or not exists:
            self._rechecks.pop(path, None)
            self.catalog.forget(path)
            return
        model = self.catalog.current(path) or self.catalog.read(path, urgent=False).result()
        if model.trusted:
            self._rechecks.pop(path, None)
        elif path not in self._due:
            delay = self._rechecks.get(path, COARSE_TICK_SECONDS)
            self._rechecks[path] = min(2 * delay, MAX_RECHECK_SECONDS)
            self.notice(path, delay)
        asked = map(self.resources.index.asks.get, self.demands.wants(path).keys() - watching)
        for planned in [*watching.values(), *(self.planner.get(ask.body) for ask in asked if ask)]:
            old = self.demands.wants(path).get(planned.ask.id, Want())
            if not planned.runtime and old.keys and time.time() - old.asked < REFUSAL_SECONDS:
                # An app has just used this interpreter, so the probe met it in mid-upgrade.
                self.notice(path, REFUSAL_SECONDS)
                continue
            want = self.demands.note(
                model, planned, asked=False, watched=planned.ask.id in watching
            )
            if planned.plan and model.trusted and self._needs_work(model, want):
                if (artifact := self.shelf.find(want.keys)) and artifact.is_checked:
                    self.shelf.prepare(artifact, model, urgent=False).result()
                    self.notice(path)  # it may have been damaged, or busy with other metadata
                else:
                    self.scheduler.submit(planned.plan, model, want.cause, Priority.BACKGROUND)

    def _needs_work(self, model: Model, want: Want) -> bool:
        if not want.keys:
            return False
        if (artifact := self.shelf.find(want.keys)) and artifact.is_checked:
            return not artifact.serves(model.metadata)
        with self.shelf.lock:  # gc removes an artifact first, and marks its wants after
            wants = self.demands.wants(model.path).values()
        evicted = any(other.evicted for other in wants if other.keys == want.keys)
        failure = self.resources.index.failures.get(want.keys[0])
        if evicted or (
            failure and failure.stands(time.time() - RETRY_SECONDS, self.resources.limits())
        ):
            return False
        return not self.scheduler.is_busy_with(want.keys[0], model.path)
