"""Removes entries from the shared cache, and then the files that no entry uses.

Entries share files, and an upload skips those that are there. So both sides announce themselves
before they look at the other, and at least one of them sees the other's announcement:

- An upload lists the files that it relies on. Then it waits while the claim COLLECTING is held.
- A collection takes that claim. Then it reads the uploads' lists, and after those the entries.

Ages are measured by the remote's own clock, except in a dry run, which writes nothing to read it.
"""

import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

from ortcache._common.protocol import OrtcacheError
from ortcache.config.settings import Remote
from ortcache.store import claims
from ortcache.store.objects import CLAIMS, FILES, MANIFESTS, UPLOADS, Listed, Objects
from ortcache.store.records import CLAIM_RENEWAL_SECONDS

# Release 0.2.0 does not list its uploads, so a file that no entry has ever used stays this long.
# So do the lists and claims of machines that have died.
LEFTOVER_SECONDS = 86400
_REQUESTS_AT_ONCE = 16
# Any digest in an entry counts as one of its files, also if this release cannot read the entry.
_DIGEST = re.compile(rb"(?<![0-9a-f])[0-9a-f]{64}(?![0-9a-f])")
T = TypeVar("T")


@dataclass
class RemoteArtifact:
    """An artifact, which may have an entry under each of several keys."""

    files: frozenset[str]
    entries: dict[str, Listed] = field(default_factory=dict)

    @property
    def modified(self) -> float:
        return max(entry.modified for entry in self.entries.values())

    @property
    def entry_bytes(self) -> int:
        return sum(entry.size for entry in self.entries.values())


def choose(
    stored: Iterable[RemoteArtifact],
    sizes: dict[str, int],
    *,
    before: float | None,
    max_size: int | None,
) -> list[RemoteArtifact]:
    """Return those uploaded before this time, and then the oldest until the rest fit the size."""
    oldest_first = sorted(stored, key=lambda one: one.modified)
    users = Counter(name for one in oldest_first for name in one.files)
    total = sum(one.entry_bytes for one in oldest_first) + sum(sizes.get(n, 0) for n in users)
    chosen = []
    for one in oldest_first:
        is_old = before is not None and one.modified <= before
        if not (is_old or (max_size is not None and total > max_size)):
            break
        chosen.append(one)
        users.subtract(one.files)
        total -= one.entry_bytes + sum(sizes.get(name, 0) for name in one.files if not users[name])
    return chosen


class Collector:
    """One run of `gc --remote`. ``report`` is told what it is doing."""

    def __init__(self, settings: Remote, report: Callable[[str], None]) -> None:
        self._objects, self._report = Objects(settings, for_gc=True), report
        self._claim = claims.Claim(self._objects, claims.COLLECTING)
        self._renewed = 0.0
        # By an object's name and version, the files that it names.
        self._named: dict[tuple[str, Listed], frozenset[str]] = {}

    def collect(
        self, *, older_than: float | None, max_size: int | None, dry_run: bool
    ) -> dict[str, Any]:
        """Return the same report as the store's gc does."""
        if self._objects.is_missing:
            raise OrtcacheError(f"there is no folder {self._objects.folder}")
        with self._objects.connected(to_write=not dry_run):
            self._claim.is_held_by_another()  # this request finds the bucket's region
            if dry_run:
                return self._sweep(time.time(), older_than, max_size, dry_run=True)
            # Most entries are read now, so that uploads wait only for the new ones.
            self._files_named_in(self._list(MANIFESTS))
            try:
                return self._sweep(self._take_claim(), older_than, max_size, dry_run=False)
            finally:
                self._claim.release()

    def _take_claim(self) -> float:
        """Return the remote's present time."""
        while True:
            self._renewed = time.monotonic()
            if not self._claim.is_held_by_another() and self._claim.take():
                found = self._objects.head(self._claim.object_name)
                return found.modified if found else time.time()
            self._report("waiting for another gc")
            self._claim.pause()

    def _sweep(
        self, now: float, older_than: float | None, max_size: int | None, *, dry_run: bool
    ) -> dict[str, Any]:
        self._report("reading the shared cache")
        uploads = self._list(UPLOADS)
        leftovers = uploads | self._list(CLAIMS)
        # The claims with one name go together, since none may be missing before a live one.
        recent = {f"{CLAIMS}/{claims.COLLECTING}"} | {
            name.partition(".")[0]
            for name, one in leftovers.items()
            if now - one.modified <= LEFTOVER_SECONDS
        }
        dead = {name for name in leftovers if name.partition(".")[0] not in recent}
        live = {name: one for name, one in uploads.items() if name not in dead}
        relied_on = set[str]().union(*self._files_named_in(live).values())
        entries, files = self._list(MANIFESTS), self._list(FILES)
        stored: dict[object, RemoteArtifact] = {}
        for name, named in self._files_named_in(entries).items():
            stored.setdefault(named or name, RemoteArtifact(named)).entries[name] = entries[name]

        sizes = {name: one.size for name, one in files.items()}
        before = None if older_than is None else now - older_than
        chosen = choose(stored.values(), sizes, before=before, max_size=max_size)
        removed = {name for one in chosen for name in one.entries}
        kept = [one for one in stored.values() if removed.isdisjoint(one.entries)]
        needed = relied_on.union(*(one.files for one in kept))
        released = set[str]().union(*(one.files for one in chosen))
        unused = {
            name
            for name, one in files.items()
            if name not in needed and (name in released or now - one.modified > LEFTOVER_SECONDS)
        }
        if not dry_run:
            self._report("deleting")
            for names in (removed, unused, dead):
                self._for_each(self._objects.delete, names)
            self._objects.delete_partial_files(before=now - LEFTOVER_SECONDS)
        freed = sum(one.entry_bytes for one in chosen) + sum(sizes[name] for name in unused)
        return {
            "removed": [_key_of(min(one.entries)) for one in chosen],
            "freed_bytes": freed,
            "bytes": sum(one.size for one in (entries | files).values()) - freed,
            "spared": 0,
        }

    def _list(self, folder: str) -> dict[str, Listed]:
        self._keep_claim()
        return self._objects.list(folder)

    def _files_named_in(self, listed: dict[str, Listed]) -> dict[str, frozenset[str]]:
        def read(item: tuple[str, Listed]) -> None:
            digests = _DIGEST.findall(self._objects.read(item[0]) or b"")
            self._named[item] = frozenset(f"{FILES}/{digest.decode()}" for digest in digests)

        self._for_each(read, [item for item in listed.items() if item not in self._named])
        return {item[0]: self._named[item] for item in listed.items()}

    def _for_each(self, request: Callable[[T], None], items: Collection[T]) -> None:
        remaining = iter(items)
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            while batch := list(islice(remaining, _REQUESTS_AT_ONCE)):
                self._keep_claim()
                list(pool.map(request, batch))

    def _keep_claim(self) -> None:
        """Renew the claim when it is due. Raises if uploads may have stopped waiting for it."""
        now = time.monotonic()
        if not self._claim.is_ours or now - self._renewed < CLAIM_RENEWAL_SECONDS:
            return
        has_kept_it = self._claim.renew()
        if not has_kept_it or time.monotonic() - self._renewed > claims.TAKEOVER_SECONDS * 3 / 4:
            raise OrtcacheError("the shared cache answers too slowly to delete safely", "try again")
        self._renewed = now


def _key_of(name: str) -> str:
    return name.removeprefix(f"{MANIFESTS}/").removesuffix(".json")
