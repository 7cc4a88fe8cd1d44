"""The disk as the daemon's engine uses it, so that a test can put another in its place."""

import contextlib
import os
import shutil
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ortcache.signature import signature
from ortcache.store import artifacts
from ortcache.store.artifacts import Manifest
from ortcache.store.paths import StorePaths
from ortcache.store.records import TRIED, UNTRIED, Artifact, is_graph_file


@dataclass
class Survey:
    """Where the index and the artifacts' folders disagree."""

    missing: list[Artifact] = field(default_factory=list)
    # Each as its manifest describes it, with the row that it replaces, if any.
    adopted: list[tuple[Artifact, Artifact | None]] = field(default_factory=list)
    strays: int = 0
    notes: list[tuple[str, str]] = field(default_factory=list)


class Disk:
    signature = staticmethod(signature)

    def __init__(self, paths: StorePaths) -> None:
        self.paths = paths
        self.prefix = f"{paths.artifacts}/"
        self.total = shutil.disk_usage(paths.root).total

    def free(self) -> int:
        return shutil.disk_usage(self.paths.root).free

    def folder(self, artifact: Artifact) -> str:
        return self.prefix + artifact.folder

    def is_held(self, artifact: Artifact) -> bool:
        return artifacts.is_held(self.paths, Path(self.folder(artifact)))

    def remove(self, artifact: Artifact) -> None:
        artifacts.remove(self.paths, Path(self.folder(artifact)))

    def remove_outlines(self, paths: Iterable[str]) -> None:
        for path in paths:
            with contextlib.suppress(OSError):
                self.paths.outline(path).unlink()

    def keep_outlines(self, paths: Iterable[str]) -> None:
        """Delete those of models that a lost index knew."""
        strays = set(os.listdir(self.paths.outlines)) - set(map(self.paths.outline_name, paths))
        artifacts.delete(self.paths.outlines / name for name in strays)

    def manifest(self, row: Artifact, notes: list[tuple[str, str]]) -> Manifest:
        """One that is damaged is written again from the row, but for the interface."""
        folder = Path(self.folder(row))
        manifest = artifacts.read_manifest(folder)
        is_wrong = manifest and not _agree(row, manifest) and not _fits(manifest, folder)
        if manifest is None or manifest.key != row.key or is_wrong:
            manifest = Manifest(row.key, row.kind, row.label, [], row.plain_seconds, row.files)
            artifacts.write_manifest(folder, manifest)
            notes.append(("mended", f"the damaged manifest of {row.folder} was written again"))
        return manifest

    def survey(self, rows: Iterable[Artifact], busy: Container[str] = ()) -> Survey:
        """Removes the strays. The keys that are ``busy`` are about to be published or replaced."""
        found, known = Survey(), {row.key: row for row in rows}
        self.paths.artifacts.mkdir(mode=0o700, exist_ok=True)
        names = sorted(os.listdir(self.paths.artifacts))
        present = {row.folder for row in known.values() if row.folder.startswith(f"{row.key}-")}
        present &= set(names)
        kept = {name.rpartition("-")[0] for name in present}
        for name in names:
            key, folder = name.rpartition("-")[0], self.paths.artifacts / name
            row = known.get(key)
            if key in busy:
                kept.add(key)
                continue
            manifest = artifacts.read_manifest(folder)
            if row and name in present and folder.is_dir():
                with contextlib.suppress(OSError):
                    manifest = self.manifest(row, found.notes)
                if not manifest or _agree(row, manifest):
                    continue
            elif not manifest or manifest.key != key or key in kept or not _fits(manifest, folder):
                artifacts.remove(self.paths, folder)
                found.strays += 1
                continue
            if row:
                found.notes.append(("mended", f"the index disagreed with the manifest of {name}"))
            kept.add(key)
            found.adopted.append((artifacts.described(name, manifest, folder.stat().st_mtime), row))
        found.missing = [row for key, row in known.items() if key not in kept]
        return found


def _agree(row: Artifact, manifest: Manifest) -> bool:
    ours, theirs = ({n: (f.size, f.checksum) for n, f in a.files.items()} for a in (row, manifest))
    return (row.kind, ours) == (manifest.kind, theirs)


def _fits(manifest: Manifest, folder: Path) -> bool:
    """Whether it names the files that are there. Graphs and a provider's own files come and go."""
    found = {name for name in artifacts.listing(folder) if not name.startswith(".")}
    named = manifest.files
    if not all(
        name in found and (folder / name).stat().st_size == named[name].size for name in named
    ):
        return False
    fixed = {name for name in found if "/" not in name and not is_graph_file(name)} - {
        TRIED,
        UNTRIED,
    }
    return fixed <= named.keys() and any(map(is_graph_file, found)) == any(
        map(is_graph_file, named)
    )
