"""A worker's process, in a job that the system ends when this process does."""

import contextlib
import ctypes
import threading
import time
from collections.abc import Iterator

from ortcache._host.windows import api, jobs, pipes, places
from ortcache._host.windows.api import kernel

_QUERY_AND_SET = 0x1200


class Child:
    def __init__(self, command: list[str], env: dict[str, str], is_low: bool) -> None:
        # A console of its own takes one more process.
        flags = jobs.OWN_GROUP | (0 if kernel.GetConsoleCP() else jobs.NO_WINDOW)
        flags |= jobs.BELOW_NORMAL * is_low
        with contextlib.ExitStack() as kept, contextlib.ExitStack() as given:
            self._job = kept.enter_context(api.Handle(jobs.create(jobs.KILL_ON_CLOSE)))
            self._pipes, theirs = list[pipes.Channel](), list[int]()
            for _ in range(3):
                ours, other = pipes.pair()
                self._pipes.append(kept.enter_context(ours))
                theirs.append(given.enter_context(api.Handle(other)))
            process = jobs.start(command, env, theirs, flags, folder=places.NOWHERE, job=self._job)
            self._process = kept.enter_context(api.Handle(process))
            self._handles = kept.pop_all()
        self._heard = self._pipes[1:]
        # Another thread may kill it, and the number of a closed handle is soon another's.
        self._lock, self._is_closed = threading.Lock(), False
        self._is_low = is_low

    def set_low(self, is_low: bool) -> None:
        self._is_low = is_low
        self._apply_priority()

    def _apply_priority(self) -> None:
        with self._lock:
            for process in self._members():
                kernel.SetPriorityClass(process, jobs.BELOW_NORMAL if self._is_low else jobs.NORMAL)

    def send(self, data: bytes, seconds: float) -> None:
        self._pipes[0].settimeout(seconds)
        with contextlib.suppress(BrokenPipeError, BlockingIOError):
            self._pipes[0].sendall(data)

    def receive(self, seconds: float) -> tuple[bytes | None, bytes]:
        output, error, *_ = *pipes.receive(self._heard, seconds), None
        # A launcher may have started the real one since, with the priority that it had before.
        self._apply_priority()
        if error == b"":
            del self._heard[1]
        # onnxruntime logs in UTF-16.
        return None if output == b"" else output or b"", (error or b"").replace(b"\0", b"")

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
        """Its files cannot be moved until all of its processes are gone."""
        self.kill()
        deadline = time.monotonic() + seconds
        with self._lock:
            while not self._is_closed and jobs.members(self._job) and time.monotonic() < deadline:
                time.sleep(0.002)
            self._is_closed = True
            self._handles.close()

    def _members(self) -> Iterator[int]:
        for pid in () if self._is_closed else jobs.members(self._job):
            if process := kernel.OpenProcess(_QUERY_AND_SET, 0, pid):
                with api.Handle(process):
                    yield process
