"""Job objects, which hold a process together with everything that it starts.

A virtual environment's python.exe is only a launcher for the real interpreter, so killing or
limiting that one process would not be enough.
"""

from __future__ import annotations

import _winapi
import ctypes
from ctypes import byref

from ortcache._host.windows import api
from ortcache._host.windows.api import DWORD, WORD, kernel

KILL_ON_CLOSE, SILENT_BREAKAWAY, PROCESS_MEMORY = 0x2000, 0x1000, 0x100
_PROCESS_LIST, _LIMITS = 3, 9
_MAX_LISTED = 64


class _BasicLimits(ctypes.Structure):
    """Windows' JOBOBJECT_BASIC_LIMIT_INFORMATION structure."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", DWORD),
        ("working_set", WORD * 2),
        ("processes", DWORD),
        ("affinity", WORD),
        ("classes", DWORD * 2),
    )


class _Limits(ctypes.Structure):
    """Windows' JOBOBJECT_EXTENDED_LIMIT_INFORMATION structure."""

    _fields_ = (("basic", _BasicLimits), ("io", ctypes.c_uint64 * 6), ("memory", WORD * 4))


class _ProcessList(ctypes.Structure):
    """Windows' JOBOBJECT_BASIC_PROCESS_ID_LIST structure."""

    _fields_ = (("assigned", DWORD), ("count", DWORD), ("ids", WORD * _MAX_LISTED))


def create(flags: int) -> int:
    """Create a job with these limit flags, and return its handle."""
    job = api.checked(kernel.CreateJobObjectW(None, None))
    limit(job, flags)
    return job


def limit(job: int, flags: int, memory: int = 0) -> None:
    """Replace a job's limit flags. ``memory`` is the limit in bytes for PROCESS_MEMORY."""
    limits = _Limits()
    limits.basic.flags, limits.memory[0] = flags, memory
    kernel.SetInformationJobObject(job, _LIMITS, byref(limits), ctypes.sizeof(limits))


def own_flags() -> int:
    """Return the limit flags of the job that this process is in, or 0 if it is in none."""
    limits = _Limits()
    kernel.QueryInformationJobObject(None, _LIMITS, byref(limits), ctypes.sizeof(limits), None)
    return int(limits.basic.flags)


def members(job: int) -> list[int]:
    """Return the ids of the processes in a job."""
    listed = _ProcessList()
    kernel.QueryInformationJobObject(job, _PROCESS_LIST, byref(listed), ctypes.sizeof(listed), None)
    return list(listed.ids[: listed.count])


def exit_code(process: int, seconds: float) -> int | None:
    """Wait up to ``seconds`` for a process to exit. Return None if it is still running."""
    if kernel.WaitForSingleObject(process, api.milliseconds(seconds)):
        return None
    return _winapi.GetExitCodeProcess(process)
