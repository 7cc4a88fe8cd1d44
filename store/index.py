"""The index: tables in memory, whose changes are written to SQLite later.

A hit never waits for the database. That is safe because no row is believed without a stat, so a row
that was lost in a crash, or is out of date, costs time and never gives a wrong answer. For the same
reason, a corrupt or deleted index is simply written again from memory.
"""

import logging
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from msgspec import Struct

from ortcache.model.version import HASH_VERSION
from ortcache.store import checksums, reader
from ortcache.store.checksums import Check
from ortcache.store.records import (
    Artifact,
    Counter,
    Demand,
    Document,
    Event,
    Failure,
    Measurement,
    Model,
    Use,
)

if TYPE_CHECKING:
    from ortcache.store.writer import Writer

log = logging.getLogger(__name__)
Row = TypeVar("Row", bound=Struct)
# The stored rows, by the name of their table.
Rows = dict[str, list[Any]]

# While the index cannot be written, history beyond this is dropped, oldest first.
MAX_UNWRITTEN_EVENTS = 20_000


class Table(Generic[Row]):
    """Rows by key. Each method is atomic; reading and then writing needs the caller's lock."""

    def __init__(self) -> None:
        self.rows: dict[str, Row] = {}
        # The keys whose rows were changed or dropped since the last write.
        self.dirty: set[str] = set()
        self.get = self.rows.get

    def put(self, row: Row) -> None:
        key = _key(row)
        self.rows[key] = row
        self.dirty.add(key)

    def drop(self, key: str) -> None:
        if self.rows.pop(key, None) is not None:
            self.dirty.add(key)

    def __iter__(self) -> Iterator[Row]:
        return iter(list(self.rows.values()))

    def take_changes(self) -> dict[str, Row | None]:
        keys = [self.dirty.pop() for _ in range(len(self.dirty))]
        return {key: self.rows.get(key) for key in keys}


class Index:
    def __init__(self, file: Path) -> None:
        self.file = file
        self.models = Table[Model]()
        self.demands = Table[Demand]()
        self.asks = Table[Document]()
        self.plans = Table[Document]()
        self.probes = Table[Document]()
        self.artifacts = Table[Artifact]()
        self.uses = Table[Use]()
        self.measurements = Table[Measurement]()
        self.failures = Table[Failure]()
        self.counters = Table[Counter]()
        self._tables: dict[str, Table[Any]] = {
            name: table for name, table in vars(self).items() if isinstance(table, Table)
        }
        # Why the file cannot be read or written at present.
        self.problem: str | None = None
        # True while the file could not be read. Nothing is written to it until it has been.
        self.is_unread = False
        # What was wrong with the store and has been repaired, for `status` and `doctor`.
        self.repairs: list[str] = []
        self._events: list[Event] = []
        self._file_lock = threading.Lock()
        self._counter_lock = threading.Lock()
        self._writer: Writer | None = None

    # Reading

    def load(self) -> None:
        """Read the file without ever changing it, as commands do. Raises the reader's errors."""
        self.merge(reader.read_tables(self.file))

    def open(self) -> None:
        """Read the file as its owner, the daemon, which starts without it if it must."""
        if (rows := self.read_or_repair()) is None:
            self.is_unread = True
        else:
            self.merge(rows)

    def read_or_repair(self) -> Rows | None:
        """Migrate an old file and discard a damaged one. Return None if it cannot be read now."""
        with self._file_lock:
            try:
                try:
                    return self._read_or_migrate()
                except reader.Damaged as error:
                    self._discard_damaged(error)
                    return {}
            except (reader.Busy, OSError) as error:
                self._report(f"the index cannot be read: {error}")
                return None

    def merge(self, stored: Rows) -> None:
        """Add the stored rows. What was changed or dropped in memory is newer.

        Counters add up, and so do the subscriptions of a model.
        """
        for name, rows in stored.items():
            table = self._tables[name]
            while rows:  # emptying the list keeps the peak of memory low
                row = rows.pop()
                if (key := _key(row)) in table.dirty or key in table.rows:
                    if isinstance(row, Counter):
                        self.count(key, row.value)
                    elif isinstance(row, Demand) and (newer := self.demands.get(key)):
                        self.demands.put(Demand(key, row.wants | newer.wants))
                elif isinstance(row, Model):
                    self._merge_model(row)
                else:
                    table.rows[key] = row
        self.is_unread, self.problem = False, None

    def _merge_model(self, model: Model) -> None:
        check = checksums.check_and_strip(model)
        if check is Check.WRONG:
            self.repairs.append(f"the index's row for {model.path} was wrong")
            self.record(model.path, "mended", "its row in the index was wrong, so it is read again")
            self.models.put(Model.unread(model.path, files=(), problem="it is to be read again"))
        elif model.version != HASH_VERSION:
            self.models.dirty.add(model.path)  # so that the next write deletes it
        elif check is Check.ABSENT:
            self.models.put(model)
        else:
            self.models.rows[model.path] = model

    def _read_or_migrate(self) -> Rows:
        try:
            return reader.read_tables(self.file)
        except reader.OtherRevision:
            self._get_writer().migrate()
            return reader.read_tables(self.file)

    # Counters and history

    def count(self, name: str, amount: float = 1) -> None:
        with self._counter_lock:
            counter = self.counters.get(name) or Counter(name, 0)
            counter.value += amount
            self.counters.put(counter)

    def record(self, path: str, kind: str, text: str) -> None:
        """Add a line to the history that `explain` shows."""
        self._events.append(Event(path, time.time(), kind, text))
        del self._events[:-MAX_UNWRITTEN_EVENTS]

    def history(self, path: str) -> list[Event]:
        with self._file_lock:
            try:
                stored = reader.read_events(self.file, path)
            except (reader.Busy, reader.Damaged, reader.OtherRevision):
                stored = []
            return stored + [event for event in list(self._events) if event.path == path]

    # Writing

    def flush(self) -> bool:
        """Write what has changed. If that fails, return False and keep it for the next call."""
        with self._file_lock:
            if self.is_unread:
                return False
            if not self._needs_write():
                return True
            try:
                try:
                    self._write()
                except reader.Damaged as error:
                    self._discard_damaged(error)
                    self._write()
            except (reader.Busy, reader.Damaged, OSError) as error:
                self._report(f"the index cannot be written: {error}")
                return False
            self.problem = None
            return True

    def has_unsaved_rows(self, path: str) -> bool:
        """Whether this model's rows may be missing from the file, as during a write."""
        return path in self.models.dirty or path in self.demands.dirty or self._file_lock.locked()

    def start_anew(self) -> None:
        """Delete the file, so that none of its rows can return. The next write creates another."""
        with self._file_lock:
            self._delete_file()
            self.is_unread = False

    def _needs_write(self) -> bool:
        has_changes = self._events or any(table.dirty for table in self._tables.values())
        was_deleted = self.counters.rows and not self.file.exists()
        return bool(has_changes or was_deleted)

    def _write(self) -> None:
        writer = self._get_writer()
        if writer.create():
            for table in self._tables.values():
                table.dirty.update(list(table.rows))
        changes = {name: table.take_changes() for name, table in self._tables.items()}
        events = self._events[:]
        try:
            writer.write(changes, events)
        except BaseException:
            for name, rows in changes.items():
                self._tables[name].dirty.update(rows)
            raise
        del self._events[: len(events)]

    def _get_writer(self) -> "Writer":
        if self._writer is None:
            # Imported late, because SQLAlchemy would double the daemon's start-up time.
            from ortcache.store.writer import Writer

            self._writer = Writer(self.file)
        return self._writer

    def _discard_damaged(self, error: Exception) -> None:
        """If another program has the file open, as on Windows, this raises and is tried again."""
        self._delete_file()
        log.warning("the index is damaged (%s); starting a new one", error)
        self.repairs.append(f"the index was damaged ({error}), and was started anew")

    def _delete_file(self) -> None:
        for suffix in ("-wal", "-shm", ""):
            Path(f"{self.file}{suffix}").unlink(missing_ok=True)

    def _report(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("%s", problem)
        self.problem = problem


def _key(row: Struct) -> str:
    key: str = getattr(row, row.__struct_fields__[0])
    return key
