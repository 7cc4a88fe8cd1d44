"""Deferred deletes, for files that may be in use.

Windows refuses to delete a file that a session has mapped. Such paths are remembered, and the
daemon tries them again every few seconds.
"""

import contextlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from ortcache import host

_deferred: set[Path] = set()


def try_to_delete(path: Path) -> bool:
    """Delete a file or a folder, and return whether it is gone."""
    with contextlib.suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
            return not path.exists()
        path.unlink(missing_ok=True)
        return True
    return False


def free_name(path: Path) -> bool:
    """Delete a file so that its name can be reused at once, and return whether that worked.

    On Windows a deleted file keeps its name while it is open, so it is renamed first.
    """
    if not host.LOCKS_OPEN_FILES:
        return try_to_delete(path)
    try:
        discard([path.rename(path.with_name(f".{os.urandom(8).hex()}"))])
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


def discard(paths: Iterable[Path]) -> None:
    """Delete now or later. The names must never be reused, or a retry could hit a new file."""
    _deferred.update([path for path in list(paths) if not try_to_delete(path)])


def retry() -> None:
    _deferred.difference_update([path for path in list(_deferred) if try_to_delete(path)])
