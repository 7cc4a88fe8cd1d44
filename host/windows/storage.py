"""File and path operations of the store and the workers.

On Windows an open file can block a rename or a delete, and virus scanners open every new file.
"""

from __future__ import annotations

import ctypes
import os
import sys
import time
from ctypes import byref

from ortcache._host.windows import api, files, places, security
from ortcache._host.windows.api import DWORD, WORD, advapi, kernel
from ortcache._host.windows.places import openable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    _T = TypeVar("_T")

ENVIRONMENT_PYTHONS = ("Scripts\\python.exe", "python.exe")
SITE_PACKAGES = "Lib/site-packages"
HAS_LINKS = False
# The clock that stamps files ticks every 15.6 ms.
TICK_SECONDS = 0.02
LOCKS_OPEN_FILES = True
# Opening a file is slow here. It passes through every filter driver, and ONNX Runtime opens each
# file several times.
WORTH_A_FILE_BYTES = 4 << 20
# Report every kind of change except the access time, which our own reading changes.
WATCHDOG_OPTIONS: dict[str, Any] = {"notify_filter": 0x15F}
REPORTS_LOST_EVENTS = True

# A virus scanner can hold a large file for this long, and giving up would lose a build.
_RETRY_SECONDS = 30.0
_CLUSTER_BYTES = 4096
_BLOCK_BYTES = 1 << 20
_REQUIRING_OPLOCK = 0x40000
_FILE, _DACL, _PROTECTED = 1, 4, 0x80000000
_DRIVE_REMOTE = 4
# The offset of the flags in the process environment block, and the flag for long paths.
_FLAGS_AT, _LONG_PATH_AWARE = 3, 0x80


def is_untouched(path: str, seen: tuple[int, int, int, int, int]) -> bool:
    """Compare only the size and the times. Asking for the file's id costs more than the rest."""
    return files.query(files.size_and_times, path) == seen[2:]


def bytes_on_disk(found: os.stat_result) -> int:
    return -(-found.st_size // _CLUSTER_BYTES) * _CLUSTER_BYTES


def has_writer(fd: int) -> bool | None:
    """Try to open the file without sharing write access, which fails if it has a writer.

    Our oplock makes a writer that arrives meanwhile wait. On a file system without oplocks that
    writer would fail. So a file that has just changed is first left alone for one clock tick, and
    counts as being written if it changes again.
    """
    before = files.signature_of(fd)
    if abs(time.time() - before[-1] / 1e9) < TICK_SECONDS:
        time.sleep(TICK_SECONDS)
        if files.signature_of(fd) != before:
            return True
    try:
        handle = files.open_overlapped(
            files.readers[fd][0], share=api.SHARE_READ | api.SHARE_DELETE, flags=_REQUIRING_OPLOCK
        )
    except OSError as error:
        return True if error.winerror == api.SHARING_VIOLATION else None
    with api.Handle(handle):
        oplock = files.Oplock(handle) if files.readers[fd][1].is_granted else None
    if oplock:
        oplock.end()
    return False


def copy_contents(source: int, target: int) -> None:
    block, done = memoryview(bytearray(_BLOCK_BYTES)), 0
    with open(target, "wb", closefd=False) as out:
        while count := files.read_into(source, block, done):
            done += out.write(block[:count])


def retry_if_locked(call: Callable[..., _T], *arguments: Any) -> _T:
    deadline, pause = time.monotonic() + _RETRY_SECONDS, 0.005
    while True:
        try:
            return call(*arguments)
        except PermissionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(pause := min(1.5 * pause, 0.1))


def make_read_only(path: str | os.PathLike[str]) -> None:
    """Do nothing. The read-only attribute would also prevent deleting the file."""


def make_durable(path: str | os.PathLike[str]) -> None:
    """Flush a file. That needs write access, so nothing may be loading it.

    Folders need no flush, because NTFS journals them.
    """
    if not os.path.isdir(path):
        fd = retry_if_locked(files.open_file, path, os.O_RDWR)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def limit_files(most: int) -> Callable[[], None]:
    return lambda: None


def make_private(folder: str) -> None:
    present, rights, is_default = DWORD(), WORD(), DWORD()
    descriptor = security.private().contents.descriptor
    advapi.GetSecurityDescriptorDacl(descriptor, byref(present), byref(rights), byref(is_default))
    what = (openable(folder), _FILE, _DACL | _PROTECTED)
    if code := advapi.SetNamedSecurityInfoW(*what, None, None, rights.value, None):
        raise api.error(folder, code)


def is_absolute(name: str) -> bool:
    drive, rest = os.path.splitdrive(name)
    return len(drive) > 2 or (bool(drive) and rest[:1] in ("\\", "/"))


def as_typed(written: str) -> str:
    """Remove the quote that Windows PowerShell makes of a quoted path's trailing backslash."""
    return written.removesuffix('"') or written


def store_warnings(root: str) -> list[tuple[str, str]]:
    found = []
    if os.path.isdir(root) and not places.for_providers(os.path.join(root, "_")).isascii():
        text = f"{root} has no name in ASCII, and some providers can use no other"
        found.append((text, "set ORTCACHE_DIR to a path in ASCII"))
    if "\\windowsapps\\" in sys.base_prefix.lower() and "\\appdata\\" in root.lower():
        text = f"the Microsoft Store's Python hides what it writes to {root} from other Pythons"
        found.append((text, "use another Python, or set ORTCACHE_DIR to a folder outside AppData"))
    return found


def path_of_url(rest: str) -> str:
    if rest.lstrip("/")[1:2] == ":":
        return rest.lstrip("/")
    return rest if rest.startswith(("/", "\\", "~")) else f"//{rest}"


def allow_long_paths() -> None:
    """Set the flag that the machine's LongPathsEnabled would, as Go's runtime does."""
    flags = ctypes.c_ubyte.from_address(api.ntdll.RtlGetCurrentPeb() + _FLAGS_AT)
    flags.value |= _LONG_PATH_AWARE


def is_remote(path: str) -> bool:
    drive = os.path.splitdrive(places.real_path(path))[0]
    return drive.startswith("\\\\") or kernel.GetDriveTypeW(f"{drive}\\") == _DRIVE_REMOTE


def is_on_network(path: str) -> bool:
    return is_remote(path)
