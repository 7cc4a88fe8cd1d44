"""The files of the cache folders that are lent to sessions, for their provider to fill.

A provider may read the model as late as its last run. So while a loan lasts, a note in the folder
names the model's files, and the note's mtime is the last time at which they were found unchanged.
If they then change, whatever was written after that time may be from other weights, and is deleted.
"""

import contextlib
import json
import os
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from ortcache._common.signature import SIZE, Seen, unchanged
from ortcache.store import artifacts, timing_caches
from ortcache.store.paths import StorePaths, move
from ortcache.store.records import EP_CACHE, Artifact

_NOTE = ".loan"
# The subfolder with the session's own copy of the toolchain's timing cache.
_TIMING_CACHE = "kept"
# Files are stamped by a clock that lags behind the one that we read.
_LAG_NS = 50_000_000


class _Note(msgspec.Struct):
    files: list[Seen]
    # The name of the toolchain's timing cache.
    kept: str


class LoanFolders:
    def __init__(self, store: StorePaths) -> None:
        self._store = store

    def create(self, loan: Artifact, templates: Iterable[Artifact]) -> int:
        """Create the folder as a copy of the first template that is usable. Return its size."""
        with artifacts.staging(self._store) as scratch:
            (cache := scratch / "loan" / EP_CACHE).mkdir(mode=0o700, parents=True)
            for template in templates:
                if _copy_cache(self._folder(template), cache) and _size(cache):
                    break
                artifacts.delete(list(cache.iterdir()))
            move(cache.parent, self._folder(loan))
        return self.size(loan)

    def begin(self, loan: Artifact, model_files: Iterable[Seen], timing_cache: str) -> None:
        note = _Note(files=list(model_files), kept=timing_cache)
        (self._folder(loan) / _NOTE).write_text(json.dumps(msgspec.to_builtins(note)))

    def copy_timing_cache(
        self, loan: Artifact, name: str, *, pattern: str, others: Iterable[Path]
    ) -> str:
        """Copy the toolchain's timing cache, or else one of the others. Return the copy's path."""
        private = self._folder(loan) / _TIMING_CACHE
        timing_caches.copy_out([self._store.timing_caches / name, *others], pattern, private)
        return str(private)

    def checkpoint(self, loan: Artifact) -> None:
        """If the model is unchanged, note that all that was written so far is from its content."""
        _checkpoint(self._folder(loan))

    def end(self, loan: Artifact) -> None:
        """Delete what cannot be trusted, and merge the timing cache back into the toolchain's."""
        folder = self._folder(loan)
        if not _checkpoint(folder):
            since, cache = (folder / _NOTE).stat().st_mtime_ns, folder / EP_CACHE
            signatures = artifacts.signatures(cache).items()
            late = (name for name, seen in signatures if seen and seen[-1] >= since)
            artifacts.delete({cache / name.partition("/")[0] for name in late})
        if note := _read_note(folder):
            timing_caches.store_grown_files(
                folder / _TIMING_CACHE, self._store.timing_caches / note.kept
            )
        artifacts.delete([folder / _TIMING_CACHE, folder / _NOTE])

    def size(self, artifact: Artifact) -> int:
        """The size of the provider's cache, in a lent folder or in an ordinary artifact."""
        return _size(self._folder(artifact) / EP_CACHE)

    def _folder(self, artifact: Artifact) -> Path:
        return self._store.artifacts / artifact.folder


def _copy_cache(template: Path, target: Path) -> bool:
    """Return False if the copy cannot be trusted, as when the template was being written."""
    source = template / EP_CACHE
    with contextlib.suppress(OSError):
        before = artifacts.signatures(source)
        places = {name: str(source / name) for name in before}
        if not any(map(artifacts.is_being_written, places.values())):
            artifacts.stage(target, places)
            # In this order: if the template's loan ends meanwhile, its note goes after its
            # untrusted files, and so the signatures show it.
            return _checkpoint(template) and artifacts.signatures(source) == before
    return False


def _checkpoint(folder: Path) -> bool:
    """Return whether all that the folder holds is from the content that it was lent for."""
    now = time.time_ns() - _LAG_NS
    if not (folder / _NOTE).exists():
        return True
    if not (note := _read_note(folder)) or not unchanged(note.files):
        return False
    now = max(now, (folder / _NOTE).stat().st_mtime_ns)
    os.utime(folder / _NOTE, ns=(now, now))
    return True


def _size(cache: Path) -> int:
    return sum(seen[SIZE] for seen in artifacts.signatures(cache).values() if seen)


def _read_note(folder: Path) -> _Note | None:
    try:
        return msgspec.convert(json.loads((folder / _NOTE).read_bytes()), _Note)
    except (OSError, ValueError, msgspec.ValidationError):
        return None
