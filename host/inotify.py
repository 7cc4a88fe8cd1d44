"""File change events from inotify, for one folder at a time.

watchdog watches either every folder below a root, including those that ortcache skips, or none. It
also loses the watch on a folder that is renamed right after its creation. Here the scan adds each
folder that it enters.
"""

from __future__ import annotations

import errno
import os
import select
import struct
from collections.abc import Iterator

from ortcache._host.posix import optional
from ortcache.host import libc

_ATTRIB, _CLOSE_WRITE, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 4, 8, 0x40, 0x80, 0x100, 0x200
_OVERFLOW, _IGNORED, _ONLYDIR, _ISDIR = 0x4000, 0x8000, 0x1000000, 0x40000000
_MODIFY, _OPEN, _MOVE_SELF = 2, 0x20, 0x800
# Opens and reads are left out, because ortcache's own reading would cause them. Single writes are
# left out too, because closing the file is reported.
_MASK = _ATTRIB | _CLOSE_WRITE | _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE | _ONLYDIR
_HEADER = struct.Struct("iIII")


class Inotify:
    """Watches the folders that are added to it. Each folder's name must end in a slash."""

    def __init__(self, root: str) -> None:
        self._fd = libc.call("inotify_init1", os.O_CLOEXEC | os.O_NONBLOCK)
        self._poll = select.poll()
        self._poll.register(self._fd, select.POLLIN)
        self._folders: dict[int, str] = {}
        # For each folder: its watch descriptor, and its watched subfolders.
        self._watches: dict[str, tuple[int, set[str]]] = {}

    def add(self, folder: str) -> bool:
        """Watch a folder, and return False if it is already watched under another name.

        Raises OSError if the user's limit of watches is reached.
        """
        try:
            number = libc.call("inotify_add_watch", self._fd, os.fsencode(folder), _MASK)
        except OSError as error:
            if error.errno == errno.ENOSPC:
                raise OSError(error.errno, "inotify watch limit reached") from None
            if error.errno == errno.ENOMEM:
                raise
            return True  # the folder is gone or unreadable
        if self._folders.setdefault(number, folder) != folder:
            return False
        self._watches.setdefault(folder, (number, set()))
        if parent := self._watches.get(_parent(folder)):
            parent[1].add(folder)
        return True

    def has(self, folder: str) -> bool:
        """Whether the folder is watched. One that was deleted and created again is not."""
        return folder in self._watches and self._watches[folder][0] in self._folders

    def remove(self, folder: str) -> None:
        """Stop watching a folder and all folders below it."""
        if parent := self._watches.get(_parent(folder)):
            parent[1].discard(folder)
        pending = [folder]
        while pending:
            number, children = self._watches.pop(pending.pop(), (-1, set()))
            pending += children
            if self._folders.pop(number, None):
                with optional():  # the kernel has removed the watch if the folder is gone
                    libc.call("inotify_rm_watch", self._fd, number)

    def read(self, seconds: float) -> Iterator[tuple[str, bool] | None]:
        """Yield each changed path and whether it is a folder, or None if events were lost."""
        if not self._poll.poll(seconds * 1000):
            return
        data, at = os.read(self._fd, 1 << 16), 0
        while at < len(data):
            number, mask, _, length = _HEADER.unpack_from(data, at)
            at += _HEADER.size + length
            name = os.fsdecode(data[at - length : at].rstrip(b"\0"))
            if mask & _OVERFLOW:
                yield None
            elif mask & _IGNORED:
                self._folders.pop(number, None)
            elif name and number in self._folders and mask != _ISDIR | _ATTRIB:
                yield self._folders[number] + name, bool(mask & _ISDIR)

    def close(self) -> None:
        os.close(self._fd)


class AnyEvent:
    """When called, says whether a file in the folder may have changed since the last call.

    Opening a file counts as a change, because a write through a mapping raises no event.
    """

    def __init__(self, folder: str) -> None:
        self._folder, self._fd = os.fsencode(folder), -1
        self._poll, self._is_watched = select.poll(), False
        with optional():
            self._fd = libc.call("inotify_init1", os.O_CLOEXEC | os.O_NONBLOCK)
            self._poll.register(self._fd, select.POLLIN)

    def __call__(self) -> bool:
        if self._is_watched and not self._poll.poll(0):
            return False
        while self._poll.poll(0):
            os.read(self._fd, 1 << 16)
        # Add the watch again, in case the folder has been replaced.
        mask = _MASK | _MODIFY | _OPEN | _MOVE_SELF
        try:
            libc.call("inotify_add_watch", self._fd, self._folder, mask)
        except OSError:
            self._is_watched = False
        else:
            self._is_watched = True
        return True


def _parent(folder: str) -> str:
    return folder[: folder.rfind("/", 0, -1) + 1]
