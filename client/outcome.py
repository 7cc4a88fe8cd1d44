"""Telling the daemon, and `ortcache run`, how a session was served. Nothing here raises or waits.

Without a connection the message goes into a journal, which the next daemon reads.
"""

from __future__ import annotations

import json
import os
import re

from ortcache import connection, host, launch, paths, streak, views
from ortcache.guest import let_through
from ortcache.protocol import DEFAULT_MIN_SAVING, miss, one_line, pays, too_quick
from ortcache.signature import signature

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Reply = dict[str, Any]

# Beyond this no daemon is coming, and only counts are lost.
MAX_JOURNAL_BYTES = 1 << 20
# The kinds of miss that the daemon has yet to hear of.
UNMEASURED, NO_DAEMON, OURS = "unmeasured", "no daemon", "ours"
_REPORTED = ("path", "state", "reason", "saved", "miss", "quick", "bundle", "unbundled")
_MIN_SAVING = rb"""(?m)^[^#\n]*min_saving\s*=\s*["']?([\d.]+)\s*(ms)?"""


def tell(method: str, params: Reply) -> None:
    try:
        if not host.SUPPORTED or connection.notify(method, params):
            return
        if paths.is_ours_to_write(root := paths.cache_dir()):
            line = {"method": method, "params": params}
            _append(f"{root}/{paths.JOURNAL}", line, MAX_JOURNAL_BYTES)
    except Exception as error:
        let_through(error)


def of_miss(reply: Reply, ask: Reply | None, seconds: float | None) -> Reply:
    """After a plain load, which took this long unless the app insists. Return the last word."""
    kind, path = reply.get("miss"), reply.get("path")
    is_quick = kind == UNMEASURED and not pays(seconds or 0, reply["min_saving"])
    streak.note(reply, ask, is_quick)
    if kind == OURS:
        tell("missed", {"path": path, "reason": reply["reason"]})
    elif ask and path and kind in (UNMEASURED, NO_DAEMON):
        least = reply["min_saving"] if kind == UNMEASURED else likely_min_saving()
        told = {"path": path, "seconds": seconds}
        if seconds is not None and not pays(seconds, least):
            reply = reply | miss(too_quick(seconds, least)) | {"quick": True}
        elif kind == UNMEASURED:
            reply = reply | {"reason": "it is being built, since it is slow to load"}
        if kind == NO_DAEMON or reply["state"] == "building":
            told |= {"ask": ask, "sees": {one: signature(one) for one in views.named_in(path, ask)}}
        tell("missed", told)
    if (kind == NO_DAEMON or reply.get("alone")) and (problem := start_daemon()):
        reply = reply | miss(problem)
    return reply


def start_daemon() -> str | None:
    """Only after the load, so that it takes no core from that. Return why it cannot start."""
    try:
        root = paths.cache_dir()
        launch.start_unwaited(root, lambda: connection.listens(paths.socket_path(root)))
    except Exception as error:
        let_through(error)
        return one_line(error)
    return None


def report(reply: Reply, ask: Reply | None, is_session: bool) -> None:
    """For `ortcache run --summary` and its like."""
    for file in filter(None, os.environ.get(paths.REPORT, "").split(os.pathsep)):
        line = {name: reply.get(name) for name in _REPORTED} | {"session": is_session}
        line["ask"] = (
            ask if reply["state"] == "building" or line["quick"] or line["bundle"] else None
        )
        try:
            _append(file, line, None)
        except Exception as error:
            let_through(error)


def likely_min_saving() -> float:
    """For a reason, or to spare a question. The daemon reads the settings properly, and decides."""
    try:
        found = re.search(_MIN_SAVING, paths.read_settings(paths.config_file()))
        return float(found[1]) / (1000 if found[2] else 1) if found else DEFAULT_MIN_SAVING
    except Exception as error:
        let_through(error)
        return DEFAULT_MIN_SAVING


def _append(file: str, line: Reply, most: int | None) -> None:
    """In one write, so that processes need no lock. Without a limit the file must exist."""
    fd = host.open_file(file, os.O_WRONLY | os.O_APPEND | (os.O_CREAT if most else 0))
    try:
        if not most or os.fstat(fd).st_size < most:
            os.write(fd, (json.dumps(line) + "\n").encode())
    finally:
        os.close(fd)
