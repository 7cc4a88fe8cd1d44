"""Answering a lookup.

Nothing here believes the watcher. Each round stats the model, then finds the next thing that
stands between it and a hit, starts that, and waits for it if the caller is willing to.
"""

import math
import time
from dataclasses import dataclass
from typing import Any, TypeVar

from ortcache import views
from ortcache.compiler.ask import short_id
from ortcache.compiler.plan import Plan
from ortcache.daemon import sight
from ortcache.daemon.catalog import Catalog
from ortcache.daemon.collector import GRACE_SECONDS, HOLDER_GRACE_SECONDS, Collector
from ortcache.daemon.deaths import Deaths
from ortcache.daemon.demands import Demands
from ortcache.daemon.flights import Flight
from ortcache.daemon.planner import Body, Planned, Planner
from ortcache.daemon.resources import Resources
from ortcache.daemon.scheduler import Priority, Scheduler
from ortcache.daemon.server import Caller
from ortcache.daemon.sharing import Access
from ortcache.daemon.shelf import Shelf
from ortcache.daemon.warmer import Warmer
from ortcache.store import artifacts
from ortcache.store.records import Artifact, Model, Want, graph_file, is_graph_file
from ortcache.store.signature import COARSE_TICK_SECONDS, Signature, signature, unchanged
from ortcache.store.summary import MISS
from ortcache.workers.process import WorkerError

# Even a caller that will not wait for a build waits this long for hashing, a checksum or a
# restamp, each of which is far cheaper than a plain load.
SHORT_WAIT_SECONDS = 2.0
# An app that waits by default does so to save work, which a long queue would not.
QUEUE_SECONDS = 5.0
# A cold lookup takes two rounds. Only a file that keeps changing uses them all.
MAX_ROUNDS = 8

T = TypeVar("T")
Reply = dict[str, Any]


@dataclass(slots=True)
class Request:
    path: str
    ask: Body
    wait: bool | float | None
    caller: Caller
    hold: bool = False
    # For the commands: forget an earlier failure, use this remote, and download only.
    retry: bool = False
    access: Access | None = None
    may_compile: bool = True
    # What the paths in the request lead to for the caller, if it says.
    sees: dict[str, Signature | None] | None = None
    started: float = 0.0
    plan: Plan | None = None
    # Set once it has needed a build: the kind of miss.
    missed: str | None = None

    def deadline(self, short: bool) -> float:
        wait = self.wait if self.wait is not None else bool(self.plan and self.plan.is_slow)
        seconds = math.inf if wait is True else float(wait)
        return self.started + max(seconds, SHORT_WAIT_SECONDS if short else 0)


class Miss(Exception):
    def __init__(
        self, state: str, reason: str, kind: str | None = None, hint: str | None = None
    ) -> None:
        self.state, self.reason, self.kind, self.hint = state, reason, kind or state, hint


@dataclass
class Lookups:
    resources: Resources
    catalog: Catalog
    planner: Planner
    demands: Demands
    shelf: Shelf
    collector: Collector
    scheduler: Scheduler
    warmer: Warmer
    deaths: Deaths

    def __post_init__(self) -> None:
        self._store = f"{self.resources.layout.artifacts}/"

    def serve(self, request: Request, *, count: bool) -> Reply:
        """``count`` is for apps, which go on to load the artifact."""
        try:
            model, artifact = self.resolve(request)
            reply = self._hit(request, model, artifact)
            missed = request.missed
            if count:
                self.demands.note_hit(request.plan)
                self.collector.promise(
                    artifact.key, HOLDER_GRACE_SECONDS if request.hold else GRACE_SECONDS
                )
        except Miss as miss:
            reply = {
                "state": miss.state,
                "artifact": None,
                "load_options": None,
                "reason": miss.reason,
                "hint": miss.hint,
            }
            missed = reply["miss"] = request.missed or miss.kind
        if request.plan and request.plan.alters_source:
            reply["source_options"] = request.plan.source_options()
        if count:
            self.resources.index.count("misses" if missed else "hits")
            if missed:
                self.resources.index.count(MISS + missed)
        return reply

    def resolve(self, request: Request) -> tuple[Model, Artifact]:
        request.started, forgive = time.monotonic(), request.retry
        planned = None if request.retry else self.planner.known(request.ask)
        if planned is None:
            planned = self._await(
                request, self.planner.make(request.ask, True), "asking the interpreter"
            )
        if problem := sight.of_request(request.path, request.ask, request.sees, request.caller.pid):
            raise Miss("bypassed", problem, views.OTHER_FILES, views.HINT)
        request.plan = planned.plan
        if planned.refusal:
            self._want_unread(request.path, planned)
            raise Miss(*planned.refusal, hint=planned.hint)
        for _ in range(MAX_ROUNDS):
            model = self.catalog.current(request.path) or self._read(request, planned)
            # A `pull` that finds nothing must leave no demand, or that would be built later.
            want = self.demands.note(model, planned, asked=request.may_compile)
            if want.refusal:
                raise Miss(*want.refusal)
            if model.problem:
                self._explain_problem(model)
            elif not (artifact := self.shelf.find(want.keys)):
                self._build(request, model, want)
            elif not artifact.is_checked:
                self._build(request, model, want, checking=True)
            elif self.shelf.is_ready(artifact, model.metadata):
                if crash := self.deaths.verdict(artifact.key, forgive=forgive):
                    raise Miss(crash.state, crash.reason, "crashed")
                if not request.may_compile:
                    self.demands.note(model, planned, asked=True)
                return model, artifact
            else:
                self._prepare(request, artifact, model)
        raise Miss("building", "the model or its artifact keeps changing", "changing")

    def _hit(self, request: Request, model: Model, artifact: Artifact) -> Reply:
        assert request.plan
        artifact.used = time.time()
        self.resources.index.artifacts.dirty.add(artifact.key)
        folder = self.shelf.folder(artifact)
        on_source = request.plan.kind(artifact.kind).loads_source
        graph, layout = graph_file(model.metadata), self.resources.layout
        files = [
            *model.files,
            *(
                (f"{folder}/{name}", file.signature)
                for name, file in artifact.files.items()
                if name == graph or not is_graph_file(name)
            ),
        ]
        if request.sees is None and (problem := sight.of_process(request.caller.pid, files)):
            raise Miss("bypassed", problem, views.OTHER_FILES, views.HINT)
        return {
            **(
                {}
                if request.sees is None
                else {"files": files, "holds": str(layout.holds), "marks": str(layout.marks)}
            ),
            "state": "hit",
            "artifact": model.path if on_source else f"{folder}/{graph}",
            "load_options": request.plan.load_options(artifact.kind, folder),
            "reason": None,
            "key": artifact.key,
            "folder": folder,
            "plain_seconds": 0 if request.missed else artifact.plain_seconds,
            "confirm": self._confirmation(model, artifact) if on_source else None,
        }

    def _confirmation(self, model: Model, artifact: Artifact) -> dict[str, str]:
        """What must be the same after the load, where ORT reads the source itself."""
        names = artifacts.listing(self.resources.layout.artifacts / artifact.folder)
        return {"source": short_id([artifact.folder, model.files]), "folder": short_id(names)}

    def _await(self, request: Request, flight: Flight[T], doing: str) -> T:
        if not request.caller.wait(flight.done, request.deadline(short=True), lambda: doing):
            raise Miss("building", f"the daemon is still {doing}", "reading")
        return flight.result()

    def _read(self, request: Request, planned: Planned) -> Model:
        path, since = request.path, time.monotonic()
        if path.startswith(self._store):
            raise Miss("bypassed", "it is an artifact already")
        if signature(path) is None:
            raise Miss("failed", "the file does not exist", "invalid")
        try:
            while True:
                flight = self.catalog.read(path, urgent=True)
                model = self._await(request, flight, "reading the model")
                if flight.started >= since or self.catalog.current(path) is model:
                    break
        except Exception:
            # The caller is gone or goes on without us, but the model is wanted all the same.
            self._want_unread(path, planned)
            raise
        if not model.trusted:
            self.warmer.notice(path, COARSE_TICK_SECONDS)
        return model

    def _want_unread(self, path: str, planned: Planned) -> None:
        if signature(path):
            self.demands.note(Model(path, (), False, problem="unread"), planned, asked=True)
            self.warmer.notice(path)

    def _explain_problem(self, model: Model) -> None:
        """Returns only if the file has changed since, so that another round may do better."""
        assert model.problem
        if "writing" in model.traits:
            raise Miss("building", "the model is still being written", "changing")
        if unchanged(model.files):
            raise Miss("bypassed" if "ort" in model.traits else "failed", model.problem, "invalid")

    def _prepare(self, request: Request, artifact: Artifact, model: Model) -> None:
        try:
            self._await(
                request, self.shelf.prepare(artifact, model, urgent=True), "checking the artifact"
            )
        except (WorkerError, OSError) as error:
            passing = isinstance(error, WorkerError) and error.kind in ("changed", "killed")
            if not passing and self.shelf.find((artifact.key,)) is artifact:
                raise Miss("failed", f"the artifact could not be prepared: {error}") from error

    def _build(self, request: Request, model: Model, want: Want, checking: bool = False) -> None:
        assert request.plan
        failures = self.resources.index.failures
        if request.retry:
            request.retry = False
            failures.drop(want.keys[0])
        if (failure := failures.get(want.keys[0])) and failure.stands(
            time.time(), self.resources.limits()
        ):
            raise Miss(failure.state, failure.reason)
        deadline = request.deadline(short=checking)
        if not model.trusted:
            self._let_settle(request, model, deadline)
            return
        request.missed = request.missed or (None if checking else want.cause[0])
        waits = deadline > time.monotonic()
        priority = Priority.WAITED if waits else Priority.REQUESTED
        job = self.scheduler.submit(
            request.plan, model, want.cause, priority, request.access, request.may_compile
        )
        with self.scheduler.waiting(job):
            patience = time.monotonic() + QUEUE_SECONDS
            if (
                waits
                and request.wait is None
                and not checking
                and not request.caller.wait(job.begun, patience, lambda: job.doing)
            ):
                raise Miss("building", "its build is queued behind others")
            if not (waits and request.caller.wait(job.done, deadline, lambda: job.doing)):
                if checking:
                    raise Miss(
                        "building", "an earlier release's artifact is being checked", "reading"
                    )
                raise Miss("building", f"it is being built, because {want.cause[1]}")
        if self.resources.stopping.is_set():
            raise Miss("bypassed", "the daemon was stopped")
        if not request.may_compile and not self.shelf.find(want.keys):
            self.warmer.notice(model.path)
            raise Miss(
                "failed", job.remote_note or "the shared cache does not have it for this toolchain"
            )

    def _let_settle(self, request: Request, model: Model, deadline: float) -> None:
        """Nothing is built from a file that could still change unseen."""
        if "writing" in model.traits:
            raise Miss("building", "the model is still open for writing", "changing")
        if unchanged(model.files):
            settled = time.monotonic() + COARSE_TICK_SECONDS
            if deadline < settled:
                raise Miss("building", "the model was written only a moment ago", "changing")
            request.caller.wait(
                self.resources.stopping, settled, lambda: "waiting for the file to settle"
            )
