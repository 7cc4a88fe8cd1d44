"""Signatures, and reading files without standing in their owner's way.

Sharing a file lets others write, rename and delete it, but not replace it or rename its folder. So
each is also read under an oplock: whoever needs that handle gone then waits for it to close, in
place of failing, and the read gives up at its next block.
"""

from __future__ import annotations

import ctypes
import errno
import msvcrt
import os
import struct
import time
from ctypes import byref

from ortcache._host.windows import api
from ortcache._host.windows.api import DWORD, WORD, kernel
from ortcache._host.windows.places import openable
from ortcache._host.windows.security import private

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    T = TypeVar("T")

# The clock that stamps files ticks every 15.6 ms.
TICK_SECONDS = 0.02
LOCKS_OPEN_FILES = True
# Each file that a load opens passes through every filter driver, and ORT opens each several times.
WORTH_A_FILE_BYTES = 4 << 20

# A scanner takes its time over a large file, and giving up would lose a build.
_PATIENCE_SECONDS = 30.0
_READ_ATTRIBUTES, _APPEND_ONLY = 0x80, 0x120084
_CREATE_NEW, _CREATE_ALWAYS, _OPEN_ALWAYS = 1, 2, 4
_FOR_FOLDERS, _REQUIRING_OPLOCK = 0x02000000, 0x40000
_BASIC_INFO, _STANDARD_INFO, _ID_INFO, _END_OF_FILE = 0, 1, 18, 38
_TICKS_TO_1970 = 116_444_736_000_000_000
_REQUEST_OPLOCK = 0x90240
# Its version and size, the caching of reads and of the handle, and that it is a request.
_OPLOCK_WANTED = struct.pack("HHII", 1, 12, 3, 1)
_NEW_LEVEL_AT, _CACHE_READS = 8, 1
_CLUSTER_BYTES = 4096
_BLOCK_BYTES = 1 << 20


class _Opening(ctypes.Structure):
    _fields_ = (
        *((name, DWORD) for name in ("size", "attributes", "flags", "quality")),
        *((name, WORD) for name in ("security", "template")),
    )


class _Oplock:
    def __init__(self, handle: int) -> None:
        self._handle, self._answer = handle, ctypes.create_string_buffer(24)
        self._request = api.Overlapped(event=api.checked(kernel.CreateEventW(None, 1, 0, None)))
        buffers = (_OPLOCK_WANTED, len(_OPLOCK_WANTED), self._answer, len(self._answer))
        done = kernel.DeviceIoControl(handle, _REQUEST_OPLOCK, *buffers, None, byref(self._request))
        self.is_granted = not done and api.last_error() == api.IO_PENDING

    def is_broken(self) -> bool:
        return self.is_granted and not self._request.is_pending()

    def is_awaited(self) -> bool:
        """It was broken down to the caching of reads, so somebody needs the handle gone."""
        return self.is_broken() and self._answer.raw[_NEW_LEVEL_AT] == _CACHE_READS

    def end(self) -> None:
        """Once the handle is closed, which completes the request."""
        if self.is_granted and kernel.WaitForSingleObject(self._request.event, 1000):
            _never_ended.append(self)
        else:
            kernel.CloseHandle(self._request.event)


# By descriptor: the path, and the oplock.
_reading: dict[int, tuple[str, _Oplock]] = {}
_never_ended: list[_Oplock] = []


def signature(path: str | os.PathLike[str]) -> tuple[int, int, int, int, int] | None:
    return _looking(_signature, path)


def signature_of(fd: int) -> tuple[int, int, int, int, int]:
    return _signature(msvcrt.get_osfhandle(fd))


def is_untouched(path: str, seen: tuple[int, int, int, int, int]) -> bool:
    """Asking for its volume and id would take longer than all the rest."""
    return _looking(_size_and_times, path) == seen[2:]


def _looking(look: Callable[[int], T], path: str | os.PathLike[str]) -> T | None:
    how = (_READ_ATTRIBUTES, api.SHARE_ALL, None, api.OPEN_EXISTING, _FOR_FOLDERS, None)
    try:
        with api.Handle(kernel.CreateFileW(openable(os.fspath(path)), *how)) as handle:
            return look(handle)
    except (OSError, ValueError):
        return None


def _signature(handle: int) -> tuple[int, int, int, int, int]:
    found = ctypes.create_string_buffer(52)
    kernel.GetFileInformationByHandleEx(handle, _ID_INFO, found, 24)
    # ReFS has 128 bits, of which no 64 need be unique. FAT has only the older call.
    volume, low, high = struct.unpack_from("I4x2Q", found)
    if not (number := (low ^ high * 0x9E3779B97F4A7C15) % (1 << 64)):
        api.checked(kernel.GetFileInformationByHandle(handle, found))
        volume, high, low = struct.unpack_from("I12x2I", found, 28)
        number = high << 32 | low
    return volume, number, *_size_and_times(handle)


def _size_and_times(handle: int) -> tuple[int, int, int]:
    """Python's stat has the time of creation where others have that of the last change."""
    found = ctypes.create_string_buffer(40)
    api.checked(kernel.GetFileInformationByHandleEx(handle, _STANDARD_INFO, found, 24))
    (size,) = struct.unpack_from("q", found, 8)
    api.checked(kernel.GetFileInformationByHandleEx(handle, _BASIC_INFO, found, 40))
    written, changed = struct.unpack_from("2q", found, 16)
    # FAT keeps no time of change.
    mtime, ctime = (
        (max(0, t - _TICKS_TO_1970) * 100) % (1 << 63) for t in (written, changed or written)
    )
    return size, mtime, ctime


def bytes_on_disk(found: os.stat_result) -> int:
    return -(-found.st_size // _CLUSTER_BYTES) * _CLUSTER_BYTES


def open_file(path: str, flags: int) -> int:
    """Appending is done by the system, and so in one step, unlike the C library's."""
    both = api.GENERIC_READ | api.GENERIC_WRITE
    access = both if flags & (os.O_WRONLY | os.O_RDWR) else api.GENERIC_READ
    way = (
        _CREATE_NEW if flags & os.O_EXCL else _CREATE_ALWAYS if flags & os.O_TRUNC else _OPEN_ALWAYS
    )
    handle = kernel.CreateFileW(
        openable(os.fspath(path)),
        _APPEND_ONLY if flags & os.O_APPEND else access,
        *(api.SHARE_ALL, private(), way if flags & os.O_CREAT else api.OPEN_EXISTING, 0, None),
    )
    return descriptor(api.checked(handle, path))


def descriptor(handle: int) -> int:
    try:
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
    except OSError:
        kernel.CloseHandle(handle)
        raise


def open_to_read(path: str) -> int:
    try:
        fd = descriptor(_open_overlapped(path, api.SHARE_ALL, 0))
    except OSError as error:
        if error.winerror == api.SHARING_VIOLATION:
            raise BlockingIOError(errno.EAGAIN, error.strerror, path) from None
        raise
    _reading[fd] = path, _Oplock(msvcrt.get_osfhandle(fd))
    return fd


def _open_overlapped(path: str, share: int, flags: int) -> int:
    how = byref(_Opening(ctypes.sizeof(_Opening), flags=api.OVERLAPPED | flags))
    handle = kernel.CreateFile2(openable(path), api.GENERIC_READ, share, api.OPEN_EXISTING, how)
    return api.checked(handle, path)


def stop_reading(fd: int) -> None:
    oplock = _reading.pop(fd)[1]
    os.close(fd)
    oplock.end()


def has_writer(fd: int) -> bool | None:
    """Only an open that shuts writers out can tell. Its oplock has one that arrives wait for it.

    Where there are no oplocks that one would fail, so a file is first left alone for a tick, and is
    taken to be written if it changes meanwhile.
    """
    before = signature_of(fd)
    if abs(time.time() - before[-1] / 1e9) < TICK_SECONDS:
        time.sleep(TICK_SECONDS)
        if signature_of(fd) != before:
            return True
    try:
        handle = _open_overlapped(
            _reading[fd][0], api.SHARE_READ | api.SHARE_DELETE, _REQUIRING_OPLOCK
        )
    except OSError as error:
        return True if error.winerror == api.SHARING_VIOLATION else None
    with api.Handle(handle):
        oplock = _Oplock(handle) if _reading[fd][1].is_granted else None
    if oplock:
        oplock.end()
    return False


def read_into(fd: int, block: memoryview, offset: int) -> int:
    """Once somebody waits for it, or for its model, it reads as if it had been cut off."""
    oplocks = [(one == fd, oplock) for one, (_, oplock) in list(_reading.items())]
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


def copy_contents(source: int, target: int) -> None:
    block, done = memoryview(bytearray(_BLOCK_BYTES)), 0
    with open(target, "wb", closefd=False) as out:
        while count := read_into(source, block, done):
            done += out.write(block[:count])


def map_safely(fd: int, offset: int, length: int) -> Any:
    return None  # a mapped file cannot be overwritten


def nameless_file() -> tuple[int, str] | None:
    return None


def retry_if_locked(call: Callable[..., T], *arguments: Any) -> T:
    deadline, pause = time.monotonic() + _PATIENCE_SECONDS, 0.005
    while True:
        try:
            return call(*arguments)
        except PermissionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(pause := min(1.5 * pause, 0.1))


def make_read_only(path: str | os.PathLike[str]) -> None:
    """That attribute would also keep us, and the user, from deleting it."""


def make_durable(path: str | os.PathLike[str]) -> None:
    """It takes the right to write, so nothing may be loading the file. NTFS logs its folders."""
    if not os.path.isdir(path):
        fd = retry_if_locked(open_file, path, os.O_RDWR)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def file_size_limit() -> float:
    return float("inf")


def limit_files(most: int) -> Callable[[], None]:
    return lambda: None


def descriptor_limit() -> int:
    return 8192  # the C library's


def above_standard_streams(fd: int) -> int:
    if fd > 2:
        return fd
    try:
        return above_standard_streams(os.dup(fd))
    finally:
        os.close(fd)
