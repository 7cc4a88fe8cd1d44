"""The protocol's methods: each checks its parameters and hands over. See ``docs/protocol.md``."""

import contextlib
import os
import threading
import time
from dataclasses import dataclass, field
from functools import partial

from ortcache import host, protocol, views
from ortcache.compiler.ask import builder, interpreter, lasting, parse, short_id
from ortcache.compiler.sharing import Access
from ortcache.daemon import report, sight
from ortcache.daemon.answers import Answers
from ortcache.daemon.collector import GRACE_SECONDS, HOLDER_GRACE_SECONDS
from ortcache.daemon.deaths import Deaths
from ortcache.daemon.engine import UNMEASURED, Lookup, Miss, Wait
from ortcache.daemon.messages import (
    Command,
    Folders,
    Keep,
    Loaded,
    Missed,
    OfModel,
    Params,
    Reply,
    Status,
    checked_path,
    finished,
)
from ortcache.daemon.server import Caller, Method, is_text
from ortcache.daemon.state import MAX_MENDED
from ortcache.daemon.upkeep import Upkeep
from ortcache.daemon.warming import Hit
from ortcache.daemon.watch import watchlist
from ortcache.daemon.watch.watcher import Watcher
from ortcache.protocol import OrtcacheError
from ortcache.signature import SIZE
from ortcache.store import journal, quick
from ortcache.store.records import LOAN, Want
from ortcache.workers.process import WorkerGroup

# `watch` waits this long for the first scan, so that `status` can list what it found.
FIRST_SCAN_SECONDS = 2.0
MAX_SAVED_SECONDS = 1e6
NAMES = (
    *("hello", "lookup", "peek", "loaded", "missed", "build", "push", "pull", "watch", "unwatch"),
    *("status", "zero", "explain", "ls", "rm", "clear", "pin", "unpin", "gc", "verify", "shutdown"),
    *("export", "ways", "keep"),
)


@dataclass
class Methods(Upkeep):
    watcher: Watcher
    deaths: Deaths
    stopping: threading.Event
    started: float = field(default_factory=time.time)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._replaying = threading.Lock()
        self._answers = Answers(self.engine, self.lending)
        self._reply = self._answers.reply

    def table(self) -> dict[str, Method]:
        return {name: getattr(self, name) for name in NAMES}

    def hello(self, params: Params, caller: Caller) -> Reply:
        if params.get("protocol") != protocol.PROTOCOL:
            raise OrtcacheError(
                f"the daemon ({protocol.VERSION}) speaks protocol {protocol.PROTOCOL}, "
                f"and the client {params.get('protocol')}; upgrade the older of the two",
                code=protocol.PROTOCOL_MISMATCH,
            )
        if isinstance(token := params.get("token"), int):
            self.deaths.follow(token, caller.pid)
        return {"protocol": protocol.PROTOCOL, "version": protocol.VERSION, "pid": os.getpid()}

    def lookup(self, params: Params, caller: Caller) -> Reply:
        given: OfModel = parse(params, OfModel)
        lookup = Lookup(checked_path(given.path), given.ask, given.wait, for_app=True)
        lookup.measures = given.measures and given.wait is None
        lookup.loads = given.hold
        found = self._resolve(lookup, given, caller)
        self._count(lookup.missed or (found.kind if isinstance(found, Miss) else None))
        return self._reply(lookup, found, given, caller)

    def peek(self, params: Params, caller: Caller) -> Reply:
        given: OfModel = parse(params, OfModel)
        lookup = Lookup(checked_path(given.path), given.ask, given.wait)
        return self._reply(lookup, self._resolve(lookup, given, caller), given, caller)

    def loaded(self, params: Params, caller: Caller | None) -> None:
        given: Loaded = parse(params, Loaded)
        if LOAN in given.key:
            self.lending.taken(given.key, given.error and protocol.one_line(given.error))
            return
        if abs(given.saved) < MAX_SAVED_SECONDS:
            self.state.counted("seconds_saved", given.saved)
        if given.alone:
            self._count("crashed" if given.error else None)
            if artifact := self.state.index.artifacts.get(given.key):
                self.state.requested(Want(keys=(given.key,)))
                self.state.used(artifact, True, self.state.renewed(given.path, given.key))
        if given.error:
            self.engine.unloadable(given.key, protocol.one_line(given.error))

    def missed(self, params: Params, caller: Caller | None) -> None:
        given: Missed = parse(params, Missed)
        path, kind = given.path and checked_path(given.path), "bypassed"
        if path and given.ask and parse(given.ask).runtime:
            # A temporary file may be gone by now.
            sees = {name: seen for name, seen in given.sees.items() if os.path.exists(name)}
            targets = self.work.targets
            if sight.of_request(path, given.ask, sees, None):
                kind = views.OTHER_FILES
            else:
                target = targets.known(given.ask) or targets.make(given.ask, None)
                size = seen[SIZE] if (seen := given.sees.get(path)) else 0
                kind = self.engine.measured(path, target, given.seconds, size)
        elif path and given.seconds is not None:
            self.state.passed_by(path, protocol.too_quick(given.seconds, self.engine.min_saving))
            kind = "small"
        elif path and given.reason:
            self.state.passed_by(path, protocol.one_line(given.reason))
        self._count(kind)

    def keep(self, params: Params, caller: Caller) -> Reply:
        given: Keep = parse(params, Keep)
        targets = self.work.targets
        target = targets.known(given.ask) or caller.attend(partial(targets.make, given.ask, None))
        return {"reason": self.copies.refusal(target, given.size, given.seconds)}

    def replay(self) -> None:
        """What apps had to tell while they had no connection."""
        if not self._replaying.acquire(timeout=protocol.HEARTBEAT_SECONDS):
            return  # it hangs on a mount
        try:
            for name, params in journal.read(self.store, remove=True):
                if name in ("loaded", "missed") and is_text(params):
                    with contextlib.suppress(OrtcacheError):
                        getattr(self, name)(params, None)
        finally:
            self._replaying.release()

    def build(self, params: Params, caller: Caller, may_compile: bool = True) -> Reply:
        lookup, given = self._command(params, needs_remote=not may_compile)
        lookup.may_compile = may_compile
        found = self._resolve(lookup, given, caller)
        built = found.artifact.key if isinstance(found, Hit) and lookup.missed else None
        if built and (timing := self.scheduler.time(built, urgent=True)):
            finished(timing, caller)
        return self._reply(lookup, found, given, caller)

    def pull(self, params: Params, caller: Caller) -> Reply:
        return self.build(params, caller, may_compile=False)

    def push(self, params: Params, caller: Caller) -> Reply:
        lookup, given = self._command(params, needs_remote=True)
        if self.store.is_copy(lookup.path):
            return protocol.miss("a model that an app passed as bytes is never shared")
        found = self._resolve(lookup, given, caller)
        if isinstance(found, Miss):
            return {"state": found.state, "reason": found.reason, "hint": found.hint}
        if found.plan.description.finds_by == "path":
            reason = f"{found.plan.lead.name} ties its cache to the model's path"
            return {"state": "bypassed", "reason": reason, "hint": None}
        assert lookup.access
        metadata = found.model.metadata
        task = self.scheduler.upload(lookup.access, found.artifact, metadata, given.force, True)
        if finished(task, caller).error:
            is_damaged = getattr(task.error, "kind", None) == "damaged"
            return {"state": "failed", "reason": str(task.error), "damaged": is_damaged}
        return {"state": "hit", "reason": None, "sent_bytes": task.result}

    def export(self, params: Params, caller: Caller) -> Reply:
        lookup, given = self._command(params, needs_remote=False)
        return self._answers.for_export(lookup, self._resolve(lookup, given, caller), given, caller)

    def ways(self, params: Params, caller: Caller) -> Reply:
        path = checked_path(parse(params, OfModel).path)
        self._catch_up(caller)
        since = self.state.now() - self.work.settings.current.build.remember

        def gather() -> list[Params]:
            noted = (lasting(parse(ask)) for ask in quick.asks(self.store, path, since))
            found = {short_id(ask): ask for ask in (*self.state.apps_asks(path), *noted)}
            return [ask for _, ask in sorted(found.items()) if os.path.exists(builder(ask) or "/")]

        return {"asks": caller.attend(gather)}

    def watch(self, params: Params, caller: Caller) -> Reply:
        given: Folders = parse(params, Folders)
        parse(given.ask)
        for body in watchlist.expanded(given.ask, self.work.settings.checked()):
            task = finished(self.scheduler.plan(body, urgent=True), caller)
            if task.error or task.result.refusal:
                raise task.error or OrtcacheError(task.result.refusal[1], task.result.hint)
        folders = list(map(checked_path, given.folders))
        add = self.watcher.folders.add
        caller.attend(partial(add, folders, given.ask, given.include, given.exclude))
        deadline = time.monotonic() + FIRST_SCAN_SECONDS
        for root in self.watcher.sync():
            caller.wait(root.scanned, deadline, lambda: "scanning")
        return {"watched": [root for root in self.watcher.describe() if root["path"] in folders]}

    def unwatch(self, params: Params, caller: Caller) -> Reply:
        folders = list(map(checked_path, parse(params, Folders).folders))
        caller.attend(partial(self.watcher.folders.remove, folders))
        return {"watched": self.watcher.describe()}

    def status(self, params: Params, caller: Caller) -> Reply:
        limit, settings = parse(params, Status).limit, self.work.settings
        self._catch_up(caller)
        cap, unread = settings.reload().store.max_size, set(self.engine.unread)
        held = self.scheduler.held()
        limits, other = host.inherited()
        limits = [
            f"it was started under a limit on {name}, which its builds share" for name in limits
        ]
        return {
            "daemon": {
                "running": True,
                "pid": os.getpid(),
                "socket": self.store.socket,
                "version": protocol.VERSION,
                "started": self.started,
                "settings": settings.file,
                "problems": [*filter(None, (settings.problem, self.state.index.problem)), *limits],
                "inherited": other,
                "mended": self.state.index.mended[-MAX_MENDED:],
            },
            "watched": self.watcher.describe(),
            "builds": self.scheduler.describe(),
            "remote": self.work.sharing.describe(),
            "overhead_bytes": self.engine.disk.overhead(),
            **caller.attend(lambda: report.status(self.state, cap, limit, unread, held)),
        }

    def zero(self, params: Params, caller: Caller) -> None:
        self._catch_up(caller)
        self.state.zeroed()

    def ls(self, params: Params, caller: Caller) -> Reply:
        self._catch_up(caller)
        return super().ls(params, caller)

    def explain(self, params: Params, caller: Caller) -> Reply:
        path = checked_path(parse(params, OfModel).path)
        if self.state.wants(path) and os.path.exists(path) and not self.engine.current(path):
            finished(self.scheduler.read(path, urgent=True), caller)
        self._catch_up(caller)
        return caller.attend(lambda: report.explain(self.state, self.store, path))

    def shutdown(self, params: Params, caller: Caller) -> Reply:
        self.stopping.set()
        self.state.changed.set()
        return {"pid": os.getpid()}

    def _catch_up(self, caller: Caller) -> None:
        self.deaths.review()
        if self.lending.is_lending:
            caller.attend(self.lending.review)
        if self.store.journal.exists() or self._replaying.locked():
            caller.attend(self.replay)

    def _count(self, missed: str | None) -> None:
        if missed != UNMEASURED:  # the app will tell
            self.state.counted("misses" if missed else "hits")
            if missed:
                self.state.counted(report.MISS + missed)

    def _command(self, params: Params, needs_remote: bool) -> tuple[Lookup, Command]:
        given: Command = parse(params, Command)
        self.work.settings.checked()
        access: Access | None = self.work.sharing.access(given.remote_env)
        if needs_remote and not access:
            hint = "set ORTCACHE_REMOTE, or url under [remote] in the settings"
            raise OrtcacheError("there is no shared cache", hint)
        return Lookup(checked_path(given.path), given.ask, given.wait, given.retry, access), given

    def _resolve(self, lookup: Lookup, given: OfModel, caller: Caller) -> Hit | Miss:
        known = None if lookup.retry else self.work.targets.known(given.ask)
        needs_probe = not known and not parse(given.ask).runtime
        stranger = caller.pid if given.sees is None and not caller.root.is_ours() else None
        if problem := sight.of_request(lookup.path, given.ask, given.sees, stranger):
            return Miss("bypassed", problem, views.OTHER_FILES, views.HINT)
        if not needs_probe:
            lookup.target = known or caller.attend(partial(self.work.targets.make, given.ask, None))
        plan = lookup.target.plan if lookup.target and lookup.loads else None
        if plan and plan.is_slow and not self.engine.may_be_stored(lookup.path):
            WorkerGroup(self.scheduler.runner.pool, True).start_ahead(interpreter(plan.ask))
        self.deaths.review()
        try:
            while isinstance(found := self.engine.advance(lookup), Wait):
                caller.wait(
                    found.task.done if found.task else self.stopping, found.until, found.doing
                )
        except BaseException:
            self.engine.abandon(lookup)
            raise
        if isinstance(found, Hit):
            if stranger is not None and (problem := sight.of_process(stranger, found.files)):
                return Miss("bypassed", problem, views.OTHER_FILES, views.HINT)
            if isinstance(given, Command):
                self.engine.served(lookup, found, is_kept=True)
                self.state.changed.set()
            else:
                grace = HOLDER_GRACE_SECONDS if given.hold else GRACE_SECONDS
                self.scheduler.collector.promise(found.artifact.key, grace)
                caller.afterwards.append(partial(self.engine.served, lookup, found, given.hold))
        return found
