"""The protocol's methods: each checks its parameters and hands over. See ``docs/protocol.md``."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from msgspec import Meta

from ortcache import paths, protocol
from ortcache.compiler.ask import Message, parse
from ortcache.daemon import watchlist
from ortcache.daemon.flights import Flight
from ortcache.daemon.lookups import Lookups, Miss, Reply, Request
from ortcache.daemon.server import Caller, Method
from ortcache.daemon.sharing import Access, Sharing
from ortcache.daemon.watcher import Watcher
from ortcache.protocol import OrtcacheError
from ortcache.store import explanation, summary
from ortcache.store.signature import Signature
from ortcache.workers.process import WorkerError

# `watch` waits this long for the first scan, so that `status` can list what it found.
FIRST_SCAN_SECONDS = 2.0

T = TypeVar("T")
Params = dict[str, Any]
Seconds = Annotated[float, Meta(ge=0)]


class Lookup(Message, frozen=True):
    path: str
    ask: dict[str, Any] = {}
    wait: bool | Seconds | None = False
    hold: bool = False
    sees: dict[str, Signature | None] | None = None
    token: Annotated[int, Meta(ge=1)] | None = None


class Command(Lookup, frozen=True):
    retry: bool = False
    force: bool = False
    # The command's own ORTCACHE_REMOTE and credentials.
    remote_env: dict[str, str] = {}


class Loaded(Message, frozen=True):
    path: str
    key: str
    saved: float = 0.0
    error: str | None = None


class Folders(Message, frozen=True):
    folders: list[str]
    ask: dict[str, Any] = {}


class Collect(Message, frozen=True):
    max_size: Annotated[int, Meta(ge=0)] | None = None
    older_than: Seconds | None = None
    dry_run: bool = False


class Status(Message, frozen=True):
    limit: Annotated[int, Meta(ge=0)] | None = None


@dataclass
class Methods:
    lookups: Lookups
    watcher: Watcher
    sharing: Sharing

    def __post_init__(self) -> None:
        self.resources = self.lookups.resources
        self.started = time.time()

    def table(self) -> dict[str, Method]:
        served = (
            *(self.hello, self.lookup, self.peek, self.loaded, self.build, self.push, self.pull),
            *(
                self.watch,
                self.unwatch,
                self.status,
                self.explain,
                self.gc,
                self.verify,
                self.shutdown,
            ),
        )
        return {method.__name__: method for method in served}

    def hello(self, params: Params, caller: Caller) -> Reply:
        if params.get("protocol") != protocol.PROTOCOL:
            raise OrtcacheError(
                f"the daemon ({protocol.VERSION}) speaks protocol {protocol.PROTOCOL}, "
                f"and the client {params.get('protocol')}; upgrade the older of the two",
                code=protocol.PROTOCOL_MISMATCH,
            )
        return {"protocol": protocol.PROTOCOL, "version": protocol.VERSION, "pid": os.getpid()}

    def lookup(self, params: Params, caller: Caller, count: bool = True) -> Reply:
        given: Lookup = parse(params, Lookup)
        request = Request(
            _path(given.path), given.ask, given.wait, caller, given.hold, sees=given.sees
        )
        if given.token:
            self.lookups.deaths.follow(given.token, caller.pid)
        return self.lookups.serve(request, count=count)

    def peek(self, params: Params, caller: Caller) -> Reply:
        return self.lookup(params, caller, count=False)

    def loaded(self, params: Params, caller: Caller) -> None:
        given: Loaded = parse(params, Loaded)
        if 0 < given.saved < math.inf:
            self.resources.index.count("seconds_saved", given.saved)
        if given.error:
            self.resources.record(
                given.path, "unloadable", f"an app could not load the artifact: {given.error}"
            )
            if artifact := self.lookups.shelf.find((given.key,)):
                Flight(lambda: self.lookups.shelf.verify(artifact, urgent=False, everything=True))

    def build(self, params: Params, caller: Caller) -> Reply:
        request, _ = self._command(params, caller)
        return self.lookups.serve(request, count=False)

    def pull(self, params: Params, caller: Caller) -> Reply:
        request, _ = self._command(params, caller)
        _required(request.access)
        request.may_compile = False
        return self.lookups.serve(request, count=False)

    def push(self, params: Params, caller: Caller) -> Reply:
        request, given = self._command(params, caller)
        access = _required(request.access)
        doing = ["checking the shared cache"]
        try:
            model, artifact = self.lookups.resolve(request)
            if request.plan and request.plan.description.by_path:
                raise Miss("bypassed", f"{request.plan.lead} ties its cache to the model's path")
            folder = self.lookups.shelf.folder(artifact)
            sent = _attended(
                caller,
                lambda: self.sharing.upload(
                    access, folder, model.metadata, given.force, doing.append, urgent=True
                ),
                lambda: doing[-1],
            )
        except Miss as miss:
            return {"state": miss.state, "reason": miss.reason, "hint": miss.hint}
        except WorkerError as error:
            return {"state": "failed", "reason": str(error)}
        return {"state": "hit", "reason": None, "sent_bytes": sent}

    def watch(self, params: Params, caller: Caller) -> Reply:
        given: Folders = parse(params, Folders)
        self._reload()
        for body in watchlist.expanded(given.ask, self.resources.settings):
            planned = _attended(caller, self.lookups.planner.make(body, urgent=True).result)
            if planned.refusal:
                raise OrtcacheError(planned.refusal[1], planned.hint)
        folders = list(map(_path, given.folders))
        self.lookups.warmer.watchlist.add(folders, given.ask)
        deadline = time.monotonic() + FIRST_SCAN_SECONDS
        for root in self.watcher.sync():
            caller.wait(root.scanned, deadline, lambda: "scanning")
        return {"watched": [root for root in self.watcher.describe() if root["path"] in folders]}

    def unwatch(self, params: Params, caller: Caller) -> Reply:
        given: Folders = parse(params, Folders)
        self.lookups.warmer.watchlist.remove(
            list(map(_path, given.folders)), self.resources.settings
        )
        return {"watched": self.watcher.describe()}

    def status(self, params: Params, caller: Caller) -> Reply:
        given: Status = parse(params, Status)
        resources = self.resources
        resources.reload_settings()
        self.lookups.deaths.review()
        cap, unread = resources.settings.store.max_size, self.lookups.warmer.unread()
        return {
            "daemon": {
                "running": True,
                "pid": os.getpid(),
                "socket": str(resources.layout.socket),
                "version": protocol.VERSION,
                "started": self.started,
                "settings": resources.settings_file,
                "problems": resources.problems(),
            },
            "watched": self.watcher.describe(),
            "builds": self.lookups.scheduler.describe(),
            "remote": self.sharing.describe(),
            **summary.summarize(resources.index, cap, given.limit, unread),
        }

    def explain(self, params: Params, caller: Caller) -> Reply:
        path = _path(parse(params, Lookup).path)
        if self.resources.index.demands.get(path) and os.path.exists(path):
            _attended(caller, self.lookups.catalog.read(path, urgent=True).result)
        self.lookups.deaths.review()
        return explanation.explain(self.resources.index, path)

    def gc(self, params: Params, caller: Caller) -> Reply:
        given: Collect = parse(params, Collect)
        self._reload()
        collect = self.lookups.collector.collect
        return _attended(caller, lambda: collect(given.max_size, given.older_than, given.dry_run))

    def verify(self, params: Params, caller: Caller) -> Reply:
        shelf, progress = self.lookups.shelf, ["reconciling"]

        def work() -> Reply:
            found, damaged = shelf.reconcile(), []
            stored = list(self.resources.index.artifacts)
            for number, artifact in enumerate(stored, 1):
                progress[0] = f"checking artifact {number:,} of {len(stored):,}"
                if not shelf.verify(artifact, urgent=True, everything=True):
                    damaged.append(artifact.key)
            if damaged or found["missing"]:
                self.lookups.warmer.notice_all(list(self.resources.index.models.rows))
            return {"checked": len(stored), "damaged": damaged, **found}

        return _attended(caller, work, lambda: progress[0])

    def shutdown(self, params: Params, caller: Caller) -> Reply:
        self.resources.stop()
        return {"pid": os.getpid()}

    def _reload(self) -> None:
        self.resources.reload_settings()
        if self.resources.settings_problem:
            raise OrtcacheError(self.resources.settings_problem)

    def _command(self, params: Params, caller: Caller) -> tuple[Request, Command]:
        given: Command = parse(params, Command)
        self._reload()
        access = self.sharing.access(given.remote_env)
        return Request(
            _path(given.path),
            given.ask,
            given.wait,
            caller,
            False,
            given.retry,
            access,
            sees=given.sees,
        ), given


def _path(given: str) -> str:
    if not given.startswith("/") or "\0" in given:
        raise OrtcacheError(
            f"{given[:200]!r} is not an absolute path", None, protocol.INVALID_PARAMS
        )
    return paths.absolute(given) if "/." in given or "//" in given or given[-1] == "/" else given


def _required(access: Access | None) -> Access:
    if access is None:
        raise OrtcacheError(
            "there is no shared cache", "set ORTCACHE_REMOTE, or url under [remote] in the settings"
        )
    return access


def _attended(
    caller: Caller, work: Callable[[], T], doing: Callable[[], str] = lambda: "working"
) -> T:
    """Do long work while the caller gets heartbeats."""
    flight = Flight(work)
    caller.wait(flight.done, math.inf, doing)
    return flight.result()
