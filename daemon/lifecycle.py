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
from ortcache.store import litter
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
# After a start, polling leaves the interpreter to the first scans for up to this long.
FIRST_SCAN_SECONDS = 5.0
# A thread that warms is joined by another once it has hung on a file for this long.
HUNG_SECONDS = 2.0
MAX_HUNG = 16
# Python's default lets a busy thread hold up a lookup for 5 ms at each of its system calls.
SWITCH_SECONDS = 0.0002
LOG_BYTES = 2_000_000
LOGS_KEPT = 2


def serve(
    store: StorePaths, lock: DaemonLock, ready: Callable[[], None], to_terminal: bool
) -> None:
    sys.setswitchinterval(SWITCH_SECONDS)
    _start_log(store, to_terminal)
    settings, index, disk = LiveSettings(paths.config_file()), Index(store.index), Disk(store)
    litter.discard(store.staging.iterdir())
    index.open()
    folders, runner, sharing = WatchList(store, settings), Runner(), Sharing(settings)
    outside = Outside(
        clock=time.monotonic,
        now=time.time,
        settings=settings,
        watched_configurations=folders.asks_for,
        open_process=host.Process,
        index=index,
        disk=disk,
        loan_folders=LoanFolders(store),
        record_files=RecordFiles(disk),
        crash_markers=CrashMarkers(store),
        runner=runner,
        targets=Targets(settings, index.probes.get),
        reader=ModelReader(store),
        builder=Builder(disk, settings, sharing),
    )
    core, stopping = Core(outside), threading.Event()
    state, scheduler, warming = core.state, core.scheduler, _Warming(core.warmer, core.timers)
    for text in folders.repair():
        state.store_repaired(text)
    core.maintenance.start()
    watcher = Watcher(
        state=state, tracker=core.tracker, warmer=core.warmer, timers=core.timers, folders=folders
    )
    methods = Methods(core, outside, sharing=sharing, watcher=watcher, stopping=stopping)
    server = Server(store.socket, methods.table)

    def stop() -> None:
        stopping.set()
        state.changed.set()

    poll_at, scans_end = 0.0, time.monotonic() + FIRST_SCAN_SECONDS

    def look_around() -> None:
        nonlocal poll_at
        if os.path.exists(store.journal):
            methods.replay_journal()
        time.sleep(TICK_SECONDS)
        settings.reload()
        core.lending.review()
        # As under tox. Its workers could not start, and the next app starts another daemon.
        if not (os.path.exists(sys.executable) and os.path.exists(__file__)):
            log.warning("stopping, since this installation of ortcache is gone")
            stop()
        is_scanning = time.monotonic() < scans_end and not watcher.has_scanned()
        if time.monotonic() >= poll_at and not is_scanning:
            before, started = time.thread_time(), time.perf_counter()
            core.warmer.poll()
            # Some systems count a thread's time in whole ticks.
            cost = min(time.thread_time() - before, time.perf_counter() - started)
            poll_at = time.monotonic() + cost / POLL_SHARE

    def heed_signals() -> None:
        wait_for_signal()
        stop()

    wait_for_signal = host.stop_signals()
    gc.freeze()
    gc.enable()
    for loop in (
        heed_signals,
        lambda: scheduler.finish(runner.finished.get()),
        look_around,
    ):
        _repeat(loop)
    _repeat(lambda: log.info("%s", state.news.get()))
    host.link_socket(str(store.root))
    server.listen()
    upkeep = (
        watcher.sync,
        warming.tick,
        runner.pool.reap,
        core.crashes.tick,
        core.copies.tick,  # before gc, which would otherwise make room for a needless copy
        core.collector.tick,
        disk.retry_deletes,
        scheduler.tick,
        core.maintenance.tick,
        core.records.tick,
        index.flush,
    )
    _guarded(partial(store.start_log.unlink, missing_ok=True))
    log.info("ortcache %s started as process %d", VERSION, os.getpid())
    ready()

    cpu_seconds, was_working = 0.0, False
    while not stopping.wait(MIN_TICK_SECONDS if state.changed.is_set() else 0) and lock.is_ours():
        state.changed.clear()
        for step in upkeep if server.is_reachable() else (server.listen,):
            _guarded(step)
        # Once after each burst of work; an idle tick is far below this.
        worked = time.process_time() - cpu_seconds > BURST_SECONDS
        cpu_seconds = time.process_time()
        if was_working and not worked:
            host.release_memory()
        was_working = worked
        state.changed.wait(TICK_SECONDS)

    stopping.set()
    server.close()
    deadline = time.monotonic() + STOP_SECONDS
    for build in scheduler.stop():
        build.done.wait(max(0, deadline - time.monotonic()))
    runner.pool.reap(0)
    # If the folder was deleted, it may be another daemon's by now.
    if lock.is_ours():
        _guarded(core.maintenance.read_index_if_unread)
        _guarded(core.records.flush)
        _guarded(index.flush)
        litter.discard(store.staging.glob("*"))
        log.info("stopped")
    time.sleep(0.02)  # lets the last answers out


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
        if hung == self._threads < MAX_HUNG:
            _repeat(self._step)
            self._threads += 1

    def _step(self) -> None:
        timers = self._timers
        timers.woken.clear()
        if not (path := self._warmer.next_due()):
            due = timers.next_time()
            timers.woken.wait(due and min(max(0.01, due - time.monotonic()), 3600))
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
