"""Starting and ending other processes."""

from __future__ import annotations

import _winapi
import ctypes
import errno
import msvcrt
import os

from ortcache._host.windows import api, files, jobs, pipes, places
from ortcache._host.windows.api import kernel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

    from ortcache._host.windows.child import Child

# A library that looks at standard input as it loads would wait for that read.
READS_IN_BACKGROUND = False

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
# By Ctrl-C or a console that closes, and by a debugger or the end of the Windows session.
_INTERRUPTED = (0xC000013A, 0x40010004)
_TERMINATE, _WAIT_AND_QUERY = 1, 0x101000
_RUNNABLE = (".com", ".exe", ".bat", ".cmd")


def after_fork(in_child: Callable[[], None]) -> None:
    pass


def cannot_preload() -> str | None:
    return "native apps are reached only on Linux with glibc"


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
        """Its locks go a moment before it has ended."""
        return jobs.exit_code(self._handle, 0.2) or 0 if self._handle else None

    def close(self) -> None:
        if self._handle:
            kernel.CloseHandle(self._handle)
            self._handle = 0


def start_child(command: list[str], env: dict[str, str], is_low: bool) -> Child:
    from ortcache._host.windows.child import Child

    return Child(command, env, is_low)


def kill(pid: int) -> None:
    if process := kernel.OpenProcess(_TERMINATE, 0, pid):
        with api.Handle(process):
            kernel.TerminateProcess(process, 1)


def limit_memory(more: int) -> Callable[[], None]:
    usage = (api.WORD * 10)()
    size = ctypes.sizeof(usage)
    kernel.K32GetProcessMemoryInfo(kernel.GetCurrentProcess(), usage, size)
    if not _own_job:
        _own_job.append(jobs.create(0))
        kernel.AssignProcessToJobObject(_own_job[0], kernel.GetCurrentProcess())
    jobs.limit(_own_job[0], jobs.PROCESS_MEMORY, usage[-1] + more)
    return lambda: jobs.limit(_own_job[0], 0)


_own_job: list[int] = []


def become(command: list[str], env: dict[str, str]) -> NoReturn:
    """No process can be replaced here, so this one waits."""
    exit_as(_run(command, env))


def supervise(
    command: list[str], env: dict[str, str], refuse: Callable[[Exception], NoReturn]
) -> int:
    try:
        return _run(command, env)
    except (OSError, ValueError) as error:
        refuse(error)


def _run(command: list[str], env: dict[str, str]) -> int:
    """The console sends Ctrl-C to the command too, which decides. It ends if we are killed."""
    signal: Any = __import__("_signal")
    streams = [_winapi.GetStdHandle(number & 0xFFFFFFFF) for number in (-10, -11, -12)]
    heard = (signal.SIGINT, signal.SIGBREAK)
    before = [signal.signal(number, lambda *_: None) for number in heard]
    try:
        with api.Handle(jobs.create(jobs.KILL_ON_CLOSE | jobs.SILENT_BREAKAWAY)) as job:
            found = [_program(command[0]), *command[1:]]
            with api.Handle(jobs.start(found, env, streams, 0, job=job, inherits_all=True)) as it:
                kernel.WaitForSingleObject(it, api.INFINITE)
                return _winapi.GetExitCodeProcess(it)
    finally:
        for number, handler in zip(heard, before, strict=True):
            signal.signal(number, handler)


def _program(name: str) -> str:
    """As a shell finds it. Windows itself would look beside our own Python first."""
    folders = [""] if os.path.dirname(name) else [*filter(None, os.get_exec_path()), ""]
    endings = ("",) if name.lower().endswith(_RUNNABLE) else _RUNNABLE
    tried = [os.path.join(at.strip('"'), name + ending) for at in folders for ending in endings]
    if found := next(filter(os.path.isfile, [*tried, name]), None):
        if found.lower().endswith(".py"):
            raise OSError(errno.ENOEXEC, "it is a script; put `python` before it")
        return os.path.abspath(found)
    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)


def exit_as(code: int) -> NoReturn:
    os._exit(ctypes.c_int32(code).value)


def run_unwaited(command: list[str], env: dict[str, str], kept: int, log: str) -> None:
    said = files.open_file(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    try:
        handles = (None, None, *map(msvcrt.get_osfhandle, (said, kept)))
        kernel.CloseHandle(jobs.start_apart(command, env, handles, places.NOWHERE))
    finally:
        os.close(said)


def run_briefly(command: list[str], env: dict[str, str], seconds: float) -> bytes:
    ours, theirs = pipes.pair()
    with ours:
        with api.Handle(theirs):
            process = jobs.start_apart(command, env, (None, None, theirs), places.NOWHERE)
        with api.Handle(process):
            ours.settimeout(seconds)
            try:
                return b"".join(iter(lambda: ours.recv(4096), b""))
            except BlockingIOError:
                kernel.TerminateProcess(process, 1)
                raise TimeoutError("timed out") from None
