"""Calls to the daemon, over one connection that stays open between them.

A call takes the connection and puts it back afterwards, or makes its own while another thread has
it. So threads need no lock, and one that waits for a build holds up no other. A forked child starts
with none. The sockets are the interpreter's own, below what gevent or a test suite puts in their
place: creating a session must not switch to another greenlet, since a plain one does not.

A daemon that goes silent costs one deadline. Its connection is then put aside, and later calls
fail at once for as long as the late answer has not arrived on it.
"""

from __future__ import annotations

from time import sleep

from ortcache import _host
from ortcache._bookkeeping import holds
from ortcache._common import VERSION, paths, protocol
from ortcache._common.embedding import Descriptor, reraise_app_exception
from ortcache._common.protocol import SILENCE_SECONDS, NotRunning, OrtcacheError, Unreachable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, Literal

    from ortcache._common.messages import HelloReply

    Progress = Callable[[str], None]
    # Whether a daemon may be started: always, never, or only to replace an older release's.
    Start = bool | Literal["to replace"]

_SILENT = f"the daemon did not answer within {SILENCE_SECONDS:g} s"
_RESTART = "run `ortcache daemon restart`"
# The first try may find an old connection dead, and the second may see the daemon killed.
_TRIES = 3
# A caller that has asked to wait sits out this many silences of a daemon that is merely slow.
_SLOW_SILENCES = 10
_POLL_SECONDS = 0.01

# By cache folder: the connection to use next, and one on which the daemon has gone silent.
_idle: dict[str, Connection] = {}
_stalled: dict[str, Connection] = {}
# The cache folders whose older daemon we have stopped, and owe a new one.
_to_replace: set[str] = set()


class Connection:
    """A socket that is closed at the end of a ``with`` block, unless the block has saved it."""

    def __init__(self) -> None:
        self.descriptor: Descriptor | None = None
        # Called when the daemon is silent, to decide whether to go on waiting.
        self.is_worth_waiting: Callable[[], bool] | None = None
        self._unread = b""
        self._save_in: tuple[dict[str, Connection], str] | None = None

    def __enter__(self) -> Connection:
        self._save_in = self.is_worth_waiting = None
        return self

    def __exit__(self, *exception: object) -> None:
        if self._save_in and self.descriptor and self.descriptor.is_spare():
            table, root = self._save_in
            if table.setdefault(root, self) is self:
                return
        self.close()

    def close(self) -> None:
        if self.descriptor:
            self.descriptor.close()

    def save(self, table: dict[str, Connection], root: str) -> None:
        self._save_in = (table, root)

    def open(self, path: str) -> None:
        try:
            self.descriptor = Descriptor(_host.connect(path, SILENCE_SECONDS))
            self._socket = _host.channel(self.descriptor.fd)
            self._socket.settimeout(SILENCE_SECONDS)
            # A daemon that is stopping may delete its socket between these two steps.
            self._check_is_ours(path)
        except (FileNotFoundError, ConnectionRefusedError, NotADirectoryError):
            raise NotRunning("the daemon is not running", "run `ortcache daemon start`") from None

    def _check_is_ours(self, path: str) -> None:
        """The answers name files that the app will load, so they must come from this user."""
        if _host.peer_uid(self._socket) != _host.user_id():
            raise Unreachable(f"the socket {path} is served by another user")
        for part in _host.socket_parts(path):
            if not _host.is_private(part):
                hint = f"run `{_host.how_to_make_private(part)}`"
                raise Unreachable(f"{part} is open to other users", hint)

    def send(self, **members: object) -> None:
        _host.send_all(self._socket, protocol.frame(**members))

    def call(self, method: str, params: object, progress: Progress | None = None) -> Any:
        self.send(id=1, method=method, params=params)
        while "id" not in (message := protocol.decode(self._line())):
            if progress:
                progress(message["params"]["doing"])
        if error := message.get("error"):
            raise OrtcacheError(error["message"], error.get("data", {}).get("hint"), error["code"])
        return message["result"]

    def is_silent(self) -> bool:
        """Whether the daemon has neither sent anything nor closed the connection."""
        self._socket.settimeout(0)
        try:
            self._socket.recv(1)
        except OSError as error:
            reraise_app_exception(error)
            return isinstance(error, BlockingIOError)
        return False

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
                reraise_app_exception(error)
                if not (self.is_worth_waiting and self.is_worth_waiting()):
                    raise
        return self._socket.recv(1 << 16)


def call(
    method: str,
    params: object = None,
    *,
    start: Start = True,
    wait: float | None = True,
    progress: Progress | None = None,
) -> Any:
    """Call the daemon of this ``ORTCACHE_DIR``, starting it if need be and allowed.

    ``wait`` is the caller's, as ``session`` takes it. With True, a slow daemon gets more time to
    start and to answer.
    """
    if not _host.SUPPORTED:
        raise Unreachable("the daemon runs on Linux, macOS and Windows only")
    root = paths.cache_dir()
    if stalled := _take(_stalled, root):
        with stalled:
            if stalled.is_silent():
                stalled.save(_stalled, root)
                raise Unreachable(_SILENT, _RESTART)
    problem = ""
    for _ in range(_TRIES):
        with _take(_idle, root) or Connection() as connection:
            if start and wait is True:
                connection.is_worth_waiting = _is_running
            try:
                is_open = connection.descriptor is not None
                is_current = is_open or _connect(connection, root, start, wait)
                result = connection.call(method, params or {}, progress)
            except Unreachable:
                # Another machine may have claimed a shared home's cache folder meanwhile.
                if (now := paths.cache_dir()) == root:
                    raise
                root = now
            except (OSError, ValueError, KeyError, TypeError) as error:
                reraise_app_exception(error)
                if isinstance(error, (TimeoutError, BlockingIOError)):
                    connection.save(_stalled, root)
                    raise Unreachable(_SILENT, _RESTART) from None
                problem = str(error)
            else:
                if is_current:
                    connection.save(_idle, root)
                return result
    paths.check_usable(root)
    raise Unreachable(f"the daemon could not be reached: {problem}", "run `ortcache doctor`")


def notify(method: str, params: object) -> bool:
    """Tell the daemon something and wait for nothing. False if no connection is at hand."""
    try:
        if connection := _take(_idle, root := paths.cache_dir()):
            with connection:
                connection.send(method=method, params=params)
                connection.save(_idle, root)
            return True
    except Exception as error:
        reraise_app_exception(error)
    return False


def introduce() -> None:
    """Connect to the daemon if it runs, so that it knows this process."""
    try:
        call("hello", protocol.HELLO, start=False)
    except OrtcacheError:
        return


def listens(path: str) -> bool:
    try:
        with Connection() as connection:
            connection.open(path)
    except NotRunning:
        return False
    return True


def _take(table: dict[str, Connection], root: str) -> Connection | None:
    found = table.pop(root, None)
    return found if found and found.descriptor and found.descriptor.is_ours() else None


def _is_running() -> bool:
    """Whether the daemon is a process that can be seen from here, and has not been stopped."""
    from ortcache._resolvers import launch

    pid = launch.lock_holder(paths.cache_dir())
    activity = _host.activity(pid) if pid else None
    is_stopped = activity is not None and activity[0]
    return bool(pid) and not is_stopped


def _connect(connection: Connection, root: str, start: Start, wait: float | None) -> bool:
    """Open the connection and greet the daemon. Return whether later calls may use it too."""
    path = paths.socket_path(root)
    try:
        connection.open(path)
    except NotRunning:
        if not (start is True or (start and root in _to_replace)):
            raise
        from ortcache._resolvers import launch

        _to_replace.discard(root)
        launch.start_daemon(root, lambda: listens(path), wait)
        connection.open(path)
    except Unreachable as error:
        if problem := paths.unusable(root):
            raise Unreachable(f"{error}: {problem}; {paths.NO_STORE_HINT}") from None
        raise
    try:
        hello: HelloReply = connection.call("hello", {**protocol.HELLO, "token": holds.token()})
    except OrtcacheError as error:
        if error.code != protocol.PROTOCOL_MISMATCH:
            raise
        raise Unreachable(str(error), _RESTART) from None
    if protocol.release(hello["version"]) >= protocol.release(VERSION):
        return True
    if start:
        _replace_older_daemon(connection, root, hello["version"])
    return bool(start)


def _replace_older_daemon(connection: Connection, root: str, version: str) -> None:
    """After an upgrade, the old daemon would start workers of the new release.

    Raises ConnectionResetError if the caller is to connect again. Returns if the daemon cannot be
    replaced, but is safe to use.
    """
    from ortcache._resolvers import launch

    if launch.has_own_daemon():
        connection.call("shutdown", {})
        _to_replace.add(root)
        for _ in range(round(SILENCE_SECONDS / _POLL_SECONDS)):
            if not listens(paths.socket_path(root)):
                break
            sleep(_POLL_SECONDS)
    elif not launch.replace_daemon(root):
        if protocol.release(version) >= protocol.release(protocol.OLDEST_SAFE_DAEMON):
            return
        raise Unreachable(
            f"the daemon is release {version}, which does not try its artifacts; upgrade ortcache"
        )
    raise ConnectionResetError(f"version {version} is running, and {VERSION} is installed")


def _close_all() -> None:
    try:
        for table in (_idle, _stalled):
            while table:
                table.popitem()[1].close()
    except Exception:  # Python would print it
        pass


_host.after_fork(_close_all)
