"""Runs the command of `ortcache run`, and with --summary, --wait or --require-hit, supervises it.

It then stays as the parent, and reads a report file to which each session appends a line of JSON.
The app waits for this module's imports, so what only one flag needs is imported on use.
"""

from __future__ import annotations

import contextlib
import os
import tempfile

from ortcache import host
from ortcache._common import paths
from ortcache._common.environment import is_disabled
from ortcache._common.protocol import OrtcacheError, decode
from ortcache.cli import handover
from ortcache.cli.output import badge, complain, progress, remark, short_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import IO, Any

    # A line of the report file, as ``messages.SummaryLine`` describes it. "ask" is its request.
    Line = dict[str, Any]

_OVERWRITTEN = "; a script that sets PYTHONPATH or LD_PRELOAD must keep what is in it already"


def run(
    command: list[str],
    *,
    summary: bool = False,
    wait: bool = False,
    require_hit: bool = False,
    python_only: bool = False,
) -> None:
    env = handover.environment(native=not python_only)
    if not (summary or wait or require_hit):
        handover.become(command, env)
    # Without a daemon or a bundle, a model that was only touched or copied would miss.
    needs_daemon = wait or (require_hit and not os.environ.get(paths.BUNDLE))
    if needs_daemon and not is_disabled():
        from ortcache.cli import control

        with contextlib.suppress(OrtcacheError):  # each session will give the reason
            control.start()
    with _report_file() as (report, name):
        # An outer `run` may have a report file too, and sessions write to all of them.
        env[paths.REPORT] = os.pathsep.join(filter(None, (name, env.get(paths.REPORT))))
        code = handover.supervise(command, env)
        lines = _parse_report(report.read())
    for line in lines:
        if line["state"] == "hit" and line["miss"]:
            line |= {"state": "built", "reason": "the app waited for the build"}
    sessions = [line for line in lines if line["session"]]
    missed = [line for line in sessions if line["state"] != "hit"]
    lacks_required_hit = require_hit and code == 0 and (missed or not sessions)
    with contextlib.suppress(OSError):  # standard error may be closed
        if summary or lacks_required_hit:
            _summarize(sessions if summary else missed)
            if not sessions:
                remark("no session was seen", _why_no_session(command[0], python_only=python_only))
        if lacks_required_hit:
            from ortcache.config.units import plural

            count = f"{len(missed):,} of {plural(len(sessions), 'session')} missed"
            complain(f"--require-hit: {count if sessions else 'there was no session'}")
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


def _why_no_session(program: str, *, python_only: bool) -> str:
    """Return the likely cause, worded to follow "no session was seen". It may be empty."""
    if is_disabled():
        return ": ORTCACHE_DISABLE is set"
    if python_only:
        return "; --python-only leaves native code alone"
    if problem := handover.native_problem():
        return f"; native apps are out of reach: {problem}"
    from ortcache.cli import elf_check

    problem = elf_check.obstacle(program)
    return f"; {program} is out of reach: {problem}; {elf_check.EMBED}" if problem else _OVERWRITTEN


def _summarize(shown: list[Line]) -> None:
    for line in shown:
        name = short_path(line["path"]) if line["path"] else "a model"
        if line.get("bundle"):
            detail = f"from the bundle {line['bundle']}"
        else:
            detail = line["reason"] or _saved(line["saved"] or 0)
        bundle_problem = line.get("unbundled")
        if bundle_problem and bundle_problem not in detail:
            detail = f"{bundle_problem}; {detail}"
        remark(badge(line["state"]), name, (f"  {detail}", "dim"))


def _saved(seconds: float) -> str:
    from ortcache.config.units import format_duration

    return f"{format_duration(abs(seconds))} {'saved' if seconds >= 0 else 'lost'}"


def _await_builds(lines: list[Line]) -> None:
    """Wait for the build of each distinct request, and report those that fail."""
    from ortcache._resolvers.daemon import call_about_model

    distinct = {repr([line["path"], line["ask"]]): line for line in lines if line["ask"]}
    for line in distinct.values():
        name, params = short_path(line["path"]), {"path": line["path"], "ask": line["ask"]}
        try:
            with progress(name) as report:
                reply = call_about_model("peek", params | {"wait": True, "implicit": True}, report)
        except OrtcacheError as error:
            reply = {"state": "failed", "reason": str(error)}
        if reply["state"] == "failed" and os.path.exists(line["path"]):
            remark(badge("failed"), name, f"  {reply['reason']}")


def _note_unbuilt(lines: list[Line]) -> None:
    """Remember the requests that caused no build, so that `export` can still build them."""
    if lines:
        from ortcache.store import unbuilt_requests
        from ortcache.store.paths import StorePaths

        with contextlib.suppress(OrtcacheError):
            unbuilt_requests.note(StorePaths(), [(line["path"], line["ask"]) for line in lines])
