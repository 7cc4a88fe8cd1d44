"""Starting workers, stopping processes, and interpreting exit codes.

An exit code is as ``subprocess`` reports it: negative if a signal ended the process.
"""

from __future__ import annotations

import os

from ortcache._host.posix import (
    optional,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ortcache.host.posix.child import Child

# Whether one thread may wait for standard input while another loads libraries.
READS_IN_BACKGROUND = True
# The step in which a process's CPU time is counted.
CPU_TICK_SECONDS = 0.0


def is_crash(code: int) -> bool:
    """Whether the process died of its own fault, and was not killed from outside."""
    from signal import SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTRAP

    return -code in (SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTRAP)


def describe_exit(code: int) -> str:
    """Return a phrase that completes a sentence such as "the worker ..."."""
    from signal import Signals

    return f"was ended by {Signals(-code).name}" if -32 < code < 0 else f"exited with {code}"


def was_killed(code: int) -> bool:
    """Whether the process was killed from outside or crashed, and did not exit by itself."""
    return code < 0


def app_exit(code: int) -> int:
    """Translate an exit code of 128 + N, for a crash signal N, into death by that signal.

    A program that handles its own crash often exits in this way, as a shell would report it.
    """
    return 128 - code if is_crash(128 - code) else code


def start_child(command: list[str], env: dict[str, str], is_low: bool) -> Child:
    """Start a worker process. With ``is_low``, it runs at a low priority."""
    from ortcache.host.posix.child import Child

    return Child(command, env, is_low)


def ask_to_stop(pid: int) -> None:
    """Ask a daemon to shut down, and resume it if it is suspended."""
    _signal(pid, "SIGTERM", "SIGCONT")


def kill(pid: int) -> None:
    _signal(pid, "SIGKILL")


def _signal(pid: int, *names: str) -> None:
    import signal

    for name in names:
        with optional():
            os.kill(pid, getattr(signal, name))
