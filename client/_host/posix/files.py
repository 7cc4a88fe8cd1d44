"""Signatures, reading, locks, and changing files that others may have open."""

from __future__ import annotations

import os

from ortcache._host.posix.calls import optional

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    T = TypeVar("T")

# Kernels stamp files from a clock that ticks at least every 10 ms.
TICK_SECONDS = 0.012
# Whether a file that is open or mapped may refuse to be written, renamed or deleted.
LOCKS_OPEN_FILES = False
# Below this size, opening one more file costs a load more than sharing it is worth.
WORTH_A_FILE_BYTES = 0


def signature(path: str | os.PathLike[str]) -> tuple[int, int, int, int, int] | None:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def signature_of(fd: int) -> tuple[int, int, int, int, int]:
    return from_stat(os.fstat(fd))


def from_stat(found: os.stat_result) -> tuple[int, int, int, int, int]:
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def is_untouched(path: str, seen: tuple[int, int, int, int, int]) -> bool:
    """For a file of ours whose name stands for its content."""
    return signature(path) == seen


def bytes_on_disk(found: os.stat_result) -> int:
    return found.st_blocks * 512


def open_file(path: str, flags: int) -> int:
    """One of ours, which others may rename or delete meanwhile. A new one is private."""
    return os.open(path, flags, 0o600)


def open_to_read(path: str) -> int:
    """A user's file, for the functions below. Raises BlockingIOError if a writer keeps us out."""
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)


def stop_reading(fd: int) -> None:
    os.close(fd)


def read_at(fd: int, length: int, offset: int) -> bytes:
    return os.pread(fd, length, offset)


def read_into(fd: int, block: memoryview, offset: int) -> int:
    """``preadv`` saves a copy, but not every Python has it. ``pread`` reports any real error."""
    with optional():
        return os.preadv(fd, [block], offset)
    data = os.pread(fd, len(block), offset)
    block[: len(data)] = data
    return len(data)


def copy_contents(source: int, target: int) -> None:
    import shutil

    with open(source, "rb", closefd=False) as given, open(target, "wb", closefd=False) as out:
        shutil.copyfileobj(given, out, 1 << 20)


def map_safely(fd: int, offset: int, length: int) -> Any:
    """A mapping of this part, or None unless the file can be counted on not to be cut meanwhile."""
    return None


def nameless_file() -> tuple[int, str] | None:
    """An empty file on no disk, and the path by which this user's other processes can open it."""
    return None


def retry_if_locked(call: Callable[..., T], *arguments: Any) -> T:
    """Open, rename or delete one of our files, which a virus scanner may hold for a moment."""
    return call(*arguments)


def make_read_only(path: str | os.PathLike[str]) -> None:
    os.chmod(path, 0o400)


def flock(fd: int, *, shared: bool = False) -> bool:
    """Try for a lock on a whole file, which ends when all its descriptors are closed."""
    import fcntl

    try:
        fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def lock_folder(path: str) -> int | None:
    """Try for a lock that lasts until the descriptor is closed."""
    fd = os.open(path, os.O_RDONLY)
    is_locked = False
    try:
        is_locked = flock(fd)
    finally:
        if not is_locked:
            os.close(fd)
    return fd if is_locked else None


def unlock_folder(fd: int) -> None:
    """Closing is not enough if another thread has forked meanwhile."""
    import fcntl

    fcntl.flock(fd, fcntl.LOCK_UN)


def lock_byte(fd: int, offset: int) -> bool:
    """Try for a shared lock, which ends when this process closes any descriptor of the file."""
    import fcntl

    with optional():
        fcntl.lockf(fd, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, offset)
        return True
    return False


def unlock_byte(fd: int, offset: int) -> None:
    import fcntl

    fcntl.lockf(fd, fcntl.LOCK_UN, 1, offset)


def file_size_limit() -> float:
    """A write beyond it ends a process that does not ignore SIGXFSZ."""
    return soft_limit("FSIZE")


def soft_limit(name: str) -> float:
    """This process's ``RLIMIT_<name>``. It is infinite if there is none, or it cannot be read."""
    with optional():
        import resource

        most = resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))[0]
        if most != resource.RLIM_INFINITY:
            return most
    return float("inf")


def descriptor_limit() -> int:
    """The C library answers with a default if a sandbox hides the limit."""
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


def limit_files(most: int) -> Callable[[], None]:
    """No file of this process may outgrow that, until the function returned is called."""
    return limit_resource("FSIZE", most)


def limit_resource(name: str, most: int) -> Callable[[], None]:
    """Set ``RLIMIT_<name>`` if it is unlimited, and return the function that lifts it again."""
    with optional():
        import resource

        which = getattr(resource, f"RLIMIT_{name}")
        soft, hard = resource.getrlimit(which)
        if soft == resource.RLIM_INFINITY:
            resource.setrlimit(which, (most, hard))
            return lambda: resource.setrlimit(which, (soft, hard))
    return lambda: None
