"""Talking to the shared cache, so that its troubles cost a bounded wait and nothing else."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict

from ortcache import environment
from ortcache.compiler.pipeline import UNSOUND, Pipeline
from ortcache.config import reading
from ortcache.config.settings import Remote
from ortcache.config.units import format_duration, format_size
from ortcache.store.artifacts import Manifest
from ortcache.workers.process import WorkerError, WorkerGroup
from ortcache.workers.tasks import Task

# After the remote has failed, builds leave it alone for this long.
BACKOFF_SECONDS = 60.0
# Below this rate a download that nobody asked for by name gives way to a local build.
MIN_BYTES_PER_SECOND = 1_000_000
# An upload reports progress only part by part, and uplinks are slow.
UPLOAD_PATIENCE = 6
# The start of a worker is no fault of the remote.
START_SECONDS = 2.0


@dataclass(frozen=True)
class Access:
    """A remote with the variables to reach it. It holds credentials, so it is never shown."""

    remote: Remote
    env: dict[str, str]

    def __repr__(self) -> str:
        return f"Access({self.remote.url})"


class Sharing:
    def __init__(self, settings: reading.LiveSettings) -> None:
        self._settings = settings
        self._problem: tuple[str | None, str] | None = None
        self._rest_until = 0.0
        self._uploading = threading.Lock()

    def access(self, env: dict[str, str] | None = None) -> Access | None:
        """The daemon's own, or that of a command that brings its variables along."""
        remote = self._settings.current.remote
        merged = dict(os.environ)
        if env:
            remote = reading.with_url(remote, env.get("ORTCACHE_REMOTE"))
            # A stale token of the daemon's must not join the command's own key.
            replaced = tuple(c for c in environment.CLOUDS if any(n.startswith(c) for n in env))
            merged = {k: v for k, v in merged.items() if not k.startswith(replaced)} | env
        return Access(remote, merged) if remote.url else None

    def describe(self) -> dict[str, Any] | None:
        remote = self._settings.current.remote
        url, problem = self._problem or (remote.url, None)
        return {"url": url, "upload": remote.upload, "problem": problem} if url else None

    def download(self, access: Access, pipeline: Pipeline, insist: bool) -> Manifest | None:
        """Stage the remote's artifact, checked and tried. None if it has none."""
        if not insist and self._problem and time.monotonic() < self._rest_until:
            raise WorkerError(self._problem[1])
        started = time.monotonic()

        def progress(done: int, total: int) -> None:
            pipeline.announce(f"downloading {format_size(done)} of {format_size(total)}")
            allowed = START_SECONDS + access.remote.timeout + done / MIN_BYTES_PER_SECOND
            if not insist and time.monotonic() - started > allowed:
                raise WorkerError(f"it is slower than {format_size(MIN_BYTES_PER_SECOND)}/s")

        def work() -> Manifest | None:
            plan, room = pipeline.plan, min(pipeline.cap, pipeline.room())
            for key, kind in plan.candidates(pipeline.model).items():
                if kind not in plan.usable_kinds:
                    continue
                pipeline.clear()
                pipeline.announce("asking the shared cache")
                arguments = {
                    "key": key,
                    "folder": str(pipeline.folder),
                    "pool": pipeline.pool,
                    "room": room,
                }
                if found := self._transfer(
                    "pull", access, pipeline.workers, progress, 1, arguments
                ):
                    manifest = msgspec.convert(found[0], Manifest)
                    try:
                        if manifest.kind != kind.name:
                            raise WorkerError("its manifest names another kind of artifact")
                        return pipeline.adopt(manifest, found[1])
                    except WorkerError as error:
                        error.kind = "corrupt" if error.kind in UNSOUND else error.kind
                        raise
            return None

        result: Manifest | None = self._watched(access, "download", work)
        return result

    def upload(
        self, task: Task, access: Access, folder: str, places: dict[str, str], force: bool
    ) -> int:
        """Return how many bytes were sent. Those that nobody waits for go one at a time."""

        def progress(done: int, total: int) -> None:
            task.announce(f"uploading {format_size(done)} of {format_size(total)}")

        arguments = {"folder": folder, "places": places, "force": force}
        push = partial(
            self._transfer, "push", access, task.workers, progress, UPLOAD_PATIENCE, arguments
        )
        with nullcontext() if task.urgent else self._uploading:
            is_due = task.urgent or (Path(folder).exists() and time.monotonic() >= self._rest_until)
            sent: int = self._watched(access, "upload", push) if is_due else 0
        return sent

    def _transfer(
        self,
        name: str,
        access: Access,
        workers: WorkerGroup,
        progress: Callable[[int, int], None],
        patience: int,
        arguments: dict[str, Any],
    ) -> Any:
        seconds = access.remote.timeout * patience
        try:
            return workers.on_files_alone(
                name,
                access.env,
                START_SECONDS + seconds,
                progress,
                remote=asdict(access.remote),
                **arguments,
            )
        except WorkerError as error:
            if error.kind == "timeout":
                raise WorkerError(f"it made no progress for {format_duration(seconds)}") from error
            raise

    def _watched(self, access: Access, what: str, work: Callable[[], Any]) -> Any:
        """Keep the remote's last trouble for `status`."""
        try:
            result = work()
        except WorkerError as error:
            if error.kind in ("cancelled", "changed", "setup", "memory", "provider", "disk"):
                raise
            problem = f"the {what} from the shared cache failed: {error}"
            problem = problem.replace("upload from", "upload to")
            self._problem = (access.remote.url, problem)
            # One bad entry, or a remote that is read-only to us, says nothing about the rest.
            if what == "download" and error.kind != "corrupt":
                self._rest_until = time.monotonic() + BACKOFF_SECONDS
            raise WorkerError(
                problem, "corrupt" if error.kind == "corrupt" else "refused"
            ) from error
        self._problem, self._rest_until = None, 0.0
        return result
