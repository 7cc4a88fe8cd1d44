"""The daemon's entry point for building, checking and updating artifacts.

Each method blocks, and runs in a task's own thread. It changes the files in the store and returns
the artifact's new row, but leaves the index to the daemon, which is its only owner.
"""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ortcache._common.signature import signature, unchanged
from ortcache.compiler.ask import needed_files, stored_form
from ortcache.compiler.held_claims import HeldClaim
from ortcache.compiler.options import Bypass
from ortcache.compiler.pipeline import UNUSABLE_ERRORS, Pipeline
from ortcache.compiler.plan import Plan
from ortcache.compiler.sharing import ENTRY_ERRORS, Access, Sharing
from ortcache.config.reading import LiveSettings
from ortcache.config.units import format_size
from ortcache.store import artifacts
from ortcache.store.artifacts import Manifest
from ortcache.store.disk import Disk
from ortcache.store.paths import copy_name
from ortcache.store.records import (
    GROWS_AT_RUN_TIME,
    TRIED,
    UNTRIED,
    Artifact,
    Measurement,
    Model,
    StoredFile,
    graph_file,
    is_graph_file,
)
from ortcache.workers.process import WorkerError
from ortcache.workers.tasks import Task

# A build whose worker is killed or times out is attempted this many times before it fails.
MAX_ATTEMPTS = 3
# With less free space than this, ORT's vague errors about its output are taken to mean a full disk.
FULL_DISK_BYTES = 1 << 20
# An artifact keeps this many graph files for metadata that no model has now, in case it returns.
SPARE_GRAPHS = 4
RESUME_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Built:
    """The result of a build or a check."""

    artifact: Artifact
    # One of "built", "downloaded" and "checked".
    how: str
    # The shared cache to upload it to, and whether the upload replaces a corrupt entry.
    upload: Access | None = None
    repair: bool = False
    # The claim on its key in the shared cache, which is to last until after the upload.
    claim: HeldClaim | None = None
    load_seconds: float = 0.0
    trial_seconds: float = 0.0
    measurement: Measurement | None = None


class Damaged(WorkerError):
    def __init__(self, problem: str, folders: Collection[str] = ()) -> None:
        super().__init__(f"its artifact was damaged: {problem}", "damaged")
        # The folders of all artifacts that share the damaged file.
        self.folders = folders


@dataclass
class Builder:
    disk: Disk
    settings: LiveSettings
    sharing: Sharing

    def build(
        self, task: Task, plan: Plan, model: Model, access: Access | None, may_compile: bool
    ) -> Built | None:
        """Download or compile an artifact. Return None if it may not compile and finds none."""
        # A temporary file is often gone by now, and then no worker needs to start.
        if not unchanged(model.files):
            raise WorkerError("the model changed meanwhile", "changed")
        # The shared cache is not used for an artifact that is tied to a path, for a toolchain that
        # cannot load any, or for a model that was passed as bytes.
        is_local = plan.description.finds_by == "path" or not plan.usable_kinds
        is_local |= bool(copy_name(model.path))
        if is_local:
            access = None
        elif access is None:
            access = self.sharing.access()
        attempt = 1
        # A claim that one attempt has taken serves the later ones too.
        claims: list[HeldClaim] = []
        while True:
            try:
                with self._pipeline(task, plan, model) as pipeline:
                    return self._attempt(task, pipeline, access, may_compile, claims)
            except Bypass as error:
                raise WorkerError(str(error), "bypassed") from error
            except WorkerError as error:
                # Half-deleted packages cause any kind of error, and none is the model's fault.
                needed = needed_files(stored_form(plan.ask))
                gone = [name for name in needed if not signature(name)]
                if gone and error.kind not in ("cancelled", "setup"):
                    raise WorkerError(f"{gone[0]} was deleted during the build", "setup") from error
                if error.kind not in ("killed", "timeout"):
                    raise
                if attempt == MAX_ATTEMPTS:
                    raise WorkerError(f"{error}, in {attempt} attempts", error.kind) from error
                attempt += 1

    def check(self, task: Task, plan: Plan, model: Model, stored: Artifact) -> Built:
        """Test an artifact that an earlier release stored, or that an app could not load.

        It stays where it is unless it had to be repaired. Raises a WorkerError of the kind
        "damaged" if it is unusable.
        """
        self.disk.forget_recent_checks()
        stored = self.verify(task, stored, everything=stored.is_checked)
        # Only one graph file is tested. The one for this model's metadata sorts last, if it exists.
        graphs = sorted(filter(is_graph_file, stored.files), key=graph_file(model.metadata).__eq__)
        known = {n: file.checksum for n, file in stored.files.items() if n not in graphs[:-1]}
        with self._pipeline(task, plan, model) as pipeline:
            pipeline.clear()
            artifacts.stage(pipeline.folder, self.disk.places(stored, known))
            try:
                manifest = pipeline.adopt(
                    self.disk.manifest(stored, task.notes), dict(known), is_stored=True
                )
            except WorkerError as error:
                if error.kind not in (*UNUSABLE_ERRORS, "corrupt"):
                    raise
                whose = "its" if stored.is_checked else "an earlier release's"
                raise WorkerError(f"{whose} artifact was unsound: {error}", "damaged") from error
            new = {n for n, file in manifest.files.items() if known.get(n) != file.checksum}
            if new <= {TRIED, UNTRIED, GROWS_AT_RUN_TIME} and manifest.key == stored.key:
                stored = self.disk.amend(stored, manifest, pipeline.folder)
            else:
                stored = self._publish(pipeline, manifest)
        return Built(
            stored, "checked", load_seconds=manifest.load_seconds, measurement=pipeline.measurement
        )

    def verify(self, task: Task, artifact: Artifact, everything: bool) -> Artifact:
        """Check the checksums of all files, or only of those whose signature has changed.

        Return the artifact with up-to-date signatures, or raise Damaged. A shared tensor that was
        checked for another artifact is not read again.
        """
        pool = self.disk.pool
        shared = artifact.tensors()
        files = dict(artifact.files)
        to_check = {}
        for name, path in self.disk.places(artifact, files).items():
            file = files[name]
            if name in shared and (seen := pool.verified_signature(name, fresh=everything)):
                files[name] = replace(file, signature=seen)
            elif everything or not file.signature or signature(path) != file.signature:
                to_check[path] = name
        request = {path: msgspec.to_builtins(files[name]) for path, name in to_check.items()}
        reply = task.workers.run_file_job("check", files=request) if request else {}
        damaged, folders = [], set()
        for path, name in to_check.items():
            if reply[path] is None:
                damaged.append(name)
                # If gc has removed this artifact meanwhile, the tensor is missing and not damaged.
                if name in shared and Path(self.disk.folder(artifact)).exists():
                    folders |= pool.delete_damaged(name)
            else:
                files[name] = msgspec.convert(reply[path], StoredFile)
                if name in shared:
                    pool.checked(name, files[name].signature)
        if damaged:
            raise Damaged(f"{damaged[0]} is missing or has the wrong checksum", folders)
        self._check_links(task, artifact)
        return replace(artifact, files=files)

    def _check_links(self, task: Task, artifact: Artifact) -> None:
        """Earlier releases left weights in branches, which ORT refuses if they are behind links."""
        places = self.disk.places(artifact, artifact.files)
        graphs = [path for name, path in places.items() if is_graph_file(name)]
        is_linked = graphs and any(map(artifacts.is_link, places.values()))
        if is_linked and task.workers.run_file_job("has_data_in_branches", graph=graphs[-1]):
            raise Damaged("its files have become links, which ORT refuses for a weight in a branch")

    def restamp(
        self, task: Task, artifact: Artifact, model: Model, needed: Collection[str]
    ) -> Artifact:
        """Give the artifact a graph file with this model's metadata, if it lacks one.

        ``needed`` has the metadata hashes that are still in use, whose graph files must stay.
        """
        artifact = self.verify(task, artifact, everything=False)
        if artifact.serves(model.metadata):
            return artifact
        graphs = list(filter(is_graph_file, artifact.files))
        # The new graph gets a checksum of its own, which must not cover up damage in its template.
        template = {graphs[-1]: artifact.files[graphs[-1]]}
        self.verify(task, replace(artifact, files=template), everything=True)
        in_use = set(map(graph_file, needed))
        spare = [graph for graph in graphs if graph not in in_use][:-SPARE_GRAPHS]
        with artifacts.staging(self.disk.paths) as scratch:
            task.workers.run_file_job(
                "stamp",
                graph=self.disk.paths.place(artifact.folder, graphs[-1]),
                target=str(scratch / graph_file(model.metadata)),
                source=model.path,
                expected=model.metadata,
            )
            sealed = task.workers.run_file_job("seal", folder=str(scratch))
            files = msgspec.convert(sealed, dict[str, StoredFile])
            manifest = replace(self.disk.manifest(artifact, task.notes), files=files)
            return self.disk.amend(artifact, manifest, scratch, dropped=spare)

    def upload(
        self, task: Task, access: Access, artifact: Artifact, plan: Plan, model: Model, force: bool
    ) -> int:
        self.disk.manifest(artifact, task.notes)
        # Release 0.2.0 finds it under its own key.
        kind = plan.kind_of(artifact.key, model)
        keys = list(filter(None, (plan.key(kind, model), plan.previous_key(kind, model))))
        names = (
            n for n in artifact.files if n == graph_file(model.metadata) or not is_graph_file(n)
        )
        places = self.disk.places(artifact, names)
        try:
            return self.sharing.upload(
                task, access, keys, self.disk.folder(artifact), places, force
            )
        except WorkerError as error:
            if error.kind == "damaged":  # find the other artifacts that share the damaged file
                self.disk.forget_recent_checks()
                self.verify(task, artifact, everything=True)
            raise

    @contextmanager
    def _pipeline(self, task: Task, plan: Plan, model: Model) -> Iterator[Pipeline]:
        """Yield a pipeline in a new staging folder, and recognize errors from a full disk."""
        with artifacts.staging(self.disk.paths) as scratch:
            settings = self.settings.current
            try:
                yield Pipeline(
                    plan=plan,
                    model=model,
                    workers=task.workers,
                    scratch=scratch,
                    timeout=settings.build.timeout,
                    announce=task.announce,
                    room=task.room,
                    cap=settings.store.max_size,
                    store=self.disk.paths,
                    learn=task.learned.append,
                )
            except WorkerError as error:
                is_vague = error.kind in (*UNUSABLE_ERRORS, "file", "damaged")
                if error.kind == "disk" or (is_vague and self.disk.free() < FULL_DISK_BYTES):
                    raise WorkerError(f"the disk is full or failing: {error}", "disk") from error
                raise

    def _attempt(
        self,
        task: Task,
        pipeline: Pipeline,
        access: Access | None,
        may_compile: bool,
        claims: list[HeldClaim],
    ) -> Built | None:
        problem = None
        if access:
            found = self._download(task, pipeline, access, insist=not may_compile)
            if not isinstance(found, Built) and may_compile and found in (None, "untrusted"):
                found = self._claim_or_download(task, pipeline, access, claims)
            if isinstance(found, Built):
                return found
            problem = found
        if not may_compile:
            return None
        manifest = pipeline.build()
        return Built(
            artifact=self._publish(pipeline, manifest),
            how="built",
            upload=access if access and access.remote.upload else None,
            repair=problem == "corrupt",
            claim=next(iter(claims), None),
            load_seconds=manifest.load_seconds,
            trial_seconds=pipeline.trial_seconds,
            measurement=pipeline.measurement,
        )

    def _download(
        self, task: Task, pipeline: Pipeline, access: Access, *, insist: bool
    ) -> Built | str | None:
        """Return the artifact, or the kind of error, or None if the shared cache has no entry."""
        try:
            if not (found := self.sharing.download(access, pipeline, insist)):
                return None
            artifact = self._publish(pipeline, found)
        except WorkerError as error:
            if error.kind not in ("refused", *ENTRY_ERRORS):
                raise
            task.notes.append(("remote", str(error)))
            return error.kind
        return Built(
            artifact,
            "downloaded",
            load_seconds=found.load_seconds,
            measurement=pipeline.measurement,
        )

    def _claim_or_download(
        self, task: Task, pipeline: Pipeline, access: Access, claims: list[HeldClaim]
    ) -> Built | str | None:
        """Add the key's claim to ``claims``, or else download what its holder has built."""
        if claims:
            return None
        outcome = self.sharing.claim(task, access, pipeline)
        if isinstance(outcome, HeldClaim):
            claims.append(outcome)
        while not (task.resume() or task.workers.cancelled):
            time.sleep(RESUME_POLL_SECONDS)
        if outcome == "present":
            return self._download(task, pipeline, access, insist=False)
        return None

    def _publish(self, pipeline: Pipeline, manifest: Manifest) -> Artifact:
        size = sum(file.size for file in manifest.files.values())
        if size > (cap := self.settings.current.store.max_size):
            raise WorkerError(
                f"its artifact of {format_size(size)} exceeds store.max_size ({format_size(cap)})",
                "oversize",
            )
        return self.disk.publish(pipeline.folder, manifest, time.time())
