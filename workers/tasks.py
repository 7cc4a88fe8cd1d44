"""Work that runs in a thread of its own, while whoever started it goes on."""

import logging
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ortcache._common.protocol import OrtcacheError
from ortcache.store.records import Document
from ortcache.workers.process import Pool, WorkerError, WorkerGroup, failure_of

log = logging.getLogger(__name__)


@dataclass(eq=False, kw_only=True)
class Task:
    # Whether somebody waits for it.
    urgent: bool = False
    doing: str = "queued"
    # For the model's history: each a kind and a text.
    notes: list[tuple[str, str]] = field(default_factory=list)
    # What it has found out about a toolchain, also if it then failed.
    learned: list[Document] = field(default_factory=list)
    result: Any = None
    error: OrtcacheError | None = None
    started: float | None = None
    # Set by whoever started it, once its outcome has had its effect.
    done: threading.Event = field(default_factory=threading.Event)
    # How many more bytes it may write to the disk.
    room: Callable[[], int] = lambda: 1 << 62
    workers: WorkerGroup = field(init=False)

    def announce(self, doing: str) -> None:
        self.doing = doing


class Runner:
    """Unlike an executor's, its threads end with their work and never delay the daemon's exit."""

    def __init__(self) -> None:
        self.pool = Pool()
        self.finished: queue.SimpleQueue[Task] = queue.SimpleQueue()

    def start(self, task: Task, work: Callable[[], Any]) -> None:
        """The task comes out of ``finished`` once, whatever happens."""
        task.workers = WorkerGroup(self.pool, task.urgent)
        try:
            threading.Thread(target=self._run, args=(task, work), daemon=True).start()
        except RuntimeError as error:
            task.error = WorkerError(f"the daemon {error}", "memory")
            self.finished.put(task)

    def hurry(self, task: Task) -> None:
        task.workers.hurry()

    def cancel(self, task: Task) -> None:
        task.workers.cancel()

    def _run(self, task: Task, work: Callable[[], Any]) -> None:
        try:
            task.result = work()
        except OrtcacheError as error:
            task.error = error
        except Exception as error:
            task.error = failure = failure_of(error)
            if failure.kind == "internal" and not isinstance(error, OSError):
                log.exception("while %s", task.doing)
        finally:
            task.notes += [("mended", text) for text in task.workers.replaced]
            self.finished.put(task)
