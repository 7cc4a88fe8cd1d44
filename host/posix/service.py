"""Turning this process into a daemon, and setting up its socket.

Any app may start the daemon, which then serves all others. So it must not keep that app's terminal,
descriptors, signal handling, priority or resource limits.
"""

from __future__ import annotations

import _socket
import _thread
import os

from ortcache._host.posix import (
    SOCKET_NAME,
    Channel,
    optional,
    socket_path,
    soft_limit,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ortcache.host.posix.switchboard import Switchboard

# The resource limits that can make a build fail, with their names in messages.
_LIMITS = {"FSIZE": "file size", "AS": "memory", "DATA": "data memory", "CPU": "CPU time"}
# Below any of these limits, the daemon cannot work at all.
_LOWEST_LIMITS = {"NOFILE": 128, "FSIZE": 1 << 20, "CPU": 600}
_STACK_BYTES = 8 << 20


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
    with optional():
        os.setsid()
    null = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(null, standard)
    return True, writer


def become_service(in_background: bool) -> None:
    """Undo what the app that started us has set up for itself. Call it before any thread starts.

    With ``in_background``, also close the inherited files, and reset the priority and the soft
    limits. Hard limits stay as they are.
    """
    import signal

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.alarm(0)
    _raise_descriptor_limit()
    if in_background:
        os.closerange(3, 1 << 16)
        _set_soft_limit("STACK", _STACK_BYTES)
        _thread.stack_size(_STACK_BYTES)  # the C library has read the old limit already
        with optional():
            os.setpriority(os.PRIO_PROCESS, 0, 0)
        for name in (*_LIMITS, "NPROC"):
            _set_soft_limit(name, None)


def _raise_descriptor_limit() -> None:
    """Try ever higher limits: macOS refuses too many, and only root may exceed the hard limit."""
    with optional():
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        for wanted in sorted(n for n in (hard, 4096, 16384) if soft < n <= 16384):
            new_hard = hard if hard == resource.RLIM_INFINITY else max(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, new_hard))


def _set_soft_limit(name: str, value: int | None) -> None:
    """Set the soft ``RLIMIT_<name>``. None stands for the hard limit."""
    with optional():
        import resource

        which = getattr(resource, f"RLIMIT_{name}")
        hard = resource.getrlimit(which)[1]
        resource.setrlimit(which, (hard if value is None else value, hard))


def inherited() -> tuple[list[str], list[str]]:
    """Describe the restrictions that the daemon could not undo: resource limits, and others."""
    limits = [words for name, words in _LIMITS.items() if soft_limit(name) != float("inf")]
    other = []
    with optional():
        if (niceness := os.getpriority(os.PRIO_PROCESS, 0)) > 0:
            other.append(f"the niceness of {niceness}")
    for name, what in (("NOFILE", "open files"), ("NPROC", "processes")):
        if (limit := soft_limit(name)) < 1024:
            other.append(f"the limit of {limit} {what}")
    return limits, other


def is_crippled() -> bool:
    """Whether this process's limits are too low to serve any app."""
    return any(soft_limit(name) < minimum for name, minimum in _LOWEST_LIMITS.items())


def stop_signals() -> Callable[[], object]:
    """Return a function that blocks until this process is asked to stop.

    The signals go through a pipe, because a handler that took a lock could deadlock.
    """
    import signal

    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    return lambda: os.read(reader, 1)


def link_socket(root: str) -> None:
    """If the socket is outside the cache folder, link to it from its usual place inside.

    A client then does not have to compute where the socket is.
    """
    if (link := os.path.join(os.path.realpath(root), SOCKET_NAME)) != (path := socket_path(root)):
        if os.path.lexists(link):
            os.unlink(link)
        os.symlink(path, link)


def limit_waits(connected: Channel, receiving: float, sending: float) -> None:
    """Set the timeouts for receiving and sending, in seconds.

    They are socket options, because Python's own timeouts cost an extra system call each time.
    """
    import struct

    for option, seconds in ((_socket.SO_RCVTIMEO, receiving), (_socket.SO_SNDTIMEO, sending)):
        limit = struct.pack("ll", *divmod(int(seconds * 1e6), 10**6))
        connected.setsockopt(_socket.SOL_SOCKET, option, limit)


def open_switchboard(path: str, admits: Callable[[Channel], bool]) -> Switchboard:
    """Create the daemon's listener. ``admits`` decides whether to keep each new connection."""
    from ortcache.host.posix.switchboard import Switchboard

    return Switchboard(path, admits)
