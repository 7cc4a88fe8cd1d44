"""Keeps the artifacts of subscribed and watched models up to date while nobody is asking.

``warm`` takes one path a step further and never waits. If the step needs a task, the path comes up
again in the timers when that task has ended. A path that is due is always checked with a stat, so a
wrong or needless hint from the watcher is harmless.
"""

import math
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field

from ortcache._common.signature import COARSE_TICK_SECONDS
from ortcache.compiler.ask import needed_files
from ortcache.compiler.plan import is_key_of
from ortcache.compiler.targets import AskJson, Target, Targets
from ortcache.config.reading import LiveSettings
from ortcache.daemon import benefit
from ortcache.daemon.answers import Hit
from ortcache.daemon.builds import Priority
from ortcache.daemon.policy import Action
from ortcache.daemon.reading import SLOW_READ_SECONDS
from ortcache.daemon.ready_records import ReadyRecords
from ortcache.daemon.scheduler import RETRY_SECONDS, Scheduler, SharedTask
from ortcache.daemon.state import State
from ortcache.daemon.timers import Timers
from ortcache.daemon.tracker import Tracker
from ortcache.store.disk import Disk
from ortcache.store.records import Artifact, Model, Subscription

# A file that stays open for writing is checked at an interval that doubles up to this.
MAX_RECHECK_SECONDS = 600.0
# A missing file keeps its subscriptions this long at most. It may come back, but few do.
MISSING_SECONDS = 86400.0
# A watched file that is deleted and written again within this time is the same model, revised.
REWRITE_SECONDS = 300.0
# The interval at which old subscriptions and unreferenced rows are dropped.
EXPIRE_SECONDS = 600.0
# For this long after a request, its build goes before those of the watched folders.
RECENT_SECONDS = 600.0
# Warming stops starting reads while this many hang.
MAX_SLOW_READS = 8


@dataclass(kw_only=True)
class Warmer:
    state: State
    scheduler: Scheduler
    tracker: Tracker
    records: ReadyRecords
    timers: Timers
    targets: Targets
    disk: Disk
    settings: LiveSettings
    clock: Callable[[], float]
    # Returns the configurations of the watched folders that hold a path.
    watched_configurations: Callable[[str], list[AskJson]]
    # By path: the read that warming started, the next pause for a file that is too new to
    # trust, and the time until which a deleted watched file may come back.
    _reads: dict[str, SharedTask] = field(default_factory=dict)
    _recheck_seconds: dict[str, float] = field(default_factory=dict)
    _rewrite_deadlines: dict[str, float] = field(default_factory=dict)
    _next_expiry: float = -math.inf

    def __post_init__(self) -> None:
        self._view = self.state.view

    def next_due(self) -> str | None:
        """Return a path for ``warm``. Files are read one at a time, unless a read is slow."""
        tasks = list(self.scheduler.tasks.values())
        ages = [self.clock() - (t.started or 0) for t in tasks if t.paths and not t.urgent]
        if len(ages) >= MAX_SLOW_READS or any(age < SLOW_READ_SECONDS for age in ages):
            return None
        return self.timers.take()

    def warm(self, path: str, scanned_for: list[AskJson] | None = None) -> None:
        """A scan passes the configurations that it found the path under, which saves a search."""
        is_scan = scanned_for is not None
        model = self.tracker.current(path)
        exists = bool(model) or self.tracker.exists(path)
        bodies: list[AskJson] = []
        if exists:
            bodies = self.watched_configurations(path) if scanned_for is None else scanned_for
        if (watched := self._targets_of(path, bodies)) is None:
            return
        if not exists:
            self._note_deletion(path)
        is_subscribed = self._prune(path, model, watched, exists=exists)
        if not exists or not (is_subscribed or watched):
            self._forget(path, is_deleted=not exists)
            return

        read = None if is_scan else self._reads.pop(path, None)
        if model := model or self.tracker.adopt_alias(path):
            self._recheck_seconds.pop(path, None)
        elif is_scan:
            # A scan only queues its reads, so that they take turns with all others.
            self.tracker.unread.add(path)
            self.timers.add(path)
        elif read and read.done.is_set():
            model = self._untrusted_model(path, read)
        else:
            self._reads[path] = read = self.scheduler.read(path, urgent=False)
            self.scheduler.warm_after(read, path)
        if model:
            self.tracker.unread.discard(path)
            self._warm_model(model, watched, is_scan=is_scan)

    def poll(self) -> None:
        """Stat the files that apps have requested, wherever they are, and expire old rows."""
        index, tracker = self._view.index, self.tracker
        is_expiry_due = self.clock() >= self._next_expiry
        for demand in index.demands:
            path = demand.path
            if path in tracker.unread or not any(one.asked for one in demand.wants.values()):
                continue
            model = index.models.get(path)
            has_changed = not tracker.are_unchanged(model.files) if model else tracker.exists(path)
            if has_changed:
                tracker.notice_change(path)
            elif is_expiry_due:
                self.timers.add(path)
        for path in list(self._view.memory.skipped):
            if not tracker.exists(path):
                self.state.model_skipped(path, None)
                if index.models.get(path):
                    self.timers.add(path)
        if is_expiry_due:
            remember = self.settings.current.build.remember
            self._next_expiry = self.clock() + min(EXPIRE_SECONDS, remember)
            # Models with no subscription, and subscriptions with no model.
            unmatched = index.models.rows.keys() ^ index.demands.rows.keys()
            self.timers.add_all(unmatched, RECENT_SECONDS)
            self.forget_deleted({use.path for use in index.uses} - index.demands.rows.keys())
            lost = [probe.id for probe in index.probes if self._missing(probe.body)]
            self.state.drop_unreferenced(remember, lost_probes=lost)

    def deleted(self, paths: Iterable[str] | None = None) -> set[str]:
        """Return the paths that no longer exist. The default is to check every known model."""
        if paths is None:
            paths = {*self._view.models.rows, *(use.path for use in self._view.index.uses)}
        return {path for path in paths if path and not self.tracker.exists(path)}

    def forget_deleted(self, paths: Iterable[str] | None = None) -> None:
        for path in self.deleted(paths):
            self.warm(path)

    def _note_deletion(self, path: str) -> None:
        if model := self._view.models.get(path):
            for one in self._view.subscriptions(path).values():
                if one.keys and self._view.is_unserved(one):
                    self.state.build_lost(benefit.LostBuild.of_deleted_model(one, model.size or 0))
        self.state.file_deleted(path)
        self.state.model_skipped(path, None)

    def _prune(
        self, path: str, model: Model | None, watched: Container[str], *, exists: bool
    ) -> bool:
        """Drop outdated subscriptions. Return whether an app or a command still needs it."""
        if exists:
            self._rewrite_deadlines.pop(path, None)
        subscriptions = self._view.subscriptions(path).items()
        unwatched = {ask_id: one for ask_id, one in subscriptions if ask_id not in watched}
        if not unwatched:
            return False
        if not exists and self._may_be_rewritten(path):
            return True
        settings = self.settings.current.build
        size = model.size if model and not model.problem and settings.min_saving else None
        obsolete = {ask_id for ask_id, one in unwatched.items() if benefit.has_shrunk(one, size)}
        obsolete |= self._prune_deleted_interpreters(path, model, unwatched)
        max_age = settings.remember if exists else min(settings.remember, MISSING_SECONDS)
        return self.state.prune_subscriptions(
            path, watched=watched, obsolete=obsolete, max_age=max_age
        )

    def _prune_deleted_interpreters(
        self, path: str, model: Model | None, subscriptions: dict[str, Subscription]
    ) -> set[str]:
        """Return the ids of the subscriptions to drop because their interpreter is gone.

        The latest for each plan stays in two cases. If it has an artifact, the app's next
        interpreter can use that, and need not hash the model again. If the interpreter was deleted
        before the build, the subscription holds that reason.
        """
        dropped, seen_plans = set(), set()
        for ask_id, one in sorted(subscriptions.items(), key=lambda item: -item[1].asked):
            ask = self._view.index.asks.get(ask_id)
            missing = self._missing(ask.body) if ask else "its interpreter"
            is_latest = one.plan not in seen_plans
            seen_plans.add(one.plan)
            if not missing or (is_latest and self._is_settled(model, one)):
                continue
            is_recent = self._view.now() - one.asked < MISSING_SECONDS
            is_unbuilt = self._view.is_unbuilt(one)
            if is_latest and is_recent and is_unbuilt and (seen := self.disk.signature(path)):
                reason = f"{missing} was deleted before it could build"
                lost = benefit.LostBuild.of_interpreter(one, seen, reason)
                self.state.interpreter_lost(path, ask_id, lost)
            else:
                dropped.add(ask_id)
        return dropped

    def _is_settled(self, model: Model | None, subscription: Subscription) -> bool:
        """Whether the build for the model's present content is done, declined or running."""
        keys, view = subscription.keys, self._view
        if not (model and is_key_of(keys, subscription.plan, model)):
            return False
        is_running = self.scheduler.build_of(keys) in self.scheduler.builds.running
        return bool(view.artifact(keys) or view.declined(subscription) or is_running)

    def _may_be_rewritten(self, path: str) -> bool:
        """True for a watched file that was deleted only recently."""
        deadline = self._rewrite_deadlines.pop(path, self.clock() + REWRITE_SECONDS)
        is_watched = any(one.watched for one in self._view.subscriptions(path).values())
        if not is_watched or self.clock() >= deadline:
            return False
        self._rewrite_deadlines[path] = deadline
        self.timers.add(path, deadline - self.clock())
        return True

    def _forget(self, path: str, *, is_deleted: bool) -> None:
        self._recheck_seconds.pop(path, None)
        self._reads.pop(path, None)
        self.tracker.unread.discard(path)
        self.state.model_forgotten(path)
        self.disk.delete_outlines([path])
        self.scheduler.drop_stale_builds(path, is_deleted=is_deleted)

    def _untrusted_model(self, path: str, read: SharedTask) -> Model | None:
        """Return the row of a file too new for its signature to be trusted, and check it later."""
        model: Model | None = read.result.model if read.result else None
        if model and not self.tracker.are_unchanged(model.files):
            self.tracker.notice_change(path)
            return None
        pause = self._recheck_seconds.get(path, COARSE_TICK_SECONDS)
        self._recheck_seconds[path] = min(2 * pause, MAX_RECHECK_SECONDS)
        self.timers.add(path, pause)
        return model

    def _warm_model(self, model: Model, watched: dict[str, Target], *, is_scan: bool) -> None:
        path, view = model.path, self._view
        bodies = []
        for ask_id, one in view.subscriptions(path).items():
            if ask_id in watched or not (ask := view.index.asks.get(ask_id)):
                continue
            # Planning for a deleted interpreter would replace an artifact or a reason by an error.
            if not self._missing(ask.body) or not (one.refusal or self._is_settled(model, one)):
                bodies.append(ask.body)
        requested = self._targets_of(path, bodies) or {}
        for ask_id, target in (watched | requested).items():
            artifact = self._warm_target(model, target, is_watched=ask_id in watched)
            # A scan visits every file again and again, so it does not check existing records.
            if artifact and target.plan and not (is_scan and path in view.memory.recorded):
                self.records.offer(ask_id, Hit(target.plan, model, artifact, files=[]))
        if self.scheduler.builds.by_key:
            self.scheduler.drop_stale_builds(path)
            self.scheduler.dispatch()

    def _warm_target(self, model: Model, target: Target, *, is_watched: bool) -> Artifact | None:
        """Return the artifact if it is ready, and otherwise start the next step."""
        path, ask_id, view, scheduler = model.path, target.ask.id, self._view, self.scheduler
        subscription = self.state.subscribe(
            path, model, target, is_request=False, watched=is_watched
        )
        if not target.plan:
            if subscription.refusal != target.refusal:
                # The probe failed just after an app had used the interpreter, which is being
                # upgraded or deleted.
                self.scheduler.interpreter_failed(model, subscription)
                self.timers.add(path, RETRY_SECONDS)
            return None
        artifact = view.artifact(subscription.keys)
        if artifact and view.is_hit(model, subscription, artifact):
            return artifact
        with self.state.lock:
            # Read again, since gc or `rm` may have run meanwhile.
            if not (latest := view.subscriptions(path).get(ask_id)):
                return None
            if latest.keys == subscription.keys:
                subscription = latest
            artifact = view.artifact(subscription.keys)
            is_building = scheduler.build_of(subscription.keys) is not None
            step = view.next_step(model, ask_id, subscription, artifact, is_building=is_building)
            if artifact and step.action is Action.RESTAMP and model.trusted:
                restamp = scheduler.restamp(artifact, model, key=subscription.keys[0], urgent=False)
                scheduler.warm_after(restamp, path)
            elif step.action in (Action.BUILD, Action.WAIT) and model.trusted:
                is_recent = 0 <= view.now() - subscription.asked < RECENT_SECONDS
                priority = Priority.REQUESTED if is_recent else Priority.BACKGROUND
                scheduler.build(target, model, subscription, priority=priority)
            elif step.until:
                self.timers.add(path, max(0, step.until - view.now()))
        return None

    def _targets_of(self, path: str, bodies: list[AskJson]) -> dict[str, Target] | None:
        """Return the targets by id, or None if one must be planned before the path is warmed."""
        found = {}
        for body in bodies:
            if not (target := self.targets.known(body)):
                self.scheduler.warm_after(self.scheduler.plan(body, urgent=False), path)
                return None
            if target.plan or not body.get("optional"):
                found[target.ask.id] = target
        return found

    def _missing(self, body: AskJson) -> str | None:
        """Return the request's interpreter, packages or custom-op library, if one was deleted."""
        return next((name for name in needed_files(body) if not self.tracker.exists(name)), None)
