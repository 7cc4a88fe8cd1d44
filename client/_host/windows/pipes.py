"""The connection to the daemon, as a named pipe with a timeout on every operation.

Python on Windows has no Unix sockets. A named pipe also has an owner and an access list, so each
end can check the other's user.
"""

from __future__ import annotations

import _winapi
import errno
import msvcrt
import os
import time

from ortcache._host.windows import api, files, places, security
from ortcache._host.windows.api import kernel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

PREFIX = "\\\\.\\pipe\\ortcache-"
BUSY = 231
_BOTH_WAYS, _FIRST_INSTANCE, _REJECT_REMOTE_CLIENTS, _ANY_NUMBER = 3, 0x80000, 8, 255
_BUFFER_BYTES = 1 << 16
# The server may identify the client, but may not act with the client's rights.
_IDENTIFICATION = 0x110000
# ERROR_BROKEN_PIPE, ERROR_NO_DATA and ERROR_PIPE_NOT_CONNECTED.
_CLOSED = (109, 232, 233)
# The pipes on which the last attempt to connect timed out.
_frozen: set[str] = set()


class Channel:
    """One end of a pipe, with the socket methods that ortcache uses.

    A timeout raises BlockingIOError, as a socket's SO_RCVTIMEO does.
    """

    def __init__(self, handle: int, is_server: bool = False) -> None:
        self.handle, self.is_server = handle, is_server
        self.receiving = self.sending = float("inf")
        self.unread = b""

    def settimeout(self, seconds: float) -> None:
        self.receiving = self.sending = seconds

    def recv(self, max_bytes: int) -> bytes:
        data = self.unread or receive([self], self.receiving, max_bytes)[0]
        if data is None:
            raise BlockingIOError(errno.EAGAIN, "timed out")
        self.unread = data[max_bytes:]
        return data[:max_bytes]

    def sendall(self, data: bytes) -> None:
        try:
            writing = _winapi.WriteFile(self.handle, data, overlapped=True)[0]
            _wait_for_any([writing], self.sending)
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
    channels: list[Channel], seconds: float, max_bytes: int = _BUFFER_BYTES
) -> list[bytes | None]:
    """Wait up to ``seconds`` until any channel is readable.

    Return for each channel its data, b"" if it has closed, or None if nothing has arrived.
    """
    reads = [_unless_closed(_winapi.ReadFile, one.handle, max_bytes, True) for one in channels]
    _wait_for_any([read[0] for read in reads if read], seconds if all(reads) else 0)
    received: list[bytes | None] = []
    for read in reads:
        if read and _unless_closed(read[0].GetOverlappedResult, True):
            received.append(read[0].getbuffer() or None)
        else:
            received.append(b"")
    return received


def _unless_closed(call: Callable[..., Any], *arguments: object) -> Any:
    """Return the result of a call, or None if the other end has closed the pipe."""
    try:
        return call(*arguments)
    except OSError as error:
        if error.winerror in _CLOSED:
            return None
        raise


def _wait_for_any(operations: list[Any], seconds: float) -> None:
    """Wait until any operation completes, and cancel the others. Cancelling loses no data."""
    events = (api.WORD * len(operations))(*(one.event for one in operations))
    try:
        if operations:
            kernel.WaitForMultipleObjects(len(events), events, 0, api.milliseconds(seconds))
    finally:
        for one in operations:
            one.cancel()


def create(path: str, is_only: bool = False) -> int:
    """Create a pipe instance that only this user can open, and only from this machine.

    With ``is_only``, this fails if the pipe already exists.
    """
    mode = _BOTH_WAYS | api.OVERLAPPED
    if is_only:
        mode |= _FIRST_INSTANCE
    sizes = (1 if is_only else _ANY_NUMBER, _BUFFER_BYTES, _BUFFER_BYTES, 0)
    handle = kernel.CreateNamedPipeW(
        path, mode, _REJECT_REMOTE_CLIENTS, *sizes, security.private(is_pipe=True)
    )
    return api.checked(handle, path)


def pair() -> tuple[Channel, int]:
    """Create a pipe. Return our end, and a synchronous handle of the other end for a child."""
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


def connect(path: str, seconds: float) -> int:
    """Retry while every pipe instance is busy.

    If that has timed out before, the daemon is probably frozen, and only one attempt is made.
    """
    # The attempts are counted and not timed, because the app's tests may have frozen the clock.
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


def peer_uid(connected: Channel) -> str:
    if connected.is_server:
        return security.client_identity(connected.handle)[0]
    return security.pipe_owner(connected.handle)
