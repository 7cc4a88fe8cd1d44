"""The blocking work that the engine starts. Each method runs in the thread of its task."""

import threading
from dataclasses import dataclass, field

import msgspec

from ortcache import host
from ortcache.compiler.builder import Builder
from ortcache.compiler.targets import Targets
from ortcache.signature import signature
from ortcache.store.records import Model
from ortcache.workers.process import WorkerError
from ortcache.workers.tasks import Task

READ_TRIES = 3
# A read that takes longer is of a huge file or a hung mount, and others need not queue behind it.
SLOW_READ_SECONDS = 1.0
READERS = max(3, min(host.usable_cores(), 8))

# A model's row, what has changed in it, and how many bytes were read.
Reading = tuple[Model, list[str], int]


@dataclass
class Work(Builder):
    targets: Targets
    _places: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(READERS))

    def read(self, task: Task, path: str) -> Reading:
        has_place = self._places.acquire(timeout=SLOW_READ_SECONDS)
        try:
            return self._read(task, path)
        finally:
            if has_place:
                self._places.release()

    def _read(self, task: Task, path: str) -> Reading:
        seen, note = signature(path), str(self.disk.paths.outline(path))
        for _ in range(READ_TRIES):
            try:
                reply = task.workers.on_files(
                    "read", path=path, note=note, background=not task.urgent
                )
            except WorkerError as error:
                problem = f"it could not be read: {error}"
                if error.kind not in ("crashed", "killed"):
                    break
            else:
                return msgspec.convert(reply["model"], Model), reply["changes"], reply["bytes_read"]
        # The file is not to blame, so it is pending, and read again.
        return Model(path, ((path, seen),), False, traits=("unfinished",), problem=problem), [], 0
