"""The methods that greet, question, configure and stop the daemon."""

import os
import sys
import threading
import time
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

from ortcache import host
from ortcache._common import VERSION, protocol
from ortcache._common.protocol import OrtcacheError
from ortcache.compiler.ask import builder, parse, short_id, stored_form
from ortcache.compiler.sharing import Sharing
from ortcache.compiler.targets import AskJson, Target
from ortcache.config.reading import LiveSettings
from ortcache.daemon import report
from ortcache.daemon.crashes import CrashMonitor
from ortcache.daemon.messages import Folders, OfModel, Params, Reply, Status, checked_path, finished
from ortcache.daemon.methods.notifications import Notifications
from ortcache.daemon.scheduler import Scheduler
from ortcache.daemon.server import Caller
from ortcache.daemon.state import MAX_REPAIRS, State
from ortcache.daemon.tracker import Tracker
from ortcache.daemon.warming import Warmer
from ortcache.daemon.watch import watchlist
from ortcache.daemon.watch.watcher import Watcher
from ortcache.store import unbuilt_requests
from ortcache.store.disk import Disk

# `watch` waits this long for the first scan, so that `status` can list what it found.
FIRST_SCAN_SECONDS = 2.0
# `status` first looks for deleted models. A hung mount delays it by no more than this.
SEARCH_SECONDS = 0.25


@dataclass(kw_only=True)
class ControlMethods:
    NAMES: ClassVar[tuple[str, ...]] = (
        *("hello", "status", "explain", "ways"),
        *("zero", "watch", "unwatch", "shutdown"),
    )

    state: State
    scheduler: Scheduler
    tracker: Tracker
    warmer: Warmer
    crashes: CrashMonitor
    watcher: Watcher
    notifications: Notifications
    sharing: Sharing
    disk: Disk
    settings: LiveSettings
    stopping: threading.Event
    started: float = field(default_factory=time.time)

    def __post_init__(self) -> None:
        self._view, self._store = self.state.view, self.disk.paths

    def hello(self, params: Params, caller: Caller) -> Reply:
        if params.get("protocol") != protocol.PROTOCOL:
            raise OrtcacheError(
                f"the daemon ({VERSION}) speaks protocol {protocol.PROTOCOL}, "
                f"and the client {params.get('protocol')}; upgrade the older of the two",
                code=protocol.PROTOCOL_MISMATCH,
            )
        if isinstance(token := params.get("token"), int):
            self.crashes.follow(token, caller.pid)
        return {"protocol": protocol.PROTOCOL, "version": VERSION, "pid": os.getpid()}

    def status(self, params: Params, caller: Caller) -> Reply:
        limit, index = parse(params, Status).limit, self._view.index
        self.notifications.catch_up(caller)
        self._forget_deleted(caller)
        summarize = partial(
            report.status,
            self._view,
            max_bytes=self.settings.reload().store.max_size,
            limit=limit,
            unread=set(self.tracker.unread),
            obstacles=self.scheduler.obstacles(),
        )
        limits, other_inherited = host.inherited()
        problems = [
            *filter(None, (self.settings.problem, index.problem)),
            *(f"it was started under a limit on {name}, which its builds share" for name in limits),
        ]
        return {
            "daemon": {
                "running": True,
                "pid": os.getpid(),
                "socket": self._store.socket,
                "version": VERSION,
                "started": self.started,
                "settings": self.settings.file,
                "problems": problems,
                "inherited": other_inherited,
                "internal_failure": self.state.view.memory.internal_failure,
                "mended": index.repairs[-MAX_REPAIRS:],
            },
            "watched": self.watcher.describe(),
            "builds": self.scheduler.describe(),
            "remote": self.sharing.describe(),
            "overhead_bytes": self.disk.overhead(),
            **caller.with_heartbeat(summarize),
        }

    def _forget_deleted(self, caller: Caller) -> None:
        """Drop the deleted models outside the watched folders, for which no file event arrives."""
        view, doing = self._view, "looking for deleted models"
        known = {*view.models.rows, *view.memory.skipped, *self.tracker.unread}
        unwatched = [
            path
            for path in known
            if not any(one.watched for one in view.subscriptions(path).values())
        ]
        if unwatched and not self.scheduler.is_hung(doing):
            search = self.scheduler.share(
                doing, lambda _: self.warmer.forget_deleted(unwatched), doing=doing
            )
            caller.wait(search.done, time.monotonic() + SEARCH_SECONDS, lambda: doing)

    def explain(self, params: Params, caller: Caller) -> Reply:
        path = checked_path(parse(params, OfModel).path)
        if (
            self._view.subscriptions(path)
            and os.path.exists(path)
            and not self.tracker.current(path)
        ):
            finished(self.scheduler.read(path, urgent=True), caller)
        self.notifications.catch_up(caller)
        return caller.with_heartbeat(partial(report.explain, self._view, self._store, path))

    def ways(self, params: Params, caller: Caller) -> Reply:
        """The configurations in which apps have loaded a model, for `export`."""
        path = checked_path(parse(params, OfModel).path)
        self.notifications.catch_up(caller)
        since = self._view.now() - self.settings.current.build.remember

        def gather() -> list[Params]:
            unbuilt = (
                stored_form(parse(ask)) for ask in unbuilt_requests.asks(self._store, path, since)
            )
            found = {short_id(ask): ask for ask in (*self._view.app_configurations(path), *unbuilt)}
            return [ask for _, ask in sorted(found.items()) if os.path.exists(builder(ask) or "/")]

        return {"asks": caller.with_heartbeat(gather)}

    def zero(self, params: Params, caller: Caller) -> None:
        self.notifications.catch_up(caller)
        self.state.counters_zeroed()

    def watch(self, params: Params, caller: Caller) -> Reply:
        given: Folders = parse(params, Folders)
        parse(given.ask)
        watch_list, settings = self.watcher.watch_list, self.settings.checked()
        watch_list.reload_enabled()
        bodies = [given.ask]
        is_open = watchlist.leaves_interpreter_open(given.ask, settings)
        if is_open and given.active and not watchlist.is_own(given.active):
            bodies = [
                body | {"optional": True}
                for body in (given.ask, given.ask | {"python": given.active})
            ]
        builders = self._builders(watch_list.expanded(bodies), caller)
        folders = list(map(checked_path, given.folders))
        add = partial(watch_list.add, include=given.include, exclude=given.exclude)
        caller.with_heartbeat(partial(add, folders, bodies))
        deadline = time.monotonic() + FIRST_SCAN_SECONDS
        for root in self.watcher.sync():
            caller.wait(root.scanned, deadline, lambda: "scanning")
        watched = [root for root in self.watcher.describe() if root["path"] in folders]
        return {"watched": watched, "builders": builders}

    def _builders(self, bodies: list[AskJson], caller: Caller) -> list[Reply]:
        """Return each request's interpreter. Raises if a required one, or all, cannot build."""
        found, errors = [], []
        tasks = [self.scheduler.plan(body, urgent=True) for body in bodies]
        for body, task in zip(bodies, tasks, strict=True):
            if error := finished(task, caller).error:
                raise error
            target: Target = task.result
            if target.refusal:
                errors.append(OrtcacheError(target.refusal[1], target.hint))
                if not body.get("optional"):
                    raise errors[-1]
            plan = target.plan
            found.append(
                {
                    "python": (plan and (plan.ask.library or plan.ask.python))
                    or builder(body)
                    or sys.executable,
                    "onnxruntime": plan and plan.facts["toolchain.onnxruntime"],
                    "problem": target.refusal and target.refusal[1],
                }
            )
        if len(errors) == len(bodies):
            raise errors[-1]
        return found

    def unwatch(self, params: Params, caller: Caller) -> Reply:
        folders = list(map(checked_path, parse(params, Folders).folders))
        caller.with_heartbeat(partial(self.watcher.watch_list.remove, folders))
        return {"watched": self.watcher.describe()}

    def shutdown(self, params: Params, caller: Caller) -> Reply:
        self.stopping.set()
        self.state.changed.set()  # wakes the main thread
        return {"pid": os.getpid()}
