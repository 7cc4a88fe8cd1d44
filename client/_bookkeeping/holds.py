"""Telling the daemon which artifacts this process uses, and that the process is alive.

A hold keeps gc away from an artifact. It is a shared lock on one byte of the store's holds file, so
any number of models take one descriptor, and all holds end with the process. The process also locks
a byte of its own there, its token, by which the daemon tells whether it still runs.

A hold that is lost, as when the app closes that descriptor, harms nobody: a session keeps its
mappings. The next use takes all the locks again.
"""

from __future__ import annotations

import _thread
import os
from _weakref import ref  # the same class as weakref.ref, with nothing more to import

from ortcache import _host
from ortcache._common.embedding import Descriptor, reraise_app_exception

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

    # The holds file, and the folder to hold.
    Hold = tuple[str, str]

# The bytes below this stand for artifacts, and those above it for processes.
FIRST_TOKEN = 1 << 32

_files: dict[str, Descriptor] = {}
# By the id of a weak reference to each owner: that reference, the holds file and the byte.
_held: dict[int, tuple[Any, str, int]] = {}
_opening = _thread.RLock()
_token = 0


def byte_of(folder: str) -> int:
    """The byte that stands for a folder: the eight random hexadecimal digits that end its name."""
    try:
        return int(folder[-8:], 16) % FIRST_TOKEN
    except ValueError:
        return 0


def token() -> int:
    """The byte that stands for this process."""
    global _token
    with _opening:
        _token = _token or FIRST_TOKEN + int.from_bytes(os.urandom(6), "big")
        return _token


def join(file: str) -> int | None:
    """Have all of this process's locks in force in a holds file. Return its descriptor, if so."""
    with _opening:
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
    with _opening:
        for file in [file for file, opened in _files.items() if not opened.is_spare()]:
            _files.pop(file).close()


def _release(reference: object) -> None:
    try:
        _, file, byte = _held.pop(id(reference))
        is_still_held = any(held[1:] == (file, byte) for held in list(_held.values()))
        if not is_still_held and _files[file].is_ours():
            _host.unlock_byte(_files[file].fd, byte)
    except Exception:  # Python would print it, as it may while the interpreter ends
        pass


def _after_fork() -> None:
    """A child inherits the sessions, but no lock."""
    global _opening, _token
    _opening, _token = _thread.RLock(), 0
    try:
        for file in list(_files):
            _files.pop(file).close()
        for file in {file for _, file, _ in _held.values()}:
            join(file)
        close_if_scarce()
    except Exception:  # Python would print it
        pass


_host.after_fork(_after_fork)
