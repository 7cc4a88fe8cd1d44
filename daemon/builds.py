"""Which builds run when: one for each key, and the one that somebody waits for first. No I/O.

Work that nobody waits for leaves one place free, so that a waiter need not sit out a background
build of half an hour. The caller holds the state's lock.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from enum import IntEnum

from ortcache.compiler.plan import Plan
from ortcache.compiler.sharing import Access
from ortcache.store.records import Artifact, Model
from ortcache.workers.tasks import Task

Priority = IntEnum("Priority", "WAITED REQUESTED BACKGROUND")


@dataclass(eq=False)
class Build(Task):
    key: str
    plan: Plan
    # The id of the ask whose interpreter builds.
    ask: str
    cause: tuple[str, str]
    priority: Priority = Priority.BACKGROUND
    # The files that hold this content. Any of them will do, and one is chosen at the start.
    sources: dict[str, Model] = field(default_factory=dict)
    source: Model | None = None
    # The artifact to check, in place of building one.
    stored: Artifact | None = None
    # False for `pull`, which only downloads.
    may_compile: bool = False
    access: Access | None = None
    waiters: int = 0


class Builds:
    def __init__(self) -> None:
        # A build stays here until its workers have ended, also if it is cancelled.
        self.by_key: dict[str, Build] = {}
        self.running: set[Build] = set()
        self._by_path: dict[str, set[Build]] = {}
        self._queues: dict[Priority, OrderedDict[str, Build]] = {p: OrderedDict() for p in Priority}

    def join(self, build: Build, model: Model, priority: Priority) -> None:
        self.by_key[build.key] = build
        build.sources[model.path] = model
        self._by_path.setdefault(model.path, set()).add(build)
        if priority < build.priority:
            self._queues[build.priority].pop(build.key, None)
            build.priority = priority
        if build not in self.running:
            self._queues[build.priority][build.key] = build

    def take(self, places: int) -> Build | None:
        """The next build to start, if there is a place for it."""
        unwaited = sum(build.priority != Priority.WAITED for build in self.running)
        for priority, queue in self._queues.items():
            has_place = priority == Priority.WAITED or unwaited < max(1, places - 1)
            if queue and has_place and len(self.running) < places:
                self.running.add(build := queue.popitem(last=False)[1])
                return build
        return None

    def supersede(self, model: Model) -> list[Build]:
        """A file has been read again. Return the builds that are of no more use to it."""
        left = []
        for build in list(self._by_path.get(model.path, ())):
            if build.plan.keys(model)[0] == build.key:
                build.sources[model.path] = model
            else:
                self._detach(build, model.path)
                del build.sources[model.path]
                left.append(build)
        return left

    def retire(self, build: Build) -> None:
        del self.by_key[build.key]
        self.running.discard(build)
        self._queues[build.priority].pop(build.key, None)
        for path in build.sources:
            self._detach(build, path)

    def _detach(self, build: Build, path: str) -> None:
        self._by_path[path].discard(build)
        if not self._by_path[path]:
            del self._by_path[path]
