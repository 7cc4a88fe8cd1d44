"""One daemon for each ``ORTCACHE_DIR``: taking the lock, wiring the parts, idling, stopping."""

import contextlib
import gc
import logging
import logging.handlers
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable

from ortcache import host, protocol
from ortcache.daemon.builder import Builder
from ortcache.daemon.catalog import Catalog
from ortcache.daemon.collector import Collector
from ortcache.daemon.deaths import Deaths
from ortcache.daemon.demands import Demands
from ortcache.daemon.lock import DaemonLock
from ortcache.daemon.lookups import Lookups
from ortcache.daemon.methods import Methods
from ortcache.daemon.planner import Planner
from ortcache.daemon.resources import Resources
from ortcache.daemon.scheduler import Scheduler
from ortcache.daemon.server import MAX_CONNECTIONS, Server
from ortcache.daemon.sharing import Sharing
from ortcache.daemon.shelf import Shelf
from ortcache.daemon.warmer import Warmer
from ortcache.daemon.watcher import Watcher
from ortcache.daemon.watchlist import WatchList
from ortcache.store import artifacts
from ortcache.store.layout import Layout

log = logging.getLogger(__name__)

TICK_SECONDS = 1.0
# However much changes, the index is written no more often than this.
MIN_TICK_SECONDS = 0.1
BURST_SECONDS = 0.01
STOP_SECONDS = 3.0
# Python's default lets a busy thread hold up a lookup for 5 ms at each of its system calls.
SWITCH_SECONDS = 0.0002
LOG_BYTES = 2_000_000
LOGS_KEPT = 2


def serve(layout: Layout, lock: DaemonLock, ready: Callable[[], None], to_terminal: bool) -> None:
    _prepare_process()
    _start_log(layout, to_terminal)
    resources = Resources(layout)
    artifacts.delete(list(layout.staging.iterdir()))
    resources.index.open()

    demands = Demands(resources)
    shelf = Shelf(resources, demands)
    shelf.reconcile()
    collector = Collector(resources, shelf, demands)
    sharing = Sharing(resources)
    scheduler = Scheduler(resources, Builder(resources, shelf, collector, sharing).run)
    catalog = Catalog(resources, on_change=scheduler.supersede)
    catalog.sweep()
    planner = Planner(resources)
    warmer = Warmer(resources, catalog, planner, demands, shelf, scheduler, WatchList(layout))
    scheduler.after = warmer.notice_all
    deaths = Deaths(resources, demands)
    watcher = Watcher(warmer, catalog)
    lookups = Lookups(
        resources, catalog, planner, demands, shelf, collector, scheduler, warmer, deaths
    )
    server = Server(layout.socket, Methods(lookups, watcher, sharing).table())

    _stop_on_signals(resources)
    gc.freeze()
    server.listen()
    for work in (warmer.run, watcher.run):
        threading.Thread(target=work, daemon=True).start()
    log.info("ortcache %s started as process %d", protocol.VERSION, os.getpid())
    ready()

    upkeep = (
        resources.reload_settings,
        resources.index.flush,
        resources.pool.reap,
        warmer.tick,
        collector.tick,
        deaths.tick,
    )
    cpu_seconds, was_working = 0.0, False
    while not resources.stopping.wait(MIN_TICK_SECONDS if resources.attention.is_set() else 0):
        resources.attention.clear()
        if not lock.is_ours():
            break
        for step in upkeep if server.is_reachable() else (server.listen,):
            try:
                step()
            except Exception:
                log.exception("in upkeep")
        # Once after each burst of work; an idle tick is far below this.
        worked = time.process_time() - cpu_seconds > BURST_SECONDS
        cpu_seconds = time.process_time()
        if was_working and not worked:
            host.release_memory()
        was_working = worked
        resources.attention.wait(TICK_SECONDS)

    resources.stop()
    server.close()
    scheduler.stop(STOP_SECONDS)
    resources.pool.reap(0)
    # If the folder was deleted, it may be another daemon's by now.
    if lock.is_ours():
        resources.index.flush()
        artifacts.delete(list(layout.staging.glob("*")))
        log.info("stopped")
    time.sleep(0.02)  # lets the last answers out


def _stop_on_signals(resources: Resources) -> None:
    """Through a pipe and a thread, since a handler that takes a lock can deadlock."""
    heard, told = os.pipe()
    os.set_blocking(told, False)
    signal.set_wakeup_fd(told)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)

    def wait() -> None:
        os.read(heard, 1)
        resources.stop()

    threading.Thread(target=wait, daemon=True).start()


def _prepare_process() -> None:
    """Undo what the app that started us may have set up for itself."""
    os.chdir("/")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    sys.setswitchinterval(SWITCH_SECONDS)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = (
            2 * MAX_CONNECTIONS
            if hard == resource.RLIM_INFINITY
            else min(2 * MAX_CONNECTIONS, hard)
        )
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


class _PlainText(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return protocol.printable(super().formatMessage(record))

    def formatException(self, ei: object) -> str:
        lines = super().formatException(ei).splitlines()  # type: ignore[arg-type]
        return "\n".join("  " + protocol.printable(line) for line in lines)


def _start_log(layout: Layout, to_terminal: bool) -> None:
    logging.raiseExceptions = False  # a full disk must not fill standard error instead
    handlers: list[logging.Handler] = [
        logging.handlers.RotatingFileHandler(
            layout.log, maxBytes=LOG_BYTES, backupCount=LOGS_KEPT, encoding="utf-8", delay=True
        )
    ]
    if to_terminal:
        handlers.append(logging.StreamHandler())
    for handler in handlers:
        handler.setFormatter(_PlainText("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=handlers)
    logging.getLogger("ortcache").setLevel(logging.INFO)
