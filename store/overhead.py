"""Measures the store's overhead: everything in it except the artifacts and the running builds.

The overhead counts against ``store.max_size``. A subfolder is measured again only after it changed.
"""

import contextlib
import os
import time

from ortcache import host
from ortcache._common.signature import signature
from ortcache.store.paths import StorePaths

# A folder that keeps changing is measured again with at most this share of a core.
SHARE = 0.01


class Overhead:
    def __init__(self, store: StorePaths) -> None:
        self._root, self._outlines = store.root, str(store.outlines)
        self._skipped = {folder.name for folder in (store.artifacts, store.tensors, store.staging)}
        # By folder: its signature, its size, and the earliest time to measure it again.
        self._measured: dict[str, tuple[object, int, float]] = {}

    def measure(self) -> int:
        total = 0
        with contextlib.suppress(OSError):
            for entry in list(os.scandir(self._root)):
                total += _size(entry)
                if entry.is_dir(follow_symlinks=False) and entry.name not in self._skipped:
                    total += self._folder_size(entry.path)
        return total

    def drop_outlines(self, limit: int) -> None:
        """Delete the oldest outlines until at most this many bytes are left."""
        with contextlib.suppress(OSError):
            entries = sorted(os.scandir(self._outlines), key=lambda one: -one.stat().st_mtime)
            for entry in entries:
                limit -= _size(entry)
                if limit < 0:
                    os.unlink(entry.path)
        self._measured.pop(self._outlines, None)

    def _folder_size(self, path: str) -> int:
        seen, size, until = self._measured.get(path, (None, 0, 0.0))
        if (now := signature(path)) != seen and time.monotonic() >= until:
            before, size = time.thread_time(), _tree_size(path)
            cost = time.thread_time() - before
            self._measured[path] = (now, size, time.monotonic() + cost / SHARE)
        return size


def _tree_size(folder: str) -> int:
    try:
        entries = list(os.scandir(folder))
    except OSError:
        return 0
    return sum(
        _size(e) + (_tree_size(e.path) if e.is_dir(follow_symlinks=False) else 0) for e in entries
    )


def _size(entry: os.DirEntry[str]) -> int:
    """The size in whole blocks, as `du` counts, since most of these files are tiny."""
    try:
        return host.bytes_on_disk(entry.stat(follow_symlinks=False))
    except OSError:
        return 0
