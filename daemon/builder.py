"""What becomes of one job: a download, a build, or a failure that is remembered."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ortcache.compiler.options import Bypass
from ortcache.compiler.pipeline import UNSOUND, Pipeline
from ortcache.config.units import format_duration, format_size
from ortcache.daemon.collector import HOLDER_GRACE_SECONDS, Collector
from ortcache.daemon.resources import Resources
from ortcache.daemon.scheduler import Job
from ortcache.daemon.sharing import Sharing
from ortcache.daemon.shelf import Shelf
from ortcache.protocol import VERSION
from ortcache.store import artifacts
from ortcache.store.artifacts import Manifest
from ortcache.store.records import Artifact, Failure, Model, graph_file, is_graph_file
from ortcache.store.signature import SIZE, unchanged
from ortcache.workers.process import WorkerError

log = logging.getLogger(__name__)

# For a worker that is killed or runs out of time.
MAX_ATTEMPTS = 3
# A failure that may pass stands this many times as long as it took, and at least the minimum.
RETRY_FACTOR = 10
MIN_RETRY_SECONDS = 1.0
# The copy of the source, and an artifact of about its size.
SPACE_FACTOR = 2
# With less than this free, ORT's vague errors about its output are taken for a full disk.
FULL_DISK_BYTES = 1 << 20


class Builder:
    def __init__(
        self, resources: Resources, shelf: Shelf, collector: Collector, sharing: Sharing
    ) -> None:
        self._resources = resources
        self._shelf = shelf
        self._collector = collector
        self._sharing = sharing

    def run(self, job: Job) -> None:
        try:
            for attempt in range(1, MAX_ATTEMPTS + 1):
                try:
                    return self._attempt(job)
                except WorkerError as error:
                    if error.kind not in ("killed", "timeout"):
                        raise
                    if attempt == MAX_ATTEMPTS:
                        raise WorkerError(f"{error}, in {attempt} attempts", error.kind) from error
                    log.warning("build %s, attempt %d: %s", job.key, attempt, error)
        except Bypass as error:
            self._fail(job, Failure(job.key, str(error), time.time(), "bypassed"))
        except WorkerError as error:
            if error.kind in ("disk", "setup"):
                self._fail_for_now(job, str(error))
            elif error.kind == "changed":
                self._distrust(job)
            elif error.kind != "cancelled":
                limits = self._resources.limits() if error.kind in ("timeout", "oversize") else ""
                self._fail(job, Failure(job.key, str(error), time.time(), limits=limits))
        except OSError as error:
            self._fail_for_now(job, f"the store cannot be written: {error.strerror}")
        except Exception as error:
            log.exception("build %s", job.key)
            self._fail_for_now(job, f"an internal error in ortcache: {error!r}")
        return None

    def _attempt(self, job: Job) -> None:
        job.source = model = next(
            (m for m in list(job.sources.values()) if unchanged(m.files)), None
        )
        if model is None:
            return
        while stored := self._shelf.find(job.plan.keys(model)):
            if stored.is_checked:
                return
            self._check(job, model, stored)
        self._make_room(model)
        with self._pipeline(job, model) as pipeline:
            access = None if job.plan.description.by_path else job.access or self._sharing.access()
            repair = False
            try:
                if access and (
                    found := self._sharing.download(access, pipeline, not job.may_compile)
                ):
                    self._publish(job, pipeline, found, "downloads", "downloaded")
                    return
            except WorkerError as error:
                if error.kind not in ("refused", "corrupt"):
                    raise
                job.remote_note, repair = str(error), error.kind == "corrupt"
                self._resources.record(model.path, "remote", str(error))
            if job.may_compile:
                artifact = self._publish(job, pipeline, self._compile(pipeline), "builds", "built")
                if access and access.remote.upload:
                    folder = self._shelf.folder(artifact)
                    self._sharing.upload_later(access, folder, model.metadata, repair)

    @contextmanager
    def _pipeline(self, job: Job, model: Model) -> Iterator[Pipeline]:
        with artifacts.staging(self._resources.layout) as scratch:
            timeout = self._resources.settings.build.timeout
            yield Pipeline(
                job.plan, model, job.crew, scratch, timeout, partial(setattr, job, "doing")
            )

    def _check(self, job: Job, model: Model, stored: Artifact) -> None:
        """Give an earlier release's artifact the checks of this one, or else discard it."""
        if not self._shelf.verify(stored, job.crew.urgent, everything=False):
            return
        folder = Path(self._shelf.folder(stored))
        graphs = sorted(filter(is_graph_file, stored.files), key=graph_file(model.metadata).__eq__)
        known = {n: file.checksum for n, file in stored.files.items() if n not in graphs[:-1]}
        with self._pipeline(job, model) as pipeline:
            pipeline.clear()
            artifacts.stage(pipeline.folder, folder, known)
            try:
                if not (manifest := artifacts.read_manifest(folder)):
                    raise WorkerError("its manifest is damaged")
                self._shelf.certify(stored, pipeline.folder, pipeline.adopt(manifest, known))
            except WorkerError as error:
                if error.kind not in UNSOUND:
                    raise
                job.cause = ("unsound", f"an earlier release's artifact was unsound: {error}")
                self._shelf.discard([stored], job.cause)
            else:
                self._resources.index.failures.drop(job.key)
                self._resources.record(
                    model.path, "checked", "an earlier release's artifact is kept"
                )

    def _distrust(self, job: Job) -> None:
        """A writer may hold the source open without a trace in its signature. Read it again."""
        models = self._resources.index.models
        if job.source and models.get(job.source.path) is job.source:
            models.put(replace(job.source, trusted=False))

    def _make_room(self, model: Model) -> None:
        needed = SPACE_FACTOR * sum(seen[SIZE] for _, seen in model.files if seen)
        floor = self._collector.floor()
        short = floor + needed - self._collector.free_bytes()
        # Emptying the store for a build that cannot fit anyway would help nobody.
        if 0 < short <= sum(artifact.size for artifact in self._resources.index.artifacts):
            self._collector.collect(room=needed)
        if (free := self._collector.free_bytes()) < floor + needed:
            raise WorkerError(
                f"the disk has {format_size(free)} free, and the build needs "
                f"{format_size(needed)} on top of store.min_free ({format_size(floor)})",
                "disk",
            )

    def _compile(self, pipeline: Pipeline) -> Manifest:
        try:
            return pipeline.build()
        except WorkerError as error:
            if error.kind == "disk" or (
                error.kind == "refused" and self._collector.free_bytes() < FULL_DISK_BYTES
            ):
                raise WorkerError(f"the disk is full or failing: {error}", "disk") from error
            raise

    def _publish(
        self, job: Job, pipeline: Pipeline, manifest: Manifest, counter: str, kind: str
    ) -> Artifact:
        size, cap = (
            sum(file.size for file in manifest.files.values()),
            self._resources.settings.store.max_size,
        )
        if size > cap:
            raise WorkerError(
                f"its artifact of {format_size(size)} exceeds store.max_size ({format_size(cap)})",
                "oversize",
            )
        if job.waiters:
            self._collector.promise(manifest.key, HOLDER_GRACE_SECONDS)
        with self._shelf.lock:
            artifact = self._shelf.add(pipeline.folder, manifest)
            self._resources.index.count(counter)
            self._resources.index.failures.drop(job.key)
            took = format_duration(time.monotonic() - (job.started or 0))
            text = f"for {job.plan.label} in {took}, {format_size(size)}, because {job.cause[1]}"
            for path in list(job.sources):
                self._resources.record(path, kind, text)
            self._collector.collect()
        return artifact

    def _fail_for_now(self, job: Job, reason: str) -> None:
        pause = max(MIN_RETRY_SECONDS, RETRY_FACTOR * (time.monotonic() - (job.started or 0)))
        self._fail(job, Failure(job.key, reason, time.time(), retry_at=time.time() + pause))

    def _fail(self, job: Job, failure: Failure) -> None:
        self._resources.index.failures.put(replace(failure, limits=failure.limits or VERSION))
        if failure.state == "failed":
            self._resources.index.count("build_failures")
        for path in list(job.sources):
            self._resources.record(path, failure.state, f"for {job.plan.label}: {failure.reason}")
