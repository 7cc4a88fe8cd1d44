"""Calls to the daemon, over one kept connection.

A call takes the connection and puts it back afterwards, or makes its own while another thread has
it, so threads need no lock and one that waits for a build holds up no other. A forked child starts
with none. The sockets are the interpreter's own, below what gevent or a test suite puts in their
place: creating a session must not switch to another greenlet, since a plain one does not.

A daemon that goes silent costs one deadline. Its connection is then kept aside, and later calls
fail at once for as long as the late answer has not arrived on it.
"""

from __future__ import annotations

import json
import time

from ortcache import holds, host, launch, paths
from ortcache.guest import Descriptor, let_through
from ortcache.protocol import (
    HELLO,
    OLDEST_SAFE_DAEMON,
    PROTOCOL_MISMATCH,
    SILENCE_SECONDS,
    VERSION,
    NotRunning,
    OrtcacheError,
    Unreachable,
    frame,
    release,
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
# A caller that has asked to wait sits out this many silences of a daemon that is merely slow.
_SLOW_SILENCES = 10
_POLL_SECONDS = 0.01

_idle: dict[str, Descriptor] = {}
_stalled: dict[str, Descriptor] = {}
_ousted: set[str] = set()


class Connection:
    """A socket for the length of one ``with`` block. Nothing closes it later, unasked."""

    def __init__(self, kept: Descriptor | None = None) -> None:
        self.is_new = kept is None
        self._kept = kept
        if kept:
            self._use(kept)
        self._unread = b""
        # Called when the daemon is silent, to decide whether to go on waiting.
        self.is_worth_waiting: Callable[[], bool] = lambda: False
        self._keep_in: tuple[dict[str, Descriptor], str] | None = None

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *exception: object) -> None:
        if kept := self._kept:
            self._socket.detach()
            place = self._keep_in
            if not (place and kept.is_spare() and place[0].setdefault(place[1], kept) is kept):
                kept.close()

    def _use(self, kept: Descriptor) -> None:
        self._kept, self._socket = kept, host.channel(kept.fd)
        self._socket.settimeout(SILENCE_SECONDS)

    def keep(self, table: dict[str, Descriptor], root: str) -> None:
        self._keep_in = (table, root)

    def open(self, path: str) -> None:
        try:
            self._use(Descriptor(host.connect(path, SILENCE_SECONDS)))
        except (FileNotFoundError, ConnectionRefusedError, NotADirectoryError):
            raise NotRunning("the daemon is not running", "run `ortcache daemon start`") from None
        # The answers name files that the app will load.
        if host.peer_uid(self._socket) != host.user_id():
            raise Unreachable(f"the socket {path} is served by another user")
        for part in host.socket_parts(path):
            if not host.is_private(part):
                hint = f"run `{host.how_to_make_private(part)}`"
                raise Unreachable(f"{part} is open to other users", hint)

    def send(self, **members: object) -> None:
        host.send_all(self._socket, frame(**members))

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
            parts.append(self._receive())
            if not parts[-1]:
                raise ConnectionResetError("it closed the connection")
        line, _, self._unread = b"".join(parts).partition(b"\n")
        return line.decode()

    def _receive(self) -> bytes:
        for _ in range(_SLOW_SILENCES - 1):
            try:
                return self._socket.recv(1 << 16)
            except (TimeoutError, BlockingIOError) as error:
                let_through(error)
                if not self.is_worth_waiting():
                    raise
        return self._socket.recv(1 << 16)

    def is_silent(self) -> bool:
        self._socket.settimeout(0)
        try:
            self._socket.recv(1)
        except OSError as error:
            let_through(error)
            return isinstance(error, BlockingIOError)
        return False


def call(
    method: str,
    params: object = None,
    *,
    start: bool = True,
    only_replace: bool = False,
    wait: float | None = True,
    progress: Progress | None = None,
) -> Any:
    """Call the daemon of this ``ORTCACHE_DIR``, starting it if need be and allowed.

    With ``only_replace``, one is started only in the place of an older release's. ``wait`` is the
    caller's, as ``session`` takes it. With True, a slow daemon gets more time to start and answer.
    """
    if not host.SUPPORTED:
        raise Unreachable("the daemon runs on Linux, macOS and Windows only")
    root = paths.cache_dir()
    if stalled := _take(_stalled, root):
        with Connection(stalled) as connection:
            if connection.is_silent():
                connection.keep(_stalled, root)
                raise Unreachable(_SILENT, _RESTART)
    problem = ""
    for _ in range(_TRIES):
        with Connection(_take(_idle, root)) as connection:
            if start and wait is True:
                connection.is_worth_waiting = lambda: _is_running(paths.cache_dir())
            try:
                is_current = not connection.is_new or _connect(
                    connection, root, start=start, only_replace=only_replace, wait=wait
                )
                result = connection.call(method, params or {}, progress)
            except Unreachable:
                # Another machine may have claimed a shared home's cache folder meanwhile.
                if root == (root := paths.cache_dir()):
                    raise
            except (OSError, ValueError, KeyError, TypeError) as error:
                let_through(error)
                if isinstance(error, (TimeoutError, BlockingIOError)):
                    connection.keep(_stalled, root)
                    raise Unreachable(_SILENT, _RESTART) from None
                problem = str(error)
            else:
                if is_current:
                    connection.keep(_idle, root)
                return result
    launch.check_usable(root)
    raise Unreachable(f"the daemon could not be reached: {problem}", "run `ortcache doctor`")


def notify(method: str, params: object) -> bool:
    """Tell the daemon something and wait for nothing. False if no connection is at hand."""
    try:
        if kept := _take(_idle, root := paths.cache_dir()):
            with Connection(kept) as connection:
                connection.send(method=method, params=params)
                connection.keep(_idle, root)
            return True
    except Exception as error:
        let_through(error)
    return False


def _take(table: dict[str, Descriptor], root: str) -> Descriptor | None:
    kept = table.pop(root, None)
    return kept if kept and kept.is_ours() else None


def _is_running(root: str) -> bool:
    """Whether the daemon is a process that can be seen from here, and has not been stopped."""
    pid = launch.lock_holder(root)
    activity = host.activity(pid) if pid else None
    is_stopped = activity is not None and activity[0]
    return bool(pid) and not is_stopped


def _connect(
    connection: Connection, root: str, *, start: bool, only_replace: bool, wait: float | None
) -> bool:
    """Return whether later calls may use this daemon too."""
    path = paths.socket_path(root)
    try:
        connection.open(path)
    except NotRunning:
        if not start or (only_replace and root not in _ousted):
            raise
        _ousted.discard(root)
        launch.start_daemon(root, lambda: listens(path), wait)
        connection.open(path)
    except Unreachable as error:
        if problem := paths.unusable(root):
            raise Unreachable(f"{error}: {problem}; {paths.NO_STORE_HINT}") from None
        raise
    try:
        theirs = connection.call("hello", {**HELLO, "token": holds.token()})["version"]
    except OrtcacheError as error:
        if error.code != PROTOCOL_MISMATCH:
            raise
        raise Unreachable(str(error), _RESTART) from None
    if release(theirs) >= release(VERSION):
        return True
    if not start:
        return False
    # After an upgrade the old daemon would start workers of the new release.
    if launch.has_own_daemon():
        connection.call("shutdown", {})
        _ousted.add(root)
        for _ in range(round(SILENCE_SECONDS / _POLL_SECONDS)):
            if not listens(path):
                break
            time.sleep(_POLL_SECONDS)
    elif not launch.replace_daemon(root):
        if release(theirs) >= release(OLDEST_SAFE_DAEMON):
            return True
        raise Unreachable(
            f"the daemon is release {theirs}, which does not try its artifacts; upgrade ortcache"
        )
    raise ConnectionResetError(f"version {theirs} is running, and {VERSION} is installed")


def listens(path: str) -> bool:
    try:
        with Connection() as connection:
            connection.open(path)
    except NotRunning:
        return False
    return True


def _forget() -> None:
    try:
        for table in (_idle, _stalled):
            while table:
                table.popitem()[1].close()
    except Exception:  # Python would print it
        pass


host.after_fork(_forget)
