"""What ``/proc`` and ``/sys`` say about the accelerators and about other processes."""

from __future__ import annotations

import os

from ortcache._host import posix

# For each driver: its library, and its kernel module.
_GPU_DRIVERS = {"cuda": ("libcuda.so.1", "nvidia"), "hip": ("libamdhip64.so", "amdgpu")}
# The flag in /proc/PID/stat of a process that has begun to exit.
_EXITING = 4


def is_daemon(pid: int, lock: str) -> bool:
    """Whether this id belongs to an ortcache daemon on this machine that has this lock file open.

    A process that is exiting counts too. It no longer shows its command line or its files, but
    may hold the lock for another moment, and a signal cannot harm it.
    """
    if fields := stat_fields(pid):
        has_exited = fields[0] == "Z" and fields[17] == "1"  # a zombie with no other thread
        if int(fields[6]) & _EXITING:
            return not has_exited
    if "\0ortcache.daemon\0" not in read(f"/proc/{pid}/cmdline"):
        return False
    try:
        numbers = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return False
    wanted = posix.signature(lock)
    opened = (posix.signature(f"/proc/{pid}/fd/{number}") for number in numbers)
    return any(one and wanted and one[:2] == wanted[:2] for one in opened)


def activity(pid: int) -> tuple[bool, str] | None:
    """Return whether a process is stopped, and a text that changes whenever it does any work.

    Return None if the process is running or cannot be inspected.
    """
    fields = stat_fields(pid)
    if not fields or fields[0] == "R":
        return None
    return fields[0] in "Tt", f"{fields[11:13]} {read(f'/proc/{pid}/io')}"


def accelerators() -> str:
    """Describe the GPUs and NPUs with their driver versions, without loading any driver."""
    from glob import glob

    found = []
    for device in sorted(glob("/sys/class/drm/renderD*") + glob("/sys/class/accel/accel*")):
        ids = [read(f"{device}/device/{name}").strip() for name in ("vendor", "device")]
        driver = read(f"{device}/device/driver/module/version").strip() or os.uname().release
        found.append(f"{':'.join(ids)} {driver}")
    for gpu in sorted(glob("/proc/driver/nvidia/gpus/*/information")):
        model = " ".join(read(gpu).partition("\n")[0].split()[1:])
        found.append(f"{model} {read('/sys/module/nvidia/version').strip()}")
    return ", ".join(found)


def gpus(driver: str) -> list[str]:
    """List the GPUs that "cuda" or "hip" shows to this process, in order, with the driver version.

    This initializes the driver, so a child that is forked later cannot use it. It allocates no
    device memory.
    """
    from ortcache._host import gpu

    library, module = _GPU_DRIVERS[driver]
    return gpu.listed(driver, library, read(f"/sys/module/{module}/version").strip())


def stat_fields(pid: int) -> list[str]:
    """Return the fields of /proc/PID/stat from the state onward, or none if the process is gone."""
    return read(f"/proc/{pid}/stat").rpartition(")")[2].split()


def read(path: str, max_length: int = -1) -> str:
    """Return the text of a kernel file, or "" if this system lacks or hides it.

    A shortage of descriptors or memory is raised. Otherwise the CPU would briefly seem to have no
    features, and artifacts would get the wrong key.
    """
    import errno

    try:
        with open(path, errors="replace") as file:
            return file.read(max_length)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise
        return ""
