"""Calls to the daemon, over kept connections.

A call takes a connection out of a list and puts it back afterwards, so threads need no lock and
one that waits for a build holds up no other. A forked child starts with none.

A daemon that goes silent costs one deadline. Its connection is then kept aside, and later calls
fail at once for as long as the late answer has not arrived on it.
"""

from __future__ import annotations

import json
import os
import socket
import time

from ortcache import host, launch, paths
from ortcache.protocol import (
    HELLO,
    PROTOCOL_MISMATCH,
    SILENCE_SECONDS,
    VERSION,
    NotRunning,
    OrtcacheError,
    Unreachable,
    frame,
    let_through,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Progress = Callable[[str], None]

_SILENT = f"the daemon did not answer within {SILENCE_SECONDS:g} s"
_RESTART = "run `ortcache daemon restart`"
# The first try may find a kept connection dead, and the second may see the daemon killed.
_TRIES = 3

_idle: dict[str, list[Connection]] = {}
_stalled: dict[str, Connection] = {}


class Connection:
    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        self._socket.settimeout(SILENCE_SECONDS)
        self._unread = b""

    def open(self, path: str) -> None:
        try:
            self._socket.connect(path)
        except (FileNotFoundError, ConnectionRefusedError, NotADirectoryError):
            raise NotRunning("the daemon is not running", "run `ortcache daemon start`") from None
        # The answers name files that the app will load.
        if host.peer_uid(self._socket) != os.geteuid():
            raise Unreachable(f"the socket {path} is served by another user")
        for part in (path, os.path.dirname(path)):
            if not paths.is_private(part):
                raise Unreachable(f"{part} is open to other users", f"run `chmod go= {part}`")

    def send(self, **members: object) -> None:
        # An app may have restored SIGPIPE's default action, which kills.
        self._socket.sendall(frame(**members), getattr(socket, "MSG_NOSIGNAL", 0))

    def call(self, method: str, params: object, progress: Progress | None = None) -> Any:
        self.send(id=1, method=method, params=params)
        while "id" not in (message := json.loads(self._line())):
            if progress:
                progress(message["params"]["doing"])
        if error := message.get("error"):
            raise OrtcacheError(error["message"], error.get("data", {}).get("hint"), error["code"])
        return message["result"]

    def _line(self) -> str:
        parts = [self._unread]
        while b"\n" not in parts[-1]:
            parts.append(self._socket.recv(1 << 16))
            if not parts[-1]:
                raise ConnectionResetError("it closed the connection")
        line, _, self._unread = b"".join(parts).partition(b"\n")
        return line.decode()

    def is_silent(self) -> bool:
        self._socket.setblocking(False)
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def __del__(self) -> None:
        if hasattr(self, "_socket"):
            self._socket.close()


def call(
    method: str, params: object = None, *, start: bool = True, progress: Progress | None = None
) -> Any:
    """Call the daemon of this ``ORTCACHE_DIR``, starting it if need be and allowed."""
    if not host.SUPPORTED:
        raise Unreachable("the daemon runs on Linux and macOS only")
    root = paths.cache_dir()
    if stalled := _stalled.get(root):
        if stalled.is_silent():
            raise Unreachable(_SILENT, _RESTART)
        _stalled.pop(root, None)
    idle = _idle.setdefault(root, [])
    problem: Exception | None = None
    for _ in range(_TRIES):
        kept = _take(idle)
        connection = kept or Connection()
        try:
            if not kept:
                _connect(connection, root, start)
            result = connection.call(method, params or {}, progress)
        except (OSError, ValueError, KeyError, TypeError) as error:
            let_through(error)
            if isinstance(error, (TimeoutError, BlockingIOError)):
                _stalled[root] = connection
                raise Unreachable(_SILENT, _RESTART) from None
            problem = error
            idle.clear()
        else:
            idle.append(connection)
            return result
    raise Unreachable(f"the daemon could not be reached: {problem}", "run `ortcache doctor`")


def notify(method: str, params: object) -> None:
    """Tell the daemon something, if a connection is at hand, and wait for nothing."""
    idle = _idle.get(paths.cache_dir(), [])
    if connection := _take(idle):
        try:
            connection.send(method=method, params=params)
        except OSError:
            return
        idle.append(connection)


def _take(idle: list[Connection]) -> Connection | None:
    try:
        return idle.pop()
    except IndexError:
        return None


def _connect(connection: Connection, root: str, start: bool) -> None:
    path = paths.socket_path(root)
    try:
        connection.open(path)
    except NotRunning:
        if not start:
            raise
        launch.start_daemon(root, lambda: _listens(path))
        connection.open(path)
    try:
        theirs = connection.call("hello", HELLO)["version"]
    except OrtcacheError as error:
        if error.code != PROTOCOL_MISMATCH:
            raise
        raise Unreachable(str(error), _RESTART) from None
    if start and _release(theirs) < _release(VERSION) and launch.has_own_daemon():
        # After an upgrade the old daemon would start workers of the new release.
        connection.call("shutdown", {})
        deadline = time.monotonic() + SILENCE_SECONDS
        while _listens(path) and time.monotonic() < deadline:
            time.sleep(0.01)
        raise ConnectionResetError(f"version {theirs} is running, and {VERSION} is installed")


def _listens(path: str) -> bool:
    try:
        Connection().open(path)
    except NotRunning:
        return False
    return True


def _release(version: str) -> list[int]:
    return [int(part) for part in version.split(".") if part.isdigit()]


def _forget() -> None:
    _idle.clear()
    _stalled.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
