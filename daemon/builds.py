"""The queue of builds: one build for each key, and those that a caller waits for first. No I/O.

Builds that nobody waits for leave one of the ``build.jobs`` slots free, so that a caller never has
to sit out half an hour of background work. Models take turns, however many builds each has queued.
Whoever changes the queue holds the state's lock.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

from ortcache.compiler import footprint
from ortcache.compiler.plan import Plan
from ortcache.compiler.sharing import WAITING, Access
from ortcache.store.records import Artifact, Cause, Model
from ortcache.workers.tasks import Task

# Beyond this, only the model's path is noted, to be warmed again when the queue has room. A build
# that a caller waits for is always queued.
MAX_QUEUED = 256
# The steps of a running build in which it may still turn out to be a download.
UNDECIDED = ("starting", "asking the shared cache", WAITING)
# This many builds may wait for other machines without a slot. Each keeps a small worker.
MAX_ASIDE = 8


class Priority(IntEnum):
    WAITED = 1
    REQUESTED = 2
    BACKGROUND = 3


@dataclass(eq=False, kw_only=True)
class Build(Task):
    key: str
    plan: Plan
    # The configuration whose interpreter builds it.
    ask_id: str
    cause: Cause
    priority: Priority = Priority.BACKGROUND
    # By path, the files that have this content. One becomes the source when the build starts.
    sources: dict[str, Model] = field(default_factory=dict)
    source: Model | None = None
    # The stored artifact to run the trial on, instead of building one.
    stored: Artifact | None = None
    # False for `pull`, which only downloads.
    may_compile: bool = False
    access: Access | None = None
    waiters: int = 0
    # The path of the model in whose turn it starts, and that model's size.
    turn: str = ""
    size: int = 0
    # Whether any app or command has requested it, and whether one did so explicitly.
    is_requested: bool = False
    is_explicit: bool = False
    # True for a compile that a waiting app would otherwise do itself. It needs no slot.
    replaces_app_compile: bool = False
    # True once `rm` has removed its model, so that an artifact that it still produces is dropped.
    is_unwanted: bool = False
    # Why it stays queued although a slot is free.
    obstacle: str | None = None
    # True once the shared cache has turned out to have it, unless it has to be compiled after all.
    is_download: bool = False
    # True once an app waits for it that must not wait for another machine.
    is_needed_now: bool = False
    # Whether `push` has asked for it, and so waits for its upload.
    is_pushed: bool = False

    def announce(self, doing: str) -> None:
        super().announce(doing)
        if doing.startswith("downloading") or doing == "compiling":
            self.is_download = doing != "compiling"


class BuildQueue:
    def __init__(self) -> None:
        # A build stays here until its workers have ended, even if it is cancelled.
        self.by_key: dict[str, Build] = {}
        self.running: set[Build] = set()
        # The running builds that wait for another machine, and use neither a slot nor a device.
        self.aside: set[Build] = set()
        # The paths that found the queue full, oldest first.
        self.overflow: dict[str, None] = {}
        self._by_path: dict[str, set[Build]] = {}
        # By priority, then by the path whose turn it is, then by key.
        self._queues: dict[Priority, dict[str, dict[str, Build]]] = {p: {} for p in Priority}

    @property
    def queued(self) -> int:
        return len(self.by_key) - len(self.running)

    @property
    def working(self) -> set[Build]:
        return self.running - self.aside

    def step_aside(self, build: Build) -> bool:
        """Return whether that has freed a slot."""
        is_new = build not in self.aside and len(self.aside) < MAX_ASIDE
        if is_new:
            self.aside.add(build)
        return is_new

    def resume(self, build: Build, slots: int) -> bool:
        """Give a build that has stepped aside its place again, if there is one."""
        working = self.working
        has_slot = len(working) < slots or (build.replaces_app_compile and build.waiters)
        competes = build.plan.competes and any(other.plan.competes for other in working)
        if build.is_needed_now or (has_slot and not competes):
            self.aside.discard(build)
        return build not in self.aside

    def of_model(self, path: str) -> list[Build]:
        return list(self._by_path.get(path, ()))

    def add_source(self, build: Build, model: Model, priority: Priority) -> None:
        """Queue the build if it is new, and raise its priority to at least this one."""
        if build.key not in self.by_key:
            if self.queued >= MAX_QUEUED and priority != Priority.WAITED:
                self.overflow[model.path] = None
                return
            build.turn, build.size = model.path, footprint.source_bytes(model)
        self.by_key[build.key] = build
        build.sources[model.path] = model
        self._by_path.setdefault(model.path, set()).add(build)
        if priority < build.priority:
            self._dequeue(build)
            build.priority = priority
        if build not in self.running:
            self._queues[build.priority].setdefault(build.turn, {})[build.key] = build

    def remove_source(self, build: Build, path: str) -> None:
        self._detach(build, path)
        del build.sources[path]

    def update_source(self, model: Model) -> list[Build]:
        """A file has been hashed again. Return the builds whose content it no longer has."""
        left = []
        for build in self.of_model(model.path):
            if build.plan.keys(model)[0] == build.key:
                build.sources[model.path] = model
            else:
                self.remove_source(build, model.path)
                left.append(build)
        return left

    def take(self, slots: int, may_start: Callable[[Build], bool]) -> Build | None:
        """Mark the next build as running and return it, if one can start."""
        has_slot = len(self.working) < slots
        unwaited = sum(build.priority != Priority.WAITED for build in self.working)
        has_background_slot = has_slot and unwaited < max(1, slots - 1)
        for priority, queue in self._queues.items():
            if priority != Priority.WAITED and not has_background_slot:
                continue
            for of_model in queue.values():
                build = next(iter(of_model.values()))
                needs_no_slot = build.replaces_app_compile and build.waiters
                if (has_slot or needs_no_slot) and may_start(build):
                    queue[build.turn] = queue.pop(build.turn)  # its model goes to the back
                    self._dequeue(build)
                    self.running.add(build)
                    return build
        return None

    def take_overflow(self) -> list[str]:
        """Return paths that found the queue full, once it is less than half full."""
        if self.queued >= MAX_QUEUED // 2:
            return []
        paths = list(self.overflow)[: MAX_QUEUED // 2]
        for path in paths:
            del self.overflow[path]
        return paths

    def remove(self, build: Build) -> None:
        del self.by_key[build.key]
        self.running.discard(build)
        self.aside.discard(build)
        self._dequeue(build)
        for path in build.sources:
            self._detach(build, path)

    def _dequeue(self, build: Build) -> None:
        queue = self._queues[build.priority]
        if queue.get(build.turn, {}).pop(build.key, None) and not queue[build.turn]:
            del queue[build.turn]

    def _detach(self, build: Build, path: str) -> None:
        self._by_path[path].discard(build)
        if not self._by_path[path]:
            del self._by_path[path]
