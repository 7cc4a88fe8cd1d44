"""The stored artifacts: finding one that is intact, and adding, restamping and discarding them."""

import threading
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ortcache.daemon.demands import Demands
from ortcache.daemon.flights import Flight, Flights
from ortcache.daemon.resources import Resources
from ortcache.store import artifacts
from ortcache.store.artifacts import Manifest
from ortcache.store.records import (
    TRIED,
    UNTRIED,
    Artifact,
    Model,
    StoredFile,
    graph_file,
    is_graph_file,
)
from ortcache.store.signature import signature
from ortcache.workers.process import WorkerError

# Graph files kept for metadata that no model has any more, in case it comes back.
SPARE_GRAPHS = 4


class Shelf:
    def __init__(self, resources: Resources, demands: Demands) -> None:
        self._resources = resources
        self._demands = demands
        self._layout = resources.layout
        self._artifacts = resources.index.artifacts
        self._prefix = f"{self._layout.artifacts}/"
        self._flights = Flights[None]()
        # Held while the set of artifacts changes, and never during a lookup that hits.
        self.lock = threading.RLock()

    def folder(self, artifact: Artifact) -> str:
        return self._prefix + artifact.folder

    def find(self, keys: tuple[str, ...]) -> Artifact | None:
        for key in keys:
            if artifact := self._artifacts.get(key):
                return artifact
        return None

    def is_ready(self, artifact: Artifact, metadata: str) -> bool:
        """Whether it has a graph with this metadata, and stat shows no file to have changed."""
        graph, folder = graph_file(metadata), self.folder(artifact)
        for name, file in artifact.files.items():
            needed = name == graph or not is_graph_file(name)
            if needed and (not file.signature or signature(f"{folder}/{name}") != file.signature):
                return False
        return artifact.serves(metadata)

    def prepare(self, artifact: Artifact, model: Model, urgent: bool) -> Flight[None]:
        """Check what stat doubts, and stamp the model's metadata. A damaged artifact goes."""

        def work() -> None:
            if self.verify(artifact, urgent, everything=False) and not artifact.serves(
                model.metadata
            ):
                self._restamp(artifact, model, urgent)

        return self._flights.join((artifact.folder, model.metadata), work)

    def verify(self, artifact: Artifact, urgent: bool, *, everything: bool) -> bool:
        folder = self.folder(artifact)
        doubted = {
            name: msgspec.to_builtins(file)
            for name, file in artifact.files.items()
            if everything or not file.signature or signature(f"{folder}/{name}") != file.signature
        }
        if not doubted:
            return True
        reply = self._resources.crew(urgent).chore("check", folder=folder, files=doubted)
        checked = msgspec.convert(reply, dict[str, StoredFile | None])
        with self.lock:
            if self._artifacts.get(artifact.key) is not artifact:
                return False
            for name, file in checked.items():
                if name not in artifact.files:
                    continue  # a spare graph that was dropped meanwhile
                if file is None:
                    text = f"its artifact was damaged: {name} is missing or has the wrong checksum"
                    self.discard([artifact], ("damaged", text))
                    return False
                artifact.files = artifact.files | {name: file}
            self._artifacts.put(artifact)
        return True

    def add(self, staged: Path, manifest: Manifest) -> Artifact:
        with self.lock:
            if existing := self._artifacts.get(manifest.key):
                return existing
            artifact = artifacts.publish(self._layout, staged, manifest, time.time())
            self._artifacts.put(artifact)
            return artifact

    def certify(self, old: Artifact, staged: Path, manifest: Manifest) -> None:
        """An earlier release's artifact has passed. It stays where it is, unless it was mended."""
        folder = Path(self.folder(old))
        new = {
            name: file
            for name, file in manifest.files.items()
            if name not in old.files or old.files[name].checksum != file.checksum
        }
        with self.lock:
            if self._artifacts.get(old.key) is old and new.keys() <= {TRIED, UNTRIED}:
                for name in new:
                    (staged / name).rename(folder / name)
                old.files = old.files | artifacts.signed(folder, new)
                artifacts.write_manifest(folder, replace(manifest, files=old.files))
                self._artifacts.put(old)
            else:
                mended = artifacts.publish(self._layout, staged, manifest, old.used)
                self.remove(old)
                self._artifacts.put(mended)

    def remove(self, artifact: Artifact) -> None:
        with self.lock:
            if self._artifacts.get(artifact.key) is artifact:
                self._artifacts.drop(artifact.key)
            artifacts.remove(self._layout, Path(self.folder(artifact)))

    def discard(self, doomed: list[Artifact], cause: tuple[str, str]) -> None:
        """Remove artifacts, and tell the history of each model that wanted one."""
        paths = self._demands.blame({artifact.key for artifact in doomed}, cause)
        for artifact in doomed:
            self.remove(artifact)
        for path in paths:
            self._resources.record(path, *cause)

    def reconcile(self) -> dict[str, int]:
        """Make the index agree with the disk. Adopted artifacts are checked at their first use."""
        with self.lock:
            self._layout.artifacts.mkdir(mode=0o700, exist_ok=True)
            on_disk = {path.name: path for path in self._layout.artifacts.iterdir()}
            missing = [a for a in self._artifacts if on_disk.pop(a.folder, None) is None]
            if missing:
                self.discard(missing, ("damaged", "its artifact was deleted"))
            adopted = 0
            for name, path in on_disk.items():
                manifest = artifacts.read_manifest(path)
                if manifest and name.startswith(manifest.key) and not self.find((manifest.key,)):
                    self._artifacts.put(artifacts.described(name, manifest, path.stat().st_mtime))
                    adopted += 1
                else:
                    artifacts.remove(self._layout, path)
        return {"missing": len(missing), "adopted": adopted, "strays": len(on_disk) - adopted}

    def _restamp(self, artifact: Artifact, model: Model, urgent: bool) -> None:
        folder, name = Path(self.folder(artifact)), graph_file(model.metadata)
        crew = self._resources.crew(urgent)
        with artifacts.staging(self._layout) as scratch:
            graph = folder / [name for name in artifact.files if is_graph_file(name)][-1]
            crew.chore(
                "stamp",
                graph=str(graph),
                target=str(scratch / name),
                source=model.path,
                expected=model.metadata,
            )
            sealed = msgspec.convert(crew.chore("seal", folder=str(scratch)), dict[str, StoredFile])
            with self.lock:
                if self._artifacts.get(artifact.key) is not artifact:
                    return
                manifest = artifacts.read_manifest(folder)
                if manifest is None:
                    self.discard([artifact], ("damaged", "its artifact's manifest was damaged"))
                    raise WorkerError("the artifact was damaged", "changed")
                spare = self._spare_graphs(artifact)
                (scratch / name).rename(folder / name)
                kept = {n: file for n, file in artifact.files.items() if n not in spare}
                artifact.files = kept | artifacts.signed(folder, sealed)
                self._artifacts.put(artifact)
                artifacts.write_manifest(folder, replace(manifest, files=artifact.files))
                artifacts.delete(folder / graph for graph in spare)
        self._resources.index.count("restamps")
        self._resources.record(
            model.path, "restamped", "only the metadata was new, so nothing was compiled"
        )

    def _spare_graphs(self, artifact: Artifact) -> list[str]:
        graphs = [name for name in artifact.files if is_graph_file(name)]
        if len(graphs) <= SPARE_GRAPHS:
            return []
        needed = {graph_file(model.metadata) for model in self._resources.index.models}
        return [name for name in graphs if name not in needed][:-SPARE_GRAPHS]
