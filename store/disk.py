"""The store's files as the daemon uses them: publishing, checking and removing artifacts.

The daemon's core reaches the disk only through this class, so a test can put a fake in its place.
"""

import contextlib
import os
import shutil
import time
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from ortcache import host
from ortcache._bookkeeping import holds
from ortcache._common.signature import SIZE, Seen, signature
from ortcache.store import artifacts, deferred_deletes, pins, tensors, timing_caches
from ortcache.store.artifacts import Manifest
from ortcache.store.folders import retain_files
from ortcache.store.overhead import Overhead
from ortcache.store.paths import StorePaths, move, sync
from ortcache.store.records import (
    TRIED,
    UNTRIED,
    Artifact,
    FolderName,
    LoanKey,
    StoredFile,
    is_graph_file,
)

_RETRY_DELETES_SECONDS = 5.0


@dataclass
class Survey:
    """Where the index and the artifacts' folders disagree."""

    # The rows that have no folder.
    missing: list[Artifact] = field(default_factory=list)
    # Each folder that has no correct row, as its manifest describes it, and the row to replace.
    adopted: list[tuple[Artifact, Artifact | None]] = field(default_factory=list)
    # The number of files and folders that belonged to no artifact, and were deleted.
    strays: int = 0
    # What was repaired, each as a kind and a text.
    notes: list[tuple[str, str]] = field(default_factory=list)


class Disk:
    signature = staticmethod(signature)
    free_memory = staticmethod(host.free_memory)

    def __init__(self, paths: StorePaths) -> None:
        self.paths = paths
        self.total = shutil.disk_usage(paths.root).total
        self.pool = tensors.Pool(paths)
        self._artifacts, self._tensors = f"{paths.artifacts}{os.sep}", f"{paths.tensors}{os.sep}"
        # By folder, the last result of ``needed``, with the files and metadata that it was for.
        self._needed: dict[str, tuple[object, str, list[Seen]]] = {}
        self._next_retry = 0.0
        overhead = Overhead(paths)
        self.overhead, self.drop_outlines = overhead.measure, overhead.drop_outlines

    def free(self) -> int:
        return shutil.disk_usage(self.paths.root).free

    # Finding an artifact's files

    def contains(self, path: str) -> bool:
        """Whether the path is that of an artifact's file."""
        return path.startswith((self._artifacts, self._tensors))

    def folder(self, artifact: Artifact) -> str:
        return self._artifacts + artifact.folder

    def places(self, artifact: Artifact, names: Iterable[str]) -> dict[str, str]:
        """The path of each of these files."""
        return {name: self.paths.place(artifact.folder, name) for name in names}

    def seen(self, artifact: Artifact, names: Iterable[str]) -> list[Seen]:
        """Each file's path, and the signature that it had when its checksum was right."""
        place, files = self.paths.place, artifact.files
        return [(place(artifact.folder, name), files[name].signature) for name in names]

    def needed(self, artifact: Artifact, metadata: str) -> tuple[list[Seen], bool]:
        """Return its own files for this metadata, and whether they and its tensors are intact."""
        cached_for, cached_metadata, files = self._needed.get(artifact.folder, (None, "", []))
        if cached_for is not artifact.files or cached_metadata != metadata:
            files = self.seen(artifact, artifact.needed(metadata))
            self._needed[artifact.folder] = (artifact.files, metadata, files)
        for path, seen in files:
            if not seen or signature(path) != seen:
                return files, False
        return files, not artifact.is_pooled or self.pool.is_intact(artifact)

    def forget_recent_checks(self) -> None:
        """Have the next full check read every shared tensor again."""
        self.pool.forget_recent_checks()

    # Holds

    def is_held(self, artifact: Artifact) -> bool:
        return artifacts.is_held(self.paths, Path(self.folder(artifact)))

    def device_hold(self, path: str) -> str:
        """The name that an app holds, like a folder's, while it has this model on a device."""
        return self.paths.outline_name(path)

    def is_in_use(self, path: str) -> bool:
        return artifacts.is_locked(self.paths, holds.byte_of(self.device_hold(path)))

    # Changing artifacts

    def publish(self, staged: Path, manifest: Manifest, now: float) -> Artifact:
        """The artifact appears when its folder is renamed. A crash before that leaves strays."""
        artifacts.write_manifest(staged, manifest)
        shared = tensors.named_by_content({n: file.checksum for n, file in manifest.files.items()})
        graphs = list(filter(is_graph_file, manifest.files))
        is_pooled = bool(shared) and manifest.files.keys() <= {*shared, *graphs, TRIED, UNTRIED}
        folder = str(FolderName.new(manifest.key, is_pooled=is_pooled))
        self.paths.artifacts.mkdir(mode=0o700, exist_ok=True)
        with self.pool.lock:
            try:
                if is_pooled:
                    self.pool.take_in(staged, folder, shared)
                    for graph in graphs:
                        move(staged / graph, self.paths.place(folder, graph))
                    sync(self.paths.tensors)
                move(staged, self.paths.artifacts / folder)
            except OSError:
                self.pool.release(folder, graphs if is_pooled else ())
                raise
            files = self._with_signatures(folder, manifest.files)
        sync(self.paths.artifacts)
        return artifacts.index_row(folder, replace(manifest, files=files), now)

    def amend(
        self, artifact: Artifact, manifest: Manifest, staged: Path, dropped: Container[str] = ()
    ) -> Artifact:
        """Move in the manifest's sealed files that the artifact lacks, and delete these graphs."""
        new = {name: file for name, file in manifest.files.items() if name not in artifact.files}
        with self.pool.lock:
            os.stat(self.folder(artifact))  # raises if it was removed; they would be strays
            for name, place in self.places(artifact, new).items():
                move(staged / name, place)
        files = {name: file for name, file in artifact.files.items() if name not in dropped}
        files |= self._with_signatures(artifact.folder, new)
        artifacts.write_manifest(Path(self.folder(artifact)), replace(manifest, files=files))
        for place in self.places(artifact, artifact.files.keys() - files).values():
            deferred_deletes.try_to_delete(Path(place))
        return replace(artifact, files=files)

    def remove(self, artifact: Artifact) -> None:
        self._needed.pop(artifact.folder, None)
        with self.pool.lock:
            artifacts.remove(self.paths, Path(self.folder(artifact)))
            if artifact.is_pooled:
                self.pool.release(artifact.folder, filter(is_graph_file, artifact.files))

    def retry_deletes(self) -> None:
        """Try again to delete the files that were in use."""
        if time.monotonic() >= self._next_retry:
            self._next_retry = time.monotonic() + _RETRY_DELETES_SECONDS
            deferred_deletes.retry()
            self.pool.retry_deletes()

    # The files beside the artifacts

    def copies(self) -> dict[str, float]:
        """The copies of models that were passed as bytes, each with the time it was written."""
        found = {}
        with contextlib.suppress(OSError):
            for file in self.paths.copies.iterdir():
                with contextlib.suppress(OSError):
                    found[str(file)] = file.lstat().st_mtime
        return found

    def create_copies_folder(self) -> None:
        self.paths.copies.mkdir(mode=0o700, exist_ok=True)

    def delete_copy(self, path: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(path)

    def read_pins(self) -> dict[str, list[str]]:
        return pins.read(self.paths)

    def write_pins(self, pinned: dict[str, list[str]]) -> None:
        pins.write(self.paths, pinned)

    def delete_outlines(self, models: Iterable[str]) -> None:
        for model in models:
            with contextlib.suppress(OSError):
                self.paths.outline(model).unlink()

    def delete_timing_caches(self) -> None:
        timing_caches.drop(self.paths.timing_caches, unused_for=0)

    def delete_leftovers(self, models: list[str]) -> None:
        """Delete the timing caches that are long unused, and the outlines of all other models."""
        timing_caches.drop(self.paths.timing_caches)
        retain_files(self.paths.outlines, models, name_of=self.paths.outline_name)

    # Comparing the index with the folders

    def manifest(self, row: Artifact, notes: list[tuple[str, str]]) -> Manifest:
        """Read its manifest. A damaged one is written again from the row, without the interface."""
        folder = Path(self.folder(row))
        found = artifacts.read_manifest(folder)
        if found and found.key == row.key and (_agree(row, found) or self._fits(found, row.folder)):
            return found
        manifest = Manifest(
            key=row.key,
            kind=row.kind,
            label=row.label,
            interface=[],
            plain_seconds=row.plain_seconds,
            files=row.files,
        )
        artifacts.write_manifest(folder, manifest)
        notes.append(("mended", f"the damaged manifest of {row.folder} was written again"))
        return manifest

    def survey(self, rows: Iterable[Artifact], busy: Container[str] = ()) -> Survey:
        """Compare the rows with the folders, and delete the strays.

        Folders with a ``busy`` key are left alone, since a task may be publishing them.
        """
        found, by_key = Survey(), {row.key: row for row in rows}
        self.paths.artifacts.mkdir(mode=0o700, exist_ok=True)
        keys = {n: FolderName.parse(n).key for n in sorted(os.listdir(self.paths.artifacts))}
        # The keys that have their folder. Any further folder with such a key is a stray.
        placed = {key for key, row in by_key.items() if keys.get(row.folder) == key}
        for name, key in keys.items():
            folder, row = self.paths.artifacts / name, by_key.get(key)
            if key in busy:
                placed.add(key)
            elif row and row.folder == name and folder.is_dir():
                if not LoanKey.parse(key):
                    self._compare_with_manifest(row, found)
            elif key not in placed and (adopted := self._describe_folder(name)):
                if row and not adopted.is_loan:
                    found.notes.append(_disagreement(name))
                placed.add(key)
                found.adopted.append((adopted, row))
            else:
                artifacts.remove(self.paths, folder)
                found.strays += 1
        found.missing = [row for key, row in by_key.items() if key not in placed]
        found.strays += self.pool.sweep([*by_key.values(), *(new for new, _ in found.adopted)])
        return found

    def _compare_with_manifest(self, row: Artifact, found: Survey) -> None:
        with contextlib.suppress(OSError):
            if not _agree(row, manifest := self.manifest(row, found.notes)):
                written = os.stat(self.folder(row)).st_mtime
                found.notes.append(_disagreement(row.folder))
                found.adopted.append((artifacts.index_row(row.folder, manifest, written), row))

    def _describe_folder(self, name: str) -> Artifact | None:
        """Return a row for a folder that has none, or None if it is not a whole artifact."""
        folder, key = self.paths.artifacts / name, FolderName.parse(name).key
        if not folder.is_dir():
            return None
        if LoanKey.parse(key):  # a lent folder has no manifest
            return Artifact.loan(name, label="", used=folder.stat().st_mtime)
        manifest = artifacts.read_manifest(folder)
        if manifest and manifest.key == key and self._fits(manifest, name):
            return artifacts.index_row(name, manifest, folder.stat().st_mtime)
        return None

    def _with_signatures(self, folder: str, files: dict[str, StoredFile]) -> dict[str, StoredFile]:
        """Only for files that were sealed a moment ago, and have just reached their place."""
        place = self.paths.place
        return {n: replace(f, signature=signature(place(folder, n))) for n, f in files.items()}

    def _fits(self, manifest: Manifest, folder: str) -> bool:
        """Whether it names the files that are there. Extra graphs and provider files may exist."""
        named = manifest.files
        for name, file in named.items():
            seen = signature(self.paths.place(folder, name))
            if not seen or seen[SIZE] != file.size:
                return False
        found = [n for n in artifacts.listing(self.paths.artifacts / folder) if n[0] != "."]
        fixed = {n for n in found if "/" not in n and not is_graph_file(n)} - {TRIED, UNTRIED}
        has_graph = FolderName.parse(folder).is_pooled or any(map(is_graph_file, found))
        return fixed <= named.keys() and has_graph == any(map(is_graph_file, named))


def _agree(row: Artifact, manifest: Manifest) -> bool:
    ours, theirs = ({n: (f.size, f.checksum) for n, f in a.files.items()} for a in (row, manifest))
    return (row.kind, ours) == (manifest.kind, theirs)


def _disagreement(folder: str) -> tuple[str, str]:
    return "mended", f"the index disagreed with the manifest of {folder}"
