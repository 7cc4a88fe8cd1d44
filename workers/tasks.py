"""Background tasks of the daemon, such as a build or the reading of a model.

The daemon's engine must never block. So each task runs in a thread of its own, which drives worker
processes, and is handed back through a queue when it has finished.
"""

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
    """The state that a piece of background work shares with whoever started it."""

    # Whether a caller is waiting for the result. Other tasks run at a low priority.
    urgent: bool = False
    # The current step, as status output shows it.
    doing: str = "queued"
    # Events for the model's history, each with its kind and its text.
    notes: list[tuple[str, str]] = field(default_factory=list)
    # What the task has found out about a toolchain. This is stored even if the task then fails.
    learned: list[Document] = field(default_factory=list)
    result: Any = None
    error: OrtcacheError | None = None
    started: float | None = None
    # Set by whoever started the task, once its outcome has been applied.
    done: threading.Event = field(default_factory=threading.Event)
    # Returns how many more bytes the task may write to the disk.
    room: Callable[[], int] = lambda: 1 << 62
    # For a build: whether it may wait for another machine's. While it does, it steps aside for
    # other builds, and afterwards tries to resume until that returns True.
    may_wait: Callable[[], bool] = lambda: True
    step_aside: Callable[[], None] = lambda: None
    resume: Callable[[], bool] = lambda: True
    workers: WorkerGroup = field(init=False)

    def announce(self, doing: str) -> None:
        self.doing = doing


class Runner:
    """Runs each task in a new thread.

    Unlike an executor's threads, these end with their work and never delay the daemon's exit.
    """

    def __init__(self) -> None:
        self.pool = Pool()
        self.finished: queue.SimpleQueue[Task] = queue.SimpleQueue()

    def start(self, task: Task, work: Callable[[], Any]) -> None:
        """Start the work. The task appears in ``finished`` exactly once, whatever happens."""
        task.workers = WorkerGroup(self.pool, task.urgent)
        try:
            threading.Thread(target=self._run, args=(task, work), daemon=True).start()
        except RuntimeError as error:
            task.error = WorkerError(f"the daemon {error}", "memory")
            self.finished.put(task)

    def hurry(self, task: Task) -> None:
        """Raise the task's priority, because a caller is now waiting for it."""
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
