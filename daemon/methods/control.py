"""The methods that greet, question, configure and stop the daemon."""

import os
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
from ortcache.config.reading import LiveSettings
from ortcache.daemon import report
from ortcache.daemon.crashes import CrashMonitor
from ortcache.daemon.messages import Folders, OfModel, Params, Reply, Status, checked_path, finished
from ortcache.daemon.methods.notifications import Notifications
from ortcache.daemon.scheduler import Scheduler
from ortcache.daemon.server import Caller
from ortcache.daemon.state import MAX_REPAIRS, State
from ortcache.daemon.tracker import Tracker
from ortcache.daemon.watch import watchlist
from ortcache.daemon.watch.watcher import Watcher
from ortcache.store import unbuilt_requests
from ortcache.store.disk import Disk

# `watch` waits this long for the first scan, so that `status` can list what it found.
FIRST_SCAN_SECONDS = 2.0


@dataclass(kw_only=True)
class ControlMethods:
    NAMES: ClassVar[tuple[str, ...]] = (
        *("hello", "status", "explain", "ways"),
        *("zero", "watch", "unwatch", "shutdown"),
    )

    state: State
    scheduler: Scheduler
    tracker: Tracker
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
        for body in watchlist.expanded(given.ask, self.settings.checked()):
            task = finished(self.scheduler.plan(body, urgent=True), caller)
            if task.error:
                raise task.error
            if task.result.refusal:
                raise OrtcacheError(task.result.refusal[1], task.result.hint)
        folders = list(map(checked_path, given.folders))
        add = partial(self.watcher.watch_list.add, include=given.include, exclude=given.exclude)
        caller.with_heartbeat(partial(add, folders, given.ask))
        deadline = time.monotonic() + FIRST_SCAN_SECONDS
        for root in self.watcher.sync():
            caller.wait(root.scanned, deadline, lambda: "scanning")
        return {"watched": [root for root in self.watcher.describe() if root["path"] in folders]}

    def unwatch(self, params: Params, caller: Caller) -> Reply:
        folders = list(map(checked_path, parse(params, Folders).folders))
        caller.with_heartbeat(partial(self.watcher.watch_list.remove, folders))
        return {"watched": self.watcher.describe()}

    def shutdown(self, params: Params, caller: Caller) -> Reply:
        self.stopping.set()
        self.state.changed.set()  # wakes the main thread
        return {"pid": os.getpid()}
