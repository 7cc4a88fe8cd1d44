"""Starting programs with CreateProcess, and recognizing a running daemon.

This module avoids ``subprocess``, which the app may have mocked.
"""

from __future__ import annotations

import _winapi
import msvcrt
import os

from ortcache._host.windows import api, files, pipes, places
from ortcache._host.windows.api import kernel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

OWN_GROUP, NO_WINDOW, NORMAL, BELOW_NORMAL = 0x200, 0x08000000, 0x20, 0x4000
_SUSPENDED, _BREAKAWAY = 4, 0x01000000
_BATCH_FILES = (".bat", ".cmd")
SET_EVENT = 2


class _Startup:
    """The attributes of ``subprocess.STARTUPINFO`` that ``_winapi.CreateProcess`` reads."""

    dwFlags, wShowWindow = _winapi.STARTF_USESTDHANDLES, 0

    def __init__(self, handles: list[int], is_exclusive: bool) -> None:
        self.hStdInput, self.hStdOutput, self.hStdError = handles[:3]
        self.lpAttributeList = {"handle_list": handles} if is_exclusive else None


def start(
    command: list[str],
    env: dict[str, str],
    handles: Sequence[int | None],
    *,
    flags: int = 0,
    folder: str | None = None,
    job: int = 0,
    inherits_all: bool = False,
) -> int:
    """Start a program, in ``job`` if one is source, and return the handle of its process.

    The first three ``handles`` become its standard streams, with NUL for None. It inherits any
    further ones too.
    """
    this_process, inherited = _winapi.GetCurrentProcess(), list[int]()
    with open(os.devnull, "r+b", buffering=0) as null:
        try:
            for handle in handles:
                source = handle or msvcrt.get_osfhandle(null.fileno())
                inherited.append(
                    _winapi.DuplicateHandle(this_process, source, this_process, 0, True, 2)
                )
            startup: Any = _Startup(inherited, not inherits_all)
            parameters = (None, None, True, flags | _SUSPENDED, env, folder, startup)
            process, thread, _, _ = _winapi.CreateProcess(None, command_line(command), *parameters)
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
    """Start a program with no window, out of reach of Ctrl-C, and outside our job if allowed.

    It gets a hidden console. With no console at all, the child of a virtual environment's launcher
    would open a visible one.
    """
    flags = NO_WINDOW | OWN_GROUP | NORMAL
    try:
        return start(command, env, handles, flags=flags | _BREAKAWAY, folder=folder)
    except PermissionError:
        return start(command, env, handles, flags=flags, folder=folder)


def command_line(command: list[str]) -> str:
    """Join the arguments into a command line. A batch file is run through cmd.exe."""
    if not command[0].lower().endswith(_BATCH_FILES):
        return " ".join(map(_quoted, command))
    if any("\n" in word or "\r" in word for word in command):
        raise ValueError("a batch file takes no line break")
    shell = os.environ.get("COMSPEC") or "cmd.exe"
    return f'{_quoted(shell)} /d /v:off /s /c "{" ".join(map(_quoted_for_batch, command))}"'


def _quoted(word: str) -> str:
    """Quote an argument for the C runtime, where backslashes are special only before a quote."""
    if word and not set(word) & set(' \t"'):
        return word
    parts = [part + "\\" * (len(part) - len(part.rstrip("\\"))) for part in word.split('"')]
    return '"' + '\\"'.join(parts) + '"'


def _quoted_for_batch(word: str) -> str:
    """Quote an argument for cmd.exe, which interprets & outside quotes, and %NAME% anywhere."""
    if word and all(one.isalnum() or one in "-_./\\:@+" for one in word):
        return word
    return '"' + word.replace('"', '""').replace("%", "%%cd:~,%") + '"'


def run_unwaited(command: list[str], env: dict[str, str], lock_fd: int, log: str) -> None:
    errors = files.open_file(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    try:
        handles = (None, None, *map(msvcrt.get_osfhandle, (errors, lock_fd)))
        kernel.CloseHandle(start_apart(command, env, handles, places.NOWHERE))
    finally:
        os.close(errors)


def run_briefly(command: list[str], env: dict[str, str], seconds: float) -> bytes:
    ours, theirs = pipes.pair()
    with ours:
        with api.Handle(theirs):
            process = start_apart(command, env, (None, None, theirs), places.NOWHERE)
        with api.Handle(process):
            ours.settimeout(seconds)
            try:
                return b"".join(iter(lambda: ours.recv(4096), b""))
            except BlockingIOError:
                kernel.TerminateProcess(process, 1)
                raise TimeoutError("timed out") from None


def after_fork(in_child: Callable[[], None]) -> None:
    """Do nothing, because Windows has no fork."""


def is_daemon(pid: int, lock: str) -> bool:
    """Check for the named event through which a daemon is stopped. Only a daemon creates it."""
    if event := kernel.OpenEventW(SET_EVENT, 0, stop_event_name(pid)):
        kernel.CloseHandle(event)
    return bool(event)


def stop_event_name(pid: int) -> str:
    return f"ortcache-stop-{pid}"


def activity(pid: int) -> tuple[bool, str] | None:
    """Return None. Only a worker's activity is tracked, through its job."""
    return None
