"""Takes a lookup from a path and a configuration to a hit or a miss. It never waits.

``advance`` goes as far as it can now. If that is not to the end, it returns what to wait for before
the next call. So the engine needs no socket and no thread, and a test can drive it through events
in any order. It gathers facts and starts work; ``policy``, ``benefit`` and ``waiting`` decide.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

from ortcache._common import protocol
from ortcache._common.messages import MissKind
from ortcache._common.signature import COARSE_TICK_SECONDS
from ortcache.compiler.sharing import Access
from ortcache.compiler.targets import AskJson, Target, Targets
from ortcache.config.reading import LiveSettings
from ortcache.daemon import benefit, policy, waiting
from ortcache.daemon.admission import Admission
from ortcache.daemon.answers import Hit, Miss
from ortcache.daemon.builds import UNDECIDED, Build, Priority
from ortcache.daemon.collector import Collector
from ortcache.daemon.failures import FailureKey
from ortcache.daemon.policy import Action
from ortcache.daemon.scheduler import RETRY_SECONDS, Scheduler, SharedTask
from ortcache.daemon.state import State
from ortcache.daemon.timers import Timers
from ortcache.daemon.tracker import Tracker
from ortcache.daemon.waiting import Choice, Waiter
from ortcache.store.disk import Disk
from ortcache.store.records import Cause, Model, Subscription
from ortcache.workers.tasks import Task

# A model that was hashed in vain keeps its row this long, in case its app then asks for a build.
UNSUBSCRIBED_SECONDS = 600.0


@dataclass(slots=True, kw_only=True)
class Lookup:
    """One caller's request for one model, and its progress."""

    path: str
    ask: AskJson
    # True, False, seconds, or None for a default session.
    wait: bool | float | None
    # Whether it waits on behalf of a default session, as `run --wait` does.
    is_implicit: bool = False
    # Mostly for commands: clear earlier failures first, use this shared cache, and only download.
    retry: bool = False
    access: Access | None = None
    may_compile: bool = True
    is_push: bool = False
    # Whether an app is asking, whether it will create a session from the answer, and whether it
    # will report how long a plain load took after a miss.
    for_app: bool = False
    will_load: bool = False
    will_measure: bool = False

    started: float | None = None
    rounds: int = 0
    target: Target | None = None
    is_counted: bool = False
    # The kind of miss that it counts as because it needed a build, even if it then ends in a hit.
    missed: MissKind | None = None
    # The task that it waits for, and the latest read that it started itself.
    task: Task | None = None
    own_read: Task | None = None
    # The build that an earlier start has lost, and that this lookup therefore waits for.
    lost: benefit.LostBuild | None = None
    # Whether the build that it waited for was a download.
    was_downloaded: bool = False

    @property
    def is_explicit(self) -> bool:
        return self.wait is not None and not self.is_implicit


class Wait(NamedTuple):
    """Call ``advance`` again when the task is done, or at this time on the monotonic clock."""

    task: Task | None
    until: float

    def doing(self) -> str:
        return self.task.doing if self.task else "waiting for the file to settle"


@dataclass(kw_only=True)
class Engine:
    state: State
    scheduler: Scheduler
    tracker: Tracker
    admission: Admission
    collector: Collector
    timers: Timers
    targets: Targets
    disk: Disk
    settings: LiveSettings
    clock: Callable[[], float]
    # Returns the configurations of the watched folders that hold a path.
    watched_configurations: Callable[[str], list[AskJson]]

    def __post_init__(self) -> None:
        self._view = self.state.view

    @property
    def min_saving(self) -> float:
        return self.settings.current.build.min_saving

    def outlook(self, build: Build | None = None) -> str:
        """Whether a model without an artifact is being built or downloaded, as far as is known."""
        if build and build.started is not None and build.doing not in UNDECIDED:
            return "downloaded from the shared cache" if build.is_download else "built"
        return protocol.outlook(has_shared_cache=bool(self.settings.current.remote.url))

    def advance(self, lookup: Lookup) -> Hit | Miss | Wait:
        if lookup.started is None:
            lookup.started = self.clock()
        awaited, lookup.task = lookup.task, None
        ended = awaited if awaited and awaited.done.is_set() else None
        if ended:
            lookup.rounds += 1
            lookup.was_downloaded |= isinstance(ended, Build) and ended.is_download
        try:
            if target := self._find_target(lookup, ended):
                return self._advance(lookup, target, ended)
            if ended and ended.error:
                return policy.task_failed(str(ended.error))
            return self._join_short_task(lookup, self.scheduler.plan(lookup.ask, urgent=True))
        finally:
            # Only now, or a build whose file has changed would be cancelled under its waiter.
            if isinstance(awaited, Build):
                self.scheduler.leave(awaited)

    def abandon(self, lookup: Lookup) -> None:
        """The caller has gone, but the model is still built for its next attempt."""
        task, lookup.task = lookup.task, None
        if isinstance(task, Build):
            self.scheduler.leave(task)
        elif task and lookup.may_compile:
            self._leave_to_warming(lookup)

    def served(self, lookup: Lookup, hit: Hit) -> None:
        """Do the bookkeeping for a hit, which an app's reply does not wait for."""
        assert lookup.target
        if lookup.for_app and not lookup.is_counted:
            self.state.count_request((hit.artifact.key,))
        self.state.count_use(
            hit.artifact, by_app=lookup.for_app, plan_id=hit.plan.id, waited=bool(lookup.missed)
        )
        # Checking a record means reading it, which an app that polls `lookup` must not cause.
        is_polling = lookup.for_app and not (lookup.will_load or lookup.missed)
        if not (is_polling and lookup.path in self._view.memory.recorded):
            self.state.record_due(lookup.target.ask.id, hit)

    def source_loaded(
        self, path: str, target: Target, seconds: float | None, size: int = 0
    ) -> MissKind:
        """An app has loaded the source after a miss. Return the kind of miss to count.

        ``seconds`` is the load's CPU time, or None if the request was explicit.
        """
        if target.refusal:
            state, reason = target.refusal
            self.state.model_skipped(path, reason)
            return policy.kind_of(state)
        model = self.tracker.current(path)
        is_unmeasured = self._needs_measuring(path, model, target)
        if is_unmeasured and benefit.is_too_quick(seconds, self.min_saving):
            self.state.model_skipped(
                path, protocol.too_quick(seconds or 0, self.min_saving), is_too_quick=True
            )
            return protocol.SMALL
        self.state.load_was_slow(path, size)
        if self._refuse_path(path):
            if size and not self.disk.contains(path):  # so that the size survives a restart
                self.state.subscribe(path, None, target, is_request=True, implicit_size=size)
            return "bypassed"
        kind: MissKind = "reading"
        is_subscribed = target.ask.id in self._view.subscriptions(path)
        if model or not is_subscribed:
            implicit_size: int | None = None
            if seconds is None:
                implicit_size = 0
            elif is_unmeasured or not is_subscribed:
                implicit_size = max(size, 1)
            kind = self.state.subscribe(
                path,
                model,
                target,
                is_request=True,
                counts_as_load=True,
                implicit_size=implicit_size,
            ).cause.kind
        self.timers.add_first(path)
        return kind

    def is_worth_hashing(self, path: str) -> bool:
        """True if hashing the file could lead to a hit, or has to be done anyway."""
        size = self.tracker.size(path)
        if size is None or self.disk.contains(path):
            return True  # so that the lookup goes on to the real reason for its miss
        if self._view.subscriptions(path) or self.watched_configurations(path):
            return True
        if any(size == lost.size for lost in self._view.memory.lost_builds):
            return True
        return benefit.resembles_stored(size, self._view.index.uses, self.min_saving)

    def _find_target(self, lookup: Lookup, ended: Task | None) -> Target | None:
        target = lookup.target
        if not target and ended:
            target = ended.result
        elif not target and not lookup.retry:
            target = self.targets.known(lookup.ask)
        if lookup.retry and target and target.plan and target.plan.defect:
            target = replace(target, plan=target.plan.knowing(None))
        lookup.target = target
        return target

    def _advance(self, lookup: Lookup, target: Target, ended: Task | None) -> Hit | Miss | Wait:
        if miss := self._check_configuration(lookup, target):
            return miss
        model = self._find_model(lookup, target, ended)
        if isinstance(model, Miss):
            return model
        subscription = Subscription()
        if model:
            subscription = self._subscribe(lookup, model, target)
            if hit := self._find_hit(model, target, subscription):
                if not lookup.may_compile:  # a `pull` counts as a request once it has succeeded
                    self.state.subscribe(lookup.path, model, target, is_request=True)
                return hit if lookup.is_explicit else self._for_default_session(hit)
        if lookup.for_app and subscription.keys and not lookup.is_counted:
            lookup.is_counted = True
            self.state.count_request(subscription.keys)
        return self._work_towards_hit(lookup, target, model, subscription, ended)

    def _for_default_session(self, hit: Hit) -> Hit | Miss:
        found = self._view.index.measurements.get(hit.artifact.key)
        return benefit.miss_for(found) if found and benefit.is_withheld(found) else hit

    def _check_configuration(self, lookup: Lookup, target: Target) -> Miss | None:
        plan = target.plan
        if plan and lookup.will_load and plan.description.accelerated and plan.competes:
            self.admission.expect_on_device(lookup.path)
        miss = policy.refuse_configuration(
            refusal=target.refusal,
            hint=target.hint,
            defect=plan.defect if plan else None,
            is_explicit=lookup.wait is not None,
        )
        if miss and miss.state == "bypassed" and lookup.will_measure:
            self.state.model_skipped(lookup.path, miss.reason)
        elif miss:
            self._leave_to_warming(lookup)
        return miss

    def _find_model(
        self, lookup: Lookup, target: Target, ended: Task | None
    ) -> Model | Miss | None:
        """Return the model's row, or a miss, or None if the file must be hashed first."""
        path = lookup.path
        model = self.tracker.current(path) or self.tracker.adopt_alias(path)
        is_unmeasured = lookup.will_measure and self._needs_measuring(path, model, target)
        if not model:
            if is_unmeasured and not self.is_worth_hashing(path):
                return benefit.UNMEASURED
            if miss := self._refuse_path(path):
                return miss
            if not ended or ended is not lookup.own_read:
                return None
            if not ended.result:
                self._leave_to_warming(lookup)
                return policy.task_failed(f"it could not be read: {ended.error}")
            model = self._model_from_own_read(ended.result.model)
        if is_unmeasured and model and self._would_need_build(model, target):
            self.timers.add(path, UNSUBSCRIBED_SECONDS)
            return benefit.UNMEASURED
        return model

    def _model_from_own_read(self, model: Model) -> Model | None:
        """Stat cannot vouch for a new file, but its hash is valid for the lookup that read it."""
        if not model.trusted:
            self.timers.add(model.path, COARSE_TICK_SECONDS)
        is_outdated = model.problem and not self.tracker.are_unchanged(model.files)
        return None if is_outdated and not model.is_being_written else model

    def _subscribe(self, lookup: Lookup, model: Model, target: Target) -> Subscription:
        self.tracker.unread.discard(model.path)
        implicit_size = self._implicit_size(lookup, target, model)
        is_retry = implicit_size and model.size in set(self._view.vanished_sizes())
        # A `pull` is not a request yet. If it finds nothing, the model must not be built later.
        subscription = self.state.subscribe(
            model.path, model, target, is_request=lookup.may_compile, implicit_size=implicit_size
        )
        if is_retry and not self._view.artifact(subscription.keys):
            self.state.cause_known(model.path, target.ask.id, benefit.DELETED_UNREAD)
        if lookup.retry:
            lookup.retry = False
            blocking = self._view.build_failure_keys(model, target.ask.id, subscription.keys)
            blocking += [FailureKey.of("artifact", key) for key in subscription.keys]
            self.state.failures_cleared(blocking)
            if lookup.may_compile:
                self.state.verdicts_cleared(subscription.keys)
        return subscription

    def _implicit_size(self, lookup: Lookup, target: Target, model: Model | None) -> int | None:
        """An explicit request makes a subscription explicit. A default one never undoes that."""
        if lookup.is_explicit:
            return 0
        if target.ask.id in self._view.subscriptions(lookup.path):
            return None
        return (model and model.size) or 1  # the size is unknown until the file is hashed

    def _find_hit(self, model: Model, target: Target, subscription: Subscription) -> Hit | None:
        artifact = self._view.artifact(subscription.keys)
        if not (artifact and target.plan):
            return None
        files, is_intact = self.disk.needed(artifact, model.metadata)
        if not (is_intact and self._view.is_hit(model, subscription, artifact)):
            return None
        return Hit(target.plan, model, artifact, [*model.files, *files])

    def _work_towards_hit(
        self,
        lookup: Lookup,
        target: Target,
        model: Model | None,
        subscription: Subscription,
        ended: Task | None,
    ) -> Miss | Wait:
        is_stored = self._view.artifact(subscription.keys) is not None
        download_problem = None
        if isinstance(ended, Build) and not (lookup.may_compile or is_stored or ended.stored):
            self.timers.add(lookup.path)  # warming drops the subscription of the failed `pull`
            download_problem = _download_problem(ended)
        if miss := policy.give_up(
            is_stopping=self.scheduler.is_stopping,
            rounds=lookup.rounds,
            download_problem=download_problem,
        ):
            return miss
        if model and lookup.will_load and lookup.wait is None and not is_stored:
            self._take_over_lost_build(lookup, target, model, subscription)
        may_undo_eviction = True
        if lookup.wait is None and subscription.is_evicted and subscription.keys and not is_stored:
            may_undo_eviction = self.collector.may_return(lookup.path, subscription.keys)
        with self.state.lock:
            found = self._start_step(lookup, target, model, subscription, may_undo_eviction)
            self.scheduler.drop_stale_builds(lookup.path)
        self.scheduler.dispatch()
        return found

    def _take_over_lost_build(
        self, lookup: Lookup, target: Target, model: Model, subscription: Subscription
    ) -> None:
        for lost in self._view.memory.lost_builds:
            if lost.is_of(subscription.plan, subscription.keys, model.files[0][1]):
                lookup.lost = lost
                self.state.lost_build_awaited(lost)
                self.state.cause_known(model.path, target.ask.id, Cause("lost", lost.reason))

    def _start_step(
        self,
        lookup: Lookup,
        target: Target,
        model: Model | None,
        subscription: Subscription,
        may_undo_eviction: bool,
    ) -> Miss | Wait:
        """Decide and start under the state's lock, on rows that are read again under it."""
        scheduler = self.scheduler
        latest = self._view.subscriptions(lookup.path).get(target.ask.id)
        if model and latest and latest.keys == subscription.keys:
            subscription = latest
        artifact, build = (
            self._view.artifact(subscription.keys),
            scheduler.build_of(subscription.keys),
        )
        step = self._view.next_step(
            model,
            target.ask.id,
            subscription,
            artifact,
            is_building=build is not None,
            is_intact=False,  # nothing may stat under the lock, and the caller found no hit
            may_undo_eviction=may_undo_eviction,
        )
        if step.miss:
            return step.miss
        if model is None:
            is_shared = scheduler.is_reading(lookup.path)
            read = scheduler.read(lookup.path, urgent=True)
            if not is_shared:
                lookup.own_read = read
            return self._join_short_task(lookup, read)
        if artifact and step.action is Action.RESTAMP:
            restamp = scheduler.restamp(artifact, model, key=subscription.keys[0], urgent=True)
            return self._join_short_task(lookup, restamp)

        waiter = _waiter(lookup)
        decision = waiting.for_build(
            waiter,
            self.clock(),
            cause=subscription.cause.text,
            is_check=artifact is not None,
            must_settle=step.action is Action.SETTLE,
            is_running=build is not None and build.started is not None,
            has_waiters=build is not None and build.waiters > 0,
            outlook=self.outlook(build),
        )
        if decision.choice is Choice.CANCEL:
            scheduler.cancel_builds(lookup.path)
            self.timers.add(lookup.path, RETRY_SECONDS)
        elif decision.choice is Choice.SLEEP:
            lookup.rounds += 1
        elif decision.choice in (Choice.JOIN, Choice.QUEUE):
            if not (artifact or lookup.missed):
                lookup.missed = subscription.cause.kind
            build = scheduler.build(
                target,
                model,
                subscription,
                priority=Priority.WAITED if decision.is_urgent else Priority.REQUESTED,
                access=lookup.access,
                may_compile=lookup.may_compile,
            )
            build.is_pushed |= lookup.is_push
            if decision.choice is Choice.JOIN:
                build.is_needed_now |= waiter.wait is None and not waiter.is_slow
                build.replaces_app_compile |= waiter.wait is None and waiter.is_slow
                build.waiters += 1
                lookup.task = build
        return decision.miss or Wait(lookup.task, decision.until)

    def _join_short_task(self, lookup: Lookup, task: SharedTask) -> Miss | Wait:
        decision = waiting.for_short_task(_waiter(lookup), self.clock(), task.doing)
        if not decision.miss:
            lookup.task = task
            return Wait(task, decision.until)
        target = lookup.target
        if target and target.ask.id not in self._view.subscriptions(lookup.path):
            size = self._implicit_size(lookup, target, None)
            self.state.subscribe(
                lookup.path, None, target, is_request=lookup.may_compile, implicit_size=size
            )
        self.scheduler.warm_after(task, lookup.path)
        return decision.miss

    def _leave_to_warming(self, lookup: Lookup) -> None:
        path = lookup.path
        if lookup.target and self.tracker.exists(path):
            model = self.tracker.current(path)
            size = self._implicit_size(lookup, lookup.target, model)
            self.state.subscribe(path, model, lookup.target, is_request=True, implicit_size=size)
            self.timers.add(path)

    def _refuse_path(self, path: str) -> Miss | None:
        is_artifact = self.disk.contains(path)
        return policy.refuse_path(is_artifact=is_artifact, exists=self.tracker.exists(path))

    def _needs_measuring(self, path: str, model: Model | None, target: Target) -> bool:
        view = self._view
        lost_sizes = (lost.size for lost in view.memory.lost_builds)
        return benefit.needs_measuring(
            target.plan,
            target.ask.id,
            view.subscriptions(path),
            size=model.size if model else self.tracker.size(path),
            min_saving=self.min_saving,
            vanished_sizes=chain(view.vanished_sizes(), lost_sizes),
        )

    def _would_need_build(self, model: Model, target: Target) -> bool:
        view, (keys, _) = self._view, target.keys(model)
        if view.declined(Subscription(keys=keys, implicit_size=1)):
            return False
        return bool(keys) and not (view.artifact(keys) or self.scheduler.build_of(keys))


def _waiter(lookup: Lookup) -> Waiter:
    plan = lookup.target.plan if lookup.target else None
    return Waiter(
        wait=lookup.wait,
        started=lookup.started or 0,
        is_slow=bool(plan and plan.is_slow),
        needs_device=bool(plan and plan.competes and lookup.will_load),
        has_lost_it=lookup.lost is not None,
    )


def _download_problem(build: Build) -> str:
    if notes := [text for kind, text in build.notes if kind == "remote"]:
        return notes[-1]
    return str(build.error or "the shared cache does not have it for this toolchain")
