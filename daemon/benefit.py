"""Is it worth building, copying or recording? Pure: sizes and times are arguments.

An explicit request is always built. A default CPU session is built only once its plain load
promises to save ``build.min_saving``, so that apps with many tiny models cause no work. The first
lookup therefore answers ``UNMEASURED``, and the app reports how long its load took.

A build ends with a verdict from ``compiler/gain.py``. What follows from that is decided here.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ortcache._common import protocol
from ortcache._common.signature import SIZE, Signature
from ortcache.compiler import gain
from ortcache.compiler.plan import Plan
from ortcache.config.units import format_size
from ortcache.daemon.answers import Miss
from ortcache.store.records import Cause, Measurement, Subscription, Use

UNMEASURED = Miss("building", "it is built if its plain load turns out to be slow", "unmeasured")

# A file this close in size to a stored model may be a copy of it, perhaps with other metadata.
NEAR_BYTES = 4096
# A file that has shrunk by more than this factor is taken to hold a different kind of model.
SHRINK_FACTOR = 4
# A model passed as bytes needs disk space for its copy, the build's own copy, and the artifact.
COPY_DISK_FACTOR = 3
# A client looks up its copy within this time of writing it.
UNCLAIMED_COPY_SECONDS = 60.0
# A copy with no artifact stays this long, so that it is not written and refused at every start.
UNBUILT_COPY_SECONDS = 86400.0
_VERDICTS = {
    "no gain": "its artifact gains nothing",
    "slower": "its artifact loads more slowly than the model",
    "misplaced": "ORT would put nodes of its artifact on another provider, and slow every run",
}
DELETED_UNREAD = Cause("new", "an earlier start deleted such a file before it could be built")


class LostBuild(NamedTuple):
    """An app got no artifact, because it deleted its model or its interpreter as it ended.

    The same is likely to happen at each start, so the next default session with this content waits
    for the build. Content that never repeats causes no wait.
    """

    plan_id: str
    # The keys if the model had been hashed, and otherwise the file's signature.
    keys: tuple[str, ...]
    signature: Signature | None
    size: int
    reason: str

    @classmethod
    def of_deleted_model(cls, subscription: Subscription, size: int) -> "LostBuild":
        reason = "an app deleted the model before it could use the build"
        return cls(subscription.plan, subscription.keys, None, size, reason)

    @classmethod
    def of_interpreter(
        cls, subscription: Subscription, seen: Signature, reason: str
    ) -> "LostBuild":
        return cls(subscription.plan, subscription.keys, seen, seen[SIZE], reason)

    def is_of(self, plan_id: str, keys: tuple[str, ...], signature: Signature | None) -> bool:
        is_same = self.keys == keys if self.keys else self.signature == signature
        return self.plan_id == plan_id and is_same


def needs_measuring(
    plan: Plan | None,
    ask_id: str,
    subscriptions: Mapping[str, Subscription],
    *,
    size: int | None,
    min_saving: float,
    vanished_sizes: Iterable[int] = (),
) -> bool:
    """True if nothing shows yet that an artifact would save enough. ``size`` is the file's.

    ``vanished_sizes`` are those of slow models that were never built, as when an app unpacks its
    model for each load and deletes it. A file of such a size counts as slow too.
    """
    if not plan or plan.is_slow or plan.ask.recipe or not min_saving:
        return False
    for other_id, subscription in subscriptions.items():
        is_same = other_id == ask_id or subscription.plan == plan.id
        if is_same and not has_shrunk(subscription, size):
            return False
    return size is None or size not in vanished_sizes


def has_shrunk(subscription: Subscription, size: int | None) -> bool:
    """True if the file has shrunk so much that its load time must be measured again."""
    return size is not None and size < subscription.implicit_size / SHRINK_FACTOR


def is_too_quick(seconds: float | None, min_saving: float) -> bool:
    """``seconds`` is the CPU time of a plain load, or None if the request was explicit."""
    return seconds is not None and not protocol.pays(seconds, min_saving)


def resembles_stored(size: int, stored: Iterable[Use], min_saving: float) -> bool:
    """True if hashing a file of this size could lead to a hit that saves enough."""
    return any(
        abs(use.source_size - size) <= NEAR_BYTES and use.saving >= min_saving for use in stored
    )


def is_kept(measurement: Measurement, *, insists: bool) -> bool:
    """``insists`` means that an explicit request or a watched folder needs the artifact."""
    return measurement.verdict == "gains" or (insists and measurement.verdict != "misplaced")


def is_withheld(measurement: Measurement | None) -> bool:
    """Whether default sessions load the source although the artifact is stored."""
    return measurement is not None and measurement.verdict == "slower"


def reason(measurement: Measurement) -> str:
    text = _VERDICTS[measurement.verdict]
    return f"{text} ({gain.figures(measurement)})" if measurement.has_costs else text


def miss_for(measurement: Measurement) -> Miss:
    """The answer for an artifact that is declined or withheld."""
    if measurement.verdict == "misplaced":
        return Miss("bypassed", reason(measurement), "bypassed")
    helps = not gain.is_slower(measurement.source, than=measurement.plain)
    return Miss("bypassed", reason(measurement), protocol.NO_GAIN, has_faster_options=helps)


def deserves_ready_record(
    plan: Plan, subscription: Subscription, *, saving: float, min_saving: float
) -> bool:
    """Only CPU sessions can get one: no file signature shows that a driver changed."""
    if plan.description.accelerated or plan.ask.recipe:
        return False
    return bool(subscription.asked) or saving >= min_saving


def refuse_copy(
    size: int, seconds: float | None, *, min_saving: float, cap: int, spare: int
) -> str | None:
    """Return why a model passed as bytes gets no copy. ``spare`` is the usable disk space."""
    if seconds is not None and is_too_quick(seconds, min_saving):
        return protocol.too_quick(seconds, min_saving)
    if not copy_fits(size, cap=cap):
        return f"its {format_size(size)} and their artifact would exceed store.max_size"
    if COPY_DISK_FACTOR * size > spare:
        return f"the disk has no room above store.min_free for its {format_size(size)}"
    return None


def copy_fits(size: int, *, cap: int) -> bool:
    """Its artifact is taken to be as large as the copy."""
    return 2 * size <= cap


def keeps_copy(
    subscriptions: Iterable[Subscription],
    *,
    has_artifact: bool,
    is_being_built: bool,
    fits: bool,
    written: float,
    now: float,
) -> bool:
    """A copy stays while it has an artifact, or may still get one.

    While an evicted copy is built again, its subscription is still marked as evicted.
    """
    if has_artifact or is_being_built:
        return True
    if not fits:
        return False
    if not (subscriptions := list(subscriptions)):
        return now - written <= UNCLAIMED_COPY_SECONDS
    return any(
        not one.is_evicted and now - one.asked < UNBUILT_COPY_SECONDS for one in subscriptions
    )
