"""Starts and stops the daemon, and gets the data for `status`, `explain` and `ls`.

Those three commands never start a daemon. If none answers, their data is computed from the store on
disk, by the daemon's own reporting code. That code is imported only then, to keep `status` quick.
"""

import os
import sys
import time
from typing import TYPE_CHECKING, Any, NoReturn

from ortcache import host
from ortcache._common import paths
from ortcache._common.protocol import (
    HELLO,
    METHOD_NOT_FOUND,
    NotRunning,
    OrtcacheError,
    Unreachable,
)
from ortcache._resolvers import connection, launch
from ortcache.store import enabled

if TYPE_CHECKING:
    from ortcache.config.reading import LiveSettings
    from ortcache.daemon.view import StateView
    from ortcache.store.index import Index

# How long `stop` waits for the daemon to exit, both before and after killing it.
STOP_SECONDS = 8.0
_NO_DAEMON = "it is not being built, since no daemon is running"
_NO_DAEMON_ADVICE = (
    "`ortcache daemon start` goes on with it; "
    "a job whose container ends with its app needs `ortcache run --wait`"
)


def start() -> int:
    """Start the daemon unless it is running, and return its process id."""
    pid: int = connection.call("hello", HELLO)["pid"]
    return pid


def stop() -> int | None:
    """Stop the daemon, even a frozen one. Return its process id, or None if none was running.

    Signals go only to a process that ``launch.lock_holder`` has identified just before.
    """
    launch.await_start(root := paths.cache_dir())
    try:
        pid: int = connection.call("shutdown", start=False)["pid"]
    except Unreachable:
        # The lock reveals a daemon that is frozen, is starting, or speaks another protocol.
        holder = launch.lock_holder(root)
        if holder is None:
            return None
        if holder == launch.UNIDENTIFIED:
            raise launch.HeldElsewhere(root) from None
        pid = holder
        host.ask_to_stop(pid)
    for _ in range(2):  # once after the request to stop, and once after the kill
        deadline = time.monotonic() + STOP_SECONDS
        while time.monotonic() < deadline:
            if launch.lock_holder(root) not in (pid, launch.UNIDENTIFIED):
                return pid
            time.sleep(0.01)
        if launch.lock_holder(root) == pid:
            host.kill(pid)
    raise OrtcacheError(f"the daemon, process {pid}, does not end")


def become_daemon(detach: bool) -> NoReturn:
    """Replace this process, so that the daemon does not carry the command line's imports."""
    flags = [] if detach else ["--foreground"]
    host.become([sys.executable, "-P", "-m", "ortcache.daemon", *flags], dict(os.environ))


def status(limit: int | None = None) -> dict[str, Any]:
    """Return the data for `status`, with at most ``limit`` models."""
    try:
        found = _call_running_daemon("status", {"limit": limit})
    except Unreachable as error:
        found = _status_from_disk(limit, [] if isinstance(error, NotRunning) else [str(error)])
    environments = filter(enabled.Environment.has_hook, enabled.read(paths.cache_dir()))
    return found | {"enabled": [{"path": one.prefix, "python": one.python} for one in environments]}


def _status_from_disk(limit: int | None, problems: list[str]) -> dict[str, Any]:
    from ortcache.daemon import report
    from ortcache.daemon.watch import watchlist
    from ortcache.store.paths import StorePaths

    store = StorePaths()
    live_settings, view = _state_from_disk(problems)
    folders = watchlist.WatchList(store, live_settings).folders()
    settings = live_settings.current
    remote = None
    if settings.remote.url:
        remote = {"url": settings.remote.url, "upload": settings.remote.upload, "problem": None}
    # A daemon that is busy, frozen or still starting does not answer, but it holds the lock.
    pid = launch.lock_holder(str(store.root))
    if pid == launch.UNIDENTIFIED:
        problems.append(str(launch.HeldElsewhere(str(store.root))))
    elif pid and not problems:
        problems.append("the daemon does not listen yet, or any more")
    return {
        "daemon": {
            "running": pid is not None,
            "pid": pid or None,
            "socket": store.socket,
            "settings": paths.config_file(),
            "problems": problems,
        },
        "watched": [
            {"path": folder, "recipes": list(map(watchlist.describe, requests)), "problem": None}
            | dict(zip(watchlist.GLOBS, tree.globs, strict=True))
            for folder, (tree, requests) in folders.items()
        ],
        "builds": {"running": [], "queued": 0},
        "remote": remote,
        **report.status(view, settings.store.max_size, limit),
    }


def explain(path: str) -> dict[str, Any]:
    """Return the data for `explain`."""
    try:
        return _call_running_daemon("explain", {"path": path})
    except Unreachable:
        from ortcache.daemon import report
        from ortcache.store import journal
        from ortcache.store.paths import StorePaths

        _, view = _state_from_disk(problems=[])
        found = report.explain(view, store := StorePaths(), path)
    is_in_journal = any(
        params.get("path") == path and params.get("ask") for _, params in journal.read(store)
    )
    is_pending = found["state"] == "pending" or (found["state"] == "unknown" and is_in_journal)
    if is_pending and os.path.exists(path) and launch.lock_holder(str(store.root)) is None:
        found |= {"state": "pending", "reason": _NO_DAEMON, "next": _NO_DAEMON_ADVICE}
    return found


def foreign_store() -> str | None:
    """Return why this user cannot use the cache folder, or None if they can."""
    return paths.unusable(paths.cache_dir())


def listing() -> list[dict[str, Any]]:
    """Return the rows for `ls`, one for each artifact."""
    try:
        return list(_call_running_daemon("ls", {})["artifacts"])
    except OrtcacheError as error:
        # Release 0.1.0's daemon has no such method.
        if not isinstance(error, Unreachable) and error.code != METHOD_NOT_FOUND:
            raise
    from ortcache.daemon import report

    _, view = _state_from_disk(problems=[])
    return report.listing(view)


def _call_running_daemon(method: str, params: dict[str, Any]) -> dict[str, Any]:
    """Call a method without starting a daemon. If an app is starting one, wait for that."""
    try:
        return dict(connection.call(method, params, start=False))
    except NotRunning:
        launch.await_start(paths.cache_dir())
    return dict(connection.call(method, params, start=False))


def _state_from_disk(problems: list[str]) -> "tuple[LiveSettings, StateView]":
    """Return the settings and the state that the next daemon will start with. Write nothing.

    The state includes the sessions that apps have recorded in the journal while no daemon ran.
    """
    from ortcache.config.reading import LiveSettings
    from ortcache.daemon.state import State
    from ortcache.store import journal, pins
    from ortcache.store.paths import StorePaths

    settings, store = LiveSettings(paths.config_file()), StorePaths()
    state = State(stored_index(problems), time.time, settings.limits)
    try:
        state.pins_changed(pins.read(store))
    except ValueError as error:
        problems.append(str(error))
    if (foreign := foreign_store()) and not any(foreign in problem for problem in problems):
        problems.append(f"{foreign}; {paths.NO_STORE_HINT}")
    for demand in state.view.index.demands:
        is_watched = any(one.watched for one in demand.wants.values())
        if not is_watched and not os.path.exists(demand.path):
            state.model_forgotten(demand.path)
    for method, params in journal.read(store):
        reason, path = params.get("reason"), params.get("path")
        if method == "loaded" and params.get("alone") and not params.get("error"):
            state.count_lookup(None)
        elif method == "missed":
            state.count_lookup("bypassed" if reason else "reading")
            if reason and isinstance(path, str) and os.path.exists(path):
                state.model_skipped(path, str(reason))
    return settings, state.view


def stored_index(problems: list[str]) -> "Index":
    """Read the index. If that fails, return an empty one and add the reason to ``problems``."""
    from ortcache.store import reader
    from ortcache.store.index import Index
    from ortcache.store.paths import StorePaths

    index = Index(StorePaths().index)
    try:
        index.load()
    except (reader.Damaged, reader.Busy) as error:
        problems.append(f"the index cannot be read ({error}); the daemon will rebuild it")
    except reader.OtherRevision:
        problems.append("the index is another release's; start the daemon to migrate it")
    return index
