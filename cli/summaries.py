"""What `ortcache run` prints when its app has ended: how each session was served, and what to do.

The app waits for this module's imports, so what only a miss needs is imported on use.
"""

from __future__ import annotations

import os

from ortcache._common import paths
from ortcache._common.environment import is_disabled
from ortcache._common.protocol import UNQUEUED, OrtcacheError
from ortcache.cli import handover
from ortcache.cli.output import badge, complain, remark, short_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    # A line of the report file, as ``messages.SummaryLine`` describes it. "ask" is its request.
    Line = dict[str, Any]

# With more models than this that load too quickly, they are only counted.
MAX_QUICK_SHOWN = 5
_OVERWRITTEN = (
    "a script must add to PYTHONPATH and LD_PRELOAD, and not overwrite them; "
    "`ortcache enable` needs no variable, and also works under `python -I`"
)
_DELETED = "the app has deleted it, perhaps before its build; a later start with this content hits"
_USE_WAIT = "use `ortcache run --wait`"


def is_all_served(sessions: list[Line]) -> bool:
    """Whether --require-hit is met: there was a session, and none missed."""
    return bool(sessions) and not any(map(_is_miss, sessions))


def show(sessions: list[Line], *, only_misses: bool) -> None:
    """Print a line for each session, and each distinct remedy once, below its first miss."""
    from ortcache._common import remedies

    shown = list(filter(_is_miss, sessions)) if only_misses else sessions
    quick = list(filter(_is_quick, shown))
    hints = set()
    for line in shown:
        if len(quick) > 1 and _is_quick(line):
            continue
        remark(badge(_state(line)), _name(line), (f"  {_detail(line)}", "dim"))
        if line["state"] == "building":  # ``warn_of_builds`` has the hint for those
            continue
        hint = remedies.for_miss(line["state"], line["reason"])
        if hint and hint not in hints and _is_miss(line):
            hints.add(hint)
            _show_hint(hint)
    if len(quick) > 1:
        _show_quick(quick)


def explain_no_session(program: str, *, python_only: bool) -> None:
    if is_disabled():
        remark("no session was seen: ORTCACHE_DISABLE is set")
        return
    from ortcache.cli import elf_check

    cause = ""
    if python_only:
        cause = "; --python-only leaves native code alone"
    elif problem := handover.native_problem():
        cause = f"; native apps are out of reach: {problem}"
    elif problem := elf_check.obstacle(program):
        cause = f"; {program} is out of reach: {problem}; {elf_check.EMBED}"
    remark("no session was seen", cause)
    _show_hint(_OVERWRITTEN)


def warn_of_builds(lines: list[Line], *, is_container: bool, was_cut_off: bool) -> None:
    """Say that builds are still to be done, which a job that ends now would lose."""
    if not any(line["state"] == "building" for line in lines):
        return
    if is_container:
        text = f"this container ends now, so its unfinished builds are lost; {_USE_WAIT}"
    elif was_cut_off:
        text = (
            f"the last daemon was killed, as when a job's container ends; {_USE_WAIT} in such a job"
        )
    else:
        text = f"builds go on in the background; in a job whose container ends now, {_USE_WAIT}"
    _show_hint(text)


def refuse(sessions: list[Line]) -> None:
    """Print the error of --require-hit."""
    from ortcache.config.units import plural

    if not sessions:
        complain("--require-hit: there was no session")
        return
    count = f"{sum(map(_is_miss, sessions)):,} of {plural(len(sessions), 'session')} missed"
    hint = "first run the app with `ortcache run --wait`"
    if os.environ.get(paths.BUNDLE):
        hint += ", and then `ortcache export` its models"
    elif not any(line["state"] in ("building", "hit") for line in filter(_is_miss, sessions)):
        hint = "follow the hints above"
    complain(f"--require-hit: {count}", hint)


def was_daemon_cut_off() -> bool:
    """Whether the last daemon left a stale socket behind, or requests that it never read."""
    try:
        root = paths.cache_dir()
        journal = f"{root}/{paths.JOURNAL}"
        has_socket = os.path.exists(paths.socket_path(root))
        if not (has_socket or os.path.exists(journal)):
            return False
        from ortcache._resolvers import launch

        if launch.lock_holder(root) is not None or paths.is_locked(root):
            return False
        if has_socket:
            return True
        with open(journal, "rb") as file:
            return b'"ask"' in file.read()
    except (OrtcacheError, OSError):
        return False


def _is_miss(line: Line) -> bool:
    """A model that ortcache chose to skip is no miss, unless a bundle should have had it."""
    from ortcache._common import remedies

    if line["state"] == "hit":
        return bool(line["miss"])  # it has waited for the build
    return bool(line.get("unbundled")) or not remedies.is_skipped(line["reason"])


def _is_quick(line: Line) -> bool:
    """Whether the model was skipped because it loads too quickly to be worth a build."""
    from ortcache._common import remedies

    return remedies.TOO_QUICK in (line["reason"] or "") and not _is_miss(line)


def _state(line: Line) -> str:
    if line["state"] == "hit" and line["miss"]:
        return "download" if "the download" in (line.get("waited") or "") else "built"
    is_unqueued = line["state"] == "building" and line["miss"] in UNQUEUED
    return "pending" if is_unqueued or _is_deleted(line) else str(line["state"])


def _is_deleted(line: Line) -> bool:
    return line["state"] == "building" and bool(line["path"]) and not os.path.exists(line["path"])


def _name(line: Line) -> str:
    return short_path(line["path"]) if line["path"] else "a model"


def _detail(line: Line) -> str:
    from ortcache.config.units import format_duration

    if line.get("bundle"):
        detail = f"from the bundle {line['bundle']}"
    elif line["state"] == "hit" and line["miss"]:
        detail = line.get("waited") or "the app waited for the build"
    else:
        saved = line["saved"] or 0
        detail = (
            line["reason"] or f"{format_duration(abs(saved))} {'saved' if saved >= 0 else 'lost'}"
        )
    if _is_deleted(line):
        detail = _DELETED
    problem = line.get("unbundled")
    return f"{problem}; {detail}" if problem and problem not in detail else detail


def _show_hint(text: str) -> None:
    remark((f"{'hint':<9}", "cyan"), text)


def _show_quick(lines: list[Line]) -> None:
    if len(lines) <= MAX_QUICK_SHOWN:
        for line in lines:
            remark(badge("bypassed"), _name(line), (f"  {line['reason'].partition(',')[0]}", "dim"))
    text = f"for {len(lines):,} quick sessions, a build would save less than build.min_saving"
    remark(badge("bypassed") if len(lines) > MAX_QUICK_SHOWN else badge(""), (text, "dim"))
