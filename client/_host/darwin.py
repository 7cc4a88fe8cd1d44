"""The system calls of the client on macOS. ``linux`` documents each function."""

from __future__ import annotations

import os
import sys

from ortcache._host.posix import *  # noqa: F403

TYPE_CHECKING = False
if TYPE_CHECKING:
    from _socket import socket
    from typing import Any

LIBRARY_SUFFIX = ".dylib"
LIBRARY_FOLDERS: tuple[str, ...] = ()
LIBRARY_PATH = "DYLD_LIBRARY_PATH"


def cache_home() -> str:
    return os.environ.get("XDG_CACHE_HOME") or "~/Library/Caches"


def peer_uid(connected: socket) -> int:
    credentials = connected.getsockopt(0, 1, 76)  # SOL_LOCAL, LOCAL_PEERCRED, struct xucred
    return int.from_bytes(credentials[4:8], sys.byteorder)


def is_byte_locked(fd: int, offset: int) -> bool:
    import fcntl
    import struct

    request = struct.pack("qqihh", offset, 1, 0, fcntl.F_WRLCK, os.SEEK_SET)
    return bool(struct.unpack("qqihh", fcntl.fcntl(fd, fcntl.F_GETLK, request))[3] != fcntl.F_UNLCK)


def usable_cores() -> int:
    return os.cpu_count() or 1


def release_memory() -> None:
    """Do nothing. Only glibc has to be asked to return freed memory."""


def share_of_mappings() -> float:
    return 0  # there is no such limit


def map_safely(fd: int, offset: int, length: int) -> Any:
    """Return None, because macOS has no leases to keep a mapped file from being truncated."""
    return None


def is_daemon(pid: int, lock: str) -> bool:
    if "ortcache.daemon" not in output_of("/bin/ps", "-ww", "-o", "command=", "-p", str(pid)):
        return False
    return output_of("/usr/sbin/lsof", "-t", "-a", "-p", str(pid), "--", lock) == str(pid)


def activity(pid: int) -> tuple[bool, str] | None:
    return None


def cpu_features() -> str:
    import ctypes

    brand, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    ctypes.CDLL(None).sysctlbyname(b"machdep.cpu.brand_string", brand, ctypes.byref(size), None, 0)
    return f"{os.uname().machine} {brand.value.decode().strip()}"


def process_architecture() -> str | None:
    return os.uname().machine


def kernel_release() -> str:
    return ""


def accelerators() -> str:
    return f"Darwin {os.uname().release}"


def gpus(driver: str) -> list[str]:
    return []


def output_of(*command: str) -> str:
    """Run a command, and return its standard output."""
    import subprocess

    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    return done.stdout.strip()
