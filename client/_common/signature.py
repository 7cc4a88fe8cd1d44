"""What stat says about a file, as a stand-in for its content.

Size and mtime alone are not enough: `cp -p` restores both, and inodes are reused at once. No
ordinary program sets the time of the last change.
"""

from __future__ import annotations

from ortcache import _host

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

Signature = tuple[int, int, int, int, int]
# A file with its signature, or None if it was not there.
Seen = tuple[str, Signature | None]
SIZE = 2
# FAT stamps in steps of 2 s. This age also stands in for the check for writers where there is none.
COARSE_TICK_SECONDS = 2.1

signature = _host.signature


def unchanged(files: Iterable[Seen]) -> bool:
    for path, seen in files:  # noqa: SIM110 - on every lookup, where a generator costs more
        if signature(path) != seen:
            return False
    return True
