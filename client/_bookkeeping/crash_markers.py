"""Leaving a marker while an artifact is loaded and first run, in case that ends the process.

The daemon takes a marker whose process is gone for a crash on that artifact, and quarantines it.
The marker is on disk, so that it also outlasts a container that takes the daemon along. It is an
empty folder, since making one takes no descriptor.
"""

from __future__ import annotations

import _thread
import atexit
import itertools
from os import mkdir, rmdir

from ortcache import _host
from ortcache._bookkeeping import holds
from ortcache._common.embedding import reraise_app_exception

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_numbers = itertools.count()
_present: set[str] = set()
# Other threads run on while the interpreter exits. With this lock, each marker that they make is
# either in ``_present`` when that is emptied, or is not made at all.
_creating = _thread.RLock()
_is_exiting = False


class CrashMarker:
    """Makes the markers for one session."""

    def __init__(
        self, *, key: str, folder: str, holds_file: str, introduce: Callable[[], None]
    ) -> None:
        """``introduce`` tells the daemon of a forked child, so that it can learn how that ends."""
        self._key, self._folder, self._holds_file = key, folder, holds_file
        self._introduce, self._token = introduce, holds.token()

    def create(self) -> str | None:
        """Return the name to give to ``remove``, or None if no marker could be made."""
        try:
            # Without the lock on our token, the daemon would take us for dead.
            if holds.join(self._holds_file) is None:
                return None
            if self._token != holds.token():
                self._introduce()
            name = f"{self._folder}/{self._key}.{holds.token()}.{next(_numbers)}"
            with _creating:
                if _is_exiting:
                    return None
                mkdir(name)
                _present.add(name)
        except Exception as error:
            reraise_app_exception(error)
            return None
        return name


def parse(name: str) -> tuple[str, int] | None:
    """The artifact's key and the process's token in a marker's name, if it is one."""
    key, _, token = name.rpartition(".")[0].partition(".")
    return (key, int(token)) if token.isdecimal() else None


def remove(name: str | None) -> None:
    try:
        if name:
            rmdir(name)
    except Exception as error:
        reraise_app_exception(error)
    finally:
        # Only now, since an exit in another thread must still find it until it is gone.
        _present.discard(name)
        close_holds_if_scarce()


def close_holds_if_scarce() -> None:
    """Not while there is a marker, which without our lock would stand for a crash."""
    if not _present:
        holds.close_if_scarce()


def _remove_all() -> None:
    """ORT aborts a run that is still under way as the interpreter ends, on any model."""
    global _is_exiting
    with _creating:
        _is_exiting = True
    for name in list(_present):
        remove(name)


def _after_fork() -> None:
    global _creating
    _creating = _thread.RLock()
    _present.clear()


atexit.register(_remove_all)
_host.after_fork(_after_fork)
