"""Which builds run when: one for each key, and the one that somebody waits for first.

Work that nobody waits for leaves one place free, so that a waiter need not sit out a background
build of half an hour.
"""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from ortcache.compiler.plan import Plan
from ortcache.daemon.resources import Resources
from ortcache.daemon.sharing import Access
from ortcache.store.records import Model
from ortcache.workers.process import Crew

log = logging.getLogger(__name__)


class Priority(IntEnum):
    WAITED = 0
    REQUESTED = 1
    BACKGROUND = 2


@dataclass(eq=False)
class Job:
    key: str
    plan: Plan
    cause: tuple[str, str]
    crew: Crew
    priority: Priority
    # The files that hold this content. Any of them will do.
    sources: dict[str, Model] = field(default_factory=dict)
    source: Model | None = None
    # False for `pull`, which only downloads.
    may_compile: bool = False
    access: Access | None = None
    waiters: int = 0
    doing: str = "queued"
    started: float | None = None
    # What the shared cache had to say, if it gave no artifact.
    remote_note: str | None = None
    begun: threading.Event = field(default_factory=threading.Event)
    done: threading.Event = field(default_factory=threading.Event)


class Scheduler:
    def __init__(self, resources: Resources, run: Callable[[Job], None]) -> None:
        self._resources = resources
        self._run = run
        # Called with the paths of a job that has ended, however it went.
        self.after: Callable[[list[str]], None] = lambda paths: None
        self._lock = threading.Lock()
        self._jobs: dict[str, Job] = {}
        self._by_path: dict[str, set[Job]] = {}
        self._queues: dict[Priority, OrderedDict[str, Job]] = {p: OrderedDict() for p in Priority}
        self._running: set[Job] = set()

    def submit(
        self,
        plan: Plan,
        model: Model,
        cause: tuple[str, str],
        priority: Priority,
        access: Access | None = None,
        may_compile: bool = True,
    ) -> Job:
        key = plan.keys(model)[0]
        with self._lock:
            job = self._jobs.get(key)
            if job is None:
                job = Job(key, plan, cause, self._resources.crew(urgent=False), priority)
                self._jobs[key] = self._queues[priority][key] = job
            job.sources[model.path] = model
            self._by_path.setdefault(model.path, set()).add(job)
            job.may_compile |= may_compile
            job.access = access or job.access
            if priority < job.priority:
                if self._queues[job.priority].pop(key, None):
                    self._queues[priority][key] = job
                job.priority = priority
            if priority == Priority.WAITED:
                job.crew.hurry()
            self._dispatch()
        return job

    @contextmanager
    def waiting(self, job: Job) -> Iterator[None]:
        with self._lock:
            job.waiters += 1
        try:
            yield
        finally:
            with self._lock:
                job.waiters -= 1
                self._cancel_if_unwanted(job)

    def supersede(self, model: Model) -> None:
        """A file has been read again. Builds of what it held before are of no more use to it."""
        with self._lock:
            for job in list(self._by_path.get(model.path, ())):
                if job.plan.keys(model)[0] == job.key:
                    job.sources[model.path] = model
                else:
                    self._detach(job, model.path)
                    del job.sources[model.path]
                    self._cancel_if_unwanted(job)

    def is_busy_with(self, key: str, path: str) -> bool:
        job = self._jobs.get(key)
        return job is not None and path in job.sources

    def describe(self) -> dict[str, Any]:
        with self._lock:
            running = [
                {
                    "path": next(iter(job.sources), ""),
                    "recipe": job.plan.label,
                    "doing": job.doing,
                    "seconds": round(time.monotonic() - (job.started or 0), 1),
                    "waiters": job.waiters,
                }
                for job in self._running
            ]
            return {"running": running, "queued": sum(map(len, self._queues.values()))}

    def stop(self, seconds: float) -> None:
        with self._lock:
            running = list(self._running)
            for job in list(self._jobs.values()):
                self._cancel(job)
        deadline = time.monotonic() + seconds
        for job in running:
            job.done.wait(max(0, deadline - time.monotonic()))

    def _dispatch(self) -> None:
        places = self._resources.settings.build.jobs
        for priority, queue in self._queues.items():
            while queue and len(self._running) < places and not self._resources.stopping.is_set():
                unwaited = sum(job.priority != Priority.WAITED for job in self._running)
                if priority != Priority.WAITED and unwaited >= max(1, places - 1):
                    return
                _, job = queue.popitem(last=False)
                job.started = time.monotonic()
                job.begun.set()
                self._running.add(job)
                threading.Thread(target=self._work, args=(job,), daemon=True).start()

    def _work(self, job: Job) -> None:
        try:
            self._run(job)
        finally:
            with self._lock:
                self._running.discard(job)
                self._retire(job)
                self._dispatch()
            job.done.set()
            if job.may_compile:
                self.after(list(job.sources))

    def _cancel_if_unwanted(self, job: Job) -> None:
        if not job.sources and not job.waiters and not job.done.is_set():
            log.info(
                "cancelled: the %s build of %s, whose model has changed", job.plan.label, job.key
            )
            self._cancel(job)

    def _cancel(self, job: Job) -> None:
        job.crew.cancel()
        self._retire(job)
        if job not in self._running:
            job.begun.set()
            job.done.set()

    def _retire(self, job: Job) -> None:
        if self._jobs.get(job.key) is job:
            del self._jobs[job.key]
            self._queues[job.priority].pop(job.key, None)
            for path in job.sources:
                self._detach(job, path)

    def _detach(self, job: Job, path: str) -> None:
        self._by_path[path].discard(job)
        if not self._by_path[path]:
            del self._by_path[path]
