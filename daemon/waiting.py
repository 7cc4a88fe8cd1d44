"""How long does this caller wait? Pure: the time is an argument.

A caller passes ``wait``: True, False, a number of seconds, or None for the default. By default it
waits only for a compiling provider's build, because the app would otherwise do the same compile,
and for a build that would be lost again when the app ends.
"""

import math
from enum import Enum
from typing import NamedTuple

from ortcache._common.messages import MissKind
from ortcache._common.signature import COARSE_TICK_SECONDS
from ortcache.daemon.answers import Miss

# Even a caller that does not wait for builds waits this long for hashing, a check or a restamp.
# Each of those is far cheaper than a build, and may end in a hit.
SHORT_WAIT_SECONDS = 2.0
# An app that waits by default does so to save time, so it does not stay in a long queue.
QUEUE_SECONDS = 5.0


class Waiter(NamedTuple):
    wait: bool | float | None
    # When the lookup began.
    started: float
    # Whether the provider compiles, so that a plain load is about as slow as a build.
    is_slow: bool = False
    # Whether the caller is about to load the model onto a device that a build of it uses too.
    needs_device: bool = False
    # Whether an earlier start has lost this build. See ``benefit.LostBuild``.
    has_lost_it: bool = False


class Choice(Enum):
    JOIN = "queue the build and wait for it"
    QUEUE = "queue the build and answer with a miss"
    SLEEP = "look at the file again after a pause"
    CANCEL = "cancel the running build, to leave the device to the app"
    LEAVE = "start nothing and answer with a miss"


class Decision(NamedTuple):
    choice: Choice
    # The answer if the caller does not wait, or else the time at which to decide again.
    miss: Miss | None = None
    until: float = 0.0
    # Whether the build goes before those that no caller was willing to wait for.
    is_urgent: bool = False


def deadline(waiter: Waiter, *, is_short_task: bool) -> float:
    wait = (waiter.is_slow or waiter.has_lost_it) if waiter.wait is None else waiter.wait
    seconds = math.inf if wait is True else float(wait)
    if is_short_task:
        seconds = max(seconds, SHORT_WAIT_SECONDS)
    return waiter.started + seconds


def for_short_task(waiter: Waiter, now: float, doing: str) -> Decision:
    """Decide about planning, hashing or a restamp that is under way."""
    until = deadline(waiter, is_short_task=True)
    if now >= until:
        return Decision(Choice.LEAVE, _miss(f"the daemon is still {doing}", "reading"))
    return Decision(Choice.JOIN, until=until)


def for_build(
    waiter: Waiter,
    now: float,
    *,
    cause: str,
    is_check: bool = False,
    must_settle: bool = False,
    is_running: bool = False,
    has_waiters: bool = False,
    outlook: str = "built",
) -> Decision:
    """Decide about a build.

    ``is_check`` means that it only runs the trial on a stored artifact. ``outlook`` is what the
    reason says will be done, from ``protocol.outlook``.
    """
    until = deadline(waiter, is_short_task=is_check)
    is_default = waiter.wait is None
    if is_running and waiter.needs_device:
        # The device may not have the memory for the model twice, so one of the two must yield.
        if is_default:
            until = math.inf
        elif until <= now and not (waiter.is_slow or has_waiters):
            return Decision(Choice.CANCEL, _miss("it is built once the app has closed it"))
    if must_settle:
        if until < now + COARSE_TICK_SECONDS:
            reason = "the model was written only a moment ago"
            return Decision(Choice.LEAVE, _miss(reason, "changing"))
        return Decision(Choice.SLEEP, until=now + COARSE_TICK_SECONDS)
    if until <= now:
        if is_check:
            return Decision(Choice.QUEUE, _miss("its artifact is being checked", "reading"))
        return Decision(Choice.QUEUE, _miss(f"it is being {outlook}, because {cause}"))
    if is_default and not is_running:
        until = min(until, waiter.started + QUEUE_SECONDS)
        if until <= now:
            miss = _miss("its build is queued behind others")
            return Decision(Choice.QUEUE, miss, is_urgent=True)
    return Decision(Choice.JOIN, until=until, is_urgent=True)


def _miss(reason: str, kind: MissKind = "building") -> Miss:
    return Miss("building", reason, kind)
