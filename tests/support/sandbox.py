"""Runs a command under a seccomp filter, as a container runtime does.

Usage: python sandbox.py ERRNO CALL,CALL,... COMMAND...
"""

import ctypes
import os
import platform
import struct
import sys

# The system calls that ortcache can do without, with their numbers on x86-64 and on Arm.
OPTIONAL_CALLS = {
    "close_range": (436, 436),
    "copy_file_range": (326, 285),
    "epoll_create1": (291, 20),
    "faccessat2": (439, 439),
    "fadvise64": (221, 223),
    "fallocate": (285, 47),
    "getpriority": (140, 141),
    "inotify_init1": (294, 26),
    "ioprio_set": (251, 30),
    "memfd_create": (319, 279),
    "pidfd_open": (434, 434),
    "pidfd_send_signal": (424, 424),
    "prctl": (157, 167),
    "preadv": (295, 69),
    "preadv2": (327, 286),
    "prlimit64": (302, 261),
    "sched_getaffinity": (204, 123),
    "sched_getscheduler": (145, 120),
    "sched_setaffinity": (203, 122),
    "sched_setscheduler": (144, 119),
    "sendfile": (40, 71),
    "setpriority": (141, 140),
    "setsid": (112, 157),
    "statx": (332, 291),
}
LOAD_NUMBER, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
FAIL_WITH, ALLOW = 0x00050000, 0x7FFF0000
SET_NO_NEW_PRIVILEGES, SET_SECCOMP, FILTER = 38, 22, 2


def deny(names, errno):
    steps = [(LOAD_NUMBER, 0, 0, 0)]
    for name in names:
        number = OPTIONAL_CALLS[name][platform.machine() == "aarch64"]
        steps += [(JUMP_IF_EQUAL, 0, 1, number), (RETURN, 0, 0, FAIL_WITH | errno)]
    steps.append((RETURN, 0, 0, ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc = ctypes.CDLL(None)
    assert libc.prctl(SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0) == 0
    assert libc.prctl(SET_SECCOMP, FILTER, program, 0, 0) == 0


if __name__ == "__main__":
    deny(sys.argv[2].split(","), int(sys.argv[1]))
    os.execvp(sys.argv[3], sys.argv[3:])
