"""Timing caches: providers' caches that hold no weights, such as TensorRT's kernel timings.

Each toolchain has one folder, which serves all models. A provider rewrites its files in place, so
each build and each lent folder works on a copy, whose files then replace the shared ones whole.
"""

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

from ortcache.store import artifacts, deferred_deletes
from ortcache.store.paths import write_atomically

UNUSED_SECONDS = 90 * 86400


def touch(shared: Path) -> None:
    """Mark the cache as used. Touching its parent too has the store's size measured again."""
    with contextlib.suppress(OSError):
        shared.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in (shared, shared.parent):
            os.utime(folder)


def copy_out(sources: Iterable[Path], pattern: str, private: Path) -> None:
    """Copy the matching files of the first of these folders that has any."""
    private.mkdir(exist_ok=True)
    with contextlib.suppress(OSError):
        files = next(filter(None, (list(source.glob(pattern)) for source in sources)), [])
        artifacts.stage(private, {file.name: str(file) for file in files if file.is_file()})


def store_grown_files(private: Path, shared: Path) -> None:
    """Store the files that grew. A smaller one was cut short, or lacks what another build added."""
    with contextlib.suppress(OSError):
        for file in private.iterdir():
            old = shared / file.name
            if file.stat().st_size > (old.stat().st_size if old.exists() else 0):
                touch(shared)
                write_atomically(old, file.read_bytes())


def drop(root: Path, unused_for: float = UNUSED_SECONDS) -> None:
    """Delete the caches that have not been used for so many seconds."""
    with contextlib.suppress(OSError):
        before = time.time() - unused_for
        for one in [one for one in root.iterdir() if one.stat().st_mtime <= before]:
            deferred_deletes.try_to_delete(one)
