"""Hashing a model in a file worker. It blocks, so it runs in the thread of a task."""

import threading
from typing import NamedTuple

import msgspec

from ortcache import host
from ortcache._common.signature import signature
from ortcache.store.paths import StorePaths
from ortcache.store.records import Model
from ortcache.workers.process import WorkerError
from ortcache.workers.tasks import Task

# For a worker that crashes or is killed.
READ_ATTEMPTS = 3
# A read that takes longer is of a huge file or a hung mount, and others do not queue behind it.
SLOW_READ_SECONDS = 1.0
CONCURRENT_READS = max(3, min(host.usable_cores(), 8))


class Reading(NamedTuple):
    model: Model
    # What differs from the content that this path had before, for `explain`.
    changes: list[str]
    bytes_read: int


class ModelReader:
    def __init__(self, store: StorePaths) -> None:
        self._store = store
        self._slots = threading.Semaphore(CONCURRENT_READS)

    def read(self, task: Task, path: str) -> Reading:
        has_slot = self._slots.acquire(timeout=SLOW_READ_SECONDS)
        try:
            return self._read(task, path)
        finally:
            if has_slot:
                self._slots.release()

    def _read(self, task: Task, path: str) -> Reading:
        seen, outline = signature(path), str(self._store.outline(path))
        for _ in range(READ_ATTEMPTS):
            try:
                reply = task.workers.run_file_job(
                    "read", path=path, note=outline, background=not task.urgent
                )
            except WorkerError as error:
                problem = f"it could not be read: {error}"
                if error.kind not in ("crashed", "killed"):
                    break
            else:
                model = msgspec.convert(reply["model"], Model)
                return Reading(model, reply["changes"], reply["bytes_read"])
        # The fault is not the file's, so it stays pending and is read again.
        return Reading(Model.unread(path, files=((path, seen),), problem=problem), [], 0)
