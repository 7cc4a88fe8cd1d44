"""Starting, stopping and questioning the daemon from outside, whether or not it runs.

What is needed only without a daemon is imported only then, to keep `status` quick.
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

if TYPE_CHECKING:
    from ortcache.config.reading import LiveSettings
    from ortcache.daemon.view import StateView
    from ortcache.store.index import Index

# The time that a daemon gets to stop by itself, and then again to die.
STOP_SECONDS = 8.0


def start() -> int:
    pid: int = connection.call("hello", HELLO)["pid"]
    return pid


def stop() -> int | None:
    """Return the process that was stopped, if there was one. Works on a frozen daemon too.

    Signals go only to a process that ``launch.lock_holder`` has identified just before.
    """
    launch.await_start(root := paths.cache_dir())
    try:
        pid: int = connection.call("shutdown", start=False)["pid"]
    except Unreachable:
        # One that is frozen, still starting, or speaks another protocol.
        holder = launch.lock_holder(root)
        if holder is None:
            return None
        if holder == launch.UNIDENTIFIED:
            raise launch.HeldElsewhere(root) from None
        host.ask_to_stop(pid := holder)
    for _ in ("asked", "killed"):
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
    problems = []
    try:
        return _ask("status", {"limit": limit})
    except NotRunning:
        pass
    except Unreachable as error:
        problems.append(str(error))
    from ortcache.daemon import report
    from ortcache.daemon.watch import watchlist
    from ortcache.store.paths import StorePaths

    store, live, now = StorePaths(), *_stored(problems)
    folders, settings = watchlist.WatchList(store, live).folders(), live.current
    # One that is busy, frozen or still starting holds the lock all the same.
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
            {"path": folder, "recipes": list(map(watchlist.describe, asks)), "problem": None}
            | dict(zip(watchlist.GLOBS, tree.globs, strict=True))
            for folder, (tree, asks) in folders.items()
        ],
        "builds": {"running": [], "queued": 0},
        "remote": settings.remote.url
        and {"url": settings.remote.url, "upload": settings.remote.upload, "problem": None},
        **report.status(now, settings.store.max_size, limit),
    }


def explain(path: str) -> dict[str, Any]:
    try:
        return _ask("explain", {"path": path})
    except Unreachable:
        from ortcache.daemon import report
        from ortcache.store.paths import StorePaths

        return report.explain(_stored([])[1], StorePaths(), path)


def foreign_store() -> str | None:
    return paths.unusable(paths.cache_dir())


def listing() -> list[dict[str, Any]]:
    try:
        return list(_ask("ls", {})["artifacts"])
    except OrtcacheError as error:
        # Release 0.1.0's daemon has no such method.
        if not isinstance(error, Unreachable) and error.code != METHOD_NOT_FOUND:
            raise
    from ortcache.daemon import report

    return report.listing(_stored([])[1])


def _ask(method: str, params: dict[str, Any]) -> dict[str, Any]:
    """Starts no daemon, but waits for one that an app is starting."""
    try:
        return dict(connection.call(method, params, start=False))
    except NotRunning:
        launch.await_start(paths.cache_dir())
    return dict(connection.call(method, params, start=False))


def _stored(problems: list[str]) -> "tuple[LiveSettings, StateView]":
    """As the next daemon will see it, with what apps have noted meanwhile. Nothing is written."""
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
    for method, params in journal.read(store):
        reason, path = params.get("reason"), params.get("path")
        if method == "loaded" and params.get("alone") and not params.get("error"):
            state.count_lookup(None)
        elif method == "missed":
            state.count_lookup("bypassed" if reason else "reading")
            if reason and isinstance(path, str):
                state.model_skipped(path, str(reason))
    return settings, state.view


def stored_index(problems: list[str]) -> "Index":
    """The index as it is on disk; empty, with the reason in ``problems``, if it cannot be read."""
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
