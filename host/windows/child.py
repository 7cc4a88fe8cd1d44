"""A worker process, with the same methods as in ``posix/child.py``.

The worker runs in a job object, which Windows terminates when this process exits.
"""

import contextlib
import ctypes
import threading
import time
from collections.abc import Iterator

from ortcache._host.windows import api, pipes, places, spawn
from ortcache._host.windows.api import kernel
from ortcache.host.windows import jobs

_QUERY_AND_SET = 0x1200


class Child:
    def __init__(self, command: list[str], env: dict[str, str], is_low: bool) -> None:
        # Share our console if we have one, because a separate console costs one more process.
        flags = spawn.OWN_GROUP | (0 if kernel.GetConsoleCP() else spawn.NO_WINDOW)
        if is_low:
            flags |= spawn.BELOW_NORMAL
        with contextlib.ExitStack() as owned, contextlib.ExitStack() as passed_on:
            self._job = owned.enter_context(api.Handle(jobs.create(jobs.KILL_ON_CLOSE)))
            self._pipes, theirs = list[pipes.Channel](), list[int]()
            for _ in range(3):
                ours, other = pipes.pair()
                self._pipes.append(owned.enter_context(ours))
                theirs.append(passed_on.enter_context(api.Handle(other)))
            process = spawn.start(
                command, env, theirs, flags=flags, folder=places.NOWHERE, job=self._job
            )
            self._process = owned.enter_context(api.Handle(process))
            self._handles = owned.pop_all()
        self._outputs = self._pipes[1:]
        # Another thread may call ``kill`` during ``close``, and Windows soon reuses a closed
        # handle.
        self._lock, self._is_closed = threading.Lock(), False
        self._is_low = is_low

    def set_low(self, is_low: bool) -> None:
        self._is_low = is_low
        self._apply_priority()

    def _apply_priority(self) -> None:
        with self._lock:
            for process in self._members():
                priority = spawn.BELOW_NORMAL if self._is_low else spawn.NORMAL
                kernel.SetPriorityClass(process, priority)

    def send(self, data: bytes, seconds: float) -> None:
        self._pipes[0].settimeout(seconds)
        with contextlib.suppress(BrokenPipeError, BlockingIOError):
            self._pipes[0].sendall(data)

    def receive(self, seconds: float) -> tuple[bytes | None, bytes]:
        received = pipes.receive(self._outputs, seconds)
        output = received[0]
        error = received[1] if len(received) > 1 else None
        # A launcher may have started the real interpreter since, with the earlier priority.
        self._apply_priority()
        if error == b"":
            del self._outputs[1]
        # onnxruntime logs in UTF-16. Dropping the zero bytes leaves readable ASCII.
        error = (error or b"").replace(b"\0", b"")
        if output == b"":
            return None, error
        return output or b"", error

    def activity(self) -> tuple[bool, str] | None:
        times, io, seen = (ctypes.c_uint64 * 4)(), (ctypes.c_uint64 * 6)(), []
        with self._lock:
            for process in self._members():
                kernel.GetProcessTimes(process, *(ctypes.byref(times, 8 * n) for n in range(4)))
                kernel.GetProcessIoCounters(process, io)
                seen.append((times[2:], io[:]))
        return False, str(seen)

    def exit_code(self, seconds: float = 0) -> int | None:
        return 1 if self._is_closed else jobs.exit_code(self._process, seconds)

    def kill(self) -> None:
        with self._lock:
            if not self._is_closed:
                kernel.TerminateJobObject(self._job, 1)
                kernel.TerminateProcess(self._process, 1)

    def close(self, seconds: float) -> None:
        """Kill the job, and wait for all of its processes. Until then its files cannot be moved."""
        self.kill()
        deadline = time.monotonic() + seconds
        with self._lock:
            while not self._is_closed and jobs.members(self._job) and time.monotonic() < deadline:
                time.sleep(0.002)
            self._is_closed = True
            self._handles.close()

    def _members(self) -> Iterator[int]:
        """Yield a handle for each process in the job. The caller must hold the lock."""
        for pid in () if self._is_closed else jobs.members(self._job):
            if process := kernel.OpenProcess(_QUERY_AND_SET, 0, pid):
                with api.Handle(process):
                    yield process
