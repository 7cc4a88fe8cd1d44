"""Read leases, which keep writers away from a file while it is mapped.

Reading a mapping raises SIGBUS if the file has been truncated, and that would kill the app.
"""

from __future__ import annotations

import os

from ortcache._host import posix

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Another user's file is mapped only if it has not changed for this long.
_UNCHANGED_SECONDS = 5.0


def take_read_lease(fd: int) -> None:
    """Make writers wait until the lease is released or the file is closed.

    Raises BlockingIOError if the file is already open for writing.
    """
    import fcntl

    # The holder of a lease is signalled when a writer arrives. The default signal, SIGIO, would
    # kill this process, but SIGURG is ignored.
    fcntl.fcntl(fd, fcntl.F_SETSIG, __import__("_signal").SIGURG)
    fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)


def map_safely(fd: int, offset: int, length: int) -> Any:
    """Map part of a file, or return None if the file might be truncated while it is mapped.

    Only a file's owner can take a lease. Another user's file is mapped without one if we cannot
    write to it and it has not changed recently.
    """
    import mmap
    import time

    try:
        try:
            take_read_lease(fd)
        except PermissionError:
            is_unchanged = time.time() - os.fstat(fd).st_ctime > _UNCHANGED_SECONDS
            if not is_unchanged or posix.may_write(f"/proc/self/fd/{fd}"):
                return None
        return mmap.mmap(fd, length, access=mmap.ACCESS_READ, offset=offset)
    except (OSError, ValueError, AttributeError):
        return None
