"""Unbuilt requests: the configurations in which apps loaded models that the index does not know.

A model has no row if it was too quick to be worth building, or if a bundle served it. `export` must
cover it anyway, so `run --wait` leaves a small file here for each such request. A model that was
passed as bytes has no path, and is noted by its size.
"""

import contextlib
import json
import os
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from ortcache import host
from ortcache._common import paths
from ortcache._common.signature import SIZE
from ortcache.store.paths import StorePaths, write_atomically

MAX_NOTES = 256


def note(store: StorePaths, asked: list[tuple[str | int | None, dict[str, Any]]]) -> None:
    """Each request comes with its model's path or size."""
    with contextlib.suppress(OSError):
        models = ((_name_of(model), ask) for model, ask in asked)
        for name, ask in [one for one in models if one[0]][-MAX_NOTES:]:
            store.unbuilt_requests.mkdir(exist_ok=True)
            text = json.dumps([name, ask], sort_keys=True)
            write_atomically(
                store.unbuilt_requests / paths.name_for(text), text.encode(), durable=False
            )
        newest_first = sorted(
            store.unbuilt_requests.iterdir(), key=lambda file: -file.stat().st_mtime
        )
        for file in newest_first[MAX_NOTES:]:
            file.unlink()


def asks(store: StorePaths, path: str, since: float) -> list[dict[str, Any]]:
    names = (host.real_path(path), (seen := host.signature(path)) and _name_of(seen[SIZE]))
    return [ask for _, model, ask in _notes(store, since) if model in names]


def forget(store: StorePaths, paths: Container[str] | None) -> None:
    """Delete the notes for these real paths, or all notes."""
    for file, path, _ in _notes(store, 0):
        if paths is None or path in paths:
            file.unlink(missing_ok=True)


def _name_of(model: str | int | None) -> str | None:
    if isinstance(model, int):
        return f"{model} bytes"
    return host.real_path(model) if model and os.path.isfile(model) else None


def _notes(store: StorePaths, since: float) -> Iterator[tuple[Path, str, dict[str, Any]]]:
    for file in sorted(store.unbuilt_requests.glob("*")):
        with contextlib.suppress(OSError, ValueError, TypeError):
            path, ask = json.loads(file.read_bytes())
            if file.stat().st_mtime >= since:
                yield file, path, dict(ask)
