"""Turning this process into a daemon.

Any app may start the daemon, which then serves all others. So it must not keep that app's terminal,
descriptors, signal handling, priority or resource limits.
"""

from __future__ import annotations

import _thread
import os

from ortcache.host.posix.processes import attempt

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_LIMITS = {"FSIZE": "file size", "AS": "memory", "DATA": "data memory", "CPU": "CPU time"}


def detach(arguments: list[str]) -> tuple[bool, int]:
    """Fork a process with no terminal. Return whether this is that process, and an end of a pipe.

    The new process gets the writing end, and its parent the reading end. ``arguments`` are for
    Windows, which cannot fork and starts Python again with them.
    """
    reader, writer = os.pipe()
    if os.fork():
        os.close(writer)
        return False, reader
    os.close(reader)
    os.setsid()
    null = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(null, standard)
    return True, writer


def become_service(shed: bool) -> None:
    """Undo what the app that started us has set up for itself. Call it before any thread starts.

    With ``shed``, also close its files, and reset its priority and soft limits. Hard limits stay.
    """
    import resource
    import signal

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.alarm(0)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Raise it in steps, since macOS refuses a high limit, and only root may exceed the hard one.
    for wanted in sorted(n for n in (hard, 4096, 16384) if soft < n <= 16384):
        limits = (wanted, hard if hard < 0 else max(wanted, hard))
        attempt(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    if shed:
        os.closerange(3, 1 << 16)
        attempt(
            resource.setrlimit,
            resource.RLIMIT_STACK,
            (8 << 20, resource.getrlimit(resource.RLIMIT_STACK)[1]),
        )
        _thread.stack_size(8 << 20)  # the C library has read the old limit already
        attempt(os.setpriority, os.PRIO_PROCESS, 0, 0)
        for limit in (getattr(resource, f"RLIMIT_{name}") for name in (*_LIMITS, "NPROC")):
            attempt(resource.setrlimit, limit, (resource.getrlimit(limit)[1],) * 2)


def inherited() -> tuple[list[str], list[str]]:
    """Describe the inherited limits that can fail a build, and then the other restrictions."""
    import resource

    limits = [
        words
        for name, words in _LIMITS.items()
        if resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))[0] != resource.RLIM_INFINITY
    ]
    niceness = os.getpriority(os.PRIO_PROCESS, 0)
    other = [f"the niceness of {niceness}"] if niceness > 0 else []
    for limit, what in (
        (resource.RLIMIT_NOFILE, "open files"),
        (resource.RLIMIT_NPROC, "processes"),
    ):
        if 0 <= (most := resource.getrlimit(limit)[0]) < 1024:
            other.append(f"the limit of {most} {what}")
    return limits, other


def is_crippled() -> bool:
    """Whether this process's limits are too low to serve any app."""
    import resource

    lowest = {resource.RLIMIT_NOFILE: 128, resource.RLIMIT_FSIZE: 1 << 20, resource.RLIMIT_CPU: 600}
    return any(0 <= resource.getrlimit(limit)[0] < least for limit, least in lowest.items())


def stop_signals() -> Callable[[], object]:
    """Return a function that waits for a signal to stop. A handler that locked could deadlock."""
    import signal

    heard, told = os.pipe()
    os.set_blocking(told, False)
    signal.set_wakeup_fd(told)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    return lambda: os.read(heard, 1)
