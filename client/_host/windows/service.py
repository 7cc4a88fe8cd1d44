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

from ortcache._host.windows import api, jobs, places, security
from ortcache._host.windows.api import kernel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

SERVICE_MANAGER = "logon"

_DETACHED = "--detached"
# No dialog for a crash or a missing disk, which would wait for a click. Workers inherit this.
_NO_DIALOGS = 0x8003
_IDLE, _SET_EVENT, _CTRL_CLOSE = 0x40, 2, 2
# Windows ends a process this long after its console has closed, or once the handler returns.
_CLOSING_SECONDS = 5.0

_kept: list[object] = []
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
        kernel.CloseHandle(jobs.start_apart(command, env, handles, places.NOWHERE))
    finally:
        os.close(writer)
    return False, reader


def _with_console(python: str) -> str:
    beside = os.path.join(os.path.dirname(python), "python.exe")
    return beside if python.lower().endswith("pythonw.exe") and os.path.exists(beside) else python


def become_service(shed: bool) -> None:
    if shed and _DETACHED not in sys.argv:
        return  # this one only starts the daemon, which must not be in its job
    us, own, every = kernel.GetCurrentProcess(), api.WORD(), api.WORD()
    kernel.SetErrorMode(_NO_DIALOGS)
    security.own_new_files()
    _own_event()  # from now on, ``is_daemon`` knows this process
    if (
        shed
        and kernel.GetProcessAffinityMask(us, byref(own), byref(every))
        and own.value != every.value
    ):
        kernel.SetProcessAffinityMask(us, every.value)
    # A launcher's own job lets its children go.
    if (
        shed
        and jobs.own_flags() & (jobs.KILL_ON_CLOSE | jobs.SILENT_BREAKAWAY) == jobs.KILL_ON_CLOSE
    ):
        _inherited.append("the job, which will end it,")
    # If the daemon dies, this job ends any worker that is not yet in a job of its own.
    kernel.AssignProcessToJobObject(jobs.create(jobs.KILL_ON_CLOSE), us)


def inherited() -> tuple[list[str], list[str]]:
    is_low = kernel.GetPriorityClass(kernel.GetCurrentProcess()) in (_IDLE, jobs.BELOW_NORMAL)
    return [], _inherited + ["the low priority"] * is_low


def is_crippled() -> bool:
    return False


def stop_signals() -> Callable[[], object]:
    event = _own_event()

    def handle(kind: int) -> int:
        kernel.SetEvent(event)
        time.sleep(_CLOSING_SECONDS if kind >= _CTRL_CLOSE else 0)
        return 1

    _kept.append(handler := ctypes.WINFUNCTYPE(ctypes.c_int, api.DWORD)(handle))
    kernel.SetConsoleCtrlHandler(handler, 1)
    return lambda: kernel.WaitForSingleObject(event, api.INFINITE)


def ask_to_stop(pid: int) -> None:
    if event := kernel.OpenEventW(_SET_EVENT, 0, _event(pid)):
        with api.Handle(event):
            kernel.SetEvent(event)


def is_daemon(pid: int, lock: str) -> bool:
    """Only a daemon on this machine has an event for being stopped."""
    if event := kernel.OpenEventW(_SET_EVENT, 0, _event(pid)):
        kernel.CloseHandle(event)
    return bool(event)


def _own_event() -> int:
    """Create this daemon's event, or open it again. It lasts until the process ends."""
    return api.checked(kernel.CreateEventW(security.private(True), 0, 0, _event(os.getpid())))


def _event(pid: int) -> str:
    return f"ortcache-stop-{pid}"
