"""Checks that a caller's paths lead to the same files as the daemon's. In a container they may not.

A client sends the signatures of the files that it names, and checks the reply itself. For one that
does not, such as release 0.1.0's, the daemon looks through the process's own root folder. Each
check returns the reason for a miss, or None.
"""

from collections.abc import Iterable
from typing import Any

from ortcache import host
from ortcache._common import protocol
from ortcache._common.signature import Seen, Signature, signature

# These lead to a different file in each process.
_PER_PROCESS = ("/proc/self/", "/proc/thread-self/", "/dev/fd/", "/dev/stdin")


def check_request(
    path: str,
    ask: dict[str, Any],
    signatures: dict[str, Signature | None] | None,
    foreign_pid: int | None,
) -> str | None:
    """``foreign_pid`` is the caller's process, if it has another root and sent no signatures."""
    if path.startswith(_PER_PROCESS):
        return protocol.other_file(path)
    if foreign_pid is not None:
        ours = ((name, signature(name)) for name in protocol.files_named_in(path, ask))
        return check_process(foreign_pid, ours)
    for name, theirs in (signatures or {}).items():
        if _device_and_inode(signature(name)) != _device_and_inode(theirs):
            return protocol.other_file(name)
    return None


def check_process(pid: int, files: Iterable[Seen]) -> str | None:
    for name, ours in files:
        try:
            theirs = host.identity_as(pid, name)
        except OSError:
            return "the app is in another container, and its client cannot check the files there"
        if _device_and_inode(ours) != theirs:
            return protocol.other_file(name)
    return None


def _device_and_inode(seen: Signature | None) -> tuple[int, ...] | None:
    return seen and seen[:2]
