"""Starting the steps that the policy names, each once, and turning their outcomes into events.

Nothing here waits, or looks at a user's file. ``finish`` is the only way that an outcome comes in.
"""

import contextlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ortcache.compiler import timing
from ortcache.compiler.builder import Built
from ortcache.compiler.sharing import Access
from ortcache.compiler.targets import Body, Target
from ortcache.config.units import format_duration, format_size
from ortcache.daemon import policy
from ortcache.daemon.admission import Admission
from ortcache.daemon.builds import Build, Builds, Priority
from ortcache.daemon.collector import HOLDER_GRACE_SECONDS, Collector
from ortcache.daemon.state import State
from ortcache.daemon.timers import Timers
from ortcache.daemon.work import Work
from ortcache.store.records import Artifact, Model, Want
from ortcache.workers.process import WorkerError
from ortcache.workers.tasks import Runner, Task

# After a step that failed, warming comes back to its models this much later.
RETRY_SECONDS = 2.0
_TIMING = "timing"
_NOTABLE_TRIAL_SECONDS = 0.2


@dataclass(eq=False)
class Shared(Task):
    """Any step but a build. All who need it at the same time share it."""

    name: Hashable
    then: Callable[["Shared"], None]
    # The paths to look at again when it has ended.
    paths: set[str] = field(default_factory=set)


@dataclass
class Scheduler:
    state: State
    work: Work
    runner: Runner
    collector: Collector
    timers: Timers
    clock: Callable[[], float]
    builds: Builds = field(default_factory=Builds)
    tasks: dict[Hashable, Shared] = field(default_factory=dict)
    stopping: bool = False
    # By key, the builds whose artifacts are to be timed when the machine is ours again.
    untimed: dict[str, Build] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.admission = Admission(self.collector, self.builds)

    def plan(self, body: Body, urgent: bool) -> Shared:
        def then(task: Shared) -> None:
            if task.result and task.result.probe:
                self.state.probed(task.result.probe)

        def make(task: Task) -> Target:
            return self.work.targets.make(body, task.workers)

        return self._share(("plan", repr(body)), "asking the interpreter", urgent, make, then)

    def run(self, doing: str, work: Callable[[], None]) -> Shared:
        """Work that has no outcome, in a thread that may hang."""
        return self._share(doing, doing, True, lambda _: work(), lambda _: None)

    def read(self, path: str, urgent: bool) -> Shared:
        def then(task: Shared) -> None:
            if task.result:
                model, changes, size = task.result
                self.state.counted("hashed_bytes", size)
                self.model_read(model, changes)
                self._note(task, [path])

        work = partial(self.work.read, path=path)
        return self._share(("read", path), "reading the model", urgent, work, then)

    def model_read(self, model: Model, changes: list[str]) -> None:
        with self.state.lock:
            self.state.model_read(model, changes)
            if model.trusted and not model.problem:
                for build in self.builds.supersede(model):
                    self._cancel_if_unwanted(build)

    def restamp(self, artifact: Artifact, model: Model | None, key: str, urgent: bool) -> Shared:
        """Without a model, compare all of its checksums. One task at a time has an artifact."""

        def work(task: Task) -> Artifact:
            if model is None:
                return self.work.verify(task, artifact, everything=True)
            needed = {other.metadata for other in self.state.index.models}
            return self.work.restamp(task, artifact, model, needed)

        def then(task: Shared) -> None:
            paths = [model.path] if model else []
            self._note(task, paths)
            if task.error:
                self._failed(task, key, model, "", artifact, paths)
                return
            self.state.published(task.result, replaces=artifact)
            if model and not artifact.serves(model.metadata):
                self.state.counted("restamps")
                text = "only the metadata was new, so nothing was compiled"
                self.state.noted(paths, "restamped", text)

        return self._share(artifact.folder, "checking the artifact", urgent, work, then)

    def upload(
        self, access: Access, artifact: Artifact, metadata: str, force: bool, urgent: bool
    ) -> Shared:
        def then(task: Shared) -> None:
            self.state.counted("uploads", bool(task.result))
            self._note(task, [])
            if task.error:  # removes the artifact if the upload found it damaged
                self._failed(task, artifact.key, model=None, ask="", stored=artifact, paths=[])

        def work(task: Task) -> int:
            return self.work.upload(task, access, artifact, metadata, force)

        return self._share(object(), "checking the shared cache", urgent, work, then)

    def build(
        self,
        target: Target,
        model: Model,
        want: Want,
        priority: Priority,
        access: Access | None = None,
        may_compile: bool = True,
    ) -> Build:
        """Queue it or join it, with the lock held. ``dispatch`` must follow, without the lock."""
        assert target.plan
        key = want.keys[0]
        build = self.builds.by_key.get(key) or Build(key, target.plan, target.ask.id, want.cause)
        build.may_compile |= may_compile
        build.access = access or build.access
        build.is_asked |= bool(want.asked)
        build.is_explicit |= priority == Priority.WAITED or bool(
            want.asked and not want.implicit_size
        )
        self.builds.join(build, model, priority)
        if priority == Priority.WAITED and not build.urgent:
            build.urgent = True
            if build.started is not None:
                self.runner.hurry(build)
        return build

    def withdraw(self, path: str, *, gone: bool = False, everything: bool = False) -> None:
        """Drop the queued builds that this model no longer wants, or all, also those under way."""
        with self.state.lock:
            wants = () if gone else self.state.wants(path).values()
            wanted = {key for want in wants for key in want.keys}
            for build in self.builds.of(path):
                is_idle = build.key not in wanted and build not in self.builds.running
                if (everything or is_idle) and not build.waiters:
                    self.builds.leave(build, path)
                    self._cancel_if_unwanted(build)

    def time(self, key: str, urgent: bool) -> Shared | None:
        """The task that times this artifact, if it needs one and no build would disturb it."""
        obstacle = self.admission.obstacles()
        with self.state.lock:
            build, artifact = self.untimed.get(key), self.state.index.artifacts.get(key)
            if not build or self.builds.running or self.stopping or _TIMING in self.tasks:
                return self.tasks.get(_TIMING)
            del self.untimed[key]
            if not (artifact and build.source) or obstacle(build):
                return None

            def then(task: Shared) -> None:
                if task.result:
                    self.state.timed(artifact, *task.result)
                    task.paths.update(build.sources)  # whose records have the old figure
                elif getattr(task.error, "kind", None) == "cancelled":
                    self.untimed[key] = build

            work = partial(self.work.timed, plan=build.plan, model=build.source, stored=artifact)
            return self._share(_TIMING, "timing the artifact", urgent, work, then)

    def tick(self) -> None:
        """For what waits for memory, or for a quiet moment."""
        self.dispatch()
        for key in list(self.untimed)[-1:]:
            self.time(key, urgent=False)

    def dispatch(self) -> None:
        while self.builds.queued or self.builds.overflow:
            fits = partial(self._fits, self.admission.obstacles())
            with self.state.lock:
                for path in self.builds.let_in():
                    self.timers.add(path, self.clock())
                places = 0 if self.stopping else self.work.settings.current.build.jobs
                if not (build := self.builds.take(places, fits)):
                    return
                if (disturbed := self.tasks.get(_TIMING)) and not disturbed.urgent:
                    self.runner.cancel(disturbed)
                build.room = partial(self.admission.room, build)
                build.source = source = next(iter(build.sources.values()), None)
                build.stored = self.state.artifact(
                    Want(keys=build.plan.keys(source) if source else ())
                )
                work = self._work_of(build)
            try:
                if source and not build.stored:
                    self.admission.make_room(build)
            except (WorkerError, OSError) as error:
                work = partial(_raise, error)
            with self.state.lock:
                build.started, build.doing = self.clock(), "starting"
                self.runner.start(build, work)
                self._cancel_if_unwanted(build)

    def leave(self, build: Build) -> None:
        with self.state.lock:
            build.waiters -= 1
            self._cancel_if_unwanted(build)

    def finish(self, task: Task) -> None:
        paths: Any = ()
        try:
            if isinstance(task, Shared):
                paths = task.paths
                task.then(task)
            elif isinstance(task, Build):
                paths = task.sources if task.may_compile else ()
                self._built(task)
        finally:
            with self.state.lock:
                if isinstance(task, Shared):
                    del self.tasks[task.name]
                elif isinstance(task, Build):
                    self.builds.retire(task)
                delay = RETRY_SECONDS if task.error and isinstance(task, Shared) else 0
                for path in paths:
                    self.timers.add(path, self.clock() + delay)
                task.done.set()
            self.timers.woken.set()
            self.dispatch()

    def stop(self) -> list[Build]:
        """Return the builds that have yet to end."""
        with self.state.lock:
            self.stopping = True
            for build in list(self.builds.by_key.values()):
                self._cancel_if_unwanted(build)
            return list(self.builds.running)

    def reconcile(self) -> dict[str, int]:
        """Make the index agree with the disk. Adopted artifacts are checked at their first use."""
        stored = list(self.state.index.artifacts)
        busy = {*self.builds.by_key, *(a.key for a in stored if a.folder in self.tasks)}
        found = self.work.disk.survey(stored, busy)
        self._discard(found.missing, "its artifact was deleted")
        for artifact, replaces in found.adopted:
            self.state.published(artifact, replaces)
        for _, text in found.notes:
            self.state.store_mended(text)
        return {
            "missing": len(found.missing),
            "adopted": len(found.adopted),
            "strays": found.strays,
        }

    def describe(self) -> dict[str, Any]:
        with self.state.lock:
            running = [
                {
                    "path": next(iter(build.sources), ""),
                    "recipe": build.plan.label,
                    "doing": build.doing,
                    "seconds": round(self._took(build), 1),
                    "waiters": build.waiters,
                }
                for build in self.builds.running
            ]
            return {"running": running, "queued": self.builds.queued}

    def held(self) -> dict[str, str]:
        """By path, why its build has not started although a place is free."""
        with self.state.lock:
            queued = (build for build in self.builds.by_key.values() if build.started is None)
            return {path: one.held for one in queued if one.held for path in one.sources}

    def _discard(self, damaged: list[Artifact], reason: str) -> None:
        gone = {artifact.key for artifact in self.collector.discard(damaged, ("damaged", reason))}
        for path in self.state.wanting(gone) if gone else ():
            self.timers.add(path, self.clock())

    def _share(
        self,
        name: Hashable,
        doing: str,
        urgent: bool,
        work: Callable[[Task], Any],
        then: Callable[[Shared], None],
    ) -> Shared:
        with self.state.lock:
            if not (task := self.tasks.get(name)):
                task = Shared(name, then, urgent=urgent, doing=doing, started=self.clock())
                self.tasks[name] = task
                self.runner.start(task, partial(work, task))
            return task

    def _work_of(self, build: Build) -> Callable[[], Built | None]:
        source, stored = build.source, build.stored
        if not source or (stored and stored.is_checked and stored.key not in self.state.doubted):
            return lambda: None
        if stored:
            return partial(self.work.check, build, build.plan, source, stored)
        return partial(self.work.build, build, build.plan, source, build.access, build.may_compile)

    def _fits(self, obstacle: Callable[[Build], str | None], build: Build) -> bool:
        before, build.held = build.held, obstacle(build)
        if build.held and not before and not self.builds.running:
            self.state.noted(build.sources, "pending", build.held)
        return not build.held

    def _built(self, build: Build) -> None:
        state, source, paths = self.state, build.source, list(build.sources)
        self._note(build, paths)
        for probe in build.learned:
            state.probed(probe)
            self.work.targets.forget()
        if build.error:
            self._failed(build, build.key, source, build.ask, build.stored, paths, build.plan.label)
        if not (built := build.result) or not source:
            return
        artifact = built.artifact
        if build.waiters:
            self.collector.promise(artifact.key, HOLDER_GRACE_SECONDS)
        with state.lock:
            old = build.stored
            is_moved = old is not None and old.key != artifact.key
            spare = state.published(artifact, replaces=None if is_moved else old)
            if old and is_moved and not spare:
                spare = state.moved(old)
            state.measured(artifact, source, built.load_seconds)
            state.doubt(artifact.key, False)
            if built.how == "built" and timing.is_due(build.plan, artifact):
                self.untimed[artifact.key] = build
            state.forgiven(state.failure_keys(source, build.ask, Want(keys=(build.key,))))
            if built.how == "checked":
                state.noted(paths, "checked", "the artifact passed its checks, and is kept")
            else:
                state.counted("builds" if built.how == "built" else "downloads")
                took, size = format_duration(self._took(build)), format_size(artifact.size)
                if built.trial_seconds >= _NOTABLE_TRIAL_SECONDS:
                    took += f" ({format_duration(built.trial_seconds)} of it trial runs)"
                text = f"for {build.plan.label} in {took}, {size}, because {build.cause[1]}"
                state.noted(paths, built.how, text)
        if spare:
            self.collector.disk.remove(spare)
        if built.upload:
            self.upload(built.upload, artifact, source.metadata, built.repair, urgent=False)
        with contextlib.suppress(OSError):
            self.collector.collect()

    def _failed(
        self,
        task: Task,
        key: str,
        model: Model | None,
        ask: str,
        stored: Artifact | None,
        paths: list[str],
        label: str = "",
    ) -> None:
        kind, reason = getattr(task.error, "kind", "internal"), str(task.error)
        if stored and kind == "damaged":
            folders = set(getattr(task.error, "folders", ())) - {stored.folder}
            siblings = [one for one in self.state.index.artifacts if one.folder in folders]
            self._discard([stored, *siblings], reason)
        elif model and kind != "cancelled":
            if kind == "changed":
                self.state.distrusted(model)
            kind = kind if kind in policy.RULES else "internal"
            failure = self.state.failed(kind, reason, key, model, ask, self._took(task))
            if failure and failure.retry_at != failure.at:
                self.state.counted("build_failures", failure.state == "failed")
                self.state.noted(
                    paths, failure.state, f"for {label}: {reason}" if label else reason
                )

    def _note(self, task: Task, paths: list[str]) -> None:
        for kind, text in task.notes:
            self.state.noted(paths, kind, text)
            if kind == "mended":
                self.state.store_mended(text)

    def _took(self, task: Task) -> float:
        return 0 if task.started is None else self.clock() - task.started

    def _cancel_if_unwanted(self, build: Build) -> None:
        if build.done.is_set() or ((build.sources or build.waiters) and not self.stopping):
            return
        if build not in self.builds.running:
            self.builds.retire(build)
            build.done.set()
        elif build.started is not None:
            self.runner.cancel(build)


def _raise(error: Exception) -> None:
    raise error
