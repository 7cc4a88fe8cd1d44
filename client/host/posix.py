"""What Linux and macOS share."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container


def crash_signals() -> Container[int]:
    """Those that a process's own code brings on it."""
    from signal import SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTRAP

    return SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTRAP


def lock_byte(fd: int, offset: int, *, exclusive: bool = False) -> bool:
    """Try for a lock that ends with this process, or when it closes any descriptor of the file."""
    import fcntl

    try:
        fcntl.lockf(fd, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB, 1, offset)
    except (BlockingIOError, PermissionError):
        return False
    return True


def unlock_byte(fd: int, offset: int) -> None:
    import fcntl

    fcntl.lockf(fd, fcntl.LOCK_UN, 1, offset)


def descriptor_limit() -> int:
    return os.sysconf("SC_OPEN_MAX")


def above_standard_streams(fd: int) -> int:
    """Move a descriptor out of the way of an app that has closed its streams."""
    if fd > 2:
        return fd
    import fcntl

    try:
        return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
    finally:
        os.close(fd)


def copy_contents(source: int, target: int) -> None:
    with open(target, "wb", closefd=False) as out:
        while block := os.read(source, 1 << 20):
            out.write(block)
