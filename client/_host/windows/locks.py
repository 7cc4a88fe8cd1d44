"""File and folder locks that Windows releases when their holder exits."""

from __future__ import annotations

import errno
import msvcrt
import os
from ctypes import byref

from ortcache._host.windows import api, files, pipes
from ortcache._host.windows.api import kernel

_FAIL_IMMEDIATELY, _EXCLUSIVE = 1, 2
# Windows blocks reads of locked bytes. So a lock on a whole file is a lock on this one byte, which
# lies far beyond any content.
_WHOLE_FILE = 1 << 62


def flock(fd: int, *, shared: bool = False) -> bool:
    return _lock(fd, _WHOLE_FILE, 0 if shared else _EXCLUSIVE)


def lock_byte(fd: int, offset: int) -> bool:
    return _lock(fd, offset, 0)


def unlock_byte(fd: int, offset: int) -> None:
    """Release every lock on the byte. Windows counts repeated locks separately."""
    while _unlock(fd, offset):
        pass


def is_byte_locked(fd: int, offset: int) -> bool:
    return not (_lock(fd, offset, _EXCLUSIVE) and _unlock(fd, offset))


def lock_folder(path: str) -> int | None:
    """Create a named pipe as the lock, since only one process can own a pipe's name.

    Windows cannot lock a folder, and a lock file inside would prevent renaming or deleting it.
    """
    if not (seen := files.signature(path)):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    try:
        return files.descriptor(
            pipes.create(f"{pipes.PREFIX}lock-{seen[0]}-{seen[1]}", is_only=True)
        )
    except OSError as error:
        if error.winerror in (api.ACCESS_DENIED, pipes.BUSY):
            return None
        raise


def unlock_folder(fd: int) -> None:
    """Do nothing. Closing the descriptor is enough, because Windows has no fork."""


def _lock(fd: int, offset: int, flags: int) -> bool:
    where = byref(api.Overlapped(offset=offset))
    if kernel.LockFileEx(msvcrt.get_osfhandle(fd), flags | _FAIL_IMMEDIATELY, 0, 1, 0, where):
        return True
    if api.last_error() in (api.LOCK_VIOLATION, api.IO_PENDING):
        return False
    raise api.error()


def _unlock(fd: int, offset: int) -> bool:
    where = byref(api.Overlapped(offset=offset))
    return bool(kernel.UnlockFileEx(msvcrt.get_osfhandle(fd), 0, 1, 0, where))
