"""Reads the index from SQLite.

Unlike the writer, it uses the standard library's sqlite3. Importing SQLAlchemy takes longer than
all the rest of `ortcache status`, or of a daemon's start, and an app may be waiting for that start.
"""

import json
import os
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ortcache.store.records import OLDER_REVISIONS, REVISION, TABLES, Event

# Everything in the index can be rebuilt, so nobody waits long for it.
BUSY_SECONDS = 1.0

# Python rarely returns memory to the system, so rows are decoded a few at a time.
_BATCH = 200

Row = TypeVar("Row", bound=msgspec.Struct)


class Damaged(Exception):
    """The index is corrupt."""


class Busy(Exception):
    """The index is locked, or the disk is full or failing. That may pass."""


class OtherRevision(Exception):
    """Another release wrote the index."""


def read_tables(file: Path) -> dict[str, list[Any]]:
    with _connection(file) as db:
        return {name: _rows(db, kind, name) if db else [] for name, kind in TABLES.items()}


def read_events(file: Path, model: str) -> list[Event]:
    with _connection(file) as db:
        query = "events WHERE path = ? ORDER BY id"
        return _rows(db, Event, query, os.fsencode(model)) if db else []


def classify(error: sqlite3.Error) -> Damaged | Busy:
    transient = ("BUSY", "LOCKED", "FULL", "IOERR", "CANTOPEN", "READONLY", "PROTOCOL")
    name = getattr(error, "sqlite_errorname", "").removeprefix("SQLITE_")
    return Busy(error) if name.startswith(transient) else Damaged(error)


@contextmanager
def _connection(file: Path) -> Iterator[sqlite3.Connection | None]:
    if not file.exists():
        yield None
        return
    # SQLite takes a network share's server only as part of the path.
    uri = file.as_uri() if len(file.drive) <= 2 else file.as_uri().replace("//", "////", 1)
    try:
        with closing(sqlite3.connect(f"{uri}?mode=rw", timeout=BUSY_SECONDS, uri=True)) as db:
            db.execute("BEGIN")
            if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                yield None
                return
            if _revision(db) not in (REVISION, *OLDER_REVISIONS):
                raise OtherRevision(file)
            yield db
    except sqlite3.Error as error:
        raise classify(error) from error
    except (ValueError, TypeError, msgspec.ValidationError) as error:
        raise Damaged(error) from error


def _revision(db: sqlite3.Connection) -> object:
    return (db.execute("SELECT version_num FROM alembic_version").fetchone() or (None,))[0]


def _rows(db: sqlite3.Connection, kind: type[Row], source: str, *values: object) -> list[Row]:
    """Decodes column by column, which is several times as fast as row by row."""
    stored = {row[1]: row[2] for row in db.execute(f"PRAGMA table_info({source.split()[0]})")}
    if not stored and _revision(db) != REVISION:
        return []
    types = {field.name: field.type for field in msgspec.structs.fields(kind)}
    cursor, found = db.execute(f"SELECT {', '.join(types)} FROM {source}", values), list[Row]()
    while rows := cursor.fetchmany(_BATCH):
        columns = zip(types, zip(*rows, strict=True), strict=True)
        found += map(kind, *(_decoded(stored[name], types[name], one) for name, one in columns))
    return found


def _decoded(stored_as: str, kind: Any, column: tuple[Any, ...]) -> Any:
    if stored_as == "BLOB":
        return [sys.intern(os.fsdecode(path)) for path in column]
    if stored_as == "JSON":
        together = f"[{','.join(column)}]"
        try:
            return msgspec.json.decode(together, type=list[kind])
        except (ValueError, msgspec.DecodeError):  # msgspec rejects lone surrogates
            return msgspec.convert(json.loads(together), list[kind])
    convert: Any = {"BOOLEAN": bool, "TEXT": sys.intern}.get(stored_as)
    return msgspec.convert(list(map(convert, column)) if convert else column, list[kind])
