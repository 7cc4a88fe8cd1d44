"""Runs the command of `ortcache run`, and with --summary, --wait or --require-hit, supervises it.

It then stays as the parent, and reads a report file to which each session appends a line of JSON.
The app waits for this module's imports, so what only one flag needs is imported on use.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
import time

from ortcache import host
from ortcache._common import paths
from ortcache._common.environment import is_disabled
from ortcache._common.protocol import OrtcacheError, decode
from ortcache.cli import handover, summaries
from ortcache.cli.output import badge, progress, remark, short_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import IO

    from ortcache.cli.summaries import Line

_POLL_SECONDS = 0.1


def run(
    command: list[str],
    *,
    summary: bool = False,
    wait: bool = False,
    require_hit: bool = False,
    python_only: bool = False,
) -> None:
    env = handover.environment(native=not python_only)
    # The daemon and its builds end with the first process of a container.
    is_container = os.getpid() == 1
    needs_report = summary or wait or require_hit
    if not (needs_report or is_container):
        handover.become(command, env)
    was_cut_off = summary and summaries.was_daemon_cut_off()
    # Without a daemon or a bundle, a model that was only touched or copied would miss.
    needs_daemon = wait or (require_hit and not os.environ.get(paths.BUNDLE))
    if needs_daemon and not is_disabled():
        from ortcache.cli import control

        with contextlib.suppress(OrtcacheError):  # each session will give the reason
            control.start()
    with contextlib.ExitStack() as stack:
        try:
            report, name = stack.enter_context(_report_file())
        except OSError:
            if needs_report:
                raise
            handover.become(command, env)
        # An outer `run` may have a report file too, and sessions write to all of them.
        env[paths.REPORT] = os.pathsep.join(filter(None, (name, env.get(paths.REPORT))))
        code = handover.supervise(command, env)
        lines = _parse_report(report.read())
    sessions = [line for line in lines if line["session"]]
    lacks_required_hit = require_hit and code == 0 and not summaries.is_all_served(sessions)
    with contextlib.suppress(OSError):  # standard error may be closed
        if summary or lacks_required_hit:
            summaries.show(sessions, only_misses=not summary)
            if not sessions:
                summaries.explain_no_session(command[0], python_only=python_only)
        if not wait and (summary or is_container):
            summaries.warn_of_builds(lines, is_container=is_container, was_cut_off=was_cut_off)
        if lacks_required_hit:
            summaries.refuse(sessions)
    # A user who interrupts the app does not want to wait for its builds.
    if wait and not host.was_killed(code):
        _await_builds([line for line in lines if line["state"] == "building"])
        _note_unbuilt([line for line in lines if line["ask"] and line["state"] != "building"])
    host.exit_as(1 if lacks_required_hit else code)


@contextlib.contextmanager
def _report_file() -> Iterator[tuple[IO[bytes], str]]:
    """Yield an empty temporary file, and the path by which the app can open it."""
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(tempfile.NamedTemporaryFile(prefix="ortcache-run-"))
            found: tuple[IO[bytes], str] = (file, file.name)
        except OSError:  # no folder is writable, as in a read-only container
            if not (nameless := host.nameless_file()):
                raise
            fd, path = nameless
            found = (stack.enter_context(open(fd, "rb")), path)
        yield found


def _parse_report(report: bytes) -> list[Line]:
    found = []
    for line in report.splitlines():
        with contextlib.suppress(ValueError):  # cut short by a full disk
            found.append(decode(line.decode()))
    return found


def _await_builds(lines: list[Line]) -> None:
    """Wait for the build of each distinct request, and report those that fail."""
    from ortcache._resolvers.daemon import call_about_model

    distinct = {repr([line["path"], line["ask"]]): line for line in lines if line["ask"]}
    for line in distinct.values():
        name, params = short_path(line["path"]), {"path": line["path"], "ask": line["ask"]}
        try:
            with progress(name) as report:
                reply = call_about_model("peek", params | {"wait": True, "implicit": True}, report)
                # A build that has its own copy goes on after the app has deleted the model.
                while doing := _step_of_build(line["path"]):
                    report(doing)
                    time.sleep(_POLL_SECONDS)
        except OrtcacheError as error:
            reply = {"state": "failed", "reason": str(error)}
        if reply["state"] == "failed" and os.path.exists(line["path"]):
            remark(badge("failed"), name, f"  {reply['reason']}")


def _step_of_build(deleted: str) -> str | None:
    from ortcache.cli import control

    running = () if os.path.exists(deleted) else control.status(limit=0)["builds"]["running"]
    return next((build["doing"] for build in running if build["path"] == deleted), None)


def _note_unbuilt(lines: list[Line]) -> None:
    """Remember the requests that caused no build, so that `export` can still build them."""
    if lines:
        from ortcache.store import unbuilt_requests
        from ortcache.store.paths import StorePaths

        with contextlib.suppress(OrtcacheError):
            asked = [(line["path"] or line.get("size"), line["ask"]) for line in lines]
            unbuilt_requests.note(StorePaths(), asked)
