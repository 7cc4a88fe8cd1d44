"""Named pipes in the place of the socket, with a limit on each wait."""

from __future__ import annotations

import _winapi
import errno
import msvcrt
import os
import time
from ctypes import byref

from ortcache._host.windows import api, files, places, security
from ortcache._host.windows.api import kernel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ortcache._host.windows.switchboard import Switchboard

PREFIX = "\\\\.\\pipe\\ortcache-"
BUSY = 231
_BOTH_WAYS, _FIRST_INSTANCE, _REJECT_REMOTE_CLIENTS, _ANY_NUMBER = 3, 0x80000, 8, 255
_BUFFER_BYTES = 1 << 16
# The server may learn who we are, and cannot act in our name.
_IDENTIFICATION = 0x110000
_CLOSED = (109, 232, 233)

# The pipes on which a connection has been waited for in vain.
_frozen: set[str] = set()


class Channel:
    """It has as much of a socket's interface as is used. A limit ends in BlockingIOError."""

    def __init__(self, handle: int, is_server: bool = False) -> None:
        self.handle, self.is_server = handle, is_server
        self.receiving = self.sending = float("inf")
        self.unread = b""

    def settimeout(self, seconds: float) -> None:
        self.receiving = self.sending = seconds

    def recv(self, most: int) -> bytes:
        data = self.unread or receive([self], self.receiving, most)[0]
        if data is None:
            raise BlockingIOError(errno.EAGAIN, "timed out")
        self.unread = data[most:]
        return data[:most]

    def sendall(self, data: bytes) -> None:
        try:
            writing = _winapi.WriteFile(self.handle, data, overlapped=True)[0]
            _await([writing], self.sending)
            count = writing.GetOverlappedResult(True)[0]
        except OSError as error:
            if error.winerror in _CLOSED:
                raise BrokenPipeError(errno.EPIPE, "the other end has closed the pipe") from None
            raise
        if count != len(data):
            raise BlockingIOError(errno.EAGAIN, "timed out")

    def detach(self) -> int:
        handle, self.handle = self.handle, 0
        return handle

    def close(self) -> None:
        if handle := self.detach():
            kernel.CloseHandle(handle)

    def __enter__(self) -> Channel:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def receive(
    channels: list[Channel], seconds: float, most: int = _BUFFER_BYTES
) -> list[bytes | None]:
    """Wait until any has something. For each: its data, which is empty at its end, or None."""
    reads = [_unless_closed(_winapi.ReadFile, one.handle, most, True) for one in channels]
    _await([read[0] for read in reads if read], seconds if all(reads) else 0)
    results = [read and _unless_closed(read[0].GetOverlappedResult, True) for read in reads]
    return [
        read[0].getbuffer() or None if result else b""
        for read, result in zip(reads, results, strict=True)
    ]


def _unless_closed(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except OSError as error:
        if error.winerror in _CLOSED:
            return None
        raise


def _await(operations: list[Any], seconds: float) -> None:
    """Until any has ended. The others are cancelled, which loses no data."""
    events = (api.WORD * len(operations))(*(one.event for one in operations))
    try:
        if operations:
            kernel.WaitForMultipleObjects(len(events), events, 0, api.milliseconds(seconds))
    finally:
        for one in operations:
            one.cancel()


def create(path: str, is_only: bool = False) -> int:
    """An instance that only this user can open, and only from this machine."""
    mode = _BOTH_WAYS | api.OVERLAPPED | _FIRST_INSTANCE * is_only
    sizes = (1 if is_only else _ANY_NUMBER, _BUFFER_BYTES, _BUFFER_BYTES, 0)
    handle = kernel.CreateNamedPipeW(
        path, mode, _REJECT_REMOTE_CLIENTS, *sizes, security.private(True)
    )
    return api.checked(handle, path)


def pair() -> tuple[Channel, int]:
    """Our end, and a plain handle for a child."""
    path = PREFIX + os.urandom(16).hex()
    ours = Channel(create(path, is_only=True), is_server=True)
    try:
        return ours, _open(path, 0)
    except OSError:
        ours.close()
        raise


def _open(path: str, flags: int) -> int:
    access = api.GENERIC_READ | api.GENERIC_WRITE
    handle = kernel.CreateFileW(
        path, access, 0, None, api.OPEN_EXISTING, flags | _IDENTIFICATION, None
    )
    return api.checked(handle, path)


def socket_path(root: str) -> str:
    from _blake2 import blake2b  # hashlib would load OpenSSL

    name = f"{security.user_id()} {os.path.normcase(places.real_path(root))}"
    return PREFIX + blake2b(os.fsencode(name), digest_size=16).hexdigest()


def socket_parts(path: str) -> tuple[str, ...]:
    return ()


def link_socket(root: str) -> None:
    pass


def connect(path: str, seconds: float) -> int:
    """Once every instance of a frozen daemon is taken, only the first call waits for one."""
    # Counted and not timed, since an app's tests may have stopped the clock.
    for _ in range(1 if path in _frozen else 1 + int(seconds / 0.01)):
        try:
            handle = _open(path, api.OVERLAPPED)
        except OSError as error:
            if error.winerror != BUSY:
                raise
            time.sleep(0.01)
        else:
            _frozen.discard(path)
            return files.descriptor(handle)
    _frozen.add(path)
    raise TimeoutError("timed out")


def channel(fd: int) -> Channel:
    return Channel(msvcrt.get_osfhandle(fd))


def send_all(connected: Channel, data: bytes) -> None:
    connected.sendall(data)


def limit_waits(connected: Channel, receiving: float, sending: float) -> None:
    connected.receiving, connected.sending = receiving, sending


def peer_uid(connected: Channel) -> str:
    if connected.is_server:
        return security.client_identity(connected.handle)[0]
    return security.pipe_owner(connected.handle)


def peer_pid(connected: Channel) -> int:
    pid = api.DWORD()
    kernel.GetNamedPipeClientProcessId(connected.handle, byref(pid))
    return pid.value


def open_switchboard(path: str, admits: Callable[[Channel], bool]) -> Switchboard:
    from ortcache._host.windows.switchboard import Switchboard

    return Switchboard(path, admits)
