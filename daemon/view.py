"""Read-only queries on the daemon's state, which gather the arguments of the pure decisions.

Nothing here takes a lock or does I/O. Rows are replaced whole, so a reader never sees half a
change. The commands use the same queries on the stored index while no daemon runs.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec.structs import replace

from ortcache.compiler import gain
from ortcache.daemon import benefit, failures, policy, ranking
from ortcache.daemon.answers import Hit
from ortcache.daemon.failures import FailureKey
from ortcache.store.index import Index
from ortcache.store.records import (
    GROWS_AT_RUN_TIME,
    Artifact,
    Failure,
    Measurement,
    Model,
    Subscription,
    Use,
)

# Followed by the kind of miss, this is the name of a counter.
MISS_COUNTER = "miss."


class OpenLoan(NamedTuple):
    """A lent folder that a session may be using, so that no other session can have it."""

    # Until this time on the monotonic clock, the borrower need not have taken its hold.
    grace_until: float = 0.0
    # The process id of a borrower that has no hold. The loan then lasts as long as that process.
    borrower: int | None = None
    # True until the folder exists.
    is_being_created: bool = False


class Skip(NamedTuple):
    """Why a model was not even hashed."""

    reason: str
    is_too_quick: bool


@dataclass
class Memory:
    """The part of the daemon's state that is not in the index. Only ``State`` changes it."""

    # The number of requests from apps so far, which is the clock by which heat decays.
    request_count: int = 0
    # The keys of artifacts that an app could not load or a command doubts, until their next trial.
    suspect_keys: set[str] = field(default_factory=set)
    # Each pinned model, with the keys that it was last known to need.
    pins: dict[str, list[str]] = field(default_factory=dict)
    # The latest models that were skipped without being hashed.
    skipped: dict[str, Skip] = field(default_factory=dict)
    # The latest models that were slow to load, each with its size.
    slow_sizes: dict[str, int] = field(default_factory=dict)
    lost_builds: list[benefit.LostBuild] = field(default_factory=list)
    # The names of the latest copies of bytes that turned out to be invalid.
    invalid_copies: list[str] = field(default_factory=list)
    # The latest error of ortcache's own, or of a refused system call, until a build succeeds.
    internal_failure: str | None = None
    # By folder name.
    open_loans: dict[str, OpenLoan] = field(default_factory=dict)
    # By artifact key, the size that its latest lent folder grew to.
    loan_sizes: dict[str, int] = field(default_factory=dict)
    # Ready records: the models that have one, the entries to write by model and configuration,
    # and the models whose record is to be deleted.
    recorded: set[str] = field(default_factory=set)
    records_due: dict[tuple[str, str], Hit] = field(default_factory=dict)
    records_revoked: set[str] = field(default_factory=set)


class StateView:
    def __init__(
        self, index: Index, memory: Memory, now: Callable[[], float], limits: Callable[[], str]
    ) -> None:
        """``limits`` describes the settings whose change ends some failures."""
        self.index, self.memory, self.now, self.limits = index, memory, now, limits
        self.models, self.artifacts = index.models, index.artifacts

    # Subscriptions

    def subscriptions(self, path: str) -> dict[str, Subscription]:
        """By the id of each configuration in which the model is needed."""
        demand = self.index.demands.get(path)
        return demand.wants if demand else {}

    def subscribers(self, keys: Container[str]) -> dict[str, list[str]]:
        """The models that need any of these keys, each with the ids of those configurations."""
        found: dict[str, list[str]] = {}
        for demand in self.index.demands:
            for ask_id, subscription in demand.wants.items():
                if any(key in keys for key in subscription.keys):
                    found.setdefault(demand.path, []).append(ask_id)
        return found

    def app_configurations(self, path: str) -> list[dict[str, Any]]:
        """The configurations in which apps have loaded this model, or a file with its content."""
        paths = {path}
        if model := self.models.get(path):
            paths |= {m.path for m in self.models if m.structure and m.content == model.content}
        asks = (
            self.index.asks.get(ask_id)
            for one in paths
            for ask_id, subscription in self.subscriptions(one).items()
            if subscription.asked
        )
        # Only commands send these fields.
        return [ask.body for ask in asks if ask and not ask.body.keys() & {"strict", "portable"}]

    def interests(self, deleted: Container[str] = ()) -> dict[str, ranking.Interest]:
        """By key, who needs it among the models that exist. Any other artifact is superseded."""
        found: dict[str, ranking.Interest] = {}
        for demand in self.index.demands:
            if not self.models.get(demand.path) or demand.path in deleted:
                continue
            for subscription in demand.wants.values():
                for key in subscription.previous:
                    found.setdefault(key, "previous")
                for key in subscription.keys:
                    if found.get(key) != "asked":
                        found[key] = "asked" if subscription.asked else "watched"
        return found

    def vanished_sizes(self) -> Iterator[int]:
        """The sizes of the slow models that were deleted before they could be hashed."""
        return (size for path, size in self.memory.slow_sizes.items() if not self.models.get(path))

    def is_unserved(self, subscription: Subscription) -> bool:
        """Whether an app has requested it, and has had neither the artifact nor a refusal."""
        if not subscription.asked or subscription.is_evicted or self.declined(subscription):
            return False
        return not (subscription.keys and self.use_of_keys(subscription.keys).loads)

    def is_unbuilt(self, subscription: Subscription) -> bool:
        """Whether an app has requested an artifact that has yet to be built."""
        return self.is_unserved(subscription) and not self.artifact(subscription.keys)

    def known_paths(self) -> set[str]:
        sources = {self.use(artifact).path for artifact in self.artifacts} - {""}
        return {
            *self.index.demands.rows,
            *self.models.rows,
            *self.memory.skipped,
            *self.memory.pins,
            *sources,
        }

    def needed_keys(self, path: str) -> list[str]:
        """While the file is being rewritten, or after the index was lost, the keys that it had."""
        keys = {key for one in self.subscriptions(path).values() for key in one.latest_keys}
        if self.index.is_unread:  # then these are only the subscriptions since the start
            keys.update(self.memory.pins.get(path, ()))
        return sorted(keys) or self.memory.pins.get(path, [])

    def pinned_keys(self) -> set[str]:
        return {key for path in self.memory.pins for key in self.needed_keys(path)}

    def needed_by_others(self, paths: Container[str]) -> dict[str, str]:
        """The keys that any model except these needs, each with one such model."""
        pins = (path for path in self.memory.pins if path not in paths)
        needed = {key: path for path in pins for key in self.needed_keys(path)}
        for model in self.models:
            if model.path not in paths:
                for one in self.subscriptions(model.path).values():
                    if one.asked or one.cause != policy.REMOVED:
                        needed |= dict.fromkeys(one.latest_keys, model.path)
        return needed

    # Artifacts

    def artifact(self, keys: Iterable[str]) -> Artifact | None:
        """The artifact with the first of these keys that is stored."""
        for key in keys:
            if found := self.artifacts.get(key):
                return found
        return None

    def is_stored(self, artifact: Artifact) -> bool:
        """False once it has been removed, even if its key has been built again since."""
        present = self.artifacts.get(artifact.key)
        return present is not None and present.folder == artifact.folder

    def use(self, artifact: Artifact) -> Use:
        found = self.index.uses.get(artifact.key)
        if found and found.size:
            return found
        # An earlier release built it, or its row was lost.
        return replace(found or Use(artifact.key), size=artifact.size, plain=artifact.plain_seconds)

    def use_of_keys(self, keys: Sequence[str]) -> Use:
        """Like ``use``, also for an artifact that was evicted or has yet to be built."""
        if artifact := self.artifact(keys):
            return self.use(artifact)
        known = filter(None, map(self.index.uses.get, keys))
        return max(known, key=lambda use: use.size, default=None) or Use(keys[0])

    def heat(self, use: Use) -> float:
        return ranking.heat(
            use, request_count=self.memory.request_count, artifact_count=len(self.artifacts.rows)
        )

    def measurement(self, keys: Iterable[str]) -> Measurement | None:
        for key in keys:
            if found := self.index.measurements.get(key):
                return found
        return None

    def declined(self, subscription: Subscription) -> Measurement | None:
        """The measurement for which this subscription's artifact is not built again, if any."""
        found = self.measurement(subscription.keys)
        if not found or benefit.is_kept(found, insists=subscription.insists):
            return None
        return None if self.artifact(subscription.keys) else found

    def is_suspect(self, artifact: Artifact, plan_id: str) -> bool:
        """Whether it needs a new trial: it did not load, or may be worse than its source."""
        if artifact.key in self.memory.suspect_keys:
            return True
        if artifact.kind != "graph" or self.index.measurements.get(artifact.key):
            return False
        use, plan = self.use(artifact), self.index.plans.get(plan_id)
        is_accelerated = plan is not None and plan.body.get("providers") != "CPU"
        return is_accelerated or gain.is_doubtful(use.plain, use.load)

    def loans(self, key: str | None = None) -> list[Artifact]:
        """The lent folders that stand in for this artifact key, or all."""
        return [one for one in self.artifacts if one.is_loan and key in (None, one.needed_as)]

    def obsolete_loans(self) -> set[str]:
        """The keys of the lent folders whose requests an artifact now serves by itself."""
        if not (loans := self.loans()):
            return set()
        served: set[str] = set()
        for demand in self.index.demands:
            for subscription in demand.wants.values():
                artifact = self.artifact(subscription.keys)
                is_complete = (
                    artifact and artifact.is_checked and GROWS_AT_RUN_TIME not in artifact.files
                )
                if is_complete and not self.quarantine(artifact):
                    served.update(subscription.keys)
        return {loan.key for loan in loans if loan.needed_as in served}

    # Failures, and the next step

    def quarantine(self, artifact: Artifact | None) -> Failure | None:
        if not (artifact and self.index.failures.rows):
            return None
        return self._first_in_force([FailureKey.of("artifact", artifact.key)])

    def build_failure_keys(
        self, model: Model, ask_id: str, keys: Sequence[str]
    ) -> list[FailureKey]:
        """The failures that could block this build. A build always has the first of the keys."""
        scopes = failures.BUILD_SCOPES
        return [FailureKey.of(scope, key, model, ask_id) for key in keys[:1] for scope in scopes]

    def next_step(
        self,
        model: Model | None,
        ask_id: str,
        subscription: Subscription,
        artifact: Artifact | None,
        *,
        is_building: bool = False,
        is_intact: bool = True,
        may_undo_eviction: bool = False,
    ) -> policy.Step:
        """Call ``policy.next_step`` with the failures that are in force."""
        failure = None
        if model and self.index.failures.rows:
            failure = self._first_in_force(
                self.build_failure_keys(model, ask_id, subscription.keys)
            )
        return policy.next_step(
            model,
            subscription,
            artifact,
            quarantine=self.quarantine(artifact),
            failure=failure,
            is_building=is_building,
            is_intact=is_intact,
            is_suspect=artifact is not None and self.is_suspect(artifact, subscription.plan),
            declined=self.declined(subscription),
            may_undo_eviction=may_undo_eviction,
        )

    def is_hit(self, model: Model, subscription: Subscription, artifact: Artifact) -> bool:
        """Faster than ``next_step``, since failed builds cannot prevent a hit and are skipped."""
        step = policy.next_step(
            model,
            subscription,
            artifact,
            quarantine=self.quarantine(artifact),
            is_suspect=self.is_suspect(artifact, subscription.plan),
        )
        return step is policy.HIT

    def _first_in_force(self, keys: Iterable[FailureKey]) -> Failure | None:
        for key in keys:
            found = self.index.failures.get(str(key))
            if found and failures.is_in_force(found, self.now(), self.limits()):
                return found
        return None
