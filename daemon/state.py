"""The one owner of the daemon's state. Every change is a named event here, and none does I/O.

Events run under one lock. Reading needs no lock, and goes through ``State.view``. Code that starts
work because of what it has read takes the lock first, and reads again.

The few methods that run on every hit are not marked as events and take no lock. They change only
statistics, where a lost update is harmless, or make a single assignment.
"""

import functools
import queue
import threading
from collections.abc import Callable, Collection, Container, Iterable
from typing import Concatenate, ParamSpec, TypeVar

from msgspec.structs import replace

from ortcache._common.facts import describe_change
from ortcache._common.messages import MissKind
from ortcache._common.signature import Signature
from ortcache.compiler import gain
from ortcache.compiler.targets import Target
from ortcache.daemon import failures, policy
from ortcache.daemon.answers import Hit
from ortcache.daemon.benefit import LostBuild
from ortcache.daemon.failures import FailureKey
from ortcache.daemon.view import MISS_COUNTER, Memory, OpenLoan, Skip, StateView
from ortcache.store.index import Index, Rows
from ortcache.store.records import (
    Artifact,
    Cause,
    Demand,
    Document,
    Failure,
    Measurement,
    Model,
    Subscription,
)

# A hit updates its subscription's time only when the stored one is older than this.
ASKED_RESOLUTION_SECONDS = 60.0
# Beyond this number for one model, the configurations that were requested longest ago are dropped.
MAX_SUBSCRIPTIONS = 16
# If probing an interpreter fails this soon after an app has used it, it is being upgraded.
UPGRADE_SECONDS = 30.0
# Limits on what is remembered, since an app may go through thousands of temporary models.
MAX_REPAIRS = 10
MAX_SKIPPED = 256
MAX_SLOW_SIZES = 64
MAX_LOST_BUILDS = 64
MAX_INVALID_COPIES = 64
MAX_LOAN_SIZES = 256

P = ParamSpec("P")
T = TypeVar("T")


def event(change: Callable[Concatenate["State", P], T]) -> Callable[Concatenate["State", P], T]:
    @functools.wraps(change)
    def locked(self: "State", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self.lock:
            return change(self, *args, **kwargs)

    return locked


class State:
    def __init__(self, index: Index, now: Callable[[], float], limits: Callable[[], str]) -> None:
        self._index, self._memory, self._now = index, Memory(), now
        self.view = StateView(index, self._memory, now, limits)
        self.lock = threading.RLock()
        # Set when the index should be written now, and not at the next tick.
        self.changed = threading.Event()
        # Lines for the log, which another thread writes.
        self.news: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._models_by_data_file: dict[str, set[str]] = {}
        self._path_by_signature: dict[Signature | None, str] = {}
        self._derive_from_index()

    @event
    def index_read(self, rows: Rows) -> None:
        """The stored index, which could not be read at the start, has now been read."""
        self._index.merge(rows)
        self._derive_from_index()

    def _derive_from_index(self) -> None:
        for model in self._index.models:
            self._link(model)
        for demand in self._index.demands:
            if not self._index.models.get(demand.path):
                self._recall_deleted_model(demand)
        ticks = (use.tick for use in self._index.uses)
        self._memory.request_count = max(self._memory.request_count, max(ticks, default=0))
        # A session may have outlived the daemon that lent it a folder.
        for loan in self.view.loans():
            self._memory.open_loans.setdefault(loan.folder, OpenLoan())

    def _recall_deleted_model(self, demand: Demand) -> None:
        """Restore a deleted model's lost builds from its subscriptions, which stay for a day."""
        for one in demand.wants.values():
            if one.implicit_size and self.view.is_unserved(one):
                self.load_was_slow(demand.path, one.implicit_size)
                if one.keys:
                    self.build_lost(LostBuild.of_deleted_model(one, one.implicit_size))

    # Statistics and history

    def count(self, name: str, amount: float = 1) -> None:
        self._index.count(name, amount)

    def count_lookup(self, miss_kind: MissKind | None) -> None:
        """None counts a hit."""
        if miss_kind:
            self.count("misses")
            self.count(MISS_COUNTER + miss_kind)
        else:
            self.count("hits")

    def count_request(self, keys: tuple[str, ...]) -> None:
        """An app has requested these keys, whether or not it is served."""
        self._memory.request_count += 1
        use = self.view.use_of_keys(keys)
        use.heat, use.tick = self.view.heat(use) + 1, self._memory.request_count
        self._index.uses.put(use)

    def count_use(
        self, artifact: Artifact, *, by_app: bool, plan_id: str = "", waited: bool = False
    ) -> None:
        artifact.used = self._now()
        self._index.artifacts.dirty.add(artifact.key)
        if not by_app:
            return
        use = self.view.use(artifact)
        use.loads += 1
        if not waited:
            use.hits += 1
        self._index.uses.put(use)
        # `doctor` lists the plans that no app has hit.
        if (plan := self._index.plans.get(plan_id)) and "hit" not in plan.body:
            with self.lock:
                self._index.plans.put(Document(plan_id, {**plan.body, "hit": True}))

    @event
    def counters_zeroed(self) -> None:
        for counter in self._index.counters:
            self._index.count(counter.name, -counter.value)
        self.changed.set()

    @event
    def add_history(self, paths: Iterable[str], kind: str, text: str) -> None:
        """Add a line to what `explain` shows for these models, and to the log."""
        for path in paths:
            self._index.record(path, kind, text)
            self.news.put(f"{kind}: {path}: {text}")
        self.changed.set()

    @event
    def store_repaired(self, text: str) -> None:
        self._index.repairs = [*self._index.repairs, text][-MAX_REPAIRS:]
        self.news.put(f"mended: {text}")

    @event
    def probed(self, probe: Document) -> None:
        self._index.probes.put(probe)

    # Models

    def models_using(self, data_file: str) -> list[str]:
        return list(self._models_by_data_file.get(data_file, ()))

    def model_with_signature(self, signature: Signature | None) -> Model | None:
        return self._index.models.get(self._path_by_signature.get(signature, ""))

    @event
    def model_skipped(self, path: str, reason: str | None, *, is_too_quick: bool = False) -> None:
        """The model was not even hashed, for this reason. None forgets an earlier reason."""
        skipped = self._memory.skipped
        skipped.pop(path, None)
        if reason:
            skipped[path] = Skip(reason, is_too_quick)
        if len(skipped) > MAX_SKIPPED:
            del skipped[next(iter(skipped))]

    @event
    def load_was_slow(self, path: str, size: int) -> None:
        self._memory.slow_sizes = _with_item(self._memory.slow_sizes, path, size, MAX_SLOW_SIZES)

    @event
    def model_read(self, model: Model, changes: list[str]) -> None:
        if before := self._index.models.get(model.path):
            self._unlink(before)
        self._index.models.put(model)
        self._link(model)
        self.changed.set()
        if changes:
            self.add_history([model.path], "changed", "; ".join(changes))
        elif model.problem and model.trusted and model.problem != (before and before.problem):
            self.add_history([model.path], "invalid", model.problem)
        elif before and before.files == model.files and before.metadata not in ("", model.metadata):
            self.add_history([model.path], "mended", "its row in the index disagreed with the file")

    @event
    def model_distrusted(self, model: Model) -> None:
        """The file was found to differ from its row, perhaps with the same signature."""
        if self._index.models.get(model.path) is model:
            self._index.models.put(replace(model, trusted=False))

    @event
    def file_deleted(self, path: str) -> None:
        for subscription in self.view.subscriptions(path).values():
            self._orphan(subscription.keys, replaced=False)
        self._orphan([use.key for use in self._index.uses if use.path == path], replaced=False)

    @event
    def model_forgotten(self, path: str) -> None:
        self._revoke_records([path])
        if model := self._index.models.get(path):
            self._unlink(model)
            self._index.models.drop(path)

    @event
    def build_lost(self, lost: LostBuild) -> None:
        others = (one for one in self._memory.lost_builds if one != lost)
        self._memory.lost_builds = [*others, lost][-MAX_LOST_BUILDS:]

    @event
    def interpreter_lost(self, path: str, ask_id: str, lost: LostBuild) -> None:
        """The app's interpreter was deleted before the build. Keep that reason for `explain`."""
        self.build_lost(lost)
        old = self.view.subscriptions(path).get(ask_id)
        reason = f"{lost.reason}, so the next session waits for the build"
        if not old or old.refusal == ("failed", reason):
            return
        new = replace(old, refusal=("failed", reason), cause=Cause("lost", lost.reason))
        self._update(path, {ask_id: new})
        self.add_history([path], "lost", reason)
        # The same interpreter may be back at the next start, as under tox.
        self.failures_cleared(FailureKey.of("toolchain", key, ask_id=ask_id) for key in lost.keys)

    @event
    def lost_build_awaited(self, lost: LostBuild) -> None:
        self._memory.lost_builds = [one for one in self._memory.lost_builds if one != lost]

    @event
    def cause_known(self, path: str, ask_id: str, cause: Cause) -> None:
        if subscription := self.view.subscriptions(path).get(ask_id):
            self._update(path, {ask_id: replace(subscription, cause=cause)})

    @event
    def copy_was_invalid(self, name: str) -> None:
        names = [*self._memory.invalid_copies, name]
        self._memory.invalid_copies = names[-MAX_INVALID_COPIES:]

    @event
    def copy_readmitted(self, path: str) -> None:
        """An evicted copy is about to be written again, and is then built like a new one."""
        subscriptions = self.view.subscriptions(path).items()
        if evicted := {ask_id: one for ask_id, one in subscriptions if one.is_evicted}:
            cause = policy.READMITTED
            self._update(path, {id_: replace(one, cause=cause) for id_, one in evicted.items()})

    def _link(self, model: Model) -> None:
        for _, signature in model.files[:1]:
            self._path_by_signature[signature] = model.path
        for data_file, _ in model.files[1:]:
            self._models_by_data_file.setdefault(data_file, set()).add(model.path)

    def _unlink(self, model: Model) -> None:
        for _, signature in model.files[:1]:
            if self._path_by_signature.get(signature) == model.path:
                del self._path_by_signature[signature]
        for data_file, _ in model.files[1:]:
            paths = self._models_by_data_file.get(data_file, set())
            paths.discard(model.path)
            if not paths:
                self._models_by_data_file.pop(data_file, None)

    # Subscriptions

    def subscribe(
        self,
        path: str,
        model: Model | None,
        target: Target,
        *,
        is_request: bool,
        watched: bool | None = None,
        counts_as_load: bool = False,
        implicit_size: int | None = None,
    ) -> Subscription:
        """Note that the model is needed in this configuration. Takes no lock if nothing is new.

        ``is_request`` means that an app or a command is asking now. ``counts_as_load`` adds heat
        to the keys, as soon as they are known. ``watched`` and ``implicit_size`` replace those
        fields of the subscription unless they are None.
        """
        keys, refusal = target.keys(model)
        ask_id, now = target.ask.id, self._now()
        old = self.view.subscriptions(path).get(ask_id)
        if (
            old
            and (old.keys, old.refusal) == (keys, refusal)
            and watched in (None, old.watched)
            and implicit_size in (None, old.implicit_size)
            and (not is_request or 0 <= now - old.asked < ASKED_RESOLUTION_SECONDS)
            and not counts_as_load
        ):
            return old
        with self.lock:
            existing, plan = self.view.subscriptions(path), target.plan
            old = existing.get(ask_id, Subscription())
            if watched is False and ask_id not in existing:
                return old  # Warming must not bring back what `rm` has just removed.
            is_failed_probe = not is_request and not target.runtime
            if is_failed_probe and old.keys and 0 <= now - old.asked < UPGRADE_SECONDS:
                return old
            self._store_documents(target)
            has_new_keys, is_load_uncounted = keys != old.keys, counts_as_load or old.loaded
            cause = old.cause
            if plan and has_new_keys:
                cause = self._cause_of_miss(old, existing.values(), plan.id, keys)
            new = Subscription(
                # The old plan stays, to explain the miss after an upgrade.
                plan=plan.id if plan else old.plan,
                keys=keys,
                asked=now if is_request else old.asked,
                watched=old.watched if watched is None else watched,
                refusal=refusal,
                cause=cause,
                previous=old.latest_keys if has_new_keys else old.previous,
                loaded=is_load_uncounted and not keys,
                implicit_size=old.implicit_size if implicit_size is None else implicit_size,
            )
            if has_new_keys:
                self._pass_on_heat(old, new)
            if keys and is_load_uncounted:
                self.count_request(keys)
            self._memory.skipped.pop(path, None)
            ranked = sorted((existing | {ask_id: new}).items(), key=_importance)
            self._index.demands.put(Demand(path, dict(ranked[-MAX_SUBSCRIPTIONS:])))
            if refusal and refusal != old.refusal:
                self.add_history([path], *refusal)
        return new

    @event
    def loaded_from_record(self, path: str, key: str) -> None:
        """An app has loaded this artifact without a lookup, so count what a lookup would have."""
        if not (artifact := self._index.artifacts.get(key)):
            return
        plan_id = ""
        for ask_id, subscription in self.view.subscriptions(path).items():
            if key in subscription.keys:
                self._update(path, {ask_id: replace(subscription, asked=self._now())})
                plan_id = subscription.plan
                break
        self.count_request((key,))
        self.count_use(artifact, by_app=True, plan_id=plan_id)

    @event
    def prune_subscriptions(
        self, path: str, *, watched: Container[str], obsolete: Container[str], max_age: float
    ) -> bool:
        """Keep those of a watched folder, a pin or a recent request. Return whether any is left."""
        before, remaining = self.view.subscriptions(path), {}
        for ask_id, subscription in before.items():
            is_recent = self._now() - subscription.asked <= max_age
            if ask_id in watched:
                remaining[ask_id] = subscription
            elif path in self._memory.pins or (is_recent and ask_id not in obsolete):
                remaining[ask_id] = replace(subscription, watched=False)
        if not remaining:
            self._index.demands.drop(path)
        elif remaining != before:
            self._index.demands.put(Demand(path, remaining))
        return bool(remaining)

    @event
    def drop_unreferenced(self, remember: float, lost_probes: Collection[str]) -> None:
        """Drop the rows that no subscription refers to any more."""
        index, needed = self._index, self.view.interests()
        subscriptions = [item for demand in index.demands for item in demand.wants.items()]
        for ask_id in index.asks.rows.keys() - {ask_id for ask_id, _ in subscriptions}:
            index.asks.drop(ask_id)
        for plan_id in index.plans.rows.keys() - {one.plan for _, one in subscriptions}:
            index.plans.drop(plan_id)
        for key in index.uses.rows.keys() - index.artifacts.rows.keys() - needed.keys():
            index.uses.drop(key)
        subscribed = {key for _, one in subscriptions for key in (*one.keys, *one.previous)}
        for key in index.measurements.rows.keys() - index.artifacts.rows.keys() - subscribed:
            index.measurements.drop(key)
        for probe_id in lost_probes:
            index.probes.drop(probe_id)
        for row in index.failures:
            is_wanted = FailureKey.parse(row.key).artifact_key in needed
            if failures.is_expired(row, now=self._now(), remember=remember, is_wanted=is_wanted):
                index.failures.drop(row.key)

    def _update(self, path: str, changed: dict[str, Subscription]) -> None:
        self._index.demands.put(Demand(path, self.view.subscriptions(path) | changed))

    def _store_documents(self, target: Target) -> None:
        if (plan := target.plan) and not self._index.plans.get(plan.id):
            self._index.plans.put(Document(plan.id, {**plan.facts, "label": plan.label}))
        if self._index.asks.get(target.ask.id) != target.ask:
            self._index.asks.put(target.ask)

    def _pass_on_heat(self, old: Subscription, new: Subscription) -> None:
        """A model's new revision is taken to be used as much as the previous one."""
        self._orphan(old.keys, replaced=True)
        if not new.keys:
            return
        view = self.view
        heat = view.heat(view.use_of_keys(old.latest_keys)) if old.latest_keys else 0
        use = view.use_of_keys(new.keys)
        if use.orphaned or heat:
            use.heat, use.tick = max(heat, view.heat(use)), self._memory.request_count
            use.orphaned, use.replaced = 0.0, False
            self._index.uses.put(use)

    def _orphan(self, keys: Iterable[str], *, replaced: bool) -> None:
        for artifact in filter(None, map(self._index.artifacts.get, keys)):
            use = self.view.use(artifact)
            if replaced or not use.orphaned:
                use.orphaned, use.replaced = self._now(), replaced
                self._index.uses.put(use)

    def _cause_of_miss(
        self, old: Subscription, all_: Iterable[Subscription], plan_id: str, keys: tuple[str, ...]
    ) -> Cause:
        """Explain new keys by comparing them with the model's most similar subscription."""
        nearest = max(
            (one for one in all_ if one.plan),
            key=lambda one: (one.keys == keys, one.plan == plan_id, one is old, one.asked),
            default=None,
        )
        if nearest is None:
            return old.cause
        if nearest.keys == keys or (nearest.plan == plan_id and not nearest.keys):
            return nearest.cause
        if nearest.plan == plan_id:
            return Cause("changed", "the model changed")
        before, after = self._index.plans.get(nearest.plan), self._index.plans.get(plan_id)
        return Cause(*describe_change(before.body if before else {}, after.body if after else {}))

    # Artifacts

    @event
    def published(self, artifact: Artifact, replaces: Artifact | None = None) -> Artifact | None:
        """Store the row, unless its key's row is no longer ``replaces``.

        Return the artifact whose folder the caller must now delete, if there is one.
        """
        present = self._index.artifacts.get(artifact.key)
        if present is not replaces:
            is_known = artifact.folder in [other.folder for other in (present, replaces) if other]
            return None if is_known else artifact
        self._index.artifacts.put(artifact)
        if artifact.is_loan:
            self._memory.open_loans.setdefault(artifact.folder, OpenLoan())
        return present if present and present.folder != artifact.folder else None

    @event
    def rekeyed(self, old: Artifact) -> None:
        """An artifact with an earlier release's key has been published under its present one."""
        self._index.artifacts.drop(old.key)

    @event
    def measured(self, artifact: Artifact, source: Model, load_seconds: float) -> None:
        use = self.view.use(artifact)
        use.path, use.source_size = source.path, source.size or 0
        use.size, use.plain, use.load = artifact.size, artifact.plain_seconds, load_seconds
        if (found := self._index.measurements.get(artifact.key)) and found.has_costs:
            use.plain = gain.plain_seconds(found)
        self._index.uses.put(use)

    @event
    def gain_measured(self, measurement: Measurement) -> None:
        self._index.measurements.put(measurement)
        if measurement.verdict != "gains":
            self._revoke_records(self.view.subscribers({measurement.key}))

    @event
    def verdicts_cleared(self, keys: Iterable[str]) -> None:
        """Have each artifact that was declined or withheld measured again."""
        for found in filter(None, map(self._index.measurements.get, keys)):
            if not self._index.artifacts.get(found.key):
                self._index.measurements.drop(found.key)
            elif found.verdict == "slower":
                self._memory.suspect_keys.add(found.key)

    @event
    def sized_for_eviction(self, sizes: dict[str, int]) -> None:
        """By key, the space that each would need again, with its share of the shared tensors."""
        for key, size in sizes.items():
            if artifact := self._index.artifacts.get(key):
                self._index.uses.put(replace(self.view.use(artifact), size=max(1, size)))

    @event
    def discarded(self, artifacts: Iterable[Artifact], cause: Cause) -> list[Artifact]:
        """Drop their rows, and return those that were still stored.

        Their subscriptions get the cause in the same event, or warming would rebuild them at once.
        """
        gone = {
            a.key: self._index.artifacts.rows[a.key] for a in artifacts if self.view.is_stored(a)
        }
        for key, artifact in gone.items():
            self._index.artifacts.drop(key)
            self._memory.suspect_keys.discard(key)
            self._memory.open_loans.pop(artifact.folder, None)
        for path, ask_ids in self.view.subscribers(gone).items():
            subscriptions = self.view.subscriptions(path)
            self._update(path, {one: replace(subscriptions[one], cause=cause) for one in ask_ids})
            self.add_history([path], *cause)
        return list(gone.values())

    @event
    def models_removed(self, paths: Collection[str], *, everything: bool) -> list[Artifact]:
        """`rm` or `clear`: forget these models, and return the artifacts that no other needs."""
        view = self.view
        needed = {} if everything else view.needed_by_others(paths)
        keys = {key for path in paths for key in view.needed_keys(path)} - needed.keys()
        doomed = []
        for artifact in view.artifacts:
            use = view.use(artifact)
            if artifact.needed_as in needed:
                if use.path in paths:
                    self._index.uses.put(replace(use, path=needed[artifact.needed_as]))
            elif everything or artifact.needed_as in keys or use.path in paths:
                doomed.append(artifact)
        for failure in self._index.failures:
            if FailureKey.parse(failure.key).artifact_key in keys:
                self._index.failures.drop(failure.key)
        for key in keys:
            self._index.uses.drop(key)
            self._index.measurements.drop(key)
        for path in paths:
            self._unsubscribe(path)
        return self.discarded(doomed, policy.REMOVED)

    def _unsubscribe(self, path: str) -> None:
        """A watched model stays known, so that it is not built again until it changes."""
        self._memory.skipped.pop(path, None)
        self._revoke_records([path])
        watched = {
            ask_id: Subscription(
                plan=one.plan,
                keys=one.keys,
                watched=True,
                refusal=one.refusal,
                cause=policy.REMOVED,
            )
            for ask_id, one in self.view.subscriptions(path).items()
            if one.watched
        }
        if watched:
            self._index.demands.put(Demand(path, watched))
        else:
            self._index.demands.drop(path)
            self.model_forgotten(path)

    @event
    def pins_changed(self, pins: dict[str, list[str]]) -> None:
        self._memory.pins = pins

    # Failures

    @event
    def failed(
        self,
        kind: str,
        reason: str,
        key: str,
        *,
        model: Model | None = None,
        ask_id: str = "",
        took: float = 0,
    ) -> Failure | None:
        """Return the new row, or None if one is in force already, as when many apps die at once."""
        name = str(FailureKey.of(failures.RULES[kind].scope, key, model, ask_id))
        last, now, limits = self._index.failures.get(name), self._now(), self.view.limits()
        # A proven crash replaces the shorter quarantine for an exit of unknown cause.
        if last and failures.is_in_force(last, now, limits) and kind != "app crashed":
            return None
        failure = failures.next_failure(
            kind, name, reason, last=last, now=now, took=took, limits=limits
        )
        self._index.failures.put(failure)
        if kind == "internal":
            self._memory.internal_failure = reason
        self.changed.set()
        return failure

    @event
    def failures_cleared(self, keys: Iterable[FailureKey]) -> None:
        for key in keys:
            self._index.failures.drop(str(key))

    @event
    def load_failed(self, key: str, problem: str) -> list[str]:
        """An app could not load this artifact. Return the models that now need a new trial."""
        if key in self._memory.suspect_keys or not self._index.artifacts.get(key):
            return []
        paths = list(self.view.subscribers({key}))
        reason = f"an app could not load the artifact ({problem})"
        if self.failed("unloadable", reason, key):
            self._memory.suspect_keys.add(key)
            self._revoke_records(paths)
            self.add_history(paths, "unloadable", reason)
        return paths

    @event
    def build_succeeded(self, key: str) -> None:
        """An artifact has passed its trial, which also shows that the workers work."""
        self._memory.internal_failure = None
        self._memory.suspect_keys.discard(key)

    @event
    def app_crashed(self, key: str, kind: str, how: str) -> list[str]:
        """Quarantine the artifact, and return the models that it served."""
        failure = self.failed(kind, f"an app {how} in its first run on the artifact", key)
        if not failure:
            return []
        paths = list(self.view.subscribers({key}))
        self._revoke_records(paths)
        self.add_history(paths, "crashed", failure.reason)
        return paths

    # Lent folders

    @event
    def loan_changed(self, loan: Artifact, status: OpenLoan | None) -> None:
        """None closes the loan, after which its folder can be lent again."""
        if status is not None and self.view.is_stored(loan):
            self._memory.open_loans[loan.folder] = status
        else:
            self._memory.open_loans.pop(loan.folder, None)

    @event
    def loan_measured(self, loan: Artifact, size: int) -> None:
        memory = self._memory
        memory.loan_sizes = _with_item(memory.loan_sizes, loan.needed_as, size, MAX_LOAN_SIZES)
        if size != loan.size and self.view.is_stored(loan):
            self._index.artifacts.put(self._index.artifacts.rows[loan.key].with_loan_size(size))

    # Ready records

    def record_due(self, ask_id: str, hit: Hit) -> None:
        self._memory.records_due[hit.model.path, ask_id] = hit

    @event
    def take_due_record(self, path: str, ask_id: str) -> Hit | None:
        return self._memory.records_due.pop((path, ask_id), None)

    @event
    def records_written(self, paths: Iterable[str]) -> None:
        self._memory.recorded.update(paths)

    @event
    def record_gone(self, path: str) -> None:
        self._memory.recorded.discard(path)
        self._memory.records_revoked.discard(path)

    def _revoke_records(self, paths: Iterable[str]) -> None:
        self._memory.records_revoked.update(paths)


def _importance(item: tuple[str, Subscription]) -> tuple[bool, float]:
    return item[1].watched, item[1].asked


def _with_item(items: dict[str, int], key: str, value: int, limit: int) -> dict[str, int]:
    """Return a new dict with the newest items, so that readers can iterate without the lock."""
    return dict([*items.items(), (key, value)][-limit:])
