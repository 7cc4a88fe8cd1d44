"""The commands `run` and `env`, which put unmodified apps through the cache.

A plain `run` replaces this process with the command. With --summary, --wait or --require-hit it
stays as the parent, and reads a report file to which each session appends a line of JSON.
"""

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import IO, Annotated, Any

import typer

from ortcache import host
from ortcache._common import paths
from ortcache._common.environment import is_disabled
from ortcache._common.protocol import OrtcacheError
from ortcache._resolvers.daemon import call_about_model
from ortcache.cli import control, elf_check, handover, shells
from ortcache.cli.arguments import Json, checked
from ortcache.cli.output import badge, complain, emit, progress, remark, short_path
from ortcache.config.names import choice
from ortcache.config.units import format_duration, plural

_OVERWRITTEN = "; a script that sets PYTHONPATH or LD_PRELOAD must keep what is in it already"

# A line of the report file, as ``messages.SummaryLine`` describes it. "ask" is its request.
Line = dict[str, Any]


def run(
    command: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="The app and its arguments.")
    ],
    summary: Annotated[
        bool, typer.Option("--summary", help="Afterwards, say how each session was served.")
    ] = False,
    wait: Annotated[
        bool, typer.Option("--wait", help="Return only when the app's builds have ended.")
    ] = False,
    require_hit: Annotated[
        bool, typer.Option("--require-hit", help="Exit with 1 unless every session was a hit.")
    ] = False,
    python_only: Annotated[
        bool, typer.Option("--python-only", help="Leave native code alone.")
    ] = False,
) -> None:
    """Run an unmodified app, and all that it starts, through the cache.

    Example: ortcache run --summary -- python app.py
    """
    env = handover.environment(native=not python_only)
    if not (summary or wait or require_hit):
        handover.become(command, env)
    # Without a daemon or a bundle, a model that was only touched or copied would miss.
    needs_daemon = wait or (require_hit and not os.environ.get(paths.BUNDLE))
    if needs_daemon and not is_disabled():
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
            count = f"{len(missed):,} of {plural(len(sessions), 'session')} missed"
            complain(f"--require-hit: {count if sessions else 'there was no session'}")
    # A user who interrupts the app does not want to wait for its builds.
    if wait and not host.was_killed(code):
        _await_builds([line for line in lines if line["state"] == "building"])
        _note_unbuilt([line for line in lines if line["ask"] and line["state"] != "building"])
    host.exit_as(1 if lacks_required_hit else code)


def env(
    cflags: Annotated[
        bool, typer.Option("--cflags", help="Print the compiler's flags for embedding instead.")
    ] = False,
    shell: Annotated[
        str, typer.Option("--shell", metavar="NAME", help="sh, powershell or cmd.")
    ] = host.SHELL,
    as_json: Json = False,
) -> None:
    """Print the variables that `run` sets, so that all of a shell's commands go through the cache.

    Example: eval "$(ortcache env)", or in PowerShell: ortcache env | Invoke-Expression
    """
    shell = checked(lambda written: choice(written, shells.SETTERS), shell, "--shell")
    if cflags:
        if not host.HAS_NATIVE_LIBRARY:
            raise OrtcacheError("the C library is for Linux only", elf_check.PROTOCOL)
        if not os.path.exists(f"{paths.NATIVE}/libortcache.so"):
            raise OrtcacheError("the C library was not built", "install again with a C compiler")
        flags = [
            f"-I{paths.NATIVE}",
            f"-L{paths.NATIVE}",
            f"-Wl,-rpath,{paths.NATIVE}",
            "-lortcache",
        ]
        print(json.dumps(flags) if as_json else " ".join(map(shells.sh_word, flags)))
        return
    variables = handover.variables()
    if as_json:
        emit(variables)
        return
    script = "".join(shells.SETTERS[shell](name, value) + "\n" for name, value in variables.items())
    sys.stdout.buffer.write(host.for_pipe(script, sys.stdout))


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
            found.append(json.loads(line))
    return found


def _why_no_session(program: str, *, python_only: bool) -> str:
    """Return the likely cause, worded to follow "no session was seen". It may be empty."""
    if is_disabled():
        return ": ORTCACHE_DISABLE is set"
    if python_only:
        return "; --python-only leaves native code alone"
    if problem := handover.native_problem():
        return f"; native apps are out of reach: {problem}"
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
    return f"{format_duration(abs(seconds))} {'saved' if seconds >= 0 else 'lost'}"


def _await_builds(lines: list[Line]) -> None:
    """Wait for the build of each distinct request, and report those that fail."""
    distinct = {json.dumps([line["path"], line["ask"]]): line for line in lines if line["ask"]}
    for line in distinct.values():
        name, params = short_path(line["path"]), {"path": line["path"], "ask": line["ask"]}
        try:
            with progress(name) as report:
                reply = call_about_model("peek", params | {"wait": True}, report)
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
