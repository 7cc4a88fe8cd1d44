"""Starting, stopping and questioning the daemon from outside, whether or not it runs.

What is needed only without a daemon is imported only then, to keep `status` quick.
"""

import contextlib
import os
import signal
import sys
import time
from typing import TYPE_CHECKING, Any, NoReturn

from ortcache import connection, paths
from ortcache.protocol import HELLO, NotRunning, OrtcacheError, Unreachable

if TYPE_CHECKING:
    from ortcache.store.index import Index

# The time that a daemon gets to stop by itself, and then again to die.
STOP_SECONDS = 8.0


def start() -> int:
    pid: int = connection.call("hello", HELLO)["pid"]
    return pid


def stop() -> int | None:
    """Return the process that was stopped, if there was one. Works on a frozen daemon too."""
    from ortcache.daemon.lock import DaemonLock
    from ortcache.store.layout import Layout

    lock = DaemonLock(Layout().lock)
    try:
        pid: int = connection.call("shutdown", start=False)["pid"]
    except Unreachable:
        # One that is frozen, still starting, or speaks another protocol.
        time.sleep(0.05 if lock.holder() else 0)  # a new holder has written its id by then
        if not (pid := lock.holder() or 0):
            return None
        _signal(pid, signal.SIGTERM, signal.SIGCONT)
    for last_resort in (signal.SIGKILL, 0):
        deadline = time.monotonic() + STOP_SECONDS
        while time.monotonic() < deadline:
            if lock.holder() not in (pid, 0):
                return pid
            time.sleep(0.01)
        _signal(pid, last_resort)
    raise OrtcacheError(f"the daemon, process {pid}, does not end")


def _signal(pid: int, *numbers: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        for number in numbers:
            os.kill(pid, number)


def become_daemon(detach: bool) -> NoReturn:
    """Replace this process, so that the daemon does not carry the command line's imports."""
    flags = [] if detach else ["--foreground"]
    os.execv(sys.executable, [sys.executable, "-P", "-m", "ortcache.daemon", *flags])


def status(limit: int | None = None) -> dict[str, Any]:
    problems = []
    try:
        answer: dict[str, Any] = connection.call("status", {"limit": limit}, start=False)
        return answer
    except NotRunning:
        pass
    except Unreachable as error:
        problems.append(str(error))
    from ortcache.config import reading
    from ortcache.daemon import watchlist
    from ortcache.store import summary
    from ortcache.store.layout import Layout

    layout, settings = Layout(), reading.load()
    index = stored_index(problems)
    folders = watchlist.WatchList(layout).folders(settings)
    return {
        "daemon": {
            "running": False,
            "pid": None,
            "socket": str(layout.socket),
            "settings": paths.config_file(),
            "problems": problems,
        },
        "watched": [
            {"path": folder, "recipes": list(map(watchlist.describe, asks)), "problem": None}
            for folder, (_, asks) in folders.items()
        ],
        "builds": {"running": [], "queued": 0},
        "remote": settings.remote.url
        and {"url": settings.remote.url, "upload": settings.remote.upload, "problem": None},
        **summary.summarize(index, settings.store.max_size, limit),
    }


def explain(path: str) -> dict[str, Any]:
    try:
        answer: dict[str, Any] = connection.call("explain", {"path": path}, start=False)
        return answer
    except Unreachable:
        from ortcache.store import explanation

        return explanation.explain(stored_index([]), path)


def stored_index(problems: list[str]) -> "Index":
    """The index as it is on disk; empty, with the reason in ``problems``, if it cannot be read."""
    from ortcache.store import reader
    from ortcache.store.index import Index
    from ortcache.store.layout import Layout

    index = Index(Layout().index)
    try:
        index.load()
    except (reader.Damaged, reader.Busy) as error:
        problems.append(f"the index cannot be read ({error}); the daemon will rebuild it")
    except reader.OtherRevision:
        problems.append("the index is another release's; start the daemon to migrate it")
    return index
