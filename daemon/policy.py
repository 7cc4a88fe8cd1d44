"""What a model needs next, and when a lookup is refused. Pure: no I/O, no clock and no state.

Lookups, warming, `status` and `explain` all call ``next_step``, so they cannot disagree. The other
functions apply only to lookups, and return the miss that ends one, or None to let it go on.
"""

from enum import Enum
from typing import NamedTuple

from ortcache._common import protocol
from ortcache._common.messages import MissKind, State
from ortcache.daemon import benefit
from ortcache.daemon.answers import Miss
from ortcache.store.records import Artifact, Cause, Failure, Measurement, Model, Subscription

# A cold lookup takes three rounds: plan, read and build. Only a file that keeps changing uses all.
MAX_ROUNDS = 16

EVICTED = Cause(
    "evicted",
    "its artifact was evicted, and is built again once apps need it more than what is stored",
)
REMOVED = Cause("evicted", "its artifact was removed, and is built again when it is asked for")
READMITTED = Cause("new", "its bytes were stored again after an eviction")


class Action(Enum):
    HIT = "serve the artifact"
    READ = "hash the model"
    RESTAMP = "compare the artifact's checksums, and give it a graph with this model's metadata"
    BUILD = "build or download the artifact, or run the trial on the stored one"
    WAIT = "join the build that is queued or running"
    SETTLE = "wait until the file is old enough for stat to detect a further change"
    REFUSE = "do nothing"


class Step(NamedTuple):
    action: Action
    # What `status` shows: ready, pending, failed, invalid, bypassed or evicted.
    shown: str
    reason: str | None = None
    # For a refusal: the lookup's answer, and the time at which the refusal ends, if it does.
    miss: Miss | None = None
    until: float = 0.0


def _refuse(shown: str, reason: str, *, state: State, kind: MissKind, until: float = 0.0) -> Step:
    return Step(Action.REFUSE, shown, reason, Miss(state, reason, kind), until)


def kind_of(refusal: State) -> MissKind:
    return "bypassed" if refusal == "bypassed" else "failed"


HIT = Step(Action.HIT, "ready")
READ = Step(Action.READ, "pending", "waiting to be read")
_WRITING = _refuse("pending", "it is still open for writing", state="building", kind="changing")


def next_step(
    model: Model | None,
    subscription: Subscription,
    artifact: Artifact | None,
    *,
    quarantine: Failure | None = None,
    failure: Failure | None = None,
    declined: Measurement | None = None,
    is_building: bool = False,
    is_intact: bool = True,
    is_suspect: bool = False,
    may_undo_eviction: bool = False,
) -> Step:
    """Decide for one model in one configuration.

    ``model`` is None if the file may have changed since it was hashed. A ``quarantine`` forbids
    serving the artifact, and a ``failure`` forbids building one. ``is_intact`` means that the
    artifact's files have their recorded signatures, and ``is_suspect`` that it needs a new trial.
    ``declined`` is the measurement for which an earlier artifact was not kept.
    """
    if model and model.problem:
        if model.is_being_written:
            return _WRITING
        shown = "pending" if model.is_unfinished else "invalid"
        state: State = "bypassed" if model.is_ort_format else "failed"
        return _refuse(shown, model.problem, state=state, kind="invalid")
    if subscription.refusal:
        state, reason = subscription.refusal
        return _refuse(state, reason, state=state, kind=kind_of(state))
    if model is None:
        return READ

    is_sound = artifact is not None and artifact.is_checked and not is_suspect
    has_graph = artifact is not None and artifact.serves(model.metadata)
    if is_sound and has_graph and is_intact and not quarantine:
        return HIT
    if declined:
        miss = benefit.miss_for(declined)
        return Step(Action.REFUSE, "bypassed", miss.reason, miss)
    if obstacle := quarantine or failure:
        state = obstacle.state
        kind: MissKind = "crashed" if quarantine else kind_of(state)
        return _refuse(state, obstacle.reason, state=state, kind=kind, until=obstacle.retry_at)

    # An artifact that only needs a check is shown as ready.
    shown, why = ("ready", None) if has_graph else ("pending", "waiting to be built")
    if is_sound:
        return Step(Action.RESTAMP, shown, why)
    if is_building:
        return Step(Action.WAIT, shown, why)
    if not model.trusted:
        # Nothing is built from a file that could still change without a new signature.
        return _WRITING if model.is_being_written else Step(Action.SETTLE, shown, why)
    if subscription.is_evicted and not may_undo_eviction and not artifact:
        return _refuse("evicted", subscription.cause.text, state="bypassed", kind="evicted")
    return Step(Action.BUILD, shown, why)


def refuse_configuration(
    *, refusal: tuple[State, str] | None, hint: str | None, defect: str | None, is_explicit: bool
) -> Miss | None:
    """Refuse what no model could be served in. An explicit request overrides a known defect."""
    if refusal:
        state, reason = refusal
        return Miss(state, reason, kind=kind_of(state), hint=hint)
    if defect and not is_explicit:
        return Miss("failed", defect, kind="failed")
    return None


def refuse_path(*, is_artifact: bool, exists: bool) -> Miss | None:
    """Refuse a path that there is no point in hashing."""
    if is_artifact:
        return Miss("bypassed", "it is an artifact already", kind="bypassed")
    if not exists:
        return Miss("failed", "the file does not exist", kind="invalid")
    return None


def give_up(*, is_stopping: bool, rounds: int, download_problem: str | None) -> Miss | None:
    """End a lookup that has not hit, where starting more work would not help."""
    if is_stopping:
        return Miss("bypassed", "the daemon was stopped", kind="bypassed")
    if rounds >= MAX_ROUNDS:
        return Miss("building", "the model or its artifact keeps changing", kind="changing")
    return task_failed(download_problem) if download_problem else None


def sees_other_files(reason: str) -> Miss:
    return Miss("bypassed", reason, kind=protocol.OTHER_FILES, hint=protocol.OTHER_FILES_HINT)


def claimed_elsewhere() -> Miss:
    return Miss("building", "another machine is building it", kind=protocol.CLAIMED)


def task_failed(reason: str) -> Miss:
    return Miss("failed", reason, kind="failed")
