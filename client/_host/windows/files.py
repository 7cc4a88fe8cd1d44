"""File signatures, and reading a user's files without blocking their owner.

Opening a file with full sharing lets others write, rename and delete it, but they still cannot
replace it or rename its folder. So each file is also read under an opportunistic lock (oplock). A
process that needs our handle closed then waits instead of failing, and our read stops at its next
block.
"""

from __future__ import annotations

import ctypes
import errno
import msvcrt
import os
import struct
from ctypes import byref

from ortcache._host.windows import api
from ortcache._host.windows.api import DWORD, WORD, kernel
from ortcache._host.windows.places import openable
from ortcache._host.windows.security import private

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    _T = TypeVar("_T")

_READ_ATTRIBUTES, _APPEND_ONLY = 0x80, 0x120084
_CREATE_NEW, _CREATE_ALWAYS, _OPEN_ALWAYS = 1, 2, 4
_FOR_FOLDERS = 0x02000000
_BASIC_INFO, _STANDARD_INFO, _ID_INFO, _END_OF_FILE = 0, 1, 18, 38
_TICKS_TO_1970 = 116_444_736_000_000_000
_REQUEST_OPLOCK = 0x90240
# REQUEST_OPLOCK_INPUT_BUFFER: the version, the size, read and handle caching, and the request flag.
_OPLOCK_WANTED = struct.pack("HHII", 1, 12, 3, 1)
_NEW_LEVEL_AT, _CACHE_READS = 8, 1


class _OpenParameters(ctypes.Structure):
    """Windows' CREATEFILE2_EXTENDED_PARAMETERS structure."""

    _fields_ = (
        *((name, DWORD) for name in ("size", "attributes", "flags", "quality")),
        *((name, WORD) for name in ("security", "template")),
    )


class Oplock:
    """A read-and-handle oplock, which breaks when another process changes or moves the file."""

    def __init__(self, handle: int) -> None:
        self._handle, self._answer = handle, ctypes.create_string_buffer(24)
        self._request = api.Overlapped(event=api.checked(kernel.CreateEventW(None, 1, 0, None)))
        buffers = (_OPLOCK_WANTED, len(_OPLOCK_WANTED), self._answer, len(self._answer))
        done = kernel.DeviceIoControl(handle, _REQUEST_OPLOCK, *buffers, None, byref(self._request))
        self.is_granted = not done and api.last_error() == api.IO_PENDING

    def is_broken(self) -> bool:
        return self.is_granted and not self._request.is_pending()

    def is_awaited(self) -> bool:
        """Whether another process is waiting for our handle to close.

        The oplock has then been broken down to read caching.
        """
        return self.is_broken() and self._answer.raw[_NEW_LEVEL_AT] == _CACHE_READS

    def end(self) -> None:
        """Free the request. Call this after closing the file's handle, which completes it."""
        if self.is_granted and kernel.WaitForSingleObject(self._request.event, 1000):
            _never_ended.append(self)
        else:
            kernel.CloseHandle(self._request.event)


# The path and the oplock of each descriptor from ``open_to_read``.
readers: dict[int, tuple[str, Oplock]] = {}
# Requests that did not complete. They are kept, because Windows may still write to their buffers.
_never_ended: list[Oplock] = []


def signature(path: str | os.PathLike[str]) -> tuple[int, int, int, int, int] | None:
    return query(_signature, path)


def signature_of(fd: int) -> tuple[int, int, int, int, int]:
    return _signature(msvcrt.get_osfhandle(fd))


def query(inspect: Callable[[int], _T], path: str | os.PathLike[str]) -> _T | None:
    """Open a path for its attributes only. Return ``inspect(handle)``, or None on any failure."""
    parameters = (_READ_ATTRIBUTES, api.SHARE_ALL, None, api.OPEN_EXISTING, _FOR_FOLDERS, None)
    try:
        with api.Handle(kernel.CreateFileW(openable(os.fspath(path)), *parameters)) as handle:
            return inspect(handle)
    except (OSError, ValueError):
        return None


def _signature(handle: int) -> tuple[int, int, int, int, int]:
    found = ctypes.create_string_buffer(52)
    kernel.GetFileInformationByHandleEx(handle, _ID_INFO, found, 24)
    # A file id on ReFS has 128 bits, and neither half is unique, so the halves are mixed. FAT
    # supports only the older call.
    volume, low, high = struct.unpack_from("I4x2Q", found)
    if not (number := (low ^ high * 0x9E3779B97F4A7C15) % (1 << 64)):
        api.checked(kernel.GetFileInformationByHandle(handle, found))
        volume, high, low = struct.unpack_from("I12x2I", found, 28)
        number = high << 32 | low
    return volume, number, *size_and_times(handle)


def size_and_times(handle: int) -> tuple[int, int, int]:
    """Return the size, mtime and ctime. ``os.stat`` would give the creation time as ctime."""
    found = ctypes.create_string_buffer(40)
    api.checked(kernel.GetFileInformationByHandleEx(handle, _STANDARD_INFO, found, 24))
    (size,) = struct.unpack_from("q", found, 8)
    api.checked(kernel.GetFileInformationByHandleEx(handle, _BASIC_INFO, found, 40))
    written, changed = struct.unpack_from("2q", found, 16)
    # FAT has no change time, so the write time stands in for it.
    mtime, ctime = (
        (max(0, t - _TICKS_TO_1970) * 100) % (1 << 63) for t in (written, changed or written)
    )
    return size, mtime, ctime


def open_file(path: str, flags: int) -> int:
    """Use CreateFileW, for full sharing and for atomic appends, which the C library lacks."""
    if flags & os.O_APPEND:
        access = _APPEND_ONLY
    elif flags & (os.O_WRONLY | os.O_RDWR):
        access = api.GENERIC_READ | api.GENERIC_WRITE
    else:
        access = api.GENERIC_READ
    if not flags & os.O_CREAT:
        disposition = api.OPEN_EXISTING
    elif flags & os.O_EXCL:
        disposition = _CREATE_NEW
    elif flags & os.O_TRUNC:
        disposition = _CREATE_ALWAYS
    else:
        disposition = _OPEN_ALWAYS
    name = openable(os.fspath(path))
    handle = kernel.CreateFileW(name, access, api.SHARE_ALL, private(), disposition, 0, None)
    return descriptor(api.checked(handle, path))


def descriptor(handle: int) -> int:
    """Turn a handle into a file descriptor, which then owns it."""
    try:
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
    except OSError:
        kernel.CloseHandle(handle)
        raise


def open_to_read(path: str) -> int:
    try:
        fd = descriptor(open_overlapped(path, share=api.SHARE_ALL))
    except OSError as error:
        if error.winerror == api.SHARING_VIOLATION:
            raise BlockingIOError(errno.EAGAIN, error.strerror, path) from None
        raise
    readers[fd] = path, Oplock(msvcrt.get_osfhandle(fd))
    return fd


def open_overlapped(path: str, *, share: int, flags: int = 0) -> int:
    parameters = byref(
        _OpenParameters(ctypes.sizeof(_OpenParameters), flags=api.OVERLAPPED | flags)
    )
    handle = kernel.CreateFile2(
        openable(path), api.GENERIC_READ, share, api.OPEN_EXISTING, parameters
    )
    return api.checked(handle, path)


def stop_reading(fd: int) -> None:
    oplock = readers.pop(fd)[1]
    os.close(fd)
    oplock.end()


def read_into(fd: int, block: memoryview, offset: int) -> int:
    """Report the end of the file early if it has changed, or if someone waits for any open file.

    Another open file counts because a model stays open while its external data is read.
    """
    oplocks = [(one == fd, oplock) for one, (_, oplock) in list(readers.items())]
    if not block or any(it.is_broken() if is_own else it.is_awaited() for is_own, it in oplocks):
        return 0
    handle, count = msvcrt.get_osfhandle(fd), DWORD()
    start = ctypes.addressof(ctypes.c_char.from_buffer(block))
    with api.Handle(kernel.CreateEventW(None, 1, 0, None)) as event:
        where = byref(api.Overlapped(offset=offset, event=event))
        done = kernel.ReadFile(handle, start, len(block), byref(count), where)
        if not done and api.last_error() == api.IO_PENDING:
            done = kernel.GetOverlappedResult(handle, where, byref(count), 1)
        if not done and api.last_error() != _END_OF_FILE:
            raise api.error()
    return count.value if done else 0


def read_at(fd: int, length: int, offset: int) -> bytes:
    block = memoryview(bytearray(length))
    return bytes(block[: read_into(fd, block, offset)])


def map_safely(fd: int, offset: int, length: int) -> Any:
    return None  # a mapping would prevent the owner from overwriting the file


def file_size_limit() -> float:
    return float("inf")


def descriptor_limit() -> int:
    return 8192  # the limit of the C runtime


def above_standard_streams(fd: int) -> int:
    if fd > 2:
        return fd
    try:
        return above_standard_streams(os.dup(fd))
    finally:
        os.close(fd)
