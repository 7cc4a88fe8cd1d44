"""Keeps the ready records, from which apps get hits while no daemon runs, in step with the state.

Events only note which records are due or revoked, so a hit never waits for a write. The files
follow at the next tick, or before the reply if a caller has waited for the build. A record that is
lost from the disk is noticed and written again. ``record_files.py`` has the format.
"""

import contextlib
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from ortcache.config.reading import LiveSettings
from ortcache.daemon import benefit
from ortcache.daemon.answers import Hit
from ortcache.daemon.record_files import RecordFiles
from ortcache.daemon.state import State
from ortcache.daemon.timers import Timers

# The interval at which the folder is checked for lost records.
AUDIT_SECONDS = 2.0


@dataclass(kw_only=True)
class ReadyRecords:
    state: State
    timers: Timers
    files: RecordFiles
    settings: LiveSettings
    clock: Callable[[], float]
    # Puts the writes and deletions in order. Nothing under it touches a user's file.
    _writing: threading.Lock = field(default_factory=threading.Lock)
    _next_audit: float = -math.inf

    def __post_init__(self) -> None:
        self._view, self._memory = self.state.view, self.state.view.memory

    def adopt_stored(self) -> None:
        """Once the index has been read, keep the records of its models and delete all others."""
        with self._writing:
            self.state.records_written(self.files.retain(list(self._view.models.rows)))

    def offer(self, ask_id: str, hit: Hit) -> None:
        """Make the entry due, if it deserves to be written."""
        if self._should_record(hit, ask_id):
            self.state.record_due(ask_id, hit)

    def tick(self) -> None:
        self.flush()
        if self.clock() >= self._next_audit:
            self._next_audit = self.clock() + AUDIT_SECONDS
            with self._writing:
                for path in self.files.find_lost(self._memory.recorded):
                    self.state.record_gone(path)
                    self.timers.add(path)

    def flush(self) -> None:
        self.flush_revoked()
        for path, ask_id in list(self._memory.records_due):
            self.flush_entry(path, ask_id)

    def flush_revoked(self) -> None:
        for path in list(self._memory.records_revoked):
            with self._writing:
                self._delete_if_revoked(path)

    def flush_entry(self, path: str, ask_id: str) -> bool:
        """Write this entry if it is due, and return whether that changed the file."""
        with self._writing:
            self._delete_if_revoked(path)
            hit = self.state.take_due_record(path, ask_id)
            if hit and self._should_record(hit, ask_id):
                # A full disk only costs the first app after a boot its hit.
                with contextlib.suppress(OSError):
                    has_changed = self.files.write(hit, self._view.use(hit.artifact).plain)
                    self.state.records_written([path])
                    return has_changed
        return False

    def _delete_if_revoked(self, path: str) -> None:
        if path in self._memory.records_revoked:
            self.state.record_gone(path)
            self.files.delete(path)

    def _should_record(self, hit: Hit, ask_id: str) -> bool:
        """The hit must still be what a lookup would be served."""
        view = self._view
        subscription = view.subscriptions(hit.model.path).get(ask_id)
        if not (subscription and hit.model.trusted):
            return False
        if view.artifact(subscription.keys) is not hit.artifact:
            return False
        if not view.is_hit(hit.model, subscription, hit.artifact):
            return False
        if benefit.is_withheld(view.measurement([hit.artifact.key])):
            return False
        return benefit.deserves_ready_record(
            hit.plan,
            subscription,
            saving=view.use(hit.artifact).saving,
            min_saving=self.settings.current.build.min_saving,
        )
