"""The daemon's side of its worker processes: starting, reusing, timing out and killing them.

A job is one line of JSON on the worker's standard input. The worker may send progress lines, and
then answers with one line that holds a result or an error. No worker outlives the daemon.
"""

import contextlib
import errno
import json
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ortcache import host
from ortcache._common import environment
from ortcache._common.protocol import OrtcacheError, one_line
from ortcache.config.units import format_duration

# How long an idle worker is kept. One start then serves a burst of files, and the daemon still
# frees the memory soon.
IDLE_SECONDS = 3.0
# How many idle workers are kept. This is enough for two builds and one reader.
MAX_IDLE = 10
# The timeout of a file job. It only matters if a disk hangs.
FILE_SECONDS = 3600.0
PROBE_SECONDS = 120.0
# An idle worker is replaced if it takes longer than this to answer an empty job.
ANSWER_SECONDS = 1.0
# A silent worker is checked once a second. It is stuck if it is suspended for this many checks.
STOPPED_CHECKS = 4
# A file worker is also stuck if it uses no CPU and does no I/O for this many checks. A session
# worker has no such limit, because a compile may be waiting for its device.
INACTIVE_CHECKS = 120
_OUTPUT_KEPT_BYTES = 4000
_REPLACED = "a worker was stuck, and was replaced"
_SHORTAGES = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS)

# The kinds of failure. ``daemon/failures.py`` says what most of them block, and for how long. Of
# the others, "corrupt" means that the remote cache has wrong content, and "damaged" that a stored
# artifact is unusable.
FailureKind = Literal[
    "refused", "bypassed", "oversize", "unsound", "crashed", "file", "changed", "setup", "provider",
    "memory", "killed", "timeout", "disk", "internal", "corrupt", "untrusted", "damaged",
    "cancelled",
]  # fmt: skip
Progress = Callable[[int, int], None]


class WorkerError(OrtcacheError):
    """A failed job. Its ``kind`` decides whether and when the work is retried."""

    def __init__(self, message: str, kind: FailureKind = "refused") -> None:
        super().__init__(message)
        self.kind = kind

    def within(self, context: str) -> "WorkerError":
        """Return the same failure, with ``context`` in front of its message."""
        return WorkerError(f"{context}: {self}", self.kind)


def failure_of(error: Exception) -> WorkerError:
    """Describe an exception that our own code did not expect, and choose how it is retried."""
    number = getattr(error, "errno", None)
    if isinstance(error, MemoryError) or number in _SHORTAGES or "start new thread" in str(error):
        return WorkerError(f"the machine is short of memory or descriptors: {error!r}", "memory")
    if isinstance(error, OSError) and number in _DISK_ERRORS:
        return WorkerError(f"a file cannot be read or written: {error.strerror}", "disk")
    if isinstance(error, OSError):
        return WorkerError(f"the system refused an operation of ortcache's: {error}", "internal")
    return WorkerError(f"an internal error in ortcache: {error!r}", "internal")


class Worker:
    """One worker process, which runs one job at a time."""

    def __init__(self, command: list[str], env: dict[str, str], urgent: bool) -> None:
        env = {**env, "ORTCACHE_DISABLE": "1", "ORT_DISABLE_TELEMETRY": "1"}
        try:
            self._child = host.start_child(command, env, is_low=not urgent)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            kind: FailureKind = "memory" if getattr(error, "errno", 0) in _SHORTAGES else "setup"
            raise WorkerError(f"{command[0]} cannot be run: {cause}", kind) from error
        self.urgent = urgent
        # The end of what the worker has written to standard error.
        self.output = b""
        self.idle_since = 0.0
        # True while a job has no final reply. If the call ends like that, the worker cannot be
        # reused.
        self.awaits_reply = False
        self.is_stuck = False
        self.max_inactive_checks = math.inf
        self._activity: object = None
        self._inactive_checks = 0

    def hurry(self) -> None:
        """Raise the worker to normal priority, where the system allows that."""
        self._child.set_low(False)

    def call(self, job: object, timeout: float, progress: Progress | None = None) -> Any:
        """Run one job and return its result. Each report to ``progress`` restarts the timeout."""
        unread, deadline = bytearray(), time.monotonic() + timeout
        self.awaits_reply, self._inactive_checks = True, 0
        self._child.send(json.dumps(job).encode() + b"\n", timeout)
        while (left := deadline - time.monotonic()) > 0:
            data, errors = self._child.receive(min(left, 1))
            self.output = (self.output + errors)[-_OUTPUT_KEPT_BYTES:]
            if data is None:
                raise self._crash()
            if not (data or errors):
                self._check_not_stuck()
            unread += data
            while (end := unread.find(b"\n")) >= 0:
                line, unread = unread[:end], unread[end + 1 :]
                # The interpreter's own start-up may have printed something.
                reply = json.loads(line) if line.startswith(_REPLY_PREFIXES) else {}
                self.awaits_reply = not reply.keys() & {"error", "result"}
                if "error" in reply:
                    raise WorkerError(one_line(reply["error"]), reply["kind"])
                if "result" in reply:
                    return reply["result"]
                if "progress" in reply and progress:
                    deadline = time.monotonic() + timeout
                    progress(*reply["progress"])
        raise WorkerError(f"it did not finish within {format_duration(timeout)}", "timeout")

    def _check_not_stuck(self) -> None:
        """Kill the worker and raise WorkerError if it has shown no activity for too long."""
        activity = self._child.activity()
        if activity and activity == self._activity:
            self._inactive_checks += 1
        else:
            self._inactive_checks = 0
        self._activity = activity
        is_stopped, _ = activity or (False, None)
        if self._inactive_checks >= (STOPPED_CHECKS if is_stopped else self.max_inactive_checks):
            self.is_stuck = True
            self.kill()
            raise WorkerError("the worker was stuck", "killed")

    def last_stderr_line(self) -> str:
        """Return the last line that the worker wrote to standard error."""
        lines = self.output.decode(errors="replace").strip().splitlines()
        return one_line(lines[-1]) if lines else ""

    def _crash(self) -> WorkerError:
        code = self._child.exit_code(1) or 0
        message = f"the worker {host.describe_exit(code)}"
        if last_line := self.last_stderr_line():
            message += f": {last_line}"
        return WorkerError(message, "crashed" if host.is_crash(code) else "killed")

    def is_alive(self) -> bool:
        return not self.awaits_reply and self._child.exit_code() is None

    def kill(self) -> None:
        self._child.kill()

    def close(self) -> None:
        self._child.close(ANSWER_SECONDS)


_REPLY_PREFIXES = (b'{"result"', b'{"error"', b'{"progress"')


class Pool:
    """Idle workers, each with a ``purpose`` that says which jobs it may be reused for."""

    def __init__(self) -> None:
        self._idle: list[tuple[Hashable, Worker]] = []
        self._lock = threading.Lock()

    def take(self, purpose: Hashable, urgent: bool) -> Worker | None:
        """Remove and return the most recently used worker with this purpose and priority."""
        with self._lock:
            for entry in reversed(self._idle):
                if (entry[0], entry[1].urgent) == (purpose, urgent) and entry[1].is_alive():
                    self._idle.remove(entry)
                    return entry[1]
        return None

    def give_back(self, purpose: Hashable, worker: Worker) -> None:
        worker.idle_since, worker.output = time.monotonic(), b""
        with self._lock:
            self._idle.append((purpose, worker))
            surplus = self._idle[:-MAX_IDLE]
            del self._idle[:-MAX_IDLE]
        for _, old in surplus:
            old.close()

    def reap(self, idle_seconds: float = IDLE_SECONDS) -> None:
        """Close the workers that have been idle for at least ``idle_seconds``."""
        with self._lock:
            old = [e for e in self._idle if time.monotonic() - e[1].idle_since >= idle_seconds]
            self._idle = [entry for entry in self._idle if entry not in old]
        for _, worker in old:
            worker.close()


@dataclass(frozen=True)
class Interpreter:
    """An app's Python, with its variables and the folders in which it found its packages."""

    python: str
    env: dict[str, str]
    sites: dict[str, str]

    def start(self, urgent: bool) -> Worker:
        """Start a session worker under this interpreter."""
        # numpy's idle BLAS threads would spin beside the build.
        own = {"ORTCACHE_SITES": json.dumps(self.sites), "OPENBLAS_NUM_THREADS": "1"}
        if "library" in self.sites:  # a native app's worker uses the daemon's interpreter
            own |= {name: value for name, value in os.environ.items() if name.startswith("PYTHON")}
        command = [self.python, str(Path(__file__).with_name("session.py"))]
        return Worker(command, with_variables(self.env) | own, urgent)


def with_variables(app_variables: dict[str, str]) -> dict[str, str]:
    """Return the daemon's environment, with an app's variables in place of its own."""
    return {
        k: v for k, v in os.environ.items() if not k.startswith(environment.PREFIXES)
    } | app_variables


def file_worker(env: dict[str, str], urgent: bool) -> Worker:
    """Start a worker that runs ``files.py``."""
    worker = Worker([sys.executable, "-P", "-m", "ortcache.workers.files"], env, urgent)
    worker.max_inactive_checks = INACTIVE_CHECKS
    return worker


class WorkerGroup:
    """Runs the jobs of one task, one at a time. Another thread may hurry or cancel it."""

    def __init__(self, pool: Pool, urgent: bool) -> None:
        self.urgent = urgent
        self.cancelled = False
        # One message for the model's history for each worker that was stuck.
        self.replaced: list[str] = []
        self._pool = pool
        self._current: Worker | None = None
        self._parallel: list[WorkerGroup] = []
        self._lock = threading.Lock()

    def run_file_job(self, name: str, /, **arguments: object) -> Any:
        """Run the task ``name`` of ``files.py`` in a pooled file worker, and return its result."""
        worker = self._take_responsive("files") or file_worker(dict(os.environ), self.urgent)
        try:
            result = self.run(worker, {"task": name, **arguments}, FILE_SECONDS)
        except BaseException:
            worker.close()
            raise
        self._pool.give_back("files", worker)
        return result

    def run_file_job_in_new_worker(
        self,
        name: str,
        /,
        *,
        env: dict[str, str],
        timeout: float,
        progress: Progress | None = None,
        **arguments: object,
    ) -> Any:
        """Run a task of ``files.py`` in a new worker that is not reused.

        This is for tasks that need their own environment, or that import large libraries.
        """
        with contextlib.closing(file_worker(env, self.urgent)) as worker:
            return self.run(worker, {"task": name, **arguments}, timeout, progress)

    @contextlib.contextmanager
    def session_worker(
        self, interpreter: Interpreter, purpose: Hashable = None
    ) -> Iterator[Worker]:
        """Provide a session worker for the duration of a ``with`` block.

        If a ``purpose`` is given and the block succeeds, the worker is kept for the next caller
        with the same purpose.
        """
        # A worker from ``start_ahead`` is pooled under the interpreter's repr.
        worker = self._take_responsive(purpose) or self._pool.take(repr(interpreter), self.urgent)
        worker = worker or interpreter.start(self.urgent)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(worker.close)
            yield worker
            if purpose and worker.is_alive() and self._reset(worker):
                cleanup.pop_all()
                self._pool.give_back(purpose, worker)

    def start_ahead(self, interpreter: Interpreter) -> None:
        """Start a worker for the next ``session_worker``, so that it imports onnxruntime now."""
        with contextlib.suppress(WorkerError):
            self._pool.give_back(repr(interpreter), interpreter.start(self.urgent))

    def probe(self, interpreter: Interpreter) -> Any:
        """Return the ``runtime`` description and the ``stamp`` of an interpreter's onnxruntime."""
        with self.session_worker(interpreter) as worker:
            return self.run(worker, {"task": "probe"}, PROBE_SECONDS)

    def _take_responsive(self, purpose: Hashable) -> Worker | None:
        """Take an idle worker from the pool, if there is one and it still answers."""
        worker = self._pool.take(purpose, self.urgent)
        if worker and not self._reset(worker):
            worker.close()
            return None
        return worker

    def _reset(self, worker: Worker) -> bool:
        """Have the worker forget its last job, and return whether it answered."""
        try:
            self.run(worker, {"task": "reset"}, ANSWER_SECONDS)
        except WorkerError as error:
            if error.kind == "timeout":
                self.replaced.append(_REPLACED)
            return False
        return True

    def parallel_group(self) -> "WorkerGroup":
        """Return a group for a parallel step, which is hurried and cancelled with this one."""
        with self._lock:
            group = WorkerGroup(self._pool, self.urgent)
            group.cancelled, group.replaced = self.cancelled, self.replaced
            self._parallel.append(group)
        return group

    def run(
        self, worker: Worker, job: object, timeout: float, progress: Progress | None = None
    ) -> Any:
        """Run a job in this worker, so that ``hurry`` and ``cancel`` apply to it."""
        with self._lock:
            self._current = worker
            if self.cancelled:
                worker.kill()
            elif self.urgent and not worker.urgent:
                worker.hurry()
        try:
            return worker.call(job, timeout, progress)
        except WorkerError as error:
            if worker.is_stuck:
                self.replaced.append(_REPLACED)
            if self.cancelled:
                raise WorkerError("it was cancelled", "cancelled") from error
            raise
        finally:
            with self._lock:
                self._current = None

    def hurry(self) -> None:
        with self._lock:
            self.urgent = True
            if self._current and not self._current.urgent:
                self._current.hurry()
            for group in self._parallel:
                group.hurry()

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = True
            if self._current:
                self._current.kill()
            for group in self._parallel:
                group.cancel()
