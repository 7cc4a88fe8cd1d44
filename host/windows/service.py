"""Turning this process into a daemon, with the same functions as ``posix/service.py``.

Windows cannot fork, so Python is started again, outside the app's job and console. A named event
takes the place of SIGTERM.
"""

from __future__ import annotations

import ctypes
import msvcrt
import os
import sys
import time
from ctypes import byref

from ortcache._host.windows import api, places, security, spawn
from ortcache._host.windows.api import WORD, advapi, kernel
from ortcache._host.windows.pipes import Channel
from ortcache.host.windows import jobs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ortcache.host.windows.switchboard import Switchboard

_TOKEN_USER, _TOKEN_OWNER, _QUERY, _ADJUST_DEFAULT = 1, 4, 8, 0x80
SERVICE_MANAGER = "logon"
_DETACHED = "--detached"
# Suppress the dialogs for a crash or a missing disk, which would wait for a click. Workers inherit
# this error mode.
_NO_DIALOGS = 0x8003
_IDLE, _CTRL_CLOSE = 0x40, 2
# Windows ends a process this long after its console has closed, or once the handler returns.
_CLOSING_SECONDS = 5.0
# Keeps the console handler alive for as long as Windows may call it.
_handlers: list[object] = []
_inherited: list[str] = []


def detach(arguments: list[str]) -> tuple[bool, int]:
    if _DETACHED in sys.argv:
        writer = os.dup(1)
        os.dup2(2, 1)
        return True, writer
    reader, writer = os.pipe()
    # Workers run the same executable, and pythonw would leave them without standard streams.
    own, base = map(_with_console, (sys.executable, vars(sys)["_base_executable"]))
    # Do the work of a virtual environment's launcher, since its own job would hide the app's.
    env = {**os.environ, "__PYVENV_LAUNCHER__": own} if own != base else dict(os.environ)
    try:
        handles = (None, msvcrt.get_osfhandle(writer), None)
        command = [base, *arguments, _DETACHED]
        kernel.CloseHandle(spawn.start_apart(command, env, handles, places.NOWHERE))
    finally:
        os.close(writer)
    return False, reader


def _with_console(python: str) -> str:
    """Return python.exe in place of pythonw.exe, if it exists."""
    beside = os.path.join(os.path.dirname(python), "python.exe")
    return beside if python.lower().endswith("pythonw.exe") and os.path.exists(beside) else python


def become_service(in_background: bool) -> None:
    if in_background and _DETACHED not in sys.argv:
        return  # this process only starts the daemon, which must not end up in its job
    this_process, process_mask, system_mask = kernel.GetCurrentProcess(), api.WORD(), api.WORD()
    kernel.SetErrorMode(_NO_DIALOGS)
    own_new_files()
    _own_event()  # from now on, ``is_daemon`` knows this process
    if (
        in_background
        and kernel.GetProcessAffinityMask(this_process, byref(process_mask), byref(system_mask))
        and process_mask.value != system_mask.value
    ):
        kernel.SetProcessAffinityMask(this_process, system_mask.value)
    # A job that allows silent breakaway, as a launcher's does, will not kill the daemon.
    if (
        in_background
        and jobs.own_flags() & (jobs.KILL_ON_CLOSE | jobs.SILENT_BREAKAWAY) == jobs.KILL_ON_CLOSE
    ):
        _inherited.append("the job, which will end it,")
    # If the daemon dies, this job ends any worker that is not yet in a job of its own.
    kernel.AssignProcessToJobObject(jobs.create(jobs.KILL_ON_CLOSE), this_process)


def inherited() -> tuple[list[str], list[str]]:
    is_low = kernel.GetPriorityClass(kernel.GetCurrentProcess()) in (_IDLE, spawn.BELOW_NORMAL)
    if is_low:
        return [], [*_inherited, "the low priority"]
    return [], list(_inherited)


def is_crippled() -> bool:
    return False


def stop_signals() -> Callable[[], object]:
    event = _own_event()

    def handle(kind: int) -> int:
        kernel.SetEvent(event)
        time.sleep(_CLOSING_SECONDS if kind >= _CTRL_CLOSE else 0)
        return 1

    _handlers.append(handler := ctypes.WINFUNCTYPE(ctypes.c_int, api.DWORD)(handle))
    kernel.SetConsoleCtrlHandler(handler, 1)
    return lambda: kernel.WaitForSingleObject(event, api.INFINITE)


def ask_to_stop(pid: int) -> None:
    if event := kernel.OpenEventW(spawn.SET_EVENT, 0, spawn.stop_event_name(pid)):
        with api.Handle(event):
            kernel.SetEvent(event)


def _own_event() -> int:
    """Create this daemon's event, or open it again. It lasts until the process ends."""
    return api.checked(
        kernel.CreateEventW(
            security.private(is_pipe=True), 0, 0, spawn.stop_event_name(os.getpid())
        )
    )


def own_new_files() -> None:
    """Make this user the owner of new files.

    An elevated process's files would belong to the Administrators group, and the same user could
    not open them without elevation.
    """
    with api.Handle(security.own_token(_QUERY | _ADJUST_DEFAULT)) as token:
        advapi.SetTokenInformation(
            token, _TOKEN_OWNER, security.token_information(token, _TOKEN_USER), ctypes.sizeof(WORD)
        )


def link_socket(root: str) -> None:
    """Do nothing, because a pipe has no file in the cache folder."""


def limit_waits(connected: Channel, receiving: float, sending: float) -> None:
    connected.receiving, connected.sending = receiving, sending


def peer_pid(connected: Channel) -> int:
    pid = api.DWORD()
    kernel.GetNamedPipeClientProcessId(connected.handle, byref(pid))
    return pid.value


def open_switchboard(path: str, admits: Callable[[Channel], bool]) -> Switchboard:
    from ortcache.host.windows.switchboard import Switchboard

    return Switchboard(path, admits)
