"""Whether a model's row still describes its file. Lookups and warming both start here.

No row is believed without a stat. The watcher only makes the daemon look sooner.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from ortcache._common.signature import SIZE, Seen
from ortcache.daemon.scheduler import Scheduler
from ortcache.daemon.state import State
from ortcache.daemon.timers import Timers
from ortcache.store.disk import Disk
from ortcache.store.records import Model

# A changed file is read after this much quiet, so that an exporter can finish its data file too.
SETTLE_SECONDS = 0.1


@dataclass(kw_only=True)
class Tracker:
    state: State
    scheduler: Scheduler
    timers: Timers
    disk: Disk
    # The paths that are known to have changed, and have yet to be hashed again.
    unread: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._view = self.state.view

    def current(self, path: str) -> Model | None:
        """The model's row, if the file and its data files still have the signatures in it."""
        model = self._view.models.get(path)
        return model if model and model.trusted and self.are_unchanged(model.files) else None

    def adopt_alias(self, path: str) -> Model | None:
        """Copy the row of the same file under another name, as after a folder was renamed."""
        seen = self.disk.signature(path)
        known = self.state.model_with_signature(seen)
        # A model with data files is left out, since their names lead elsewhere from the new path.
        if not known or known.problem or not known.trusted or known.files != ((known.path, seen),):
            return None
        model = replace(known, path=path, files=((path, seen),))
        self.scheduler.model_read(model, changes=[])
        return model

    def notice_change(self, path: str) -> None:
        """Have the model warmed once its file is quiet. A needless call is harmless."""
        if not self.current(path) and self.exists(path):
            self.unread.add(path)
        self.timers.add(path, SETTLE_SECONDS, postpone=True)

    def exists(self, path: str) -> bool:
        return self.disk.signature(path) is not None

    def size(self, path: str) -> int | None:
        seen = self.disk.signature(path)
        return seen[SIZE] if seen else None

    def are_unchanged(self, files: Iterable[Seen]) -> bool:
        for path, seen in files:  # noqa: SIM110 - a generator would slow every lookup
            if self.disk.signature(path) != seen:
                return False
        return True
