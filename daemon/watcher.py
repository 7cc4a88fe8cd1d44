"""Watching folders. Events are only hints, and scans make up for those that never come.

watchdog gives up in silence when a root is deleted or replaced, and can lose the watch on a
folder that is renamed at once. So a supervisor looks at each root every second, schedules it
again when need be, and polls it where events cannot work.
"""

import contextlib
import logging
import os
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from watchdog import events
from watchdog.observers import Observer

from ortcache import host
from ortcache.daemon import watchlist
from ortcache.daemon.catalog import Catalog
from ortcache.daemon.planner import Body
from ortcache.daemon.tree import Tree
from ortcache.daemon.warmer import SETTLE_SECONDS, Warmer

log = logging.getLogger(__name__)

SUPERVISE_SECONDS = 1.0
POLL_SECONDS = 2.0
# Polling takes at most this share of a core, and scans that events call for this share.
POLL_SHARE = 0.01
BURST_SHARE = 0.1
# Not opens and reads, which our own would feed. Not each write either, where closing is reported.
EVENTS: list[type[events.FileSystemEvent]] = [
    *(events.FileCreatedEvent, events.FileMovedEvent, events.FileDeletedEvent),
    *(events.DirCreatedEvent, events.DirMovedEvent, events.DirDeletedEvent),
    *(events.FileAttribEvent, events.EventsLostEvent),
    events.FileClosedEvent if host.LINUX else events.FileModifiedEvent,
]


@dataclass(eq=False)
class Root:
    tree: Tree
    asks: list[Body]
    # The folder that the events come from: its real path, device and inode.
    identity: tuple[str, int, int] | None = None
    observer: Any = None
    stale: bool = False
    problem: str | None = None
    polled: bool = False
    scan_at: float = 0.0
    rested_at: float = 0.0
    # Folders below it that have come or gone, each as its relative path with a slash.
    changed: set[str] = field(default_factory=set)
    scanned: threading.Event = field(default_factory=threading.Event)


class Watcher:
    def __init__(self, warmer: Warmer, catalog: Catalog) -> None:
        self._warmer = warmer
        self._catalog = catalog
        self._resources = warmer.resources
        self._roots: dict[str, Root] = {}
        self._listed: object = None
        self._lock = threading.Lock()
        self._wakeup = threading.Event()
        self._retired: list[Root] = []
        logging.getLogger("watchdog").addHandler(_Complaints(self))

    def sync(self) -> list[Root]:
        """Follow the list of watched folders."""
        with self._lock:
            listed = self._warmer.watchlist.folders(self._resources.settings)
            if listed is not self._listed:
                self._listed = listed
                self._retired += self._roots.values()
                self._roots = {folder: Root(*entry) for folder, entry in listed.items()}
                self._wakeup.set()
                # Some of these may no longer be watched, or no longer in this way.
                for demand in self._resources.index.demands:
                    watched = any(want.watched for want in demand.wants.values())
                    if watched and not any(
                        demand.path.startswith(t.prefix) for t, _ in listed.values()
                    ):
                        self._warmer.notice(demand.path)
            return list(self._roots.values())

    def describe(self) -> list[dict[str, Any]]:
        return [
            {
                "path": root.tree.root,
                "recipes": list(map(watchlist.describe, root.asks)),
                "mode": "polling" if root.polled else "events",
                "scanned": root.scanned.is_set(),
                "problem": root.problem,
            }
            for root in self.sync()
        ]

    def run(self) -> None:
        while True:
            self._wakeup.clear()
            while self._retired:
                _unschedule(self._retired.pop())
            roots = self.sync()
            for root in roots:
                try:
                    self._supervise(root)
                except Exception as error:
                    log.exception("while watching %s", root.tree.root)
                    root.problem, root.scan_at = repr(error), time.monotonic() + 60
            soonest = min((root.scan_at for root in roots), default=float("inf"))
            self._wakeup.wait(min(SUPERVISE_SECONDS, max(0.01, soonest - time.monotonic())))

    def _supervise(self, root: Root) -> None:
        identity = _identity(root.tree.root)
        due = time.monotonic() >= root.scan_at
        died = root.observer and not all(
            t.is_alive() for t in (root.observer, *root.observer.emitters)
        )
        if identity != root.identity or died or (due and (root.stale or not root.scanned.is_set())):
            self._schedule(root, identity)
        elif not due:
            if changed := [root.changed.pop() for _ in range(len(root.changed))]:
                self._scan(root, changed)
            return
        started = time.monotonic()
        root.scan_at = float("inf")
        before = time.thread_time()
        root.changed.clear()
        self._scan(root, [""])
        cost = time.thread_time() - before
        pause: float = self._resources.settings.watch.rescan
        if root.polled:
            pause = min(pause, max(POLL_SECONDS, cost / POLL_SHARE))
        root.rested_at = started + cost / BURST_SHARE
        root.scan_at = min(root.scan_at, time.monotonic() + pause)
        root.scanned.set()

    def _schedule(self, root: Root, identity: tuple[str, int, int] | None) -> None:
        _unschedule(root)
        root.identity, root.stale, root.problem, root.polled = identity, False, None, True
        if identity is None:
            root.problem = "the folder does not exist"
        elif host.is_remote(identity[1]):
            root.problem = "a network file system sends no events, so it is polled"
        elif not self._resources.settings.watch.poll:
            root.polled = False
            root.observer = Observer()
            try:
                handler = _Handler(self, root, identity[0])
                root.observer.schedule(handler, identity[0], recursive=True, event_filter=EVENTS)
                root.observer.start()
            except OSError as error:
                _unschedule(root)
                self.degrade(root, error.strerror or str(error))

    def _scan(self, root: Root, folders: list[str]) -> None:
        warmer = self._warmer
        wanted = list({p.ask.id: p for p in map(warmer.planner.get, root.asks)}.values())
        names = {planned.ask.id for planned in wanted}
        found = set()
        for path in root.tree.models(folders):
            found.add(path)
            others = any(
                w.watched and n not in names for n, w in warmer.demands.wants(path).items()
            )
            if others or not warmer.is_warm(path, wanted):
                warmer.notice(path)
        prefixes = tuple(root.tree.prefix + below for below in folders)
        for model in self._resources.index.models:
            if model.path not in found and model.path.startswith(prefixes):
                warmer.notice(model.path)

    def rescan_soon(self, root: Root) -> None:
        root.scan_at = min(root.scan_at, max(time.monotonic() + SETTLE_SECONDS, root.rested_at))
        self._wakeup.set()

    def degrade(self, root: Root, why: str) -> None:
        if not root.polled:
            log.warning("%s is polled: %s", root.tree.root, why)
        root.polled, root.problem = True, f"it is polled, since events are not to be had: {why}"
        self.rescan_soon(root)

    def on_complaint(self, text: str) -> None:
        for root in list(self._roots.values()):
            if root.identity and root.identity[0] in text:
                self.degrade(root, text.rpartition(": ")[2])

    def on_event(self, root: Root, event: events.FileSystemEvent, paths: list[str]) -> None:
        if isinstance(event, events.EventsLostEvent):
            self.rescan_soon(root)
            return
        for path in paths:
            if event.is_directory or (os.path.islink(path) and os.path.isdir(path)):
                self._on_folder(root, path, moved=isinstance(event, events.DirMovedEvent))
                continue
            affected = self._catalog.users_of(path)
            if root.tree.holds(path):
                affected.append(path)
            for model in affected:
                self._warmer.notice(model, SETTLE_SECONDS)

    def _on_folder(self, root: Root, path: str, moved: bool) -> None:
        if path != root.tree.root and not root.tree.holds(path, folder=True):
            return
        if moved or path == root.tree.root or os.path.islink(path):
            root.stale = True
            self.rescan_soon(root)
        else:
            root.changed.add(path.removeprefix(root.tree.prefix) + "/")
            self._wakeup.set()


class _Handler(events.FileSystemEventHandler):
    def __init__(self, watcher: Watcher, root: Root, real: str) -> None:
        self._watcher, self._root, self._real = watcher, root, real

    def dispatch(self, event: events.FileSystemEvent) -> None:
        names = (os.fsdecode(name) for name in (event.src_path, event.dest_path) if name)
        paths = [self._root.tree.root + name.removeprefix(self._real) for name in names]
        try:
            self._watcher.on_event(self._root, event, paths)
        except Exception:  # it would end the observer
            log.exception("while handling %r", event)


class _Complaints(logging.Handler):
    """watchdog only logs that it has run out of watches."""

    def __init__(self, watcher: Watcher) -> None:
        super().__init__(logging.WARNING)
        self._watcher = watcher

    def emit(self, record: logging.LogRecord) -> None:
        if (text := record.getMessage()).startswith("Unable to"):
            self._watcher.on_complaint(text)


def _identity(folder: str) -> tuple[str, int, int] | None:
    try:
        found = os.stat(folder)
    except OSError:
        return None
    return (os.path.realpath(folder), found.st_dev, found.st_ino) if os.path.isdir(folder) else None


def _unschedule(root: Root) -> None:
    if observer := root.observer:
        root.observer = None
        with contextlib.suppress(OSError, RuntimeError):
            observer.stop()
