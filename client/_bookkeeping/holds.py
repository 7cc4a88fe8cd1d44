"""Telling the daemon which artifacts this process uses, and whether it has crashed on one.

A hold keeps gc away from an artifact. It is a shared lock on one byte of the store's holds file, so
any number of models take one descriptor, and all holds end with the process. The process also locks
a byte of its own there, its token, by which the daemon tells whether it still runs.

A session survives the loss of its hold, as when the app closes that descriptor, since it keeps its
mappings. The next use takes all the locks again.

A crash marker exists while an artifact is loaded and first run. The daemon takes a marker whose
token is no longer locked for a crash on that artifact, and quarantines it. The marker is on disk,
so that it also outlasts a container that takes the daemon along. It is an empty folder, since
making one takes no descriptor.
"""

from __future__ import annotations

import _thread
import atexit
import itertools
import os
from _weakref import ref  # the same class as weakref.ref, with nothing more to import
from os import mkdir, rmdir

from ortcache import _host
from ortcache._common.embedding import Descriptor, reraise_app_exception

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

    # The holds file, and the folder to hold.
    Hold = tuple[str, str]

# The bytes below this stand for artifacts, and those above it for processes.
FIRST_TOKEN = 1 << 32

_files: dict[str, Descriptor] = {}
# By the id of a weak reference to each owner: that reference, the holds file and the byte.
_held: dict[int, tuple[Any, str, int]] = {}
_token = 0
_markers: set[str] = set()
_marker_numbers = itertools.count()
_is_exiting = False
# Guards the opening of files and the making of markers.
_lock = _thread.RLock()


def byte_of(folder: str) -> int:
    """The byte that stands for a folder: the eight random hexadecimal digits that end its name."""
    try:
        return int(folder[-8:], 16) % FIRST_TOKEN
    except ValueError:
        return 0


def token() -> int:
    """The byte that stands for this process."""
    global _token
    with _lock:
        _token = _token or FIRST_TOKEN + int.from_bytes(os.urandom(6), "big")
        return _token


def join(file: str) -> int | None:
    """Take this process's locks in a holds file, if need be. Return its descriptor, or None."""
    with _lock:
        try:
            opened = _files.get(file)
            if opened and opened.is_ours() and opened.is_at(file):
                return opened.fd
            if opened:
                _files.pop(file).close()
            opened = Descriptor(_host.open_file(file, os.O_RDONLY | os.O_CREAT))
            held = {byte for _, of, byte in list(_held.values()) if of == file}
            if not all(_host.lock_byte(opened.fd, byte) for byte in (token(), *held)):
                opened.close()
                return None
            _files[file] = opened
        except OSError as error:
            reraise_app_exception(error)
            return None
        return opened.fd


def is_alive(file: str, other_token: int) -> bool:
    """Whether the process with this token still runs."""
    fd = join(file)
    return other_token == token() or (fd is not None and _host.is_byte_locked(fd, other_token))


def hold(wanted: Iterable[Hold], owner: object) -> bool:
    """Hold these folders for as long as ``owner`` lives. Return whether all locks were taken."""
    is_locked = True
    for file, folder in wanted:
        reference = ref(owner, _release)
        _held[id(reference)] = (reference, file, byte_of(folder))
        fd = join(file)
        is_locked &= fd is not None and _host.lock_byte(fd, byte_of(folder))
    return is_locked


def close_if_scarce() -> None:
    """Give the descriptors back to an app that has few."""
    with _lock:
        if _markers:
            return  # without our token's lock, they would stand for crashes
        for file in [file for file, opened in _files.items() if not opened.is_spare()]:
            _files.pop(file).close()


class CrashMarker:
    """Makes the markers for one session."""

    def __init__(
        self, *, key: str, folder: str, holds_file: str, introduce: Callable[[], None]
    ) -> None:
        """``introduce`` tells the daemon of a forked child, so that it can learn how that ends."""
        self._key, self._folder, self._holds_file = key, folder, holds_file
        self._introduce, self._token = introduce, token()

    def create(self) -> str | None:
        """Return the name to give to ``remove_marker``, or None if no marker could be made."""
        try:
            if self._token != token():
                self._introduce()
            name = f"{self._folder}/{self._key}.{token()}.{next(_marker_numbers)}"
            with _lock:
                # Without the lock on our token, the daemon would take us for dead.
                if _is_exiting or join(self._holds_file) is None:
                    return None
                mkdir(name)
                _markers.add(name)
        except Exception as error:
            reraise_app_exception(error)
            return None
        return name


def parse_marker(name: str) -> tuple[str, int] | None:
    """The artifact's key and the process's token in a marker's name, if it is one."""
    key, _, token = name.rpartition(".")[0].partition(".")
    return (key, int(token)) if token.isdecimal() else None


def remove_marker(name: str | None) -> None:
    try:
        if name:
            rmdir(name)
    except Exception as error:
        reraise_app_exception(error)
    finally:
        # Only now, since an exit in another thread must still find it until it is gone.
        _markers.discard(name)
        close_if_scarce()


def _remove_all_markers() -> None:
    """ORT aborts a run that is still under way as the interpreter ends, on any model."""
    global _is_exiting
    # Other threads still run, and must not make a marker after this.
    with _lock:
        _is_exiting = True
    for name in list(_markers):
        remove_marker(name)


def _release(reference: object) -> None:
    try:
        _, file, byte = _held.pop(id(reference))
        is_still_held = any(held[1:] == (file, byte) for held in list(_held.values()))
        if not is_still_held and _files[file].is_ours():
            _host.unlock_byte(_files[file].fd, byte)
    except Exception:  # Python would print it, as it may while the interpreter ends
        pass


def _after_fork() -> None:
    """A child inherits the sessions, but no lock. The markers stay its parent's."""
    global _lock, _token
    _lock, _token = _thread.RLock(), 0
    _markers.clear()
    try:
        for file in list(_files):
            _files.pop(file).close()
        for file in {file for _, file, _ in _held.values()}:
            join(file)
        close_if_scarce()
    except Exception:  # Python would print it
        pass


atexit.register(_remove_all_markers)
_host.after_fork(_after_fork)
