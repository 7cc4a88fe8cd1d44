"""The system calls of the client on Linux, in addition to those in ``posix``.

A cache hit from a running daemon needs none of the larger functions. Those are imported on use from
``linux_leases`` and ``linux_procfs``, and are documented there.
"""

from __future__ import annotations

import _io
import _socket
import os
import sys

from ortcache._host import posix
from ortcache._host.posix import *  # noqa: F403

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

LIBRARY_SUFFIX = ".so"
# Globs for the folders in which the libraries of execution providers are usually installed.
LIBRARY_FOLDERS = ("/usr/lib/*-linux-gnu", "/usr/lib64", "/usr/local/cuda/lib64", "/opt/rocm/lib")
LIBRARY_PATH = "LD_LIBRARY_PATH"


def cache_home() -> str:
    """Return the folder that holds the user's caches. It may start with "~"."""
    return os.environ.get("XDG_CACHE_HOME") or "~/.cache"


def peer_uid(connected: _socket.socket) -> int:
    """Return the user at the other end of a connection."""
    ucred = connected.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    return int.from_bytes(ucred[4:8], sys.byteorder)


def is_byte_locked(fd: int, offset: int) -> bool:
    """Whether another process has locked this byte. Our own locks are not affected."""
    import fcntl
    import struct

    request = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, offset, 1, 0)
    with posix.optional():
        found = fcntl.fcntl(fd, fcntl.F_GETLK, request)
        return bool(struct.unpack_from("h", found)[0] != fcntl.F_UNLCK)
    return False


def usable_cores() -> int:
    with posix.optional():
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def share_of_mappings() -> float:
    """Return which share of its limit of memory mappings this process uses, or 0 if unknown."""
    with posix.optional():
        return _read("/proc/self/maps").count(b"\n") / int(_read("/proc/sys/vm/max_map_count"))
    return 0


def _read(path: str) -> bytes:
    """Not with ``open``, which an app's tests often replace with a mock."""
    with _io.FileIO(path) as file:
        return file.readall()


def release_memory() -> None:
    """Return freed memory to the system. glibc otherwise keeps it for each thread."""
    with posix.optional():
        import ctypes

        ctypes.CDLL(None).malloc_trim(0)


def map_safely(fd: int, offset: int, length: int) -> Any:
    from ortcache._host import linux_leases

    return linux_leases.map_safely(fd, offset, length)


def is_daemon(pid: int, lock: str) -> bool:
    from ortcache._host import linux_procfs

    return linux_procfs.is_daemon(pid, lock)


def activity(pid: int) -> tuple[bool, str] | None:
    from ortcache._host import linux_procfs

    return linux_procfs.activity(pid)


def cpu_features() -> str:
    from ortcache._host import linux_cpu

    return linux_cpu.features()


def process_architecture() -> str | None:
    """Return this process's architecture, if it can differ from the daemon's, as under Rosetta."""
    return None


def kernel_release() -> str:
    """Return what ``accelerators`` gives as the version of a driver that is part of the kernel."""
    return os.uname().release


def accelerators() -> str:
    from ortcache._host import linux_procfs

    return linux_procfs.accelerators()


def gpus(driver: str) -> list[str]:
    from ortcache._host import linux_procfs

    return linux_procfs.gpus(driver)
