"""Watching folders. Events are only hints, and scans make up for those that never come.

Each watched folder has its own thread, so that a hung mount delays no other folder. The thread also
stats the folder itself every second, since no event reports that it was replaced.
"""

import logging
import os
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from ortcache import host
from ortcache.compiler.targets import AskJson
from ortcache.daemon.state import State
from ortcache.daemon.timers import Timers
from ortcache.daemon.tracker import SETTLE_SECONDS, Tracker
from ortcache.daemon.warming import Warmer
from ortcache.daemon.watch import watchlist
from ortcache.daemon.watch.tree import EXCLUDED_FOLDER_MARKERS, Tree

log = logging.getLogger(__name__)

SUPERVISE_SECONDS = 1.0
POLL_SECONDS = 2.0
# The largest share of a core for polling, and for the scans that make up for lost events.
POLL_SHARE = 0.01
BURST_SHARE = 0.1


@dataclass(eq=False, kw_only=True)
class Root:
    """One watched folder, and the work of its thread."""

    state: State
    tracker: Tracker
    warmer: Warmer
    timers: Timers
    watch_list: watchlist.WatchList
    tree: Tree
    asks: list[AskJson]
    problem: str | None = None
    # The source of events, or None while the folder is polled.
    events: Any = None
    started: bool = False
    retired: bool = False
    scanned: threading.Event = field(default_factory=threading.Event)
    # The folder's device and inode, or None if it is missing.
    _identity: tuple[int, int] | None = None
    # When the next full scan is due, and the earliest time for one after events were lost.
    _scan_at: float = 0.0
    _earliest_scan: float = 0.0

    def matches(self, entry: tuple[Tree, list[AskJson]] | None) -> bool:
        """Whether the watch list still has this folder with the same globs and configurations."""
        if entry is None or entry[0].settings is not self.tree.settings:
            return False
        return (entry[0].globs, entry[1]) == (self.tree.globs, self.asks)

    def run(self) -> None:
        logged = ""
        while not self.retired:
            try:
                self._step()
            except Exception as error:
                if repr(error) != logged:
                    log.warning("while watching %s: %r", self.tree.root, error)
                self.problem = logged = repr(error)
                self._scan_at = 0.0
                time.sleep(SUPERVISE_SECONDS)
        self._close()

    def _step(self) -> None:
        found = os.stat(self.tree.root) if os.path.isdir(self.tree.root) else None
        identity = (found.st_dev, found.st_ino) if found else None
        has_lost_watch = self.events and not self.events.has(self.tree.prefix)
        if identity != self._identity or has_lost_watch or time.monotonic() >= self._scan_at:
            self._identity = identity
            self._scan_all(found)
        seconds = min(SUPERVISE_SECONDS, max(0.0, self._scan_at - time.monotonic()))
        if not self.events:
            time.sleep(seconds)
            return
        folders = set()
        for change in self.events.read(seconds):
            if change is None:  # events were lost
                soon = max(time.monotonic() + SETTLE_SECONDS, self._earliest_scan)
                self._scan_at = min(self._scan_at, soon)
                continue
            path, is_folder = change
            if (
                os.path.basename(path) in EXCLUDED_FOLDER_MARKERS
                and os.path.dirname(path) != self.tree.root
            ):
                folders.add(os.path.dirname(path))
            elif is_folder or self.events.has(path + os.sep) or os.path.isdir(path):
                folders.add(path)
            else:
                for model in self.state.models_using(path):
                    self.tracker.notice_change(model)
                if self.tree.includes(path):
                    self.tracker.notice_change(path)
        # Remove all old watches first, because a renamed folder can have only one.
        for folder in folders:
            self.events.remove(folder + os.sep)
        if folders:
            self._scan([folder.removeprefix(self.tree.prefix) + os.sep for folder in folders])

    def _scan_all(self, found: os.stat_result | None) -> None:
        """Also starts a new source of events, since the old one's paths may be out of date."""
        settings = self.watch_list.settings.current.watch
        self._close()
        self.problem = None if found else "the folder does not exist"
        if found and host.is_remote(self.tree.root):
            self.problem = "a network file system sends no events, so it is polled"
        elif found and not settings.poll:
            try:
                self.events = (host.folder_events() or _watchdog())(self.tree.root)
            except OSError as error:
                self._fall_back_to_polling(error)
        started, before = time.monotonic(), time.thread_time()
        self._scan([""])
        if self.events and not self.events.has(self.tree.prefix):
            self._fall_back_to_polling(OSError("the folder cannot be read"))
        cost, pause = time.thread_time() - before, float(settings.rescan)
        if not self.events:
            pause = min(pause, max(POLL_SECONDS, cost / POLL_SHARE))
        self._earliest_scan, self._scan_at = started + cost / BURST_SHARE, time.monotonic() + pause
        self.scanned.set()

    def _scan(self, folders: list[str]) -> None:
        """The folders are relative to the root, and end with a separator. "" is the root itself."""
        found, tree = set(), self.tree
        within = [
            below
            for below in folders
            if not below or tree.includes(tree.prefix + below[:-1], folder=True)
        ]
        for path in tree.models(within, self._enter):
            if self.retired:
                return
            found.add(path)
            self.warmer.warm(path, scanned_for=self.watch_list.asks_for(path, found_in=tree.root))
        prefixes = tuple(tree.prefix + below for below in folders)
        for model in self.state.view.models:
            if model.path not in found and model.path.startswith(prefixes):
                self.timers.add(model.path)

    def _enter(self, folder: str) -> bool:
        try:
            return not self.events or bool(self.events.add(folder))
        except OSError as error:
            self._fall_back_to_polling(error)
            return True

    def _fall_back_to_polling(self, error: OSError) -> None:
        self._close()
        self.problem = f"it is polled, since events are not available: {error.strerror or error}"
        self._scan_at = min(self._scan_at, time.monotonic() + POLL_SECONDS)

    def _close(self) -> None:
        if events := self.events:
            self.events = None
            events.close()


@dataclass(kw_only=True)
class Watcher:
    state: State
    tracker: Tracker
    warmer: Warmer
    timers: Timers
    watch_list: watchlist.WatchList
    _roots: list[Root] = field(default_factory=list)
    # The watch list that the roots were made from.
    _listed: object = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def sync(self) -> list[Root]:
        """Start and stop threads until they match the list of watched folders."""
        with self._lock:
            self.watch_list.reload_enabled()
            if (listed := self.watch_list.folders()) is not self._listed:
                self._replace_roots(listed)
            for root in (root for root in self._roots if not root.started):
                try:
                    threading.Thread(target=root.run, daemon=True).start()
                    root.started = True
                except RuntimeError as error:
                    root.problem = f"the daemon {error}"
            return self._roots

    def _replace_roots(self, listed: dict[str, tuple[Tree, list[AskJson]]]) -> None:
        for root in self._roots:
            root.retired = not root.matches(listed.get(root.tree.root))
        retired = tuple(root.tree.prefix for root in self._roots if root.retired)
        unchanged = {root.tree.root: root for root in self._roots if not root.retired}
        self._roots = [unchanged.get(name) or self._root(*entry) for name, entry in listed.items()]
        self._listed = listed
        # Warm the models that are no longer watched, or now in other configurations.
        prefixes = tuple(root.tree.prefix for root in self._roots)
        for demand in self.state.view.index.demands:
            is_affected = demand.path.startswith(retired) or not demand.path.startswith(prefixes)
            if is_affected and any(one.watched for one in demand.wants.values()):
                self.timers.add(demand.path)

    def _root(self, tree: Tree, asks: list[AskJson]) -> Root:
        return Root(
            state=self.state,
            tracker=self.tracker,
            warmer=self.warmer,
            timers=self.timers,
            watch_list=self.watch_list,
            tree=tree,
            asks=asks,
        )

    def has_scanned(self) -> bool:
        return all(root.scanned.is_set() for root in self._roots)

    def describe(self) -> list[dict[str, Any]]:
        return [
            {
                "path": root.tree.root,
                "recipes": list(map(watchlist.describe, root.asks)),
                **dict(zip(watchlist.GLOBS, root.tree.globs, strict=True)),
                "mode": "polling"
                if root.problem or self.watch_list.settings.current.watch.poll
                else "events",
                "scanned": root.scanned.is_set(),
                "problem": root.problem,
            }
            for root in self.sync()
        ]


def _watchdog() -> Any:
    from ortcache.daemon.watch.events import Watchdog

    return Watchdog
