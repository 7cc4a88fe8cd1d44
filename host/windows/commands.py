"""Running the user's command for ``ortcache run``.

Windows cannot replace a process, so this one starts the command, waits, and exits with its code.
"""

from __future__ import annotations

import _winapi
import ctypes
import errno
import os

from ortcache._host.windows import api, spawn
from ortcache._host.windows.api import kernel
from ortcache.host.windows import jobs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

_RUNNABLE = (".com", ".exe", ".bat", ".cmd")


def become(command: list[str], env: dict[str, str]) -> NoReturn:
    """Run the command, and exit with its code."""
    exit_as(_run(command, env))


def supervise(
    command: list[str], env: dict[str, str], refuse: Callable[[Exception], NoReturn]
) -> int:
    try:
        return _run(command, env)
    except (OSError, ValueError) as error:
        refuse(error)


def _run(command: list[str], env: dict[str, str]) -> int:
    """Run the command in a job that ends it if this process is killed. Return its exit code.

    Ctrl-C is ignored here. The console sends it to the command too, which decides what to do.
    """
    signal: Any = __import__("_signal")
    streams = [_winapi.GetStdHandle(number & 0xFFFFFFFF) for number in (-10, -11, -12)]
    ignored = (signal.SIGINT, signal.SIGBREAK)
    old_handlers = [signal.signal(number, lambda *_: None) for number in ignored]
    try:
        with api.Handle(jobs.create(jobs.KILL_ON_CLOSE | jobs.SILENT_BREAKAWAY)) as job:
            found = [_program(command[0]), *command[1:]]
            with api.Handle(
                spawn.start(found, env, streams, job=job, inherits_all=True)
            ) as process:
                kernel.WaitForSingleObject(process, api.INFINITE)
                return _winapi.GetExitCodeProcess(process)
    finally:
        for number, handler in zip(ignored, old_handlers, strict=True):
            signal.signal(number, handler)


def _program(name: str) -> str:
    """Find a program as a shell would. Windows itself would look beside our own Python first."""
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
