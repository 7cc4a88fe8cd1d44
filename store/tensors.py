"""The pool: each large tensor once, named by its checksum, for all the artifacts that have it.

Their graphs lie in the pool too, since ORT reads data only from beside a graph, and refuses a
branch's data that has a second link. So sharing a file never touches it, or its signature.
"""

import os
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

from ortcache import host
from ortcache._common.signature import Signature, signature
from ortcache.store import litter
from ortcache.store.artifacts import checksum
from ortcache.store.paths import StorePaths, move
from ortcache.store.records import TENSOR, Artifact

# How long the lack of any event stands for a stat. None comes through a link from outside.
QUIET_SECONDS = 1.0


class Pool:
    def __init__(self, store: StorePaths) -> None:
        self._store = store
        # Held while files enter or leave.
        self.lock = threading.RLock()
        self._names: dict[str, Collection[str]] = {}
        self._users = Counter[str]()
        # The signature that each file had when its checksum was right, and those checked of late.
        self._known: dict[str, Signature | None] = {}
        self._fresh: set[str] = set()
        # Those that could not be deleted yet.
        self._left: set[str] = set()
        self._looking = threading.Lock()
        self._has_events = host.any_event(str(store.tensors))
        # By folder: the files that were found as they should be since the last event, and when.
        self._intact: dict[str, tuple[object, float]] = {}

    def take_in(self, staged: Path, folder: str, names: Collection[str]) -> None:
        """Move in the sealed tensors that are new, and drop the others. With the lock held."""
        self._store.tensors.mkdir(mode=0o700, exist_ok=True)
        self._join(folder, names)
        for name in names:
            if self.vouches(name) or not self._make_way(name):
                host.retry_if_locked((staged / name).unlink)
            else:
                move(staged / name, self._store.tensors / name)
                self._known[name] = signature(self._store.tensors / name)

    def release(self, folder: str, graphs: Iterable[str]) -> None:
        with self.lock:
            litter.discard(Path(self._store.place(folder, graph)) for graph in graphs)
            for name in self._names.pop(folder, ()):
                self._users[name] -= 1
                if not self._users[name]:
                    del self._users[name]
                    self._unlink(name)

    def vouches(self, name: str, fresh: bool = False) -> Signature | None:
        """The file's signature, if its checksum was right with it; with ``fresh``, of late."""
        seen = signature(f"{self._store.tensors}/{name}")
        return (
            seen if seen == self._known.get(name) and (name in self._fresh or not fresh) else None
        )

    def checked(self, name: str, seen: Signature | None) -> None:
        self._known[name] = seen
        self._fresh.add(name)

    def doubt(self) -> None:
        """No check counts as fresh any more."""
        self._fresh.clear()

    def condemn(self, name: str) -> set[str]:
        """Remove a damaged file, so that no build relies on it. Return the folders that did."""
        with self.lock:
            self._unlink(name)
            return {folder for folder, names in self._names.items() if name in names}

    def is_intact(self, artifact: Artifact) -> bool:
        """Whether stat vouches for its tensors. Hundreds of stats would be most of a lookup."""
        with self._looking:
            if self._has_events():
                self._intact = {}
            intact, now = self._intact, time.monotonic()
        files, at = intact.get(artifact.folder, (None, 0.0))
        if files is artifact.files and now < at + QUIET_SECONDS:
            return True
        prefix = f"{self._store.tensors}/"
        for name, file in artifact.tensors().items():
            if not file.signature or not host.is_untouched(prefix + name, file.signature):
                return False
        intact[artifact.folder] = (artifact.files, now)
        return True

    def sweep(self, stored: Iterable[Artifact]) -> int:
        """Learn of these artifacts, and remove what belongs to none. Return how many files went."""
        with self.lock:
            self._store.tensors.mkdir(mode=0o700, exist_ok=True)
            for artifact in (one for one in stored if one.is_pooled):
                self._join(artifact.folder, tensors := artifact.tensors())
                for name, file in tensors.items():
                    self._known[name] = self._known.get(name) or file.signature
            for folder in self._names.keys() - os.listdir(self._store.artifacts):
                self.release(folder, ())
            strays = [
                name
                for name in os.listdir(self._store.tensors)
                if name not in self._users and name.partition("-model-")[0] not in self._names
            ]
            for name in strays:
                self._unlink(name)
            return len(strays)

    def tidy(self) -> None:
        if self._left:
            with self.lock:
                left, self._left = self._left, set()
                for name in left - self._users.keys():
                    self._unlink(name)

    def _make_way(self, name: str) -> bool:
        """Windows replaces no file that a session has mapped. Return False if that one will do."""
        if not host.LOCKS_OPEN_FILES or litter.free_name(old := self._store.tensors / name):
            return True
        seen = signature(old)
        if is_sound := checksum(old) + TENSOR == name:
            self.checked(name, seen)
        return not is_sound

    def _join(self, folder: str, names: Collection[str]) -> None:
        if folder not in self._names:
            self._names[folder] = frozenset(names)
            self._users.update(self._names[folder])

    def _unlink(self, name: str) -> None:
        self._known.pop(name, None)
        self._fresh.discard(name)
        if not litter.free_name(self._store.tensors / name):
            self._left.add(name)


def named_by_content(checksums: dict[str, str]) -> list[str]:
    """Only these may be shared, or one bad download could spoil other artifacts."""
    return [name for name, checksum in checksums.items() if name == checksum + TENSOR]
