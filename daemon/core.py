"""Creates the parts of the daemon that need no socket or thread, and gives each what it uses.

Everything that they know of the outside comes in through ``Outside``. The daemon passes the real
disk, workers and clocks, and the tests pass fakes, so both run the same wiring.
"""

from collections.abc import Callable
from dataclasses import dataclass

from ortcache import host
from ortcache.compiler.builder import Builder
from ortcache.compiler.targets import AskJson, Targets
from ortcache.config.reading import LiveSettings
from ortcache.daemon.admission import Admission
from ortcache.daemon.builds import BuildQueue
from ortcache.daemon.collector import Collector
from ortcache.daemon.copies import Copies
from ortcache.daemon.crashes import CrashMonitor
from ortcache.daemon.engine import Engine
from ortcache.daemon.lending import Lending
from ortcache.daemon.maintenance import Maintenance
from ortcache.daemon.reading import ModelReader
from ortcache.daemon.ready_records import ReadyRecords
from ortcache.daemon.record_files import RecordFiles
from ortcache.daemon.scheduler import Scheduler
from ortcache.daemon.state import State
from ortcache.daemon.timers import Timers
from ortcache.daemon.tracker import Tracker
from ortcache.daemon.warming import Warmer
from ortcache.store.disk import Disk
from ortcache.store.index import Index
from ortcache.store.loans import LoanFolders
from ortcache.store.markers import CrashMarkers
from ortcache.workers.tasks import Runner


@dataclass(frozen=True, kw_only=True)
class Outside:
    # Monotonic time for waits, and the time of day for what is stored.
    clock: Callable[[], float]
    now: Callable[[], float]
    settings: LiveSettings
    watched_configurations: Callable[[str], list[AskJson]]
    open_process: Callable[[int], host.Process]
    index: Index
    disk: Disk
    loan_folders: LoanFolders
    record_files: RecordFiles
    crash_markers: CrashMarkers
    runner: Runner
    targets: Targets
    reader: ModelReader
    builder: Builder


class Core:
    def __init__(self, outside: Outside) -> None:
        clock, settings, disk = outside.clock, outside.settings, outside.disk
        self.state = state = State(outside.index, outside.now, settings.limits)
        self.timers = timers = Timers(clock)
        self.collector = collector = Collector(
            state=state, disk=disk, settings=settings, clock=clock
        )
        builds = BuildQueue()
        admission = Admission(
            builds=builds, collector=collector, disk=disk, settings=settings, clock=clock
        )
        self.scheduler = scheduler = Scheduler(
            state=state,
            builds=builds,
            admission=admission,
            collector=collector,
            timers=timers,
            runner=outside.runner,
            builder=outside.builder,
            reader=outside.reader,
            targets=outside.targets,
            settings=settings,
            clock=clock,
        )
        self.tracker = tracker = Tracker(state=state, scheduler=scheduler, timers=timers, disk=disk)
        self.engine = Engine(
            state=state,
            scheduler=scheduler,
            tracker=tracker,
            admission=admission,
            collector=collector,
            timers=timers,
            targets=outside.targets,
            disk=disk,
            settings=settings,
            clock=clock,
            watched_configurations=outside.watched_configurations,
        )
        self.records = ReadyRecords(
            state=state, timers=timers, files=outside.record_files, settings=settings, clock=clock
        )
        self.warmer = Warmer(
            state=state,
            scheduler=scheduler,
            tracker=tracker,
            records=self.records,
            timers=timers,
            targets=outside.targets,
            disk=disk,
            settings=settings,
            clock=clock,
            watched_configurations=outside.watched_configurations,
        )
        self.lending = Lending(
            state=state,
            scheduler=scheduler,
            collector=collector,
            disk=disk,
            folders=outside.loan_folders,
            clock=clock,
            open_process=outside.open_process,
        )
        self.copies = Copies(
            state=state,
            builds=builds,
            tracker=tracker,
            collector=collector,
            timers=timers,
            disk=disk,
            settings=settings,
            clock=clock,
        )
        self.crashes = CrashMonitor(
            state=state,
            timers=timers,
            markers=outside.crash_markers,
            open_process=outside.open_process,
        )
        self.maintenance = Maintenance(
            state=state,
            scheduler=scheduler,
            collector=collector,
            records=self.records,
            timers=timers,
            index=outside.index,
            disk=disk,
        )
