"""The socket: JSON-RPC 2.0, one message a line, and a thread for each connection that is in use.

It uses threads and not asyncio, because a round trip is faster, and a stat that hangs on a network
mount delays only the client that caused it. One more thread holds all the quiet connections.
"""

import contextlib
import json
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

import msgspec

from ortcache import host
from ortcache._common import protocol
from ortcache._common.protocol import HEARTBEAT_SECONDS, MAX_REQUEST_BYTES, OrtcacheError, frame

log = logging.getLogger(__name__)

# Past this share of our descriptors, the connection that has been quiet longest is closed. Its
# client connects again when it has something to ask.
DESCRIPTOR_SHARE = 0.4
# A connection that has been quiet for this long gives its thread back.
QUIET_SECONDS = 0.5
# How long a message or a reply may stall once it has begun.
STALLED_SECONDS = 10.0
# The pause after the loop that accepts connections has failed.
RESTART_SECONDS = 0.1

T = TypeVar("T")


class Caller:
    """The other end of one connection."""

    def __init__(self, connection: host.Channel) -> None:
        self._connection = connection
        self._last_contact = 0.0
        self.pid = host.peer_pid(connection)
        self.root = host.Root(self.pid)
        # Bookkeeping that the answer need not wait for.
        self.afterwards: list[Callable[[], None]] = []

    def reset_heartbeat(self) -> None:
        self._last_contact = time.monotonic()

    def wait(self, event: threading.Event, deadline: float, doing: Callable[[], str]) -> bool:
        """Wait with heartbeats, and say whether the event came. Raises Gone if the client left."""
        while not event.wait(
            max(0, min(deadline, self._last_contact + HEARTBEAT_SECONDS) - time.monotonic())
        ):
            if time.monotonic() >= deadline:
                return False
            self.send(frame(method="progress", params={"doing": doing()}))
            self.reset_heartbeat()
        return True

    def with_heartbeat(self, work: Callable[[], T]) -> T:
        """Do long work in this thread, while another sends heartbeats if it can be started."""
        done = threading.Event()

        def beat() -> None:
            with contextlib.suppress(Gone):
                self.wait(done, math.inf, lambda: "working")

        heart = threading.Thread(target=beat, daemon=True)
        with contextlib.suppress(RuntimeError):
            heart.start()
        try:
            return work()
        finally:
            done.set()
            if heart.ident:
                heart.join()

    def send(self, message: bytes) -> None:
        try:
            self._connection.sendall(message)
        except OSError as error:
            raise Gone from error


class Gone(Exception):
    """The client has hung up."""


Method = Callable[[dict[str, Any], Caller], Any]


class Server:
    def __init__(self, path: str, methods: Mapping[str, Method]) -> None:
        self._methods = methods
        self._board = host.open_switchboard(path, _is_same_user)
        self._has_lost_listener = False
        threading.Thread(target=self._accept_forever, daemon=True).start()

    def listen(self) -> None:
        self._has_lost_listener = False
        try:
            self._board.listen()
        except BaseException:
            self._has_lost_listener = True
            raise

    def is_reachable(self) -> bool:
        """If not, as after the socket was deleted, the main thread must call ``listen`` again."""
        return not self._has_lost_listener and self._board.is_reachable()

    def close(self) -> None:
        self._board.close()

    def _accept_forever(self) -> None:
        """It must survive any error, or the daemon would hold its lock and serve nobody."""
        while True:
            try:
                max_quiet = int(host.descriptor_limit() * DESCRIPTOR_SHARE)
                for connection in self._board.ready(max_quiet):
                    with contextlib.suppress(OSError, MemoryError):
                        self._start(connection)
            except Exception as error:
                # The listener and the quiet connections went with the loop. Clients reconnect.
                self._has_lost_listener = True
                with contextlib.suppress(MemoryError):
                    log.error("while accepting connections: %r", error)
                time.sleep(RESTART_SECONDS)

    def _start(self, connection: host.Channel) -> None:
        serve = partial(self._serve, connection, quiet=QUIET_SECONDS, stalled=STALLED_SECONDS)
        try:
            threading.Thread(target=serve, daemon=True).start()
        except RuntimeError:
            # No thread can start. Then no task can either, so answering here cannot take long.
            self._serve(connection, quiet=0.001, stalled=QUIET_SECONDS)

    def _serve(self, connection: host.Channel, *, quiet: float, stalled: float) -> None:
        """Answer until the connection ends, or has been quiet for so many seconds."""
        try:
            with contextlib.closing((caller := Caller(connection)).root):
                for line in _lines(connection, quiet, stalled):
                    if line is None:
                        self._board.park(connection)
                        return
                    if reply := self._answer(line, caller):
                        caller.send(reply)
                    while caller.afterwards:
                        caller.afterwards.pop()()
        except (OSError, Gone):
            pass
        except Exception:
            log.exception("while serving a connection")
        connection.close()

    def _answer(self, line: bytes, caller: Caller) -> bytes | None:
        try:
            message = _decoded(line)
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
        caller.reset_heartbeat()
        try:
            if name not in self._methods:
                raise OrtcacheError(
                    f"there is no method {name[:80]!r}", None, protocol.METHOD_NOT_FOUND
                )
            if not isinstance(params, dict):
                raise OrtcacheError("params must be an object", None, protocol.INVALID_PARAMS)
            if b"\\u" in line and not is_text(params):
                text = "a string has a NUL, or a surrogate that stands for no byte"
                raise OrtcacheError(text, None, protocol.INVALID_PARAMS)
            reply = _result(number, self._methods[name](params, caller))
        except OrtcacheError as error:
            reply = _error(number, error)
        except Gone:
            raise
        except Exception as error:
            log.exception("while answering %s", name)
            text, hint = f"an internal error in the daemon: {error!r}", "see `ortcache daemon logs`"
            reply = _error(number, OrtcacheError(text, hint, protocol.INTERNAL_ERROR))
        return reply if "id" in message else None


def _is_same_user(connection: host.Channel) -> bool:
    """No other user may connect, because a request names an interpreter to run."""
    if (user := host.peer_uid(connection)) != host.user_id():
        log.warning("refused a connection from user %s", user)
    return user == host.user_id()


def _lines(connection: host.Channel, quiet: float, stalled: float) -> Iterator[bytes | None]:
    """Yield each message, or None after ``quiet`` seconds between two messages.

    Raises TimeoutError after ``stalled`` seconds in the middle of one.
    """
    unread, received_at = b"", 0.0
    host.limit_waits(connection, quiet, stalled)
    while True:
        try:
            data = connection.recv(1 << 16)
        except BlockingIOError:
            if not unread:
                yield None
            elif time.monotonic() > received_at + stalled:
                raise TimeoutError from None
            continue
        if not data:
            return
        received_at = time.monotonic()
        *lines, unread = (unread + data).split(b"\n")
        if len(unread) > MAX_REQUEST_BYTES:
            text = f"the message is longer than {MAX_REQUEST_BYTES:,} bytes"
            connection.sendall(_error(None, OrtcacheError(text, None, protocol.INVALID_REQUEST)))
            return
        yield from filter(bytes.strip, lines)


def _decoded(line: bytes) -> Any:
    """msgspec is much faster than json, but rejects the lone surrogates of non-UTF-8 paths."""
    try:
        return msgspec.json.decode(line)
    except (ValueError, msgspec.DecodeError):
        return json.loads(line.decode())


def _result(number: object, result: object) -> bytes:
    try:
        return msgspec.json.encode({"jsonrpc": "2.0", "id": number, "result": result}) + b"\n"
    except UnicodeEncodeError:
        return frame(id=number, result=result)


def is_text(params: object) -> bool:
    """Whether every string could be a file name, so that it can be stored and sent to a worker."""
    text = json.dumps(params, ensure_ascii=False).replace("\\\\", "")
    try:
        return b"\\u0000" not in os.fsencode(text)
    except UnicodeEncodeError:
        return False


def _error(number: object, error: OrtcacheError) -> bytes:
    return frame(
        id=number, error={"code": error.code, "message": str(error), "data": {"hint": error.hint}}
    )
