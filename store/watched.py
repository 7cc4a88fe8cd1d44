"""The folders given to `ortcache watch`, each with the configurations to build for.

The list cannot be rebuilt from anything else, so it is stored twice.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

import msgspec

from ortcache.store.paths import StorePaths, write_atomically

Watched = dict[str, list[dict[str, Any]]]


class _Ask(msgspec.Struct):
    """The fields of a configuration that are read before it is planned, and so must be valid."""

    providers: list[dict[str, Any]] = []
    options: dict[str, str] = {}
    recipe: str | None = None
    include: list[str] = []
    exclude: list[str] = []


def read(store: StorePaths) -> Watched:
    found = _read(store.watched)
    return (_read(store.spare_watched) or {}) if found is None else found


def write(store: StorePaths, watched: Watched) -> None:
    for file in (store.watched, store.spare_watched):
        write_atomically(file, json.dumps(watched, indent=1).encode())


def repair(store: StorePaths) -> list[str]:
    """Repair both copies, and return what was wrong. A damaged list is saved under another name."""
    found, spare = _read(store.watched), _read(store.spare_watched)
    trouble = "was missing" if found is None and spare else None
    with contextlib.suppress(OSError):
        if found is None and store.watched.exists():
            trouble = f"was damaged, is kept as {store.watched.with_suffix('.damaged')},"
            store.watched.replace(store.watched.with_suffix(".damaged"))
        if found != spare:
            write(store, read(store))
    outcome = "was restored from its copy" if spare else "is empty now; run `ortcache watch` again"
    return [f"the list of watched folders {trouble} and {outcome}"] if trouble else []


def _read(file: Path) -> Watched | None:
    """None if it is missing or damaged."""
    try:
        found: Watched = json.loads(file.read_bytes())
        msgspec.convert(found, dict[str, list[_Ask]])
    except (OSError, ValueError, RecursionError, msgspec.ValidationError):
        return None
    return found
