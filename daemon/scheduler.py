"""Starts the steps that the policy names, each only once, and turns their outcomes into events.

Nothing here waits for a task or looks at a user's file. Blocking work runs as a task in its own
thread, and its outcome comes back only through ``finish``. That applies the task's events first,
and then wakes its waiters, so a waiter always sees the new state.
"""

import contextlib
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ortcache.compiler.builder import Builder, Built
from ortcache.compiler.plan import Plan
from ortcache.compiler.sharing import Access
from ortcache.compiler.targets import AskJson, Target, Targets
from ortcache.config.reading import LiveSettings
from ortcache.config.units import format_duration, format_size
from ortcache.daemon import benefit, failures
from ortcache.daemon.admission import Admission
from ortcache.daemon.builds import Build, BuildQueue, Priority
from ortcache.daemon.collector import HOLDER_GRACE_SECONDS, Collector
from ortcache.daemon.reading import ModelReader
from ortcache.daemon.state import State
from ortcache.daemon.timers import Timers
from ortcache.store.records import Artifact, Cause, Measurement, Model, Subscription
from ortcache.workers.process import WorkerError
from ortcache.workers.tasks import Runner, Task

# After a step has failed, warming returns to its models this much later.
RETRY_SECONDS = 2.0
# A task that only stats a few files is taken to be on a hung mount after this long.
HUNG_SECONDS = 5.0
# A model's history mentions trial runs that took at least this long.
_NOTABLE_TRIAL_SECONDS = 0.2


@dataclass(eq=False, kw_only=True)
class SharedTask(Task):
    """Any task except a build. All who need the same one at the same time share it."""

    name: Hashable
    # Turns the outcome into events.
    on_end: Callable[["SharedTask"], None]
    # The models to warm when it has ended.
    paths: set[str] = field(default_factory=set)
    # The keys of the artifacts that it found damaged.
    damaged: set[str] = field(default_factory=set)


@dataclass(kw_only=True)
class Scheduler:
    state: State
    builds: BuildQueue
    admission: Admission
    collector: Collector
    timers: Timers
    runner: Runner
    builder: Builder
    reader: ModelReader
    targets: Targets
    settings: LiveSettings
    clock: Callable[[], float]
    tasks: dict[Hashable, SharedTask] = field(default_factory=dict)
    is_stopping: bool = False

    def __post_init__(self) -> None:
        self._view = self.state.view

    # Shared tasks

    def share(
        self,
        name: Hashable,
        work: Callable[[Task], Any],
        *,
        doing: str,
        urgent: bool = True,
        on_end: Callable[[SharedTask], None] = lambda _: None,
    ) -> SharedTask:
        """Return the task with this name, after starting it if it is not running."""
        with self.state.lock:
            if not (task := self.tasks.get(name)):
                task = SharedTask(
                    name=name, on_end=on_end, urgent=urgent, doing=doing, started=self.clock()
                )
                self.tasks[name] = task
                self.runner.start(task, partial(work, task))
            elif urgent:
                self._hurry(task)
            return task

    def is_hung(self, name: Hashable) -> bool:
        task = self.tasks.get(name)
        return task is not None and self._elapsed(task) >= HUNG_SECONDS

    def warm_after(self, task: SharedTask, path: str) -> None:
        with self.state.lock:
            task.paths.add(path)
            if task.done.is_set():
                self.timers.add(path)

    def plan(self, body: AskJson, *, urgent: bool) -> SharedTask:
        """Resolve a configuration to its target, which may mean starting its interpreter."""

        def work(task: Task) -> Target:
            return self.targets.make(body, task.workers)

        def on_end(task: SharedTask) -> None:
            if task.result and task.result.probe:
                self.state.probed(task.result.probe)

        name, doing = ("plan", repr(body)), "asking the interpreter"
        return self.share(name, work, doing=doing, urgent=urgent, on_end=on_end)

    def is_reading(self, path: str) -> bool:
        return ("read", path) in self.tasks

    def read(self, path: str, *, urgent: bool) -> SharedTask:
        def on_end(task: SharedTask) -> None:
            if reading := task.result:
                self.state.count("hashed_bytes", reading.bytes_read)
                self.model_read(reading.model, reading.changes)
                self._add_notes(task, [path])

        work, doing = partial(self.reader.read, path=path), "reading the model"
        return self.share(("read", path), work, doing=doing, urgent=urgent, on_end=on_end)

    def model_read(self, model: Model, changes: list[str]) -> None:
        """Store a model's row, and cancel the builds that only its earlier content needed."""
        if model.size is None:  # deleted before the read, which warming handles like any deletion
            self.timers.add(model.path)
            return
        with self.state.lock:
            self.state.model_read(model, changes)
            if model.trusted and not model.problem:
                for build in self.builds.update_source(model):
                    self._cancel_if_unneeded(build)

    def is_checking(self, artifact: Artifact) -> bool:
        return artifact.folder in self.tasks

    def restamp(
        self, artifact: Artifact, model: Model | None, *, key: str, urgent: bool
    ) -> SharedTask:
        """Make the artifact serve this model or, with no model, compare all of its checksums.

        If such a task is already running for this artifact, that one is returned instead, even if
        it is for another model. A failure is recorded under ``key``.
        """

        def work(task: Task) -> Artifact:
            if model is None:
                return self.builder.verify(task, artifact, everything=True)
            needed = {other.metadata for other in self._view.models}
            return self.builder.restamp(task, artifact, model, needed)

        def on_end(task: SharedTask) -> None:
            paths = [model.path] if model else []
            self._add_notes(task, paths)
            if task.error:
                task.damaged = self._failed(task, key, model=model, stored=artifact, paths=paths)
                return
            self.state.published(task.result, replaces=artifact)
            if model and not artifact.serves(model.metadata):
                self.state.count("restamps")
                text = "only the metadata was new, so nothing was compiled"
                self.state.add_history(paths, "restamped", text)

        doing = "checking the artifact"
        return self.share(artifact.folder, work, doing=doing, urgent=urgent, on_end=on_end)

    def upload(
        self,
        artifact: Artifact,
        plan: Plan,
        model: Model,
        *,
        access: Access,
        force: bool,
        urgent: bool,
    ) -> SharedTask:
        """`push` shares the upload that its build has started, so that it is sent only once."""

        def work(task: Task) -> int:
            return self.builder.upload(task, access, artifact, plan, model, force)

        def on_end(task: SharedTask) -> None:
            self.state.count("uploads", bool(task.result))
            self._add_notes(task, [])
            if task.error:  # removes the artifact if the upload found it damaged
                task.damaged = self._failed(
                    task, artifact.key, model=None, stored=artifact, paths=[]
                )

        doing = "checking the shared cache"
        name = ("upload", artifact.folder, access.remote.url, urgent)
        # An upload that repairs an entry does all that an ordinary one would.
        is_forced = force or (*name, True) in self.tasks
        return self.share((*name, is_forced), work, doing=doing, urgent=urgent, on_end=on_end)

    # Builds

    def build_of(self, keys: tuple[str, ...]) -> Build | None:
        """The queued or running build for these keys. A build always has the first of them."""
        return self.builds.by_key.get(keys[0]) if keys else None

    def build(
        self,
        target: Target,
        model: Model,
        subscription: Subscription,
        *,
        priority: Priority,
        access: Access | None = None,
        may_compile: bool = True,
    ) -> Build:
        """Queue the build or join it. The caller holds the state's lock, and dispatches later."""
        assert target.plan
        build = self.build_of(subscription.keys) or Build(
            key=subscription.keys[0],
            plan=target.plan,
            ask_id=target.ask.id,
            cause=subscription.cause,
        )
        is_waited = priority == Priority.WAITED
        if is_waited and build not in self.builds.running:
            # The interpreter that queued it may be gone, while the waiter's exists.
            build.plan, build.ask_id = target.plan, target.ask.id
        build.may_compile |= may_compile
        build.access = access or build.access
        build.is_unwanted = False
        build.is_requested |= bool(subscription.asked)
        build.is_explicit |= is_waited or subscription.is_explicit
        self.builds.add_source(build, model, priority)
        if is_waited:
            self._hurry(build)
        return build

    def leave(self, build: Build) -> None:
        """A caller no longer waits for it."""
        with self.state.lock:
            build.waiters -= 1
            self._cancel_if_unneeded(build)

    def drop_stale_builds(self, path: str, *, is_deleted: bool = False) -> None:
        """Take the model out of the queued builds that it no longer needs."""
        with self.state.lock:
            subscriptions = () if is_deleted else self._view.subscriptions(path).values()
            needed = {key for subscription in subscriptions for key in subscription.keys}
            for build in self.builds.of_model(path):
                if build.key not in needed and build not in self.builds.running:
                    self._withdraw(build, path)

    def cancel_builds(self, path: str) -> None:
        """Take the model out of all its builds, even those that are running."""
        with self.state.lock:
            for build in self.builds.of_model(path):
                self._withdraw(build, path)

    def models_removed(self, paths: Collection[str]) -> None:
        """Cancel their builds. One that ends before the cancellation discards its artifact."""
        with self.state.lock:
            for build in self.builds.running:
                models = set(build.sources) or {build.turn}
                if not build.waiters and all(path in paths for path in models):
                    build.is_unwanted = True
            for path in paths:
                self.cancel_builds(path)

    def dispatch(self) -> None:
        """Start every queued build that can start. Call it without the state's lock."""
        while self.builds.queued or self.builds.overflow:
            may_start = partial(self._may_start, self.admission.measure())
            with self.state.lock:
                self.timers.add_all(self.builds.take_overflow())
                slots = 0 if self.is_stopping else self.settings.current.build.jobs
                if not (build := self.builds.take(slots, may_start)):
                    return
                work = self._prepare(build)
            try:
                if build.source and not build.stored:
                    self.admission.make_room(build)
            except (WorkerError, OSError) as error:
                work = partial(_raise, error)
            with self.state.lock:
                build.started, build.doing = self.clock(), "starting"
                self.runner.start(build, work)
                self._cancel_if_unneeded(build)

    def interpreter_failed(self, model: Model, subscription: Subscription) -> None:
        """Note that the build is lost, so that the app's next session waits for it.

        The app is probably deleting its environment, and may start again before all of it is gone.
        """
        _, seen = model.files[0]
        if seen and self._view.is_unbuilt(subscription):
            reason = "the app's interpreter stopped working before it could build"
            self.state.build_lost(benefit.LostBuild.of_interpreter(subscription, seen, reason))

    def stop(self) -> list[Build]:
        """Cancel all builds, and return those that have yet to end."""
        with self.state.lock:
            self.is_stopping = True
            for build in list(self.builds.by_key.values()):
                self._cancel_if_unneeded(build)
            return list(self.builds.running)

    def busy_keys(self) -> set[str]:
        """The keys whose artifacts a task may be about to publish or replace."""
        checked = (one.key for one in self._view.artifacts if self.is_checking(one))
        return {*self.builds.by_key, *checked}

    def describe(self) -> dict[str, Any]:
        with self.state.lock:
            running = [
                {
                    "path": next(iter(build.sources), ""),
                    "recipe": build.plan.label,
                    "doing": build.doing,
                    "download": build.is_download,
                    "seconds": round(self._elapsed(build), 1),
                    "waiters": build.waiters,
                }
                for build in self.builds.running
            ]
            return {"running": running, "queued": self.builds.queued}

    def obstacles(self) -> dict[str, str]:
        """By path, why the model's build has not started although a slot is free."""
        with self.state.lock:
            queued = (build for build in self.builds.by_key.values() if build.started is None)
            return {path: one.obstacle for one in queued if one.obstacle for path in one.sources}

    def _hurry(self, task: Task) -> None:
        """A caller now waits for the task, which must no longer run at a low priority."""
        if not task.urgent:
            task.urgent = True
            if task.started is not None:
                self.runner.hurry(task)

    def _may_start(self, obstacle: Callable[[Build], str | None], build: Build) -> bool:
        before, build.obstacle = build.obstacle, obstacle(build)
        if build.obstacle and not before and not self.builds.running:
            self.state.add_history(build.sources, "pending", build.obstacle)
        return not build.obstacle

    def _prepare(self, build: Build) -> Callable[[], Built | None]:
        """Choose the build's source, and return its work."""
        build.room = partial(self.admission.disk_budget, build)
        build.may_wait = lambda: not build.is_needed_now
        build.step_aside = partial(self._step_aside, build)
        build.resume = partial(self._resume, build)
        build.source = source = next(iter(build.sources.values()), None)
        if not source:
            return lambda: None
        build.stored = stored = self._view.artifact(build.plan.keys(source))
        if not stored:
            access, may_compile = build.access, build.may_compile
            return partial(self.builder.build, build, build.plan, source, access, may_compile)
        if not stored.is_checked or self._view.is_suspect(stored, build.plan.id):
            return partial(self.builder.check, build, build.plan, source, stored)
        return lambda: None

    def _step_aside(self, build: Build) -> None:
        with self.state.lock:
            has_freed_slot = self.builds.step_aside(build)
        if has_freed_slot:
            self.dispatch()

    def _resume(self, build: Build) -> bool:
        with self.state.lock:
            return self.builds.resume(build, self.settings.current.build.jobs)

    def _withdraw(self, build: Build, path: str) -> None:
        if not build.waiters:
            self.builds.remove_source(build, path)
            self._cancel_if_unneeded(build)

    def _cancel_if_unneeded(self, build: Build) -> None:
        is_needed = (build.sources or build.waiters) and not self.is_stopping
        if is_needed or build.done.is_set():
            return
        if build not in self.builds.running:
            self.builds.remove(build)
            build.done.set()
        elif build.started is not None:
            self.runner.cancel(build)

    # Outcomes

    def finish(self, task: Task) -> None:
        try:
            if isinstance(task, SharedTask):
                task.on_end(task)
            elif isinstance(task, Build):
                self._build_ended(task)
        finally:
            with self.state.lock:
                if isinstance(task, SharedTask):
                    del self.tasks[task.name]
                    self.timers.add_all(task.paths, RETRY_SECONDS if task.error else 0)
                elif isinstance(task, Build):
                    self.builds.remove(task)
                    if task.may_compile:
                        self.timers.add_all(task.sources)
                task.done.set()
            self.timers.woken.set()
            self.dispatch()

    def discard_damaged(self, artifacts: list[Artifact], reason: str) -> set[str]:
        """Delete these and have them rebuilt. Return the keys of those that were still stored."""
        gone = {one.key for one in self.collector.discard(artifacts, Cause("damaged", reason))}
        if gone:
            self.timers.add_all(self._view.subscribers(gone))
        return gone

    def _build_ended(self, build: Build) -> None:
        source, paths = build.source, list(build.sources)
        self._add_notes(build, paths)
        for probe in build.learned:
            self.state.probed(probe)
            self.targets.forget()
        if build.error:
            self._failed(build, build.key, model=source, stored=build.stored, paths=paths)
        if not (built := build.result) or not source:
            return
        build.is_download = built.how == "downloaded"
        measurement = built.measurement or Measurement(built.artifact.key)
        with self.state.lock:
            # If the build only checked a stored artifact, `rm` may have left that for another
            # model. It must not be deleted then.
            is_unwanted = build.is_unwanted and not self._view.is_stored(built.artifact)
            if not is_unwanted:
                self.state.gain_measured(measurement)
                is_unwanted = not build.stored and self._decline(build, measurement)
            leftover = built.artifact if is_unwanted else self._publish(build, built, source)
        if leftover:
            self.collector.delete_folders([leftover])
        if is_unwanted:
            return
        if measurement.verdict == "misplaced":
            self.collector.discard([built.artifact], Cause("new", benefit.reason(measurement)))
            return
        if built.upload:
            upload = self.upload(
                built.artifact,
                build.plan,
                source,
                access=built.upload,
                force=built.repair,
                urgent=build.is_pushed,
            )
            if built.claim:
                built.claim.until = upload.done
        with contextlib.suppress(OSError):
            self.collector.collect()

    def _decline(self, build: Build, measurement: Measurement) -> bool:
        """Return True, and note why, if the new artifact is not worth keeping."""
        view = self._view
        subscribers = view.subscribers({measurement.key}).items()
        subscriptions = (view.subscriptions(path)[one] for path, ids in subscribers for one in ids)
        if benefit.is_kept(measurement, insists=any(one.insists for one in subscriptions)):
            return False
        self.state.count("builds")
        self.state.add_history(build.sources, "skipped", benefit.reason(measurement))
        return True

    def _publish(self, build: Build, built: Built, source: Model) -> Artifact | None:
        """Return the artifact whose folder must now be deleted, if there is one."""
        state, artifact, old = self.state, built.artifact, build.stored
        if build.waiters:
            self.collector.grant_grace(artifact.key, HOLDER_GRACE_SECONDS)
        if old and old.key != artifact.key:
            # The old artifact has an earlier release's key, and this one replaces it.
            leftover = state.published(artifact)
            if leftover is None:
                state.rekeyed(old)
                leftover = old
        else:
            leftover = state.published(artifact, replaces=old)
        state.measured(artifact, source, built.load_seconds)
        state.build_succeeded(artifact.key)
        state.failures_cleared(self._view.build_failure_keys(source, build.ask_id, [build.key]))
        if built.how == "checked":
            text = "the artifact passed its checks, and is kept"
        else:
            state.count("builds" if built.how == "built" else "downloads")
            took, size = format_duration(self._elapsed(build)), format_size(artifact.size)
            if built.trial_seconds >= _NOTABLE_TRIAL_SECONDS:
                took += f" ({format_duration(built.trial_seconds)} of it trial runs)"
            text = f"for {build.plan.label} in {took}, {size}, because {build.cause.text}"
        state.add_history(build.sources, built.how, text)
        return leftover

    def _failed(
        self,
        task: Task,
        key: str,
        *,
        model: Model | None,
        stored: Artifact | None,
        paths: list[str],
    ) -> set[str]:
        """Record a task's error, and return the keys of the artifacts that it found damaged."""
        kind, reason = _error_kind(task), str(task.error)
        if stored and kind == "damaged":
            # The other artifacts that share the damaged tensor go too.
            folders = {stored.folder, *getattr(task.error, "folders", ())}
            damaged = [one for one in self._view.artifacts if one.folder in folders]
            return self.discard_damaged(damaged, reason)
        # If gc or `rm` took the artifact from under the task, its error says nothing.
        was_removed = stored and not self._view.is_stored(stored)
        if not model or kind == "cancelled" or was_removed:
            return set()
        if kind == "setup" and isinstance(task, Build):
            subscription = self._view.subscriptions(model.path).get(task.ask_id)
            self.interpreter_failed(model, subscription or Subscription())
        if kind == "changed":
            self.state.model_distrusted(model)
        failure = self.state.failed(
            kind if kind in failures.RULES else "internal",
            reason,
            key,
            model=model,
            ask_id=task.ask_id if isinstance(task, Build) else "",
            took=self._elapsed(task),
        )
        # A failure that is retried at once is not worth reporting.
        if failure and failure.retry_at != failure.at:
            self.state.count("build_failures", failure.state == "failed")
            text = f"for {task.plan.label}: {reason}" if isinstance(task, Build) else reason
            self.state.add_history(paths, failure.state, text)
        return set()

    def _add_notes(self, task: Task, paths: list[str]) -> None:
        for kind, text in task.notes:
            self.state.add_history(paths, kind, text)
            if kind == "mended":
                self.state.store_repaired(text)

    def _elapsed(self, task: Task) -> float:
        return 0 if task.started is None else self.clock() - task.started


def _error_kind(task: Task) -> str:
    return getattr(task.error, "kind", "internal")


def _raise(error: Exception) -> None:
    raise error
