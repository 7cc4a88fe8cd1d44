"""The system calls that are specific to Linux: /proc, pidfds, leases and cgroups.

A sandbox or an old kernel may deny any of these, so each has a fallback.
"""

from __future__ import annotations

import _socket
import os
import sys

from ortcache._host.linux_procfs import read, stat_fields
from ortcache._host.posix import optional
from ortcache.host.posix import *  # noqa: F403
from ortcache.host.posix import files, service

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# What starts the daemon at login.
SERVICE_MANAGER = "systemd"
# Whether the C client is built for this system.
HAS_NATIVE_LIBRARY = True
WATCHDOG_OPTIONS: dict[str, Any] = {}
# Whether the system says so when it has dropped file events.
REPORTS_LOST_EVENTS = True
# The number of the ioprio_set system call on each architecture. The C library has no wrapper.
_IOPRIO_SET = {"x86_64": 251, "aarch64": 30}
# File systems that another machine can change without causing an event or breaking a lease here.
_NETWORK = ("nfs", "cifs", "smb", "ceph", "lustre", "gpfs", "beegfs", "afs", "wekafs", "panfs")
_REMOTE = (*_NETWORK, "9p", "fuse.", "fuse ", "virtiofs", "vboxsf")
# FUSE file systems with which containers get this machine's own files.
_CONTAINER_FUSE = ("fuse.fuse-overlayfs", "fuse.grpcfuse", "fuse.osxfs")
_MAX_LINKS = 40
# Older glibc initializes libpthread before the preloaded library, and AddressSanitizer then refuses
# to start.
_OLDEST_GLIBC = (2, 34)
# The links in /proc/PID that determine which file a path leads to.
_M_PERTURB, _M_ARENA_MAX = -6, -8
_ROOT_LINKS = ("ns/mnt", "root")
# From linux/pidfd.h, since 6.15: the request, the size of its answer, and the bit for the exit.
_PIDFD_GET_INFO, _PIDFD_INFO_BYTES, _PIDFD_INFO_EXIT = 0xC040FF0B, 64, 8
# These system calls have the same numbers on every architecture.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_SET_PARENT_DEATH_SIGNAL = 1
# For cgroups v2 and v1: the mount point, the files with the limit and the usage, and the counters
# of page cache that can be reclaimed.
_CGROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file active_file"),
    "memory": (
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file total_active_file",
    ),
}
# The targets of this process's own root links, once they have been read.
_own_targets: list[str] = []


def peer_pid(connected: _socket.socket) -> int:
    """Return the process at the other end, or 0 if it is outside this PID namespace."""
    ucred = connected.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    return int.from_bytes(ucred[:4], sys.byteorder)


class Root:
    """The root folder and mount namespace of a client, which can change while it is connected."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        # The links stay open, because reading an open link is three times as fast as by its path.
        self._links: list[int] = []

    def is_ours(self) -> bool:
        """Whether every path leads to the same file for that process as for this one."""
        try:
            for name in _ROOT_LINKS[len(self._links) :]:
                self._links.append(os.open(f"/proc/{self._pid}/{name}", os.O_PATH | os.O_NOFOLLOW))
            return [os.readlink("", dir_fd=link) for link in self._links] == _own_root()
        except OSError:
            # The mounts can be read where the links cannot, as for a program with capabilities.
            if self._pid <= 0:
                return False
            theirs = read(f"/proc/{self._pid}/mountinfo")
            return theirs == read("/proc/self/mountinfo")

    def close(self) -> None:
        while self._links:
            os.close(self._links.pop())


def _own_root() -> list[str]:
    if not _own_targets:
        _own_targets[:] = [os.readlink(f"/proc/self/{name}") for name in _ROOT_LINKS]
    return _own_targets


def identity_as(pid: int, path: str) -> tuple[int, int] | None:
    """Return the device and inode that process ``pid`` finds at the path, or None if there is none.

    Raises OSError if we may not inspect that process. Symlinks are resolved here step by step,
    because the kernel would resolve an absolute one from our own root.
    """
    root = f"/proc/{pid}/root"
    os.stat(root)
    done: list[str] = []
    steps, links = path.split("/")[::-1], 0
    try:
        while steps and links <= _MAX_LINKS:
            step = steps.pop()
            if step == "..":
                del done[-1:]
            elif os.path.islink(here := "/".join([root, *done, step])):
                target, links = os.readlink(here), links + 1
                if target.startswith("/"):
                    done = []
                steps += target.split("/")[::-1]
            elif step not in ("", "."):
                done.append(step)
        found = None if steps else os.stat("/".join([root, *done]))
        return (found.st_dev, found.st_ino) if found else None
    except OSError:
        return None


class Process:
    """Watches a process that is not our child, such as an app, to learn how it ended."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        try:
            self._fd = _libc("syscall", _PIDFD_OPEN, pid, 0)
        except OSError:
            self._fd = -1

    def has_ended(self) -> bool:
        """Whether the process has ended. This is also True if it cannot be watched."""
        import select

        if self._fd < 0:
            return True
        poll = select.poll()
        poll.register(self._fd)
        return bool(poll.poll(0))

    def exit_code(self) -> int | None:
        """Return the exit code as subprocess would, 0 while it runs, or None if it is unknown."""
        import fcntl

        if self._fd < 0:
            return None
        fields = stat_fields(self._pid)
        try:
            try:
                # If this succeeds the process has not been reaped, so those fields were its own.
                _libc("syscall", _PIDFD_SEND_SIGNAL, self._fd, 0, None, 0)
                status = int(fields[49])
            except ProcessLookupError:
                request = _PIDFD_INFO_EXIT.to_bytes(8, sys.byteorder).ljust(
                    _PIDFD_INFO_BYTES, b"\0"
                )
                info = fcntl.ioctl(self._fd, _PIDFD_GET_INFO, request)
                if not int.from_bytes(info[:8], sys.byteorder) & _PIDFD_INFO_EXIT:
                    return None
                status = int.from_bytes(info[60:], sys.byteorder)
            return os.waitstatus_to_exitcode(status)
        except (OSError, IndexError, ValueError):
            return None

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1


def has_writer(fd: int) -> bool | None:
    """Whether any process has this file open or mapped for writing, or None if that is unknown."""
    import fcntl

    from ortcache._host.linux_leases import take_read_lease

    try:
        take_read_lease(fd)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return None if _file_system(os.fstat(fd).st_dev).startswith(_REMOTE) else True
    except (OSError, AttributeError):
        return None
    return False


def cannot_preload() -> str | None:
    """Return why the library for native apps cannot be preloaded here, or None if it can."""
    try:
        libc = os.confstr("CS_GNU_LIBC_VERSION") or ""
    except (ValueError, OSError):
        libc = ""
    if not libc.startswith("glibc "):
        return "that takes glibc, and this system has another C library, such as musl"
    if tuple(int(part) for part in libc[6:].split(".")[:2]) < _OLDEST_GLIBC:
        return f"that takes glibc {'.'.join(map(str, _OLDEST_GLIBC))}, and this system has {libc}"
    return None


def nameless_file() -> tuple[int, str] | None:
    """Create an empty file in memory. Return its descriptor, and a path for other processes."""
    try:
        fd = _libc("memfd_create", b"ortcache", 1)  # MFD_CLOEXEC
    except OSError:
        return None
    return fd, f"/proc/{os.getpid()}/fd/{fd}"


def is_remote(path: str) -> bool:
    """Whether the files here can change without this machine's kernel knowing."""
    return _file_system(os.stat(path).st_dev).startswith(_REMOTE)


def is_on_network(path: str) -> bool:
    """Whether other machines may mount this path too. A virtual machine's share does not count."""
    kind = _file_system(os.stat(path).st_dev)
    return kind.startswith((*_NETWORK, "fuse.", "fuse ")) and not kind.startswith(_CONTAINER_FUSE)


def _file_system(device: int) -> str:
    """Return the type of the file system on this device, followed by its source and options."""
    number = f"{os.major(device)}:{os.minor(device)}"
    for line in read("/proc/self/mountinfo").splitlines():
        if line.split()[2] == number:
            return line.partition(" - ")[2]
    return ""


def kill_on_close(read_end: int, group: int) -> None:
    """Have the kernel kill a process group when the other end of its pipe closes.

    Unlike a thread in the worker, this needs no GIL, which a compiler may hold for minutes. Where
    it is denied, workers still end when they next read their standard input.
    """
    import fcntl
    import signal

    with optional():
        fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)


def use_one_heap() -> None:
    """Call this before any thread starts. ``release_memory`` cannot empty the heaps of threads."""
    with optional():
        _libc("mallopt", _M_ARENA_MAX, 1)


def private_memory() -> int:
    """Return how many bytes of this process's memory no other can share, or 0 if unknown."""
    fields = read("/proc/self/status").partition("RssAnon:")[2].split()
    return int(fields[0]) << 10 if fields else 0


def fill_new_memory(byte: int | None) -> None:
    """Have malloc fill what it returns with this byte, to show reads of uninitialized memory."""
    with optional():
        _libc("mallopt", _M_PERTURB, 0 if byte is None else byte ^ 0xFF)


def free_memory() -> int | None:
    """Return how many bytes can be allocated without swapping or exceeding a cgroup's limit."""
    fields = read("/proc/meminfo").partition("MemAvailable:")[2].split()
    amounts = [int(fields[0]) << 10] if fields else []
    for _, kind, group in (line.split(":", 2) for line in read("/proc/self/cgroup").splitlines()):
        if kind in _CGROUPS:
            root, limit, used, droppable = _CGROUPS[kind]
            steps = group.split("/")
            for folder in {root + "/".join(steps[:n]) for n in range(len(steps) + 1)}:
                allowed, usage = (read(f"{folder}/{name}").strip() for name in (limit, used))
                if allowed.isdigit() and usage.isdigit():
                    stats = (line.split() for line in read(f"{folder}/memory.stat").splitlines())
                    cached = sum(int(one[1]) for one in stats if one[0] in droppable.split())
                    amounts.append(int(allowed) - int(usage) + cached)
    return min(amounts, default=None)


def limit_memory(more: int) -> Callable[[], None]:
    """Let this process allocate only ``more`` further bytes. Return a function that undoes this."""
    if not (pages := read("/proc/self/statm").split()):
        return lambda: None
    return files.limit_resource("DATA", int(pages[5]) * os.sysconf("SC_PAGE_SIZE") + more)


def make_first_victim(pid: int) -> None:
    """Tell the out-of-memory killer to choose this process before any app."""
    with optional(), open(f"/proc/{pid}/oom_score_adj", "w") as score:
        score.write("1000")


def end_with_parent() -> None:
    """Have the kernel kill this process when its parent exits."""
    import signal

    with optional():
        _libc("prctl", _SET_PARENT_DEATH_SIGNAL, signal.SIGKILL.value)


def any_event(folder: str) -> Callable[[], bool]:
    """Return a function that says if a file in the folder may have changed since its last call."""
    from ortcache.host.inotify import AnyEvent

    return AnyEvent(folder)


def watch_limit() -> int | None:
    """Return how many folders this user may watch in total, or None if there is no limit."""
    text = read("/proc/sys/fs/inotify/max_user_watches")
    return int(text) if text else None


def make_durable(path: str | os.PathLike[str]) -> None:
    """Flush a file or a folder to the disk, if its file system can do that."""
    import errno

    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM):
            raise
    finally:
        os.close(fd)


def folder_events() -> Any:
    """Return the class that reports events for single folders, or None if the system has none."""
    from ortcache.host.inotify import Inotify

    return Inotify


def become_service(in_background: bool) -> None:  # type: ignore[no-redef]
    """As in ``posix``, and also reset the CPU affinity, scheduling, OOM score and I/O priority."""
    if in_background:
        with optional():
            os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
        with optional():
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        with optional(), open("/proc/self/oom_score_adj", "w") as score:
            score.write("0")
        if number := _IOPRIO_SET.get(os.uname().machine):
            with optional():
                _libc("syscall", number, 1, 0, 0)  # this process, to the default class
    service.become_service(in_background)


def inherited() -> tuple[list[str], list[str]]:  # type: ignore[no-redef]
    """As in ``posix``, and also report the idle scheduling class."""
    limits, other = service.inherited()
    with optional():
        if os.sched_getscheduler(0) == os.SCHED_IDLE:
            other.append("the idle scheduling class")
    return limits, other


def _libc(name: str, *arguments: int | bytes | None) -> int:
    from ortcache.host import libc

    return libc.call(name, *arguments)
