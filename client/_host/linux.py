"""Linux."""

from __future__ import annotations

import _socket
import os
import sys

from ortcache._host import posix
from ortcache._host.posix import *  # noqa: F403

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

SERVICE_MANAGER = "systemd"
HAS_NATIVE_LIBRARY = True
LIBRARY_SUFFIX = ".so"
# Globs for where providers' libraries are installed.
LIBRARY_FOLDERS = ("/usr/lib/*-linux-gnu", "/usr/lib64", "/usr/local/cuda/lib64", "/opt/rocm/lib")
LIBRARY_PATH = "LD_LIBRARY_PATH"
WATCHDOG_OPTIONS: dict[str, Any] = {}
REPORTS_LOST_EVENTS = True
# By machine: the numbers of ioprio_set, which the C library does not wrap.
_IOPRIO_SET = {"x86_64": 251, "aarch64": 30}
# File systems that another machine can change, with no event and no lease to tell of it.
_NETWORK = ("nfs", "cifs", "smb", "ceph", "lustre", "gpfs", "beegfs", "afs", "wekafs", "panfs")
_REMOTE = (*_NETWORK, "9p", "fuse.", "fuse ", "virtiofs", "vboxsf")
# FUSE file systems with which containers get this machine's own files.
_CONTAINER_FUSE = ("fuse.fuse-overlayfs", "fuse.grpcfuse", "fuse.osxfs")
# The instruction sets that kernels choose by. Other flags vary with the hypervisor and microcode.
_X86 = ("sse", "ssse", "avx", "amx", "fma", "f16c")
_ARM = ("asimd", "sve", "sme", "i8mm", "bf16", "fphp")
_GPU_DRIVERS = {"cuda": ("libcuda.so.1", "nvidia"), "hip": ("libamdhip64.so", "amdgpu")}
_MAX_LINKS = 40
_AT_REST_SECONDS = 5.0
# Before this, libpthread is initialized ahead of the preloaded library, which AddressSanitizer
# then refuses.
_OLDEST_GLIBC = (2, 34)
_VIEW = ("ns/mnt", "root")
# From linux/pidfd.h, since 6.15: the request, the size of its answer, and the bit for the exit.
_PIDFD_GET_INFO, _PIDFD_INFO_BYTES, _PIDFD_INFO_EXIT = 0xC040FF0B, 64, 8
# These system calls have the same numbers on every architecture.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_SET_PARENT_DEATH_SIGNAL = 1
# The flag in /proc/PID/stat of a process that has begun to exit.
_EXITING = 4
# By the version of cgroups: the root, the limit, the use, and the part of it that can be dropped.
_CGROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file active_file"),
    "memory": (
        *("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
        "total_inactive_file total_active_file",
    ),
}

_view: list[str] = []


def cache_home() -> str:
    return os.environ.get("XDG_CACHE_HOME") or "~/.cache"


def peer_uid(connected: _socket.socket) -> int:
    return _peer_credential(connected, 4)


def peer_pid(connected: _socket.socket) -> int:
    """0 if the process is outside this one's container."""
    return _peer_credential(connected, 0)


def _peer_credential(connected: _socket.socket, at: int) -> int:
    credentials = connected.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    return int.from_bytes(credentials[at : at + 4], sys.byteorder)


class Root:
    """What paths mean to another process, which may change while it is connected."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        # Reading a link that is open takes a third of the time of finding it by its name.
        self._links: list[int] = []

    def is_ours(self) -> bool:
        try:
            for name in _VIEW[len(self._links) :]:
                self._links.append(os.open(f"/proc/{self._pid}/{name}", os.O_PATH | os.O_NOFOLLOW))
            return [os.readlink("", dir_fd=link) for link in self._links] == _own_view()
        except OSError:
            # The mounts can be read where the links cannot, as for a program with capabilities.
            theirs = self._pid > 0 and _read(f"/proc/{self._pid}/mountinfo")
            return theirs == _read("/proc/self/mountinfo")

    def close(self) -> None:
        while self._links:
            os.close(self._links.pop())


def _own_view() -> list[str]:
    if not _view:
        _view[:] = [os.readlink(f"/proc/self/{name}") for name in _VIEW]
    return _view


def identity_as(pid: int, path: str) -> tuple[int, int] | None:
    """The device and inode that this process finds at the path. Raises OSError if we may not look.

    Links are followed here, since the kernel would take an absolute one from our own root.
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
                done = [] if target.startswith("/") else done
                steps += target.split("/")[::-1]
            elif step not in ("", "."):
                done.append(step)
        found = None if steps else os.stat("/".join([root, *done]))
        return (found.st_dev, found.st_ino) if found else None
    except OSError:
        return None


class Process:
    """A process that is no child of this one, and how it ended."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        try:
            self._fd = _libc("syscall", _PIDFD_OPEN, pid, 0)
        except OSError:
            self._fd = -1

    def has_ended(self) -> bool:
        """Also if there is no telling."""
        import select

        if self._fd < 0:
            return True
        poll = select.poll()
        poll.register(self._fd)
        return bool(poll.poll(0))

    def exit_code(self) -> int | None:
        """As subprocess gives it; 0 while it runs, and None if the kernel no longer knows."""
        import fcntl

        if self._fd < 0:
            return None
        fields = _stat_fields(self._pid)
        try:
            try:
                # If this succeeds the process has not been reaped, so those fields were its own.
                _libc("syscall", _PIDFD_SEND_SIGNAL, self._fd, 0, None, 0)
                status = int(fields[49])
            except ProcessLookupError:
                asked = _PIDFD_INFO_EXIT.to_bytes(8, sys.byteorder).ljust(_PIDFD_INFO_BYTES, b"\0")
                info = fcntl.ioctl(self._fd, _PIDFD_GET_INFO, asked)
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


def is_daemon(pid: int, lock: str) -> bool:
    """Whether this id belongs to an ortcache daemon on this machine that has this lock file open.

    A process that is exiting counts too. It no longer shows its command line or its files, but
    may hold the lock for another moment, and a signal cannot harm it.
    """
    if fields := _stat_fields(pid):
        has_exited = fields[0] == "Z" and fields[17] == "1"  # a zombie with no other thread
        if int(fields[6]) & _EXITING:
            return not has_exited
    if "\0ortcache.daemon\0" not in _read(f"/proc/{pid}/cmdline"):
        return False
    try:
        numbers = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return False
    wanted = posix.signature(lock)
    opened = (posix.signature(f"/proc/{pid}/fd/{number}") for number in numbers)
    return any(one and wanted and one[:2] == wanted[:2] for one in opened)


def has_writer(fd: int) -> bool | None:
    """Whether any process has this file open or mapped for writing; None if nobody can tell."""
    import fcntl

    try:
        _lease(fd)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return None if _file_system(os.fstat(fd).st_dev).startswith(_REMOTE) else True
    except (OSError, AttributeError):
        return None
    return False


def _lease(fd: int) -> None:
    """Writers wait until it is given up, or the file is closed."""
    import fcntl

    # A writer that arrives meanwhile signals the holder, and the default signal kills.
    fcntl.fcntl(fd, fcntl.F_SETSIG, __import__("_signal").SIGURG)
    fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)


def map_safely(fd: int, offset: int, length: int) -> Any:  # type: ignore[no-redef]
    """Only the owner gets a lease. Another's file must be read-only to us, and at rest."""
    import mmap
    import time

    try:
        try:
            _lease(fd)
        except PermissionError:
            is_at_rest = time.time() - os.fstat(fd).st_ctime > _AT_REST_SECONDS
            if not is_at_rest or posix.may_write(f"/proc/self/fd/{fd}"):
                return None
        return mmap.mmap(fd, length, access=mmap.ACCESS_READ, offset=offset)
    except (OSError, ValueError, AttributeError):
        return None


def cannot_preload() -> str | None:  # type: ignore[no-redef]
    try:
        libc = os.confstr("CS_GNU_LIBC_VERSION") or ""
    except (ValueError, OSError):
        libc = ""
    if not libc.startswith("glibc "):
        return "that takes glibc, and this system has another C library, such as musl"
    if tuple(int(part) for part in libc[6:].split(".")[:2]) < _OLDEST_GLIBC:
        return f"that takes glibc {'.'.join(map(str, _OLDEST_GLIBC))}, and this system has {libc}"
    return None


def nameless_file() -> tuple[int, str] | None:  # type: ignore[no-redef]
    try:
        fd = _libc("memfd_create", b"ortcache", 1)  # MFD_CLOEXEC
    except OSError:
        return None
    return fd, f"/proc/{os.getpid()}/fd/{fd}"


def is_remote(path: str) -> bool:
    """Whether the files here can change without this machine's kernel knowing."""
    return _file_system(os.stat(path).st_dev).startswith(_REMOTE)


def is_on_network(path: str) -> bool:
    """Whether other machines may mount this too. A virtual machine's shared folder is not."""
    kind = _file_system(os.stat(path).st_dev)
    return kind.startswith((*_NETWORK, "fuse.", "fuse ")) and not kind.startswith(_CONTAINER_FUSE)


def _file_system(device: int) -> str:
    """The type of the file system on this device, followed by its source and options."""
    number = f"{os.major(device)}:{os.minor(device)}"
    for line in _read("/proc/self/mountinfo").splitlines():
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

    with posix.optional():
        fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)


def release_memory() -> None:
    """glibc keeps what each thread has freed until it is asked."""
    with posix.optional():
        _libc("malloc_trim", 0)


def free_memory() -> int | None:
    """How many bytes can be had without swapping, in this process's container too."""
    fields = _read("/proc/meminfo").partition("MemAvailable:")[2].split()
    amounts = [int(fields[0]) << 10] if fields else []
    for _, kind, group in (line.split(":", 2) for line in _read("/proc/self/cgroup").splitlines()):
        if kind in _CGROUPS:
            root, limit, used, droppable = _CGROUPS[kind]
            steps = group.split("/")
            for folder in {root + "/".join(steps[:n]) for n in range(len(steps) + 1)}:
                most, now = (_read(f"{folder}/{name}").strip() for name in (limit, used))
                if most.isdigit() and now.isdigit():
                    stats = (line.split() for line in _read(f"{folder}/memory.stat").splitlines())
                    cached = sum(int(one[1]) for one in stats if one[0] in droppable.split())
                    amounts.append(int(most) - int(now) + cached)
    return min(amounts, default=None)


def limit_memory(more: int) -> Callable[[], None]:
    """This process can have so many more bytes, until the function returned is called."""
    if not (pages := _read("/proc/self/statm").split()):
        return lambda: None
    return posix.limit_resource("DATA", int(pages[5]) * os.sysconf("SC_PAGE_SIZE") + more)


def make_first_victim(pid: int) -> None:
    """When memory runs out, the kernel then kills this process and not an app."""
    with posix.optional(), open(f"/proc/{pid}/oom_score_adj", "w") as score:
        score.write("1000")


def end_with_parent() -> None:
    import signal

    with posix.optional():
        _libc("prctl", _SET_PARENT_DEATH_SIGNAL, signal.SIGKILL.value)


def is_byte_locked(fd: int, offset: int) -> bool:
    """By another process. This leaves our own locks alone."""
    import fcntl
    import struct

    asked = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, offset, 1, 0)
    with posix.optional():
        found = fcntl.fcntl(fd, fcntl.F_GETLK, asked)
        return bool(struct.unpack_from("h", found)[0] != fcntl.F_UNLCK)
    return False


def any_event(folder: str) -> Callable[[], bool]:
    """A function that tells whether a file there may have been touched since it was last called."""
    from ortcache._host.inotify import AnyEvent

    return AnyEvent(folder)


def usable_cores() -> int:
    with posix.optional():
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cpu_features() -> str:
    # The kernel asks each core that is read for its speed.
    first = _read("/proc/cpuinfo", 1 << 13).partition("\n\n")[0]
    fields = {k.strip(): v for k, _, v in (line.partition(":") for line in first.splitlines())}
    flags = (fields.get("flags") or fields.get("Features", "")).split()
    chosen = sorted(flag for flag in flags if flag.startswith(_X86 + _ARM))
    return " ".join([os.uname().machine, *chosen])


def accelerators() -> str:
    """The GPUs and NPUs with their drivers, as far as the kernel tells without loading one."""
    from glob import glob

    found = []
    for device in sorted(glob("/sys/class/drm/renderD*") + glob("/sys/class/accel/accel*")):
        ids = [_read(f"{device}/device/{name}").strip() for name in ("vendor", "device")]
        driver = _read(f"{device}/device/driver/module/version").strip() or os.uname().release
        found.append(f"{':'.join(ids)} {driver}")
    for gpu in sorted(glob("/proc/driver/nvidia/gpus/*/information")):
        model = " ".join(_read(gpu).partition("\n")[0].split()[1:])
        found.append(f"{model} {_read('/sys/module/nvidia/version').strip()}")
    return ", ".join(found)


def gpus(driver: str) -> list[str]:
    """The models that "cuda" or "hip" numbers in this process, each with the driver's version.

    This starts the driver, which a forked child then cannot use. It takes no device memory.
    """
    from ortcache._host import gpu

    library, module = _GPU_DRIVERS[driver]
    return gpu.listed(driver, library, _read(f"/sys/module/{module}/version").strip())


def watch_limit() -> int | None:
    """How many folders this user may watch in all, where there is such a limit."""
    text = _read("/proc/sys/fs/inotify/max_user_watches")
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


def activity(pid: int) -> tuple[bool, str] | None:
    """Whether a process is stopped, and a text that changes with any work. None if it can run."""
    fields = _stat_fields(pid)
    if not fields or fields[0] == "R":
        return None
    return fields[0] in "Tt", f"{fields[11:13]} {_read(f'/proc/{pid}/io')}"


def folder_events() -> Any:
    """The class that gives events for single folders, if the system has one."""
    from ortcache._host.inotify import Inotify

    return Inotify


def become_service(shed: bool) -> None:  # type: ignore[no-redef]
    if shed:
        with posix.optional():
            os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
        with posix.optional():
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        with posix.optional(), open("/proc/self/oom_score_adj", "w") as score:
            score.write("0")
        if number := _IOPRIO_SET.get(os.uname().machine):
            with posix.optional():
                _libc("syscall", number, 1, 0, 0)  # this process, to the default class
    posix.become_service(shed)


def inherited() -> tuple[list[str], list[str]]:  # type: ignore[no-redef]
    limits, other = posix.inherited()
    with posix.optional():
        if os.sched_getscheduler(0) == os.SCHED_IDLE:
            other.append("the idle scheduling class")
    return limits, other


def _libc(name: str, *arguments: int | bytes | None) -> int:
    from ortcache._host import libc  # apps have no use for it

    return libc.call(name, *arguments)


def _stat_fields(pid: int) -> list[str]:
    """The fields of /proc/PID/stat from the third, the state, onward. Empty if it is gone."""
    return _read(f"/proc/{pid}/stat").rpartition(")")[2].split()


def _read(path: str, most: int = -1) -> str:
    """The text of a file of the kernel's, or nothing if this system lacks or hides it.

    A shortage of descriptors or memory is raised. Otherwise a CPU would seem to have no features
    for that moment, and artifacts would get the wrong key.
    """
    import errno

    try:
        with open(path, errors="replace") as file:
            return file.read(most)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise
        return ""
