"""Runs a command for which /proc/cpuinfo describes the host's CPU, as it does under qemu 7.2.

Usage: unshare --mount python3 host_cpuinfo.py COMMAND..., with the host's Python.

A bind mount is not enough, since later versions of qemu answer for any path that resolves to
/proc/cpuinfo without opening it. So the file is mounted under another name in /proc, and a symbolic
link to that name is mounted in its place. The `mount` program would follow the link.
"""

import ctypes
import os
import subprocess
import sys
import tempfile

OTHER_NAME = "/proc/version"
OPEN_TREE, MOVE_MOUNT = 428, 429
AT_FDCWD, AT_SYMLINK_NOFOLLOW, OPEN_TREE_CLONE, MOVE_MOUNT_F_EMPTY_PATH = -100, 0x100, 1, 4


def syscall(*arguments):
    result = ctypes.CDLL(None, use_errno=True).syscall(*arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def mount_link(target, mount_point):
    with tempfile.TemporaryDirectory() as folder:
        os.symlink(target, link := f"{folder}/link")
        flags = OPEN_TREE_CLONE | AT_SYMLINK_NOFOLLOW | os.O_CLOEXEC
        tree = syscall(OPEN_TREE, AT_FDCWD, os.fsencode(link), flags)
        syscall(MOVE_MOUNT, tree, b"", AT_FDCWD, os.fsencode(mount_point), MOVE_MOUNT_F_EMPTY_PATH)


if __name__ == "__main__":
    subprocess.run(["mount", "--bind", "/proc/cpuinfo", OTHER_NAME], check=True)
    mount_link(OTHER_NAME, "/proc/cpuinfo")
    os.execvp(sys.argv[1], sys.argv[1:])
