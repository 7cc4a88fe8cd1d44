"""Starting workers, killing processes, limiting memory, and interpreting exit codes."""

from __future__ import annotations

import ctypes

from ortcache._host.windows import api
from ortcache._host.windows.api import kernel
from ortcache.host.windows import jobs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ortcache.host.windows.child import Child

HAS_NATIVE_LIBRARY = False
# A DLL that inspects standard input while it loads would block behind another thread's read.
READS_IN_BACKGROUND = False
CPU_TICK_SECONDS = 1 / 64
_CRASHES = {
    0x80000002: "a misaligned access",
    0x80000003: "a breakpoint",
    0xC0000005: "an access violation",
    0xC0000006: "an error in a mapped file",
    0xC000001D: "an illegal instruction",
    0xC0000094: "a division by zero",
    0xC00000FD: "a stack overflow",
    0xC0000374: "a corrupt heap",
    0xC0000409: "an abort",
    0xE06D7363: "an unhandled C++ exception",
}
# The exit codes after Ctrl-C or a closed console, and after a debugger's kill or a logoff.
_INTERRUPTED = (0xC000013A, 0x40010004)
_TERMINATE, _WAIT_AND_QUERY = 1, 0x101000


def is_crash(code: int) -> bool:
    return code in _CRASHES


def describe_exit(code: int) -> str:
    if code in _CRASHES:
        return f"was ended by {_CRASHES[code]} ({code:#X})".replace("0X", "0x")
    return f"exited with {code:#x}" if code >> 16 else f"exited with {code}"


def was_killed(code: int) -> bool:
    return code in _INTERRUPTED or code in _CRASHES


def app_exit(code: int) -> int:
    return code


class Process:
    def __init__(self, pid: int) -> None:
        self._handle = kernel.OpenProcess(_WAIT_AND_QUERY, 0, pid)

    def has_ended(self) -> bool:
        return not self._handle or jobs.exit_code(self._handle, 0) is not None

    def exit_code(self) -> int | None:
        """Wait briefly, because Windows releases a process's locks just before it has exited."""
        if not self._handle:
            return None
        return jobs.exit_code(self._handle, 0.2) or 0

    def close(self) -> None:
        if self._handle:
            kernel.CloseHandle(self._handle)
            self._handle = 0


def start_child(command: list[str], env: dict[str, str], is_low: bool) -> Child:
    from ortcache.host.windows.child import Child

    return Child(command, env, is_low)


def kill(pid: int) -> None:
    if process := kernel.OpenProcess(_TERMINATE, 0, pid):
        with api.Handle(process):
            kernel.TerminateProcess(process, 1)


def private_memory() -> int:
    usage = (api.WORD * 10)()
    size = ctypes.sizeof(usage)
    kernel.K32GetProcessMemoryInfo(kernel.GetCurrentProcess(), usage, size)
    return int(usage[-1])


def limit_memory(more: int) -> Callable[[], None]:
    if not _own_job:
        _own_job.append(jobs.create(0))
        kernel.AssignProcessToJobObject(_own_job[0], kernel.GetCurrentProcess())
    jobs.limit(_own_job[0], jobs.PROCESS_MEMORY, memory=private_memory() + more)
    return lambda: jobs.limit(_own_job[0], 0)


# The job through which this process limits its own memory, once it has been created.
_own_job: list[int] = []


def free_memory() -> int | None:
    status = (ctypes.c_uint64 * 8)(64)
    return min(status[2], status[4]) if kernel.GlobalMemoryStatusEx(status) else None
