"""One daemon for each ``ORTCACHE_DIR``: wiring the parts, the threads that drive them, stopping.

The main thread writes the index and runs gc. It never looks at a user's file and needs no new
thread, so neither a hung mount nor a shortage of threads keeps it from those, or from a clean stop.
"""

import gc
import logging
import logging.handlers
import os
import sys
import threading
import time
from collections.abc import Callable
from functools import partial

from ortcache import host
from ortcache._common import VERSION, paths, protocol
from ortcache.compiler.builder import Builder
from ortcache.compiler.sharing import Sharing
from ortcache.compiler.targets import Targets
from ortcache.config.reading import LiveSettings
from ortcache.daemon.core import Core, Outside
from ortcache.daemon.lock import DaemonLock
from ortcache.daemon.methods import Methods
from ortcache.daemon.reading import ModelReader
from ortcache.daemon.record_files import RecordFiles
from ortcache.daemon.server import Server
from ortcache.daemon.timers import Timers
from ortcache.daemon.warming import Warmer
from ortcache.daemon.watch.watcher import Watcher
from ortcache.daemon.watch.watchlist import WatchList
from ortcache.store import deferred_deletes
from ortcache.store.disk import Disk
from ortcache.store.index import Index
from ortcache.store.loans import LoanFolders
from ortcache.store.markers import CrashMarkers
from ortcache.store.paths import StorePaths
from ortcache.workers.tasks import Runner

log = logging.getLogger(__name__)

TICK_SECONDS = 1.0
# However much changes, the index is written no more often than this.
MIN_TICK_SECONDS = 0.1
BURST_SECONDS = 0.01
STOP_SECONDS = 3.0
# Polling what apps asked for takes at most this share of a core, however much that is.
POLL_SHARE = 0.0003
# After a start, polling waits up to this long for the first scans of the watched folders.
FIRST_SCAN_SECONDS = 5.0
# A thread that warms is joined by another once it has hung on a file for this long.
HUNG_SECONDS = 2.0
MAX_HUNG = 16
# The limits on how long a thread that warms sleeps until the next path is due.
MIN_WAIT_SECONDS, MAX_WAIT_SECONDS = 0.01, 3600.0
# Python's default lets a busy thread hold up a lookup for 5 ms at each of its system calls.
SWITCH_SECONDS = 0.0002
LOG_BYTES = 2_000_000
LOGS_KEPT = 2


def serve(
    store: StorePaths, lock: DaemonLock, ready: Callable[[], None], to_terminal: bool
) -> None:
    sys.setswitchinterval(SWITCH_SECONDS)
    _start_log(store, to_terminal)
    daemon = _Daemon(store)
    daemon.start()
    log.info("ortcache %s started as process %d", VERSION, os.getpid())
    ready()
    daemon.run_upkeep(lock)
    daemon.shut_down(lock)


class _Daemon:
    def __init__(self, store: StorePaths) -> None:
        settings, index, disk = LiveSettings(paths.config_file()), Index(store.index), Disk(store)
        deferred_deletes.discard(store.staging.iterdir())
        index.open()
        watch_list, sharing = WatchList(store, settings), Sharing(settings)
        self._store, self._stopping = store, threading.Event()
        self._outside = outside = Outside(
            clock=time.monotonic,
            now=time.time,
            settings=settings,
            watched_configurations=watch_list.asks_for,
            open_process=host.Process,
            index=index,
            disk=disk,
            loan_folders=LoanFolders(store),
            record_files=RecordFiles(disk),
            crash_markers=CrashMarkers(store),
            runner=Runner(),
            targets=Targets(settings, index.probes.get),
            reader=ModelReader(store),
            builder=Builder(disk, settings, sharing),
        )
        self._core = core = Core(outside)
        for text in watch_list.repair():
            core.state.store_repaired(text)
        core.maintenance.start()
        self._watcher = Watcher(
            state=core.state,
            tracker=core.tracker,
            warmer=core.warmer,
            timers=core.timers,
            watch_list=watch_list,
        )
        self._methods = Methods(
            core, outside, sharing=sharing, watcher=self._watcher, stopping=self._stopping
        )
        self._server = Server(store.socket, self._methods.table)
        self._next_poll, self._first_scans_end = 0.0, time.monotonic() + FIRST_SCAN_SECONDS

    def start(self) -> None:
        """Start the threads, and listen on the socket."""
        wait_for_signal = host.stop_signals()

        def stop_on_signal() -> None:
            wait_for_signal()
            self._stop()

        # This is Python's collector, which ``__main__`` has disabled for a faster start. The
        # objects created so far live until the exit.
        gc.freeze()
        gc.enable()
        _repeat(stop_on_signal)
        _repeat(lambda: self._core.scheduler.finish(self._outside.runner.finished.get()))
        _repeat(self._poll_own_files)
        _repeat(self._poll_users_files)
        _repeat(lambda: log.info("%s", self._core.state.news.get()))
        host.link_socket(str(self._store.root))
        self._server.listen()
        _guarded(partial(self._store.start_log.unlink, missing_ok=True))

    def run_upkeep(self, lock: DaemonLock) -> None:
        """Run in the main thread, until the daemon is to stop or has lost its cache folder."""
        core, outside, changed = self._core, self._outside, self._core.state.changed
        steps = (
            self._watcher.sync,
            _Warming(core.warmer, core.timers).tick,
            outside.runner.pool.reap,
            core.crashes.tick,
            core.copies.tick,  # before gc, which would otherwise make room for a needless copy
            core.collector.tick,
            outside.disk.retry_deletes,
            core.scheduler.dispatch,  # for the builds that wait for memory or a device
            core.maintenance.tick,
            core.records.tick,
            outside.index.flush,
        )
        cpu_seconds, was_working = 0.0, False
        while not self._stopping.wait(MIN_TICK_SECONDS if changed.is_set() else 0):
            if not lock.is_ours():
                return
            changed.clear()
            # A socket that was just deleted may mean that the whole cache folder is being deleted,
            # so that tick writes nothing else.
            has_new_socket = not self._server.is_reachable() and _guarded(self._server.listen)
            if not has_new_socket:
                for step in steps:
                    _guarded(step)
            # Freed memory goes back to the system at the first idle tick after some work.
            worked = time.process_time() - cpu_seconds > BURST_SECONDS
            cpu_seconds = time.process_time()
            if was_working and not worked:
                host.release_memory()
            was_working = worked
            changed.wait(TICK_SECONDS)

    def shut_down(self, lock: DaemonLock) -> None:
        self._stopping.set()
        self._server.close()
        deadline = time.monotonic() + STOP_SECONDS
        for build in self._core.scheduler.stop():
            build.done.wait(max(0, deadline - time.monotonic()))
        self._outside.runner.pool.reap(0)
        # If the folder was deleted, it may be another daemon's by now.
        if lock.is_ours():
            _guarded(self._core.maintenance.read_index_if_unread)
            _guarded(self._core.records.flush)
            _guarded(self._outside.index.flush)
            deferred_deletes.discard(self._store.staging.glob("*"))
            log.info("stopped")
        time.sleep(0.02)  # lets the last answers out

    def _stop(self) -> None:
        self._stopping.set()
        self._core.state.changed.set()

    def _poll_own_files(self) -> None:
        time.sleep(TICK_SECONDS)
        self._outside.settings.reload()
        self._core.lending.review()
        # If our environment was deleted, as tox does, no worker can start. The next app starts
        # another daemon.
        if not (os.path.exists(sys.executable) and os.path.exists(__file__)):
            log.warning("stopping, since this installation of ortcache is gone")
            self._stop()

    def _poll_users_files(self) -> None:
        """This has its own thread, since a stat of a model may hang."""
        if os.path.exists(self._store.journal):
            _guarded(self._methods.replay_journal)
        time.sleep(TICK_SECONDS)
        is_scanning = time.monotonic() < self._first_scans_end and not self._watcher.has_scanned()
        if time.monotonic() >= self._next_poll and not is_scanning:
            before, started = time.thread_time(), time.perf_counter()
            self._core.warmer.poll()
            # Some systems count a thread's time in whole ticks.
            cost = min(time.thread_time() - before, time.perf_counter() - started)
            self._next_poll = time.monotonic() + cost / POLL_SHARE


class _Warming:
    def __init__(self, warmer: Warmer, timers: Timers) -> None:
        self._warmer, self._timers = warmer, timers
        self._threads = 0
        # By thread: the path that it looks at, and since when.
        self._busy: dict[int, tuple[str, float]] = {}

    def tick(self) -> None:
        hung = sum(
            since < time.monotonic() - HUNG_SECONDS for _, since in list(self._busy.values())
        )
        are_all_hung = hung == self._threads  # also true before the first thread starts
        if are_all_hung and self._threads < MAX_HUNG:
            _repeat(self._step)
            self._threads += 1

    def _step(self) -> None:
        timers = self._timers
        timers.woken.clear()
        if not (path := self._warmer.next_due()):
            timeout = None
            if (due := timers.next_time()) is not None:
                timeout = min(max(MIN_WAIT_SECONDS, due - time.monotonic()), MAX_WAIT_SECONDS)
            timers.woken.wait(timeout)
        elif any(path == other for other, _ in list(self._busy.values())):
            timers.add(path, HUNG_SECONDS)
        else:
            self._busy[threading.get_ident()] = (path, time.monotonic())
            try:
                self._warmer.warm(path)
            finally:
                del self._busy[threading.get_ident()]


def _repeat(step: Callable[[], object]) -> None:
    def loop() -> None:
        while True:
            if not _guarded(step):
                time.sleep(MIN_TICK_SECONDS)

    threading.Thread(target=loop, daemon=True).start()


def _guarded(step: Callable[[], object]) -> bool:
    try:
        step()
    except Exception as error:
        expected = (OSError, MemoryError, protocol.OrtcacheError)
        is_shortage = isinstance(error, expected) or "new thread" in str(error)
        log.error("in upkeep: %r", error, exc_info=not is_shortage)
        return False
    return True


class _PlainText(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return protocol.printable(super().formatMessage(record))

    def formatException(self, ei: object) -> str:
        lines = super().formatException(ei).splitlines()  # type: ignore[arg-type]
        return "\n".join("  " + protocol.printable(line) for line in lines)


def _start_log(store: StorePaths, to_terminal: bool) -> None:
    logging.raiseExceptions = False  # a full disk must not fill standard error instead
    handlers: list[logging.Handler] = [
        logging.handlers.RotatingFileHandler(
            store.log, maxBytes=LOG_BYTES, backupCount=LOGS_KEPT, encoding="utf-8", delay=True
        )
    ]
    if to_terminal:
        handlers.append(logging.StreamHandler())
    for handler in handlers:
        handler.setFormatter(_PlainText("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=handlers)
    logging.getLogger("ortcache").setLevel(logging.INFO)
