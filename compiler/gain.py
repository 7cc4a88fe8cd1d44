"""Measures whether an artifact is better than its source. This is the one place that decides.

Three loads take turns in one worker: the source as the app would load it, the source with the load
options that artifacts get, and the artifact. The second is what the artifact must beat, since an
app can have it for free. That comparison is in CPU time, which a busy machine hardly changes. The
artifact must also be no slower than the first, in the time that an app would wait on a quiet one.

Compiled and quantized artifacts are not measured. The first would need another compile, and the
second is meant to differ from its source.
"""

import time
from collections.abc import Callable

from ortcache import host
from ortcache.config.units import format_duration, format_size
from ortcache.store.records import Cost, Measurement, Verdict

# A default session may take this much longer than a plain one. The rest of the 3 ms that the manual
# promises is for the lookup.
SLOWER_FACTOR, SLOWER_SECONDS = 1.1, 0.002
# An artifact gains if it takes at most this share of the source's CPU time or private memory.
GAINING_SHARE = 0.75
# Smaller differences in memory are noise, and so are those between loads that are this quick.
NOISE_BYTES, QUICK_SECONDS = 8 << 20, 0.025
# One round is enough to believe an artifact that takes at most this share of the CPU time.
CLEAR_SHARE = 0.5
# In any other case there are up to this many rounds. Beyond two, they start only within this time.
MAX_ROUNDS, ROUNDS_SECONDS = 7, 8.0


def is_slower(cost: Cost, than: Cost) -> bool:
    return cost.seconds > than.seconds * SLOWER_FACTOR + SLOWER_SECONDS + host.CPU_TICK_SECONDS


def judge(*, plain: Cost, source: Cost, artifact: Cost) -> Verdict:
    if is_slower(artifact, than=plain):
        return "slower"
    if plain.cpu_seconds < QUICK_SECONDS:
        return "gains"
    if _takes_less_memory(source, than=artifact):
        return "no gain"
    is_faster = artifact.cpu_seconds <= source.cpu_seconds * GAINING_SHARE
    return "gains" if is_faster or _takes_less_memory(artifact, than=source) else "no gain"


def is_doubtful(plain_seconds: float, load_seconds: float) -> bool:
    """Whether the rough times from another machine or an earlier release call for measuring."""
    # Much of a quick load's rough time is what ORT does once in each process.
    margin = QUICK_SECONDS / 2 if plain_seconds < QUICK_SECONDS else SLOWER_SECONDS
    return load_seconds > plain_seconds * SLOWER_FACTOR + margin


def measure(key: str, load: Callable[[str], Cost]) -> Measurement:
    """``load`` is called with "plain", "source" or "artifact", and returns what that load cost."""
    best: dict[str, Cost] = {}
    started = time.monotonic()
    for rounds in range(1, MAX_ROUNDS + 1):
        for name in ("plain", "source", "artifact"):
            cost = load(name)
            best[name] = _best_of_rounds(cost, best.get(name, cost))
        found = Measurement(key, judge(**best), best["plain"], best["source"], best["artifact"])
        is_late = rounds > 1 and time.monotonic() - started > ROUNDS_SECONDS
        if is_late or _is_clear(found):
            break
    return found


def plain_seconds(found: Measurement) -> float:
    """The time of a plain load, from which each hit's saving is counted.

    A clear gain is measured only once, and the plain load comes first, when the worker's memory is
    new and the artifact is still being sealed. That can double its time. The load of the source
    does the same work on more threads, so its CPU time is a second sample.
    """
    return min(found.plain.seconds, found.source.cpu_seconds)


def figures(found: Measurement) -> str:
    """For `explain`, and for the reason of a miss."""
    costs = {"the artifact": found.artifact, "the source with the same options": found.source}
    costs["a plain session"] = found.plain
    return "; ".join(f"{name} {_described(cost)}" for name, cost in costs.items())


def _best_of_rounds(one: Cost, other: Cost) -> Cost:
    """Take the least time, since noise only adds to it, and the most memory, which reuse hides."""
    return Cost(
        seconds=min(one.seconds, other.seconds),
        cpu_seconds=min(one.cpu_seconds, other.cpu_seconds),
        private_bytes=max(one.private_bytes, other.private_bytes),
    )


def _described(cost: Cost) -> str:
    memory = f", {format_size(cost.private_bytes)}" if cost.private_bytes else ""
    return f"{format_duration(cost.cpu_seconds)} of CPU{memory}"


def _takes_less_memory(cost: Cost, than: Cost) -> bool:
    limit = min(than.private_bytes * GAINING_SHARE, than.private_bytes - NOISE_BYTES)
    return cost.private_bytes <= limit


def _is_clear(found: Measurement) -> bool:
    source_seconds = min(found.plain.cpu_seconds, found.source.cpu_seconds)
    return found.verdict == "gains" and (
        found.plain.cpu_seconds < QUICK_SECONDS
        or found.artifact.cpu_seconds <= source_seconds * CLEAR_SHARE
    )
