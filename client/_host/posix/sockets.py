"""The daemon's socket."""

from __future__ import annotations

import _socket
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ortcache._host.posix.switchboard import Switchboard

# One end of a connection.
Channel = _socket.socket
# sockaddr_un holds 107 bytes on Linux and 103 on macOS.
_MAX_PATH_BYTES = 103
_NAME = "daemon.sock"


def socket_path(root: str) -> str:
    real = os.path.realpath(root)
    inside = os.path.join(real, _NAME)
    if len(os.fsencode(inside)) <= _MAX_PATH_BYTES:
        return inside
    import hashlib

    # Not TMPDIR or XDG_RUNTIME_DIR: two apps of one user may disagree about those.
    name = hashlib.sha256(os.fsencode(real)).hexdigest()[:24]
    return f"/tmp/ortcache-{os.geteuid()}/{name}.sock"


def socket_parts(path: str) -> tuple[str, ...]:
    """Its folder and its file, where it has those. They must be private."""
    return os.path.dirname(path), path


def link_socket(root: str) -> None:
    """So that a client need not work out where the socket of a long path lies."""
    if (link := os.path.join(os.path.realpath(root), _NAME)) != (path := socket_path(root)):
        if os.path.lexists(link):
            os.unlink(link)
        os.symlink(path, link)


def connect(path: str, seconds: float) -> int:
    connected = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        connected.settimeout(seconds)
        connected.connect(path)
        return connected.detach()
    finally:
        connected.close()


def channel(fd: int) -> Channel:
    """For a descriptor from ``connect``. Detach it before it is dropped."""
    return _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, fd)


def send_all(connected: Channel, data: bytes) -> None:
    # An app may have restored SIGPIPE's default action, which kills.
    connected.sendall(data, getattr(_socket, "MSG_NOSIGNAL", 0))


def limit_waits(connected: Channel, receiving: float, sending: float) -> None:
    """In the kernel: Python's own time-outs cost a system call more each time."""
    import struct

    for option, seconds in ((_socket.SO_RCVTIMEO, receiving), (_socket.SO_SNDTIMEO, sending)):
        limit = struct.pack("ll", *divmod(int(seconds * 1e6), 10**6))
        connected.setsockopt(_socket.SOL_SOCKET, option, limit)


def open_switchboard(path: str, admits: Callable[[Channel], bool]) -> Switchboard:
    from ortcache._host.posix.switchboard import Switchboard

    return Switchboard(path, admits)
