"""The pool of shared tensors: each large tensor is stored once, named by its checksum.

ORT reads external data only from the graph's folder, so the graphs are stored here too. Hard links
would not work: ORT rejects a subgraph's data file if it has more than one link. Since sharing adds
no link, a file's stat signature stays valid for the artifacts that already use it.
"""

import os
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

from ortcache import host
from ortcache._common.signature import Signature, signature
from ortcache.store import deferred_deletes
from ortcache.store.artifacts import checksum
from ortcache.store.paths import StorePaths, move
from ortcache.store.records import TENSOR, Artifact

# While the folder reports no event, a successful check is reused for this long. It is not reused
# for ever, because a write through a hard link outside the folder causes no event.
QUIET_SECONDS = 1.0


class Pool:
    def __init__(self, store: StorePaths) -> None:
        self._store = store
        # Held while files enter or leave the pool.
        self.lock = threading.RLock()
        # The tensors of each artifact's folder, and the number of artifacts that use each tensor.
        self._tensors_of: dict[str, Collection[str]] = {}
        self._users = Counter[str]()
        # The signature that each file had when its checksum was right.
        self._verified: dict[str, Signature | None] = {}
        # The files whose checksums were compared since ``forget_recent_checks``.
        self._recently_checked: set[str] = set()
        # The unused files that could not be deleted yet.
        self._undeleted: set[str] = set()
        self._events_lock = threading.Lock()
        self._has_events = host.any_event(str(store.tensors))
        # By folder, the files that were found intact since the last event, and when.
        self._intact: dict[str, tuple[object, float]] = {}

    def take_in(self, staged: Path, folder: str, names: Collection[str]) -> None:
        """Move in the new sealed tensors, and delete the others. The caller holds ``lock``."""
        self._store.tensors.mkdir(mode=0o700, exist_ok=True)
        self._add_user(folder, names)
        for name in names:
            if self.verified_signature(name) or self._reuses_locked_file(name):
                host.retry_if_locked((staged / name).unlink)
            else:
                move(staged / name, self._store.tensors / name)
                self._verified[name] = signature(self._store.tensors / name)

    def release(self, folder: str, graphs: Iterable[str]) -> None:
        """Delete an artifact's graphs, and the tensors that no other artifact uses."""
        with self.lock:
            deferred_deletes.discard(Path(self._store.place(folder, graph)) for graph in graphs)
            for name in self._tensors_of.pop(folder, ()):
                self._users[name] -= 1
                if not self._users[name]:
                    del self._users[name]
                    self._delete(name)

    def verified_signature(self, name: str, fresh: bool = False) -> Signature | None:
        """Return the file's signature if it is unchanged since its checksum was verified.

        With ``fresh``, that check must have come after ``forget_recent_checks``.
        """
        if fresh and name not in self._recently_checked:
            return None
        seen = signature(f"{self._store.tensors}/{name}")
        return seen if seen == self._verified.get(name) else None

    def checked(self, name: str, seen: Signature | None) -> None:
        self._verified[name] = seen
        self._recently_checked.add(name)

    def forget_recent_checks(self) -> None:
        self._recently_checked.clear()

    def delete_damaged(self, name: str) -> set[str]:
        """Delete the file, so that no build relies on it. Return the folders that used it."""
        with self.lock:
            self._delete(name)
            return {folder for folder, names in self._tensors_of.items() if name in names}

    def is_intact(self, artifact: Artifact) -> bool:
        """Whether its tensors are unchanged. It is cached, as hundreds of stats would be slow."""
        with self._events_lock:
            if self._has_events():
                self._intact = {}
            intact, now = self._intact, time.monotonic()
        files, checked_at = intact.get(artifact.folder, (None, 0.0))
        if files is artifact.files and now < checked_at + QUIET_SECONDS:
            return True
        prefix = f"{self._store.tensors}/"
        for name, file in artifact.tensors().items():
            if not file.signature or not host.is_untouched(prefix + name, file.signature):
                return False
        intact[artifact.folder] = (artifact.files, now)
        return True

    def sweep(self, stored: Iterable[Artifact]) -> int:
        """Register these artifacts, delete the files that belong to none, and count those."""
        with self.lock:
            self._store.tensors.mkdir(mode=0o700, exist_ok=True)
            for artifact in (one for one in stored if one.is_pooled):
                self._add_user(artifact.folder, tensors := artifact.tensors())
                for name, file in tensors.items():
                    self._verified[name] = self._verified.get(name) or file.signature
            for folder in self._tensors_of.keys() - os.listdir(self._store.artifacts):
                self.release(folder, graphs=())
            strays = [
                name
                for name in os.listdir(self._store.tensors)
                if name not in self._users and self._store.graph_owner(name) not in self._tensors_of
            ]
            for name in strays:
                self._delete(name)
            return len(strays)

    def retry_deletes(self) -> None:
        if self._undeleted:
            with self.lock:
                names, self._undeleted = self._undeleted, set()
                for name in names - self._users.keys():
                    self._delete(name)

    def _reuses_locked_file(self, name: str) -> bool:
        """Windows cannot replace a mapped file. True if this is one, and its checksum is right."""
        if not host.LOCKS_OPEN_FILES or deferred_deletes.free_name(
            old := self._store.tensors / name
        ):
            return False
        seen = signature(old)
        if is_sound := checksum(old) + TENSOR == name:
            self.checked(name, seen)
        return is_sound

    def _add_user(self, folder: str, names: Collection[str]) -> None:
        if folder not in self._tensors_of:
            self._tensors_of[folder] = frozenset(names)
            self._users.update(self._tensors_of[folder])

    def _delete(self, name: str) -> None:
        self._verified.pop(name, None)
        self._recently_checked.discard(name)
        if not deferred_deletes.free_name(self._store.tensors / name):
            self._undeleted.add(name)


def named_by_content(checksums: dict[str, str]) -> list[str]:
    """Only these files may be shared, or one bad download could spoil other artifacts."""
    return [name for name, checksum in checksums.items() if name == checksum + TENSOR]
