"""Worker processes: JSON lines in and out, a time limit, and no life beyond the daemon's."""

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

# Long enough to serve a burst of files with one start, short enough to look idle soon.
IDLE_SECONDS = 3.0
# Enough for two builds and a reader.
MAX_IDLE = 10
# For work with no limit of its own, such as reading a file from a disk that has hung.
FILE_SECONDS = 3600.0
PROBE_SECONDS = 120.0
# A worker with nothing to do that is slower than this to say so is replaced.
ANSWER_SECONDS = 1.0
# A worker is stuck once it has been stopped for this many looks, a second apart...
STOPPED_LOOKS = 4
# ...or has done nothing at all for this many. But a compile may wait for its device.
INACTIVE_LOOKS = 120
_OUTPUT_KEPT_BYTES = 4000
_SHORTAGES = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS)

# ``daemon/policy.py`` has what follows from each. Those that it lacks:
# corrupt: the remote's content is wrong. damaged: a stored artifact is of no use.
Trouble = Literal[
    "refused", "bypassed", "oversize", "unsound", "crashed", "file", "changed", "setup", "provider",
    "memory", "killed", "timeout", "disk", "internal", "corrupt", "damaged", "cancelled",
]  # fmt: skip
Progress = Callable[[int, int], None]


class WorkerError(OrtcacheError):
    def __init__(self, message: str, kind: Trouble = "refused") -> None:
        super().__init__(message)
        self.kind = kind

    def within(self, context: str) -> "WorkerError":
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
    def __init__(self, command: list[str], env: dict[str, str], urgent: bool) -> None:
        env = {**env, "ORTCACHE_DISABLE": "1", "ORT_DISABLE_TELEMETRY": "1"}
        try:
            self._child = host.start_child(command, env, is_low=not urgent)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            kind: Trouble = "memory" if getattr(error, "errno", 0) in _SHORTAGES else "setup"
            raise WorkerError(f"{command[0]} cannot be run: {cause}", kind) from error
        self.urgent = urgent
        self.output = b""
        self.idle_since = 0.0
        # Set once it has not answered a job, after which it cannot be given another.
        self.lost = False
        self.is_stuck = False
        self.inactive_looks = math.inf
        self._activity: object = None
        self._looks = 0

    def hurry(self) -> None:
        self._child.set_low(False)

    def call(self, job: object, patience: float, progress: Progress | None = None) -> Any:
        """Do one job, which must end or report progress within ``patience`` seconds."""
        unread, deadline = bytearray(), time.monotonic() + patience
        self.lost, self._looks = True, 0
        self._child.send(json.dumps(job).encode() + b"\n", patience)
        while (left := deadline - time.monotonic()) > 0:
            data, said = self._child.receive(min(left, 1))
            self.output = (self.output + said)[-_OUTPUT_KEPT_BYTES:]
            if data is None:
                raise self._crash()
            if not (data or said):
                self._check_not_stuck()
            unread += data
            while (end := unread.find(b"\n")) >= 0:
                line, unread = unread[:end], unread[end + 1 :]
                # The interpreter's own start-up may have printed something.
                reply = json.loads(line) if line.startswith(_REPLIES) else {}
                self.lost = not reply.keys() & {"error", "result"}
                if "error" in reply:
                    raise WorkerError(one_line(reply["error"]), reply["kind"])
                if "result" in reply:
                    return reply["result"]
                if "progress" in reply and progress:
                    deadline = time.monotonic() + patience
                    progress(*reply["progress"])
        raise WorkerError(f"it did not finish within {format_duration(patience)}", "timeout")

    def _check_not_stuck(self) -> None:
        activity = self._child.activity()
        self._looks = self._looks + 1 if activity and activity == self._activity else 0
        self._activity = activity
        if self._looks >= (STOPPED_LOOKS if activity and activity[0] else self.inactive_looks):
            self.is_stuck = True
            self.kill()
            raise WorkerError("the worker was stuck", "killed")

    def last_words(self) -> str:
        lines = self.output.decode(errors="replace").strip().splitlines()
        return one_line(lines[-1]) if lines else ""

    def _crash(self) -> WorkerError:
        code = self._child.exit_code(1) or 0
        how = host.describe_exit(code)
        words = self.last_words()
        kind: Trouble = "crashed" if host.is_crash(code) else "killed"
        return WorkerError(f"the worker {how}{words and ': ' + words}", kind)

    def is_alive(self) -> bool:
        return not self.lost and self._child.exit_code() is None

    def kill(self) -> None:
        self._child.kill()

    def close(self) -> None:
        self._child.close(ANSWER_SECONDS)


_REPLIES = (b'{"result"', b'{"error"', b'{"progress"')


class Pool:
    """Workers that have nothing to do just now, each with what it is fit for."""

    def __init__(self) -> None:
        self._idle: list[tuple[Hashable, Worker]] = []
        self._lock = threading.Lock()

    def take(self, purpose: Hashable, urgent: bool) -> Worker | None:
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
        # numpy's idle BLAS threads would spin beside the build.
        own = {"ORTCACHE_SITES": json.dumps(self.sites), "OPENBLAS_NUM_THREADS": "1"}
        if "library" in self.sites:  # then the interpreter is the daemon's
            own |= {name: value for name, value in os.environ.items() if name.startswith("PYTHON")}
        command = [self.python, str(Path(__file__).with_name("session.py"))]
        return Worker(command, with_variables(self.env) | own, urgent)


def with_variables(apps: dict[str, str]) -> dict[str, str]:
    """The daemon's environment, with an app's variables in place of those that it inherited."""
    return {k: v for k, v in os.environ.items() if not k.startswith(environment.PREFIXES)} | apps


def file_worker(env: dict[str, str], urgent: bool) -> Worker:
    worker = Worker([sys.executable, "-P", "-m", "ortcache.workers.files"], env, urgent)
    worker.inactive_looks = INACTIVE_LOOKS
    return worker


class WorkerGroup:
    """The workers of one piece of work, one at a time. Another thread may hurry or cancel it."""

    def __init__(self, pool: Pool, urgent: bool) -> None:
        self.urgent = urgent
        self.cancelled = False
        # A sentence for each worker that was stuck.
        self.replaced: list[str] = []
        self._pool = pool
        self._current: Worker | None = None
        self._lock = threading.Lock()

    def on_files(self, name: str, /, **arguments: object) -> Any:
        worker = self._rested("files") or file_worker(dict(os.environ), self.urgent)
        try:
            result = self.run(worker, {"task": name, **arguments}, FILE_SECONDS)
        except BaseException:
            worker.close()
            raise
        self._pool.give_back("files", worker)
        return result

    def on_files_alone(
        self,
        name: str,
        env: dict[str, str],
        patience: float,
        progress: Progress | None,
        /,
        **arguments: object,
    ) -> Any:
        """In a process of its own, for its environment or for the size of its imports."""
        with contextlib.closing(file_worker(env, self.urgent)) as worker:
            return self.run(worker, {"task": name, **arguments}, patience, progress)

    @contextlib.contextmanager
    def session_worker(
        self, interpreter: Interpreter, purpose: Hashable = None
    ) -> Iterator[Worker]:
        """With a ``purpose``, one that did well serves the next build with the same."""
        worker = self._rested(purpose) or self._pool.take(repr(interpreter), self.urgent)
        worker = worker or interpreter.start(self.urgent)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(worker.close)
            yield worker
            if purpose and worker.is_alive():
                with contextlib.suppress(WorkerError):
                    self.run(worker, {"task": "rest"}, ANSWER_SECONDS)
                    cleanup.pop_all()
                    self._pool.give_back(purpose, worker)

    def start_ahead(self, interpreter: Interpreter) -> None:
        """It imports onnxruntime meanwhile, and the next ``session_worker`` takes it."""
        with contextlib.suppress(WorkerError):
            self._pool.give_back(repr(interpreter), interpreter.start(self.urgent))

    def probe(self, interpreter: Interpreter) -> Any:
        """What an interpreter says about its onnxruntime: ``runtime`` and ``stamp``."""
        with self.session_worker(interpreter) as worker:
            return self.run(worker, {"task": "probe"}, PROBE_SECONDS)

    def _rested(self, purpose: Hashable) -> Worker | None:
        """An idle worker that still answers."""
        if worker := self._pool.take(purpose, self.urgent):
            try:
                self.run(worker, {"task": "rest"}, ANSWER_SECONDS)
            except WorkerError:
                worker.close()
                return None
        return worker

    def beside(self) -> "WorkerGroup":
        """For a short step that runs at the same time as one of this group's."""
        return WorkerGroup(self._pool, self.urgent)

    def run(
        self, worker: Worker, job: object, patience: float, progress: Progress | None = None
    ) -> Any:
        with self._lock:
            self._current = worker
            if self.cancelled:
                worker.kill()
            elif self.urgent and not worker.urgent:
                worker.hurry()
        try:
            return worker.call(job, patience, progress)
        except WorkerError as error:
            if worker.is_stuck or (patience == ANSWER_SECONDS and error.kind == "timeout"):
                self.replaced.append("a worker was stuck, and was replaced")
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

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = True
            if self._current:
                self._current.kill()
