"""The order in which gc evicts artifacts. Pure: no I/O, no clock and no state.

An artifact's value is the time that it saves per byte, multiplied by how much it is used. Use is
measured as heat: each request from an app adds one, and heat decays with the number of requests for
all models, not with time. So it means the same on a laptop and on a busy server.
"""

from enum import IntEnum
from typing import Literal, NamedTuple

from ortcache.daemon.failures import DAY, MINUTE
from ortcache.store.records import Use

# Who needs an artifact: an app or a command ("asked"), only a watched folder, a file whose previous
# content it was built from, or nobody.
Interest = Literal["asked", "watched", "previous"] | None

# Only an artifact that can be rebuilt within this time is put in a tier below ACTIVE.
CHEAP_SECONDS = 10.0
# An evicted artifact is rebuilt only if it is this many times as valuable as those it displaces.
# Without the margin, a working set just over the cap would evict each model before its next use.
MARGIN = 2.0
# Below these values, differences are noise, and the time of last use decides.
_LEAST_SAVING, _LEAST_BYTES = 0.05, 1e6
# The heat of an artifact that no app has requested.
_BASE_HEAT = 0.25
_HALF_LIFE_SECONDS, _STALE_SECONDS = 7 * DAY, 14 * DAY
_WEIGHTS: dict[Interest, float] = {"asked": 1, "watched": 0.5, None: 0.25, "previous": 0.1}
_FAR_FACTOR = 10.0
# How long an artifact stays once no file has its content. A deleted file may only have been moved.
_REPLACED_SECONDS, _DELETED_SECONDS = 10.0, 5 * MINUTE


class Tier(IntEnum):
    SUPERSEDED = 0
    UNUSED = 1
    ACTIVE = 2


class Rank(NamedTuple):
    """The lowest is evicted first."""

    tier: Tier
    value: float


def heat(use: Use, *, request_count: int, artifact_count: int) -> float:
    """Heat halves in the time that it takes to request every stored artifact three times."""
    half_life = max(8, 3 * artifact_count)
    return float(use.heat * 0.5 ** (max(0, request_count - use.tick) / half_life))


def rank(use: Use, interest: Interest, *, heat: float, size: float, idle_seconds: float) -> Rank:
    is_superseded = interest not in ("asked", "watched") and (use.replaced or not use.loads)
    is_stale = idle_seconds > _STALE_SECONDS
    if use.plain >= CHEAP_SECONDS:
        tier = Tier.ACTIVE
    elif is_superseded:
        tier = Tier.SUPERSEDED
    elif is_stale or (interest == "watched" and not use.loads):
        tier = Tier.UNUSED
    else:
        tier = Tier.ACTIVE
    demand = _BASE_HEAT if is_superseded or is_stale else _BASE_HEAT + heat
    demand *= 0.5 ** (max(0, idle_seconds) / _HALF_LIFE_SECONDS)
    value = max(use.saving, _LEAST_SAVING) * demand * _WEIGHTS[interest] / max(size, _LEAST_BYTES)
    return Rank(tier, value)


def may_displace(candidate: Rank, victim: Rank) -> bool:
    return victim.tier < Tier.ACTIVE or candidate.value > MARGIN * victim.value


def saves_far_more(use: Use, than: float) -> bool:
    return use.saving > _FAR_FACTOR * max(than, _LEAST_SAVING)


def expiry(use: Use) -> float | None:
    """The time at which a cheap artifact that was never loaded is deleted, if nobody needs it."""
    if not use.orphaned or use.loads or use.plain >= CHEAP_SECONDS:
        return None
    return use.orphaned + (_REPLACED_SECONDS if use.replaced else _DELETED_SECONDS)
