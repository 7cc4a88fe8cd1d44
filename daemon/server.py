"""The socket: JSON-RPC 2.0, one message a line, and a thread for each connection.

Threads, not asyncio: a round trip is quicker, and a stat that hangs on a network mount holds up
only the client that asked for it.
"""

import contextlib
import json
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ortcache import host, protocol
from ortcache.protocol import HEARTBEAT_SECONDS, MAX_REQUEST_BYTES, OrtcacheError, frame

log = logging.getLogger(__name__)

# Each app keeps one. Past this, a new client is turned away and loads its model plainly.
MAX_CONNECTIONS = 2048
# How long the rest of a message may take once it has begun.
HALF_SENT_SECONDS = 10.0


class Caller:
    """The other end of one connection."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._heard = 0.0
        self.pid = host.peer_pid(connection)

    def begin(self) -> None:
        self._heard = time.monotonic()

    def wait(self, event: threading.Event, deadline: float, doing: Callable[[], str]) -> bool:
        """Wait with heartbeats, and say whether the event came. Raises Gone if the client left."""
        while not event.wait(
            max(0, min(deadline, self._heard + HEARTBEAT_SECONDS) - time.monotonic())
        ):
            if time.monotonic() >= deadline:
                return False
            self.send(frame(method="progress", params={"doing": doing()}))
            self.begin()
        return True

    def send(self, message: bytes) -> None:
        try:
            self._connection.sendall(message)
        except OSError as error:
            raise Gone from error


class Gone(Exception):
    """The client has hung up."""


Method = Callable[[dict[str, Any], Caller], Any]


class Server:
    def __init__(self, path: Path, methods: Mapping[str, Method]) -> None:
        self._path = path
        self._methods = methods
        self._places = threading.Semaphore(MAX_CONNECTIONS)
        self._listener: socket.socket | None = None
        self._inode = 0

    def listen(self) -> None:
        """Only the holder of the daemon's lock calls this, so any socket in the way is dead."""
        self.close()
        self._path.parent.mkdir(mode=0o700, exist_ok=True)
        self._path.unlink(missing_ok=True)
        self._listener = listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        listener.bind(str(self._path))
        self._path.chmod(0o600)
        listener.listen(socket.SOMAXCONN)
        self._inode = self._path.stat().st_ino
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def is_reachable(self) -> bool:
        try:
            return self._path.stat().st_ino == self._inode
        except OSError:
            return False

    def close(self) -> None:
        if listener := self._listener:
            self._listener = None
            if self.is_reachable():
                self._path.unlink()
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
            listener.close()

    def _accept(self, listener: socket.socket) -> None:
        while self._listener is listener:
            try:
                connection, _ = listener.accept()
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()
            except (OSError, RuntimeError):  # closed, or out of descriptors or threads
                time.sleep(0.05)

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, Gone):
            # A request names an interpreter to run.
            if (uid := host.peer_uid(connection)) != os.geteuid():
                log.warning("refused a connection from user %d", uid)
            elif self._places.acquire(blocking=False):
                try:
                    caller = Caller(connection)
                    for line in _lines(connection):
                        if reply := self._answer(line, caller):
                            caller.send(reply)
                finally:
                    self._places.release()

    def _answer(self, line: bytes, caller: Caller) -> bytes | None:
        try:
            message = json.loads(line.decode())
        except (ValueError, RecursionError):
            return _error(
                None, OrtcacheError("the message is not JSON", None, protocol.PARSE_ERROR)
            )
        if (
            not isinstance(message, dict)
            or message.get("jsonrpc") != "2.0"
            or not isinstance(message.get("method"), str)
        ):
            text = "the message is not a single JSON-RPC 2.0 request"
            return _error(None, OrtcacheError(text, None, protocol.INVALID_REQUEST))
        name, params, number = message["method"], message.get("params", {}), message.get("id")
        caller.begin()
        try:
            if name not in self._methods:
                raise OrtcacheError(
                    f"there is no method {name[:80]!r}", None, protocol.METHOD_NOT_FOUND
                )
            if not isinstance(params, dict):
                raise OrtcacheError("params must be an object", None, protocol.INVALID_PARAMS)
            reply = frame(id=number, result=self._methods[name](params, caller))
        except OrtcacheError as error:
            reply = _error(number, error)
        except Gone:
            raise
        except Exception as error:
            log.exception("while answering %s", name)
            text, hint = f"an internal error in the daemon: {error!r}", "see `ortcache daemon logs`"
            reply = _error(number, OrtcacheError(text, hint, protocol.INTERNAL_ERROR))
        return reply if "id" in message else None


def _lines(connection: socket.socket) -> Iterator[bytes]:
    unread = b""
    while data := connection.recv(1 << 16):
        had_half = bool(unread)
        *lines, unread = (unread + data).split(b"\n")
        if len(unread) > MAX_REQUEST_BYTES:
            text = f"the message is longer than {MAX_REQUEST_BYTES:,} bytes"
            connection.sendall(_error(None, OrtcacheError(text, None, protocol.INVALID_REQUEST)))
            return
        if had_half != bool(unread):
            connection.settimeout(HALF_SENT_SECONDS if unread else None)
        yield from filter(bytes.strip, lines)


def _error(number: object, error: OrtcacheError) -> bytes:
    return frame(
        id=number, error={"code": error.code, "message": str(error), "data": {"hint": error.hint}}
    )
