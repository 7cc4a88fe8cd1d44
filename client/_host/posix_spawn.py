"""Starting the daemon's launcher from inside an app, on Linux and macOS.

This module avoids ``subprocess``. The app may have mocked it, patched it with gevent, or shadowed
one of the modules that it imports.
"""

from __future__ import annotations

import _socket
import os

from ortcache._host.posix import optional

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def run_unwaited(command: list[str], env: dict[str, str], lock_fd: int, log: str) -> None:
    """Start a program in the background, with its standard error in the file ``log``.

    An intermediate shell starts it, so the app never sees it as a child. ``lock_fd`` stays open,
    and so keeps its lock, until the program has exited.
    """
    import posix

    actions: Any = [(os.POSIX_SPAWN_DUP2, lock_fd, 0), (os.POSIX_SPAWN_DUP2, 0, 3)]
    actions += [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 1)]
    actions += [(os.POSIX_SPAWN_OPEN, 2, log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)]
    shell = ["/bin/sh", "-c", '("$@" 3<&-; :) &', "sh", *command]
    if not os.path.exists(shell[0]):
        run_briefly(command, env, 15)
        return
    pid = posix.posix_spawn(shell[0], shell, env, file_actions=actions, setpgroup=0)
    with optional():
        posix.waitpid(pid, 0)


def run_briefly(command: list[str], env: dict[str, str], seconds: float) -> bytes:
    """Run a program in a process group of its own, and return its standard error.

    Raises TimeoutError, after killing the program, if it stays silent for ``seconds``.
    """
    import posix

    ours, theirs = _socket.socketpair()
    errors = b""
    try:
        streams: Any = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 2)]
        streams += [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 1)]
        pid = posix.posix_spawn(command[0], command, env, file_actions=streams, setpgroup=0)
        theirs.close()
        ours.settimeout(seconds)
        try:
            while data := ours.recv(4096):
                errors += data
        except TimeoutError:
            with optional():
                posix.kill(pid, 9)
            raise
        finally:
            with optional():
                posix.waitpid(pid, 0)
    finally:
        ours.close()
        theirs.close()
    return errors
