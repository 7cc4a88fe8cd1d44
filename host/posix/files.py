"""File and path operations of the store and the workers.

Many are trivial here, and exist because Windows needs more.
"""

from __future__ import annotations

import os

from ortcache._host.posix import (
    optional,
    signature,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    _T = TypeVar("_T")

# The working directory of the daemon and its workers, so that they keep no folder or mount busy.
NOWHERE = "/"
# Where a Python environment has its interpreter and its packages.
ENVIRONMENT_PYTHONS = ("bin/python",)
SITE_PACKAGES = "lib/*/site-packages"
# Whether any user can make symbolic links, and ".." leads to the parent of a link's target.
HAS_LINKS = True
# Two changes within this time can get the same timestamp. The kernel's clock for files ticks at
# least every 10 ms.
TICK_SECONDS = 0.012
# Whether a file that is open or mapped may refuse to be written, renamed or deleted.
LOCKS_OPEN_FILES = False
# A smaller tensor gets no file of its own: opening the file would cost more than sharing saves.
WORTH_A_FILE_BYTES = 0


def is_untouched(path: str, seen: tuple[int, int, int, int, int]) -> bool:
    """Whether one of the store's files still has the signature ``seen``."""
    return signature(path) == seen


def bytes_on_disk(found: os.stat_result) -> int:
    return found.st_blocks * 512


def copy_contents(source: int, target: int) -> None:
    import shutil

    with open(source, "rb", closefd=False) as reader, open(target, "wb", closefd=False) as writer:
        shutil.copyfileobj(reader, writer, 1 << 20)


def retry_if_locked(call: Callable[..., _T], *arguments: Any) -> _T:
    """Make a call that opens, renames or deletes one of ortcache's files.

    On Windows the call is retried, because a virus scanner may hold the file for a moment.
    """
    return call(*arguments)


def make_read_only(path: str | os.PathLike[str]) -> None:
    os.chmod(path, 0o400)


def limit_files(limit: int) -> Callable[[], None]:
    """Limit the size of the files that this process writes. Return a function that undoes this."""
    return limit_resource("FSIZE", limit)


def limit_resource(name: str, limit: int) -> Callable[[], None]:
    """Set ``RLIMIT_<name>`` if it is unlimited, and return the function that lifts it again."""
    with optional():
        import resource

        which = getattr(resource, f"RLIMIT_{name}")
        soft, hard = resource.getrlimit(which)
        if soft == resource.RLIM_INFINITY:
            resource.setrlimit(which, (limit, hard))
            return lambda: resource.setrlimit(which, (soft, hard))
    return lambda: None


def as_typed(written: str) -> str:
    """Return a path argument as the user typed it, undoing any damage from the shell's quoting."""
    return written


def is_absolute(name: str) -> bool:
    return name.startswith("/")


def path_of_url(rest: str) -> str:
    """Return the path for the part of a URL that follows "file://"."""
    return rest


def allow_long_paths() -> None:
    """Lift Windows' limit on the length of paths. Call it only in ortcache's own processes."""


def make_private(folder: str) -> None:
    os.chmod(folder, 0o700)


def store_warnings(root: str) -> list[tuple[str, str]]:
    """Return the problems of this location for a store, each with its remedy."""
    return []
