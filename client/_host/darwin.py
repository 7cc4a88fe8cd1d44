"""macOS. ``linux`` describes each function."""

from __future__ import annotations

import os
import sys

from ortcache._host.generic import *  # noqa: F403
from ortcache._host.posix import *  # noqa: F403

TYPE_CHECKING = False
if TYPE_CHECKING:
    from _socket import socket
    from collections.abc import Callable
    from typing import Any

SERVICE_MANAGER = "launchd"
HAS_NATIVE_LIBRARY = False
LIBRARY_SUFFIX = ".dylib"
LIBRARY_FOLDERS: tuple[str, ...] = ()
LIBRARY_PATH = "DYLD_LIBRARY_PATH"
WATCHDOG_OPTIONS: dict[str, Any] = {}
REPORTS_LOST_EVENTS = False


def cache_home() -> str:
    return os.environ.get("XDG_CACHE_HOME") or "~/Library/Caches"


def peer_uid(connected: socket) -> int:
    credentials = connected.getsockopt(0, 1, 76)  # SOL_LOCAL, LOCAL_PEERCRED, struct xucred
    return int.from_bytes(credentials[4:8], sys.byteorder)


def peer_pid(connected: socket) -> int:
    return connected.getsockopt(0, 2)  # SOL_LOCAL, LOCAL_PEERPID


class Process:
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
    return not _output("/bin/df", "-l", path).partition("\n")[2]  # -l lists only local ones


def is_daemon(pid: int, lock: str) -> bool:
    if "ortcache.daemon" not in _output("/bin/ps", "-ww", "-o", "command=", "-p", str(pid)):
        return False
    return _output("/usr/sbin/lsof", "-t", "-a", "-p", str(pid), "--", lock) == str(pid)


def _output(*command: str) -> str:
    import subprocess

    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    return done.stdout.strip()


def kill_on_close(read_end: int, group: int) -> None:
    """Workers end when their standard input does."""


def free_memory() -> int | None:
    return None


def make_first_victim(pid: int) -> None:
    pass


def end_with_parent() -> None:
    pass


def is_byte_locked(fd: int, offset: int) -> bool:
    import fcntl
    import struct

    asked = struct.pack("qqihh", offset, 1, 0, fcntl.F_WRLCK, os.SEEK_SET)
    return bool(struct.unpack("qqihh", fcntl.fcntl(fd, fcntl.F_GETLK, asked))[3] != fcntl.F_UNLCK)


def cpu_features() -> str:
    import ctypes

    brand, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    ctypes.CDLL(None).sysctlbyname(b"machdep.cpu.brand_string", brand, ctypes.byref(size), None, 0)
    return f"{os.uname().machine} {brand.value.decode().strip()}"


def accelerators() -> str:
    return f"Darwin {os.uname().release}"


def gpus(driver: str) -> list[str]:
    return []


def limit_memory(more: int) -> Callable[[], None]:
    return lambda: None  # mappings count toward no limit


def make_durable(path: str | os.PathLike[str]) -> None:
    """fsync leaves the data in the drive's cache. Some file systems know nothing stronger."""
    import fcntl

    fd = os.open(path, os.O_RDONLY)
    try:
        fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
    except OSError:
        os.fsync(fd)
    finally:
        os.close(fd)


def activity(pid: int) -> tuple[bool, str] | None:
    return None
