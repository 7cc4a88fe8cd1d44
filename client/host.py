"""The one seam to the operating system: every call that differs between Linux and macOS."""

from __future__ import annotations

import os
import socket
import sys

LINUX = sys.platform == "linux"
SUPPORTED = LINUX or sys.platform == "darwin"

# File systems that another machine can change, with no event and no lease to tell of it.
_REMOTE = ("nfs", "cifs", "smb", "9p", "fuse.", "virtiofs", "ceph", "lustre", "gpfs", "vboxsf")
# The instruction sets that kernels choose by. Other flags vary with the hypervisor and microcode.
_X86 = ("sse", "ssse", "avx", "amx", "fma", "f16c")
_ARM = ("asimd", "sve", "sme", "i8mm", "bf16", "fphp")


def peer_uid(connected: socket.socket) -> int:
    if sys.platform == "linux":
        credentials = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    else:
        credentials = connected.getsockopt(0, 1, 76)  # SOL_LOCAL, LOCAL_PEERCRED, struct xucred
    return int.from_bytes(credentials[4:8], sys.byteorder)


def has_writer(fd: int) -> bool | None:
    """Whether any process has this file open or mapped for writing; None if nobody can tell."""
    if sys.platform == "linux":
        import fcntl
        import signal

        try:
            # A writer that arrives meanwhile signals the holder, and the default signal kills.
            fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except BlockingIOError:
            return None if is_remote(os.fstat(fd).st_dev) else True
        except OSError:
            return None
        return False
    return None


def is_remote(device: int) -> bool:
    number = f"{os.major(device)}:{os.minor(device)}"
    for line in _read("/proc/self/mountinfo").splitlines():
        if line.split()[2] == number:
            return line.partition(" - ")[2].startswith(_REMOTE)
    return False


def kill_on_close(read_end: int, group: int) -> None:
    """Have the kernel kill a process group when the other end of its pipe closes.

    Unlike a thread in the worker, this needs no GIL, which a compiler may hold for minutes.
    Elsewhere workers end when their standard input does.
    """
    if sys.platform == "linux":
        import fcntl
        import signal

        fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)


def copy_contents(source: int, target: int) -> None:
    """Copy a whole file, as a clone where the file system can."""
    if sys.platform == "linux":
        import errno

        try:
            while os.copy_file_range(source, target, 1 << 30):
                pass
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
    with open(target, "wb", closefd=False) as out:
        while block := os.read(source, 1 << 20):
            out.write(block)


def release_memory() -> None:
    """glibc keeps what each thread has freed until it is asked."""
    if sys.platform == "linux":
        import ctypes

        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)


def usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cpu_features() -> str:
    machine = os.uname().machine
    if not LINUX:
        import subprocess

        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return f"{machine} {subprocess.check_output(command, text=True).strip()}"
    first = _read("/proc/cpuinfo").partition("\n\n")[0]
    fields = {k.strip(): v for k, _, v in (line.partition(":") for line in first.splitlines())}
    flags = (fields.get("flags") or fields.get("Features", "")).split()
    return " ".join([machine, *sorted(flag for flag in flags if flag.startswith(_X86 + _ARM))])


def accelerators() -> str:
    """The GPUs and NPUs with their drivers, as far as the kernel tells without loading one."""
    if not LINUX:
        return f"Darwin {os.uname().release}"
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


def watch_limit() -> int | None:
    """How many folders this user may watch in all, where there is such a limit."""
    text = _read("/proc/sys/fs/inotify/max_user_watches")
    return int(text) if text else None


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""
