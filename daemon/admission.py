"""Whether a build can have the memory, the device and the disk space that it needs."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ortcache.compiler import footprint
from ortcache.config.reading import LiveSettings
from ortcache.config.units import format_size
from ortcache.daemon import ranking
from ortcache.daemon.builds import Build, BuildQueue, Priority
from ortcache.daemon.collector import Collector
from ortcache.store.disk import Disk
from ortcache.workers.process import WorkerError

# The time that an app may take, after a lookup, to show with a hold that it uses the device.
DEVICE_GRACE_SECONDS = 2.0


@dataclass(kw_only=True)
class Admission:
    builds: BuildQueue
    collector: Collector
    disk: Disk
    settings: LiveSettings
    clock: Callable[[], float]
    # By path, the time until which an app is assumed to have that model on a device.
    _on_device_until: dict[str, float] = field(default_factory=dict)

    def expect_on_device(self, path: str) -> None:
        now = self.clock()
        recent = {other: until for other, until in self._on_device_until.items() if until > now}
        self._on_device_until = recent | {path: now + DEVICE_GRACE_SECONDS}

    def measure(self) -> Callable[[Build], str | None]:
        """Look at the machine now, and return a function that says why a build must wait.

        That function does no I/O, so it can be called under the state's lock.
        """
        free_memory, spare_disk, now = self.disk.free_memory(), self.collector.spare(), self.clock()
        queued = (build for build in list(self.builds.by_key.values()) if build.started is None)
        paths = {path for build in queued if build.plan.competes for path in list(build.sources)}
        unused = {path for path in paths if not self.disk.is_in_use(path)}

        def is_on_device(path: str) -> bool:
            return path not in unused or self._on_device_until.get(path, now) > now

        def obstacle(build: Build) -> str | None:
            running = self.builds.working
            # An app that waits for the build is not yet using the device's memory.
            if build.plan.competes and not build.waiters:
                if any(map(is_on_device, build.sources)):
                    return "it waits until no app has the model on the device, or one waits for it"
                if any(other.plan.competes for other in running):
                    return "it waits for the device, which another build uses"
            sizes = [one.size for one in (build, *running)]
            needed = sum(map(footprint.peak_memory, sizes))
            if (
                build.priority != Priority.WAITED
                and free_memory is not None
                and free_memory < needed
            ):
                own = format_size(footprint.peak_memory(build.size))
                return f"it waits until {own} of memory are free, or somebody waits for it"
            # Twice, because each build subtracts the others' whole peak from what is still free.
            if running and spare_disk < 2 * sum(map(footprint.peak_disk, sizes)):
                return "it waits for the disk space that another build uses"
            return None

        return obstacle

    def disk_budget(self, build: Build) -> int:
        """How many more bytes the build may write."""
        others = (other.size for other in list(self.builds.running) if other is not build)
        return self.collector.spare() - sum(map(footprint.peak_disk, others))

    def make_room(self, build: Build) -> None:
        """Evict what is needed for the build. If it cannot fit anyway, evict nothing and raise."""
        cap, needed = self.settings.current.store.max_size, footprint.least_disk(build.size)
        # Only a compiler or the quantizer makes an artifact much smaller than its model.
        if build.size > cap and not build.plan.is_slow:
            size = format_size(build.size)
            text = f"its artifact of about {size} exceeds store.max_size ({format_size(cap)})"
            raise WorkerError(text, "oversize")
        if self.collector.spare() < needed:
            rank = self.collector.rank_of_unstored((build.key,), build.size)

            def may_take(victim: ranking.Rank) -> bool:
                if build.is_explicit:
                    return True
                if build.is_requested:
                    return ranking.may_displace(rank, victim)
                return victim.tier < ranking.Tier.ACTIVE

            self.collector.collect(extra_free=needed, may_take=may_take)
        if self.collector.spare() < needed:
            free, floor = format_size(self.disk.free()), format_size(self.collector.floor())
            raise WorkerError(
                f"the disk has {free} free, and the build needs "
                f"{format_size(needed)} on top of store.min_free ({floor})",
                "disk",
            )
