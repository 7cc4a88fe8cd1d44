"""Starting a program, and the job that holds it with all that it starts.

A virtual environment's python.exe only starts the real one, so a process alone stands for little.
"""

from __future__ import annotations

import _winapi
import ctypes
import msvcrt
import os
from ctypes import byref

from ortcache._host.windows import api
from ortcache._host.windows.api import DWORD, WORD, kernel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

KILL_ON_CLOSE, SILENT_BREAKAWAY, PROCESS_MEMORY = 0x2000, 0x1000, 0x100
OWN_GROUP, NO_WINDOW, NORMAL, BELOW_NORMAL = 0x200, 0x08000000, 0x20, 0x4000
_SUSPENDED, _BREAKAWAY = 4, 0x01000000
_PROCESS_LIST, _LIMITS = 3, 9
_MAX_LISTED = 64
_BATCH_FILES = (".bat", ".cmd")


class _BasicLimits(ctypes.Structure):
    _fields_ = (
        *(("times", ctypes.c_int64 * 2), ("flags", DWORD), ("working_set", WORD * 2)),
        *(("processes", DWORD), ("affinity", WORD), ("classes", DWORD * 2)),
    )


class _Limits(ctypes.Structure):
    _fields_ = (("basic", _BasicLimits), ("io", ctypes.c_uint64 * 6), ("memory", WORD * 4))


class _Listed(ctypes.Structure):
    _fields_ = (("assigned", DWORD), ("count", DWORD), ("ids", WORD * _MAX_LISTED))


class _Startup:
    """What ``_winapi`` reads of subprocess's STARTUPINFO."""

    dwFlags, wShowWindow = _winapi.STARTF_USESTDHANDLES, 0

    def __init__(self, handles: list[int], is_exclusive: bool) -> None:
        self.hStdInput, self.hStdOutput, self.hStdError = handles[:3]
        self.lpAttributeList = {"handle_list": handles} if is_exclusive else None


def create(flags: int) -> int:
    job = api.checked(kernel.CreateJobObjectW(None, None))
    limit(job, flags)
    return job


def limit(job: int, flags: int, memory: int = 0) -> None:
    limits = _Limits()
    limits.basic.flags, limits.memory[0] = flags, memory
    kernel.SetInformationJobObject(job, _LIMITS, byref(limits), ctypes.sizeof(limits))


def own_flags() -> int:
    """Those of the job that this process is in, if any."""
    limits = _Limits()
    kernel.QueryInformationJobObject(None, _LIMITS, byref(limits), ctypes.sizeof(limits), None)
    return int(limits.basic.flags)


def members(job: int) -> list[int]:
    listed = _Listed()
    kernel.QueryInformationJobObject(job, _PROCESS_LIST, byref(listed), ctypes.sizeof(listed), None)
    return list(listed.ids[: listed.count])


def start(
    command: list[str],
    env: dict[str, str],
    handles: Sequence[int | None],
    flags: int,
    *,
    folder: str | None = None,
    job: int = 0,
    inherits_all: bool = False,
) -> int:
    """Return its handle. It gets these as its three streams, and inherits any more of them.

    Not with subprocess, which an app may have mocked.
    """
    us, inherited = _winapi.GetCurrentProcess(), list[int]()
    with open(os.devnull, "r+b", buffering=0) as null:
        try:
            for handle in handles:
                given = handle or msvcrt.get_osfhandle(null.fileno())
                inherited.append(_winapi.DuplicateHandle(us, given, us, 0, True, 2))
            startup: Any = _Startup(inherited, not inherits_all)
            how = (None, None, True, flags | _SUSPENDED, env, folder, startup)
            process, thread, _, _ = _winapi.CreateProcess(None, command_line(command), *how)
        finally:
            for handle in inherited:
                kernel.CloseHandle(handle)
    with api.Handle(thread):
        if job:
            kernel.AssignProcessToJobObject(job, process)
        kernel.ResumeThread(thread)
    return process


def start_apart(
    command: list[str], env: dict[str, str], handles: Sequence[int | None], folder: str
) -> int:
    """With no window, out of reach of Ctrl-C, and outside this process's job if that allows it.

    A hidden console and not none: a launcher's child would open one of its own.
    """
    flags = NO_WINDOW | OWN_GROUP | NORMAL
    try:
        return start(command, env, handles, flags | _BREAKAWAY, folder=folder)
    except PermissionError:
        return start(command, env, handles, flags, folder=folder)


def exit_code(process: int, seconds: float) -> int | None:
    if kernel.WaitForSingleObject(process, api.milliseconds(seconds)):
        return None
    return _winapi.GetExitCodeProcess(process)


def command_line(command: list[str]) -> str:
    if not command[0].lower().endswith(_BATCH_FILES):
        return " ".join(map(_quoted, command))
    if any("\n" in word or "\r" in word for word in command):
        raise ValueError("a batch file takes no line break")
    shell = os.environ.get("COMSPEC") or "cmd.exe"
    return f'{_quoted(shell)} /d /v:off /s /c "{" ".join(map(_quoted_for_batch, command))}"'


def _quoted(word: str) -> str:
    """As the C library reads it: backslashes are special only before a quote."""
    if word and not set(word) & set(' \t"'):
        return word
    parts = [part + "\\" * (len(part) - len(part.rstrip("\\"))) for part in word.split('"')]
    return '"' + '\\"'.join(parts) + '"'


def _quoted_for_batch(word: str) -> str:
    """cmd takes & and its like for its own outside quotes, and %NAME% anywhere."""
    if word and all(one.isalnum() or one in "-_./\\:@+" for one in word):
        return word
    return '"' + word.replace('"', '""').replace("%", "%%cd:~,%") + '"'
