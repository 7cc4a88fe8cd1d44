"""Creates, migrates and writes the index in SQLite. Only the daemon does this."""

import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from sqlalchemy import Connection, NullPool, bindparam, create_engine, select
from sqlalchemy.exc import DBAPIError

from ortcache._common.protocol import OrtcacheError
from ortcache.store import checksums, reader, schema
from ortcache.store.records import OLDER_REVISIONS, REVISION, Event, Model

EVENTS_PER_MODEL = 20
# Keeps the daemon's memory flat when thousands of rows change at once.
_BATCH = 200

_events = schema.events
_of_model = _events.c.path == bindparam("model")
_newest = select(_events.c.id).where(_of_model).order_by(_events.c.id.desc())
_TRIM = _events.delete().where(_of_model, _events.c.id.not_in(_newest.limit(EVENTS_PER_MODEL)))


class Writer:
    def __init__(self, file: Path) -> None:
        def connect() -> sqlite3.Connection:
            db = sqlite3.connect(file, timeout=reader.BUSY_SECONDS, isolation_level=None)
            try:
                db.execute("PRAGMA journal_mode = WAL")
                db.execute("PRAGMA synchronous = NORMAL")
            except sqlite3.Error:
                db.close()  # or Windows would not let us delete a damaged one
                raise
            return db

        # No pooled connection, since it would go on writing to an index that was deleted.
        self._engine = create_engine("sqlite://", creator=connect, poolclass=NullPool)
        self._file = file

    @contextmanager
    def _transaction(self) -> Iterator[Connection]:
        try:
            with self._engine.begin() as db:
                db.exec_driver_sql("BEGIN IMMEDIATE")
                yield db
        except DBAPIError as error:
            assert isinstance(error.orig, sqlite3.Error)
            raise reader.classify(error.orig) from error

    def migrate(self) -> None:
        from alembic import command
        from alembic.config import Config
        from alembic.util import CommandError

        config = Config()
        location = str(Path(__file__).with_name("migrations"))
        config.set_main_option("script_location", location.replace("%", "%%"))
        with self._transaction() as db:
            config.attributes["connection"] = db
            try:
                command.upgrade(config, "head")
            except CommandError as error:
                raise OrtcacheError(
                    f"{self._file} was written by a newer release of ortcache",
                    "upgrade ortcache, or set ORTCACHE_DIR to another folder",
                ) from error

    def create(self) -> bool:
        """Create the tables of a new index, or migrate an old one. Return whether it was new."""
        with self._transaction() as db:
            if not db.exec_driver_sql("SELECT 1 FROM sqlite_master").first():
                # The same as running every migration, without Alembic's time and memory.
                schema.metadata.create_all(db)
                db.exec_driver_sql(
                    "CREATE TABLE alembic_version (version_num VARCHAR(32) PRIMARY KEY)"
                )
                db.exec_driver_sql("INSERT INTO alembic_version VALUES (?)", (REVISION,))
                return True
            revision = db.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()
        if revision in OLDER_REVISIONS:
            self.migrate()
        return False

    def write(
        self, changes: Mapping[str, Mapping[str, msgspec.Struct | None]], events: Sequence[Event]
    ) -> None:
        """Apply the changes in one transaction. None deletes a row, and a model's history too."""
        with self._transaction() as db:
            if events:
                db.execute(_events.insert(), [_values(event) for event in events])
                db.execute(_TRIM, [{"model": os.fsencode(p)} for p in {e.path for e in events}])
            for name, rows in changes.items():
                table = schema.metadata.tables[name]
                key = table.columns[0]
                present = [row for row in rows.values() if row is not None]
                for start in range(0, len(present), _BATCH):
                    batch = [_values(row) for row in present[start : start + _BATCH]]
                    db.execute(table.insert().prefix_with("OR REPLACE"), batch)
                encode = os.fsencode if key.name == "path" else str
                if gone := [{"model": encode(k)} for k, row in rows.items() if row is None]:
                    db.execute(table.delete().where(key == bindparam("model")), gone)
                    if name == "models":
                        db.execute(_events.delete().where(_of_model), gone)


def _values(row: msgspec.Struct) -> dict[str, Any]:
    values: dict[str, Any] = msgspec.to_builtins(row)
    if isinstance(row, Model):
        values["traits"] = checksums.traits_to_store(row)
    if "path" in values:
        values["path"] = os.fsencode(values["path"])
    return values
