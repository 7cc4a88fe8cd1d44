"""Making, checking and restamping artifacts. Each method blocks, and returns the row to publish."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ortcache.compiler.options import Bypass
from ortcache.compiler.pipeline import UNSOUND, Pipeline
from ortcache.compiler.plan import Plan
from ortcache.compiler.sharing import Access, Sharing
from ortcache.config.reading import LiveSettings
from ortcache.config.units import format_size
from ortcache.signature import signature, unchanged
from ortcache.store import artifacts
from ortcache.store.artifacts import Manifest
from ortcache.store.disk import Disk
from ortcache.store.records import (
    TRIED,
    UNTRIED,
    Artifact,
    Model,
    StoredFile,
    graph_file,
    is_graph_file,
)
from ortcache.workers.process import WorkerError
from ortcache.workers.tasks import Task

# For a worker that is killed or runs out of time, before the failure gets its pause.
MAX_ATTEMPTS = 3
# With less than this free, ORT's vague errors about its output are taken for a full disk.
FULL_DISK_BYTES = 1 << 20
# Graph files kept for metadata that no model has any more, in case it comes back.
SPARE_GRAPHS = 4


@dataclass(frozen=True)
class Built:
    artifact: Artifact
    # built, downloaded or checked
    how: str
    # Where to upload it, and whether over a corrupt entry.
    upload: Access | None = None
    repair: bool = False


@dataclass
class Builder:
    disk: Disk
    settings: LiveSettings
    sharing: Sharing

    def build(
        self, task: Task, plan: Plan, model: Model, access: Access | None, may_compile: bool
    ) -> Built | None:
        """Download or compile. None if it may only download, and there is nothing."""
        if not unchanged(model.files):  # as for a temporary file, which is not worth a worker
            raise WorkerError("the model changed meanwhile", "changed")
        access = None if plan.description.by_path else access or self.sharing.access()
        attempt = 1
        while True:
            try:
                with self._pipeline(task, plan, model) as pipeline:
                    return self._attempt(task, pipeline, access, may_compile)
            except Bypass as error:
                raise WorkerError(str(error), "bypassed") from error
            except WorkerError as error:
                if error.kind not in ("killed", "timeout"):
                    raise
                if attempt == MAX_ATTEMPTS:
                    raise WorkerError(f"{error}, in {attempt} attempts", error.kind) from error
                attempt += 1

    def check(self, task: Task, plan: Plan, model: Model, stored: Artifact) -> Built:
        """Try an artifact that an earlier release stored, or that an app could not load.

        It stays where it is, unless it had to be mended. Raises "damaged" if it is of no use.
        """
        stored = self.verify(task, stored, everything=stored.is_checked)
        folder = Path(self.disk.folder(stored))
        graphs = sorted(filter(is_graph_file, stored.files), key=graph_file(model.metadata).__eq__)
        known = {n: file.checksum for n, file in stored.files.items() if n not in graphs[:-1]}
        with self._pipeline(task, plan, model) as pipeline:
            pipeline.clear()
            artifacts.stage(pipeline.folder, folder, known)
            try:
                manifest = pipeline.adopt(self.disk.manifest(stored, task.notes), dict(known))
            except WorkerError as error:
                if error.kind not in (*UNSOUND, "corrupt"):
                    raise
                whose = "its" if stored.is_checked else "an earlier release's"
                raise WorkerError(f"{whose} artifact was unsound: {error}", "damaged") from error
            new = {n for n, file in manifest.files.items() if known.get(n) != file.checksum}
            if not new <= {TRIED, UNTRIED}:
                return Built(self._publish(pipeline, manifest), "checked")
            for name in new:
                (pipeline.folder / name).rename(folder / name)
        files = stored.files | artifacts.signed(folder, {n: manifest.files[n] for n in new})
        artifacts.write_manifest(folder, replace(manifest, files=files))
        return Built(replace(stored, files=files), "checked")

    def verify(self, task: Task, artifact: Artifact, everything: bool) -> Artifact:
        """Compare the checksums of all files, or of those that stat doubts. Raises "damaged"."""
        folder = self.disk.folder(artifact)
        doubted = {
            name: msgspec.to_builtins(file)
            for name, file in artifact.files.items()
            if everything or not file.signature or signature(f"{folder}/{name}") != file.signature
        }
        reply = task.workers.on_files("check", folder=folder, files=doubted) if doubted else {}
        for name in (name for name, file in reply.items() if file is None):
            text = f"its artifact was damaged: {name} is missing or has the wrong checksum"
            raise WorkerError(text, "damaged")
        return replace(
            artifact, files=artifact.files | msgspec.convert(reply, dict[str, StoredFile])
        )

    def restamp(
        self, task: Task, artifact: Artifact, model: Model, needed: Collection[str]
    ) -> Artifact:
        """Make it serve this model. ``needed`` is the metadata that any model has."""
        artifact = self.verify(task, artifact, everything=False)
        if artifact.serves(model.metadata):
            return artifact
        folder, name = Path(self.disk.folder(artifact)), graph_file(model.metadata)
        graphs = list(filter(is_graph_file, artifact.files))
        with artifacts.staging(self.disk.paths) as scratch:
            task.workers.on_files(
                "stamp",
                graph=str(folder / graphs[-1]),
                target=str(scratch / name),
                source=model.path,
                expected=model.metadata,
            )
            sealed = task.workers.on_files("seal", folder=str(scratch))
            manifest = self.disk.manifest(artifact, task.notes)
            (scratch / name).rename(folder / name)
        in_use = set(map(graph_file, needed))
        spare = [graph for graph in graphs if graph not in in_use][:-SPARE_GRAPHS]
        files = {n: file for n, file in artifact.files.items() if n not in spare}
        files |= artifacts.signed(folder, msgspec.convert(sealed, dict[str, StoredFile]))
        artifacts.write_manifest(folder, replace(manifest, files=files))
        artifacts.delete(folder / graph for graph in spare)
        return replace(artifact, files=files)

    def upload(
        self, task: Task, access: Access, artifact: Artifact, metadata: str, force: bool
    ) -> int:
        self.disk.manifest(artifact, task.notes)
        return self.sharing.upload(task, access, self.disk.folder(artifact), metadata, force)

    @contextmanager
    def _pipeline(self, task: Task, plan: Plan, model: Model) -> Iterator[Pipeline]:
        with artifacts.staging(self.disk.paths) as scratch:
            timeout = self.settings.current.build.timeout
            try:
                yield Pipeline(plan, model, task.workers, scratch, timeout, task.announce)
            except WorkerError as error:
                is_vague = error.kind in (*UNSOUND, "file", "damaged")
                if error.kind == "disk" or (is_vague and self.disk.free() < FULL_DISK_BYTES):
                    raise WorkerError(f"the disk is full or failing: {error}", "disk") from error
                raise

    def _attempt(
        self, task: Task, pipeline: Pipeline, access: Access | None, may_compile: bool
    ) -> Built | None:
        repair = False
        try:
            if access and (found := self.sharing.download(access, pipeline, not may_compile)):
                return Built(self._publish(pipeline, found), "downloaded")
        except WorkerError as error:
            if error.kind not in ("refused", "corrupt"):
                raise
            task.notes.append(("remote", str(error)))
            repair = error.kind == "corrupt"
        if not may_compile:
            return None
        artifact = self._publish(pipeline, pipeline.build())
        return Built(artifact, "built", access if access and access.remote.upload else None, repair)

    def _publish(self, pipeline: Pipeline, manifest: Manifest) -> Artifact:
        size = sum(file.size for file in manifest.files.values())
        if size > (cap := self.settings.current.store.max_size):
            raise WorkerError(
                f"its artifact of {format_size(size)} exceeds store.max_size ({format_size(cap)})",
                "oversize",
            )
        return artifacts.publish(self.disk.paths, pipeline.folder, manifest, time.time())
