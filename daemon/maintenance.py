"""What `rm`, `clear`, `pin` and `verify` do to the store, and bringing the index in line with it.

These run beside lookups, builds, gc and each other. They hold the collector's store lock while rows
and folders disagree, so that none takes another's removal for damage, or undoes it.
"""

import contextlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from ortcache._common.protocol import OrtcacheError
from ortcache.daemon.collector import Collector, removal_reply
from ortcache.daemon.ready_records import ReadyRecords
from ortcache.daemon.scheduler import Scheduler, SharedTask
from ortcache.daemon.state import State
from ortcache.daemon.timers import Timers
from ortcache.store.disk import Disk
from ortcache.store.eviction import Space
from ortcache.store.index import Index
from ortcache.store.paths import copy_name
from ortcache.store.records import Artifact


@dataclass(kw_only=True)
class Maintenance:
    state: State
    scheduler: Scheduler
    collector: Collector
    records: ReadyRecords
    timers: Timers
    index: Index
    disk: Disk

    def __post_init__(self) -> None:
        self._view, self._lock = self.state.view, self.collector.store_lock

    def start(self) -> None:
        try:
            self.state.pins_changed(self.disk.read_pins())
        except ValueError as error:
            self.state.store_repaired(str(error))
        self._check_store()

    def tick(self) -> None:
        self.read_index_if_unread()
        self.update_pins()

    def read_index_if_unread(self) -> None:
        """If the index was locked at the start, or the disk was full, try to read it now."""
        if not self.index.is_unread:
            return
        if (rows := self.index.read_or_repair()) is None:
            return
        with self._lock:
            if self.index.is_unread:  # unless another thread was quicker
                self.state.index_read(rows)
                self._check_store()
                self.timers.add_all(list(self.index.demands.rows))

    def require_index(self) -> None:
        """Without the stored subscriptions, `rm` cannot tell what other models need."""
        self.read_index_if_unread()
        if self.index.is_unread:
            hint = "try again later, or remove everything with `ortcache clear`"
            raise OrtcacheError(str(self.index.problem), hint)

    def _check_store(self) -> None:
        self.reconcile()
        # Without the index, there is no telling which models' files are left over.
        if not self.index.is_unread:
            self.disk.delete_leftovers(models=list(self._view.models.rows))
            self.records.adopt_stored()

    def reconcile(self) -> dict[str, int]:
        """Make the index agree with the disk. Adopted artifacts are checked at their first use."""
        with self._lock:
            with self.state.lock:
                open_loans, stored = self._view.memory.open_loans, list(self._view.artifacts)
                unborn = {
                    loan.key
                    for loan in stored
                    if loan.folder in open_loans and open_loans[loan.folder].is_being_created
                }
                busy = self.scheduler.busy_keys() | unborn
            found = self.disk.survey([one for one in stored if one.key not in unborn], busy)
            missing = self.scheduler.discard_damaged(found.missing, "its artifact was deleted")
            for artifact, replaces in found.adopted:
                self.state.published(artifact, replaces)
        for _, text in found.notes:
            self.state.store_repaired(text)
        return {"missing": len(missing), "adopted": len(found.adopted), "strays": found.strays}

    def verify(self) -> "Verification":
        self.disk.forget_recent_checks()
        return Verification(self.state, self.scheduler)

    def remove(self, paths: Collection[str]) -> dict[str, Any]:
        """Remove these models with what only they need, even if a session holds it."""
        with self._lock:
            reply = self._remove(paths, everything=False)
        if not self.index.flush():
            reply["warning"] = f"{self.index.problem}, so a later daemon may build these again"
        return reply

    def clear(self) -> dict[str, Any]:
        with self._lock:
            self.reconcile()
            self.disk.delete_timing_caches()
            reply = self._remove(self._view.known_paths(), everything=True)
            if self.index.is_unread:
                # A full disk keeps SQLite from reading too. Now there may be room, and the
                # subscriptions in the stored index must not bring the artifacts back.
                self.read_index_if_unread()
                paths = self._remove(self._view.known_paths(), everything=True)["paths"]
                reply["paths"] = sorted({*reply["paths"], *paths})
        if not self.index.flush():
            with contextlib.suppress(OSError):
                self.index.start_anew()
        return reply

    def _remove(self, paths: Collection[str], *, everything: bool) -> dict[str, Any]:
        before = Space(self._view.artifacts).bytes
        with self.state.lock:
            gone = self.state.models_removed(paths, everything=everything)
            self.scheduler.models_removed(paths)
        self.collector.delete_folders(gone)
        self.records.flush_revoked()
        self.disk.delete_outlines(path for path in paths if not self._view.subscriptions(path))
        copy_names = set(map(copy_name, paths))
        for copy in self.disk.copies():
            if everything or copy_name(copy) in copy_names:
                self.disk.delete_copy(copy)
        self.update_pins(removed=paths)
        freed = max(0, before - Space(self._view.artifacts).bytes)
        return removal_reply(gone, freed=freed, before=before) | {"paths": sorted(paths)}

    def update_pins(self, *, added: Iterable[str] = (), removed: Iterable[str] = ()) -> None:
        """Also runs at each tick, since a pinned model's keys change with its content."""
        with self._lock:
            before = self._view.memory.pins
            paths = {*before, *added}.difference(removed)
            if (pins := {path: self._view.needed_keys(path) for path in paths}) == before:
                return
            try:
                self.disk.write_pins(pins)
            except OSError as error:
                text = f"{self.disk.paths.pins} cannot be written: {error.strerror}"
                raise OrtcacheError(text) from error
            self.state.pins_changed(pins)


class Verification:
    """One run of `verify`, which compares all checksums, one artifact at a time. It never waits."""

    def __init__(self, state: State, scheduler: Scheduler) -> None:
        self._state, self._view, self._scheduler = state, state.view, scheduler
        self._keys = [artifact.key for artifact in self._view.artifacts if not artifact.is_loan]
        self._done = 0
        # The task that is awaited, its artifact, and whether this run started it.
        self._awaited: tuple[SharedTask, Artifact, bool] | None = None
        self.total = len(self._keys)
        self.damaged: set[str] = set()

    def advance(self) -> SharedTask | None:
        """Return the task to wait for before the next call, or None at the end."""
        if self._awaited:
            (task, artifact, is_own), self._awaited = self._awaited, None
            self.damaged |= task.damaged
            # Another caller's task may compare fewer checksums, so ours must still follow it. And
            # the error of a task whose artifact was removed beside it means nothing.
            if is_own and self._view.is_stored(artifact):
                if task.error:
                    raise task.error
                self._done += 1
        with self._state.lock:
            while self._done < self.total:
                key = self._keys[self._done]
                if stored := self._view.artifacts.get(key):
                    is_own = not self._scheduler.is_checking(stored)
                    task = self._scheduler.restamp(stored, None, key=key, urgent=True)
                    task.doing = f"checking artifact {self._done + 1:,} of {self.total:,}"
                    self._awaited = (task, stored, is_own)
                    return task
                self._done += 1
        return None
