"""The system calls that are specific to macOS. ``linux`` documents each function."""

from __future__ import annotations

import os

from ortcache._host.darwin import output_of
from ortcache.host.generic import *  # noqa: F403
from ortcache.host.posix import *  # noqa: F403

TYPE_CHECKING = False
if TYPE_CHECKING:
    from _socket import socket
    from collections.abc import Callable
    from typing import Any

SERVICE_MANAGER = "launchd"
HAS_NATIVE_LIBRARY = False
WATCHDOG_OPTIONS: dict[str, Any] = {}
REPORTS_LOST_EVENTS = False


def peer_pid(connected: socket) -> int:
    return connected.getsockopt(0, 2)  # SOL_LOCAL, LOCAL_PEERPID


class Process:
    """macOS does not tell how an unrelated process ended, so the exit code is always unknown."""

    def __init__(self, pid: int) -> None:
        pass

    def has_ended(self) -> bool:
        return True

    def exit_code(self) -> int | None:
        return None

    def close(self) -> None:
        pass


def has_writer(fd: int) -> bool | None:
    return None


def is_remote(path: str) -> bool:
    return False


def is_on_network(path: str) -> bool:
    return not output_of("/bin/df", "-l", path).partition("\n")[2]  # -l lists only local ones


def kill_on_close(read_end: int, group: int) -> None:
    """Do nothing. A worker exits by itself when its standard input closes."""


def free_memory() -> int | None:
    return None


def make_first_victim(pid: int) -> None:
    """Do nothing, because macOS has no OOM score."""


def end_with_parent() -> None:
    """Do nothing, because macOS has no parent-death signal."""


def private_memory() -> int:
    return 0


def limit_memory(more: int) -> Callable[[], None]:
    return lambda: None  # mappings count toward no limit


def make_durable(path: str | os.PathLike[str]) -> None:
    """Use F_FULLFSYNC where it is supported, since fsync leaves data in the drive's cache."""
    import fcntl

    fd = os.open(path, os.O_RDONLY)
    try:
        fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
    except OSError:
        os.fsync(fd)
    finally:
        os.close(fd)
