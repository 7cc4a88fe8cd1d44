"""Telling the daemon which artifacts this process uses, and that it lives.

Each is a shared lock on one byte of one file, so any number of models take one descriptor, and
everything ends with the process. A hold that is lost, as when the app closes that descriptor, harms
nobody: a session keeps its mappings. The next use takes them all again.
"""

from __future__ import annotations

import _thread
import os
import weakref

from ortcache import host
from ortcache.guest import Descriptor, let_through

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The bytes below this stand for artifacts, and those above it for processes.
_FIRST_PROCESS_BYTE = 1 << 32

_files: dict[str, Descriptor] = {}
# By the id of a weak reference to each session: that reference, the file and the byte.
_held: dict[int, tuple[Any, str, int]] = {}
_opening = _thread.RLock()
_token = 0


def byte_of(folder: str) -> int:
    """An artifact's folder ends in four random bytes."""
    try:
        return int(folder[-8:], 16) % _FIRST_PROCESS_BYTE
    except ValueError:
        return 0


def token() -> int:
    """This process's byte."""
    global _token
    with _opening:
        _token = _token or _FIRST_PROCESS_BYTE + int.from_bytes(os.urandom(6), "big")
        return _token


def join(file: str) -> int | None:
    """Have this process's locks in force in the file, and return its descriptor."""
    with _opening:
        try:
            kept = _files.get(file)
            if kept and kept.is_ours() and os.path.exists(file) and kept.is_file(os.stat(file)):
                return kept.fd
            if kept:
                _files.pop(file).close()
            kept = Descriptor(host.open_file(file, os.O_RDONLY | os.O_CREAT))
            held = {byte for _, of, byte in list(_held.values()) if of == file}
            if not all(host.lock_byte(kept.fd, byte) for byte in (token(), *held)):
                kept.close()
                return None
            _files[file] = kept
        except OSError as error:
            let_through(error)
            return None
        return kept.fd


def is_alive(file: str, byte: int) -> bool:
    """Whether the process with this token is."""
    fd = join(file)
    return byte == token() or (fd is not None and host.is_byte_locked(fd, byte))


def leave_if_scarce() -> None:
    """Give the descriptors back to an app that has few."""
    with _opening:
        for file in [file for file, kept in _files.items() if not kept.is_spare()]:
            _files.pop(file).close()


def hold(file: str, folder: str, owner: object) -> None:
    """Keep gc away from an artifact for as long as ``owner`` lives. Call ``join`` first."""
    reference = weakref.ref(owner, _release)
    _held[id(reference)] = (reference, file, byte_of(folder))
    if (kept := _files.get(file)) and kept.is_ours():
        host.lock_byte(kept.fd, byte_of(folder))


def _release(reference: object) -> None:
    try:
        _, file, byte = _held.pop(id(reference))
        if _files[file].is_ours() and all(
            held[1:] != (file, byte) for held in list(_held.values())
        ):
            host.unlock_byte(_files[file].fd, byte)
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
        leave_if_scarce()
    except Exception:
        pass


host.after_fork(_after_fork)
