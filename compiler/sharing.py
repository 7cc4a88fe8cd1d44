"""The daemon's side of the shared cache.

Transfers run in a worker process (``store/remote.py``). This module limits how long they may take
and remembers the last failure, so that a remote in trouble costs a bounded wait and nothing else.
"""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict

from ortcache._common import environment
from ortcache.compiler.pipeline import UNUSABLE_ERRORS, Pipeline
from ortcache.config import reading
from ortcache.config.settings import Remote
from ortcache.config.units import format_duration, format_size
from ortcache.store.artifacts import Manifest
from ortcache.workers.process import WorkerError, WorkerGroup
from ortcache.workers.tasks import Task

# After the remote has failed, builds do not use it for this long.
BACKOFF_SECONDS = 60.0
# Below this rate a download is abandoned for a local build, unless `pull` asked for it.
MIN_BYTES_PER_SECOND = 1_000_000
# An upload gets this multiple of remote.timeout, since it reports progress only after each part.
UPLOAD_TIMEOUT_FACTOR = 6
# Added to each timeout, since the time that a worker takes to start is not the remote's fault.
START_SECONDS = 2.0
# The kinds of error that say nothing about the remote.
_LOCAL_ERRORS = ("cancelled", "changed", "setup", "memory", "provider", "disk", "damaged")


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
        # The URL and the message of the last failure.
        self._problem: tuple[str | None, str] | None = None
        self._backoff_until = 0.0
        self._uploading = threading.Lock()

    def access(self, env: dict[str, str] | None = None) -> Access | None:
        """Return the remote, if there is one. A command's ``env`` overrides the daemon's."""
        remote = self._settings.current.remote
        merged = dict(os.environ)
        if env:
            remote = reading.with_url(remote, env.get("ORTCACHE_REMOTE"))
            # A cloud's variables are replaced together, so that credentials are never mixed.
            replaced = tuple(c for c in environment.CLOUDS if any(n.startswith(c) for n in env))
            merged = {k: v for k, v in merged.items() if not k.startswith(replaced)} | env
        return Access(remote, merged) if remote.url else None

    def describe(self) -> dict[str, Any] | None:
        """Return what `status` shows about the remote."""
        remote = self._settings.current.remote
        url, problem = self._problem or (remote.url, None)
        return {"url": url, "upload": remote.upload, "problem": problem} if url else None

    def download(self, access: Access, pipeline: Pipeline, insist: bool) -> Manifest | None:
        """Download, check and try the remote's artifact. Return None if the remote has none.

        With ``insist``, neither a recent failure nor a low rate ends the attempt.
        """
        if not insist and self._problem and time.monotonic() < self._backoff_until:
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
                found = self._transfer(
                    "pull", access, pipeline.workers, progress, arguments, access.remote.timeout
                )
                if found:
                    manifest, checksums = msgspec.convert(found[0], Manifest), found[1]
                    try:
                        if manifest.kind != kind.name:
                            raise WorkerError("its manifest names another kind of artifact")
                        return pipeline.adopt(manifest, checksums)
                    except WorkerError as error:
                        if error.kind in UNUSABLE_ERRORS:
                            error.kind = "corrupt"
                        raise
            return None

        result: Manifest | None = self._tracking_failures(access, "download", work)
        return result

    def upload(
        self, task: Task, access: Access, folder: str, places: dict[str, str], force: bool
    ) -> int:
        """Upload an artifact, and return how many bytes were sent."""

        def progress(done: int, total: int) -> None:
            task.announce(f"uploading {format_size(done)} of {format_size(total)}")

        def push() -> Any:
            arguments = {"folder": folder, "places": places, "force": force}
            seconds = access.remote.timeout * UPLOAD_TIMEOUT_FACTOR
            return self._transfer("push", access, task.workers, progress, arguments, seconds)

        if task.urgent:
            return int(self._tracking_failures(access, "upload", push))
        # Uploads that nobody waits for go one at a time. The artifact may be gone by its turn.
        with self._uploading:
            if not Path(folder).exists() or time.monotonic() < self._backoff_until:
                return 0
            return int(self._tracking_failures(access, "upload", push))

    def _transfer(
        self,
        name: str,
        access: Access,
        workers: WorkerGroup,
        progress: Callable[[int, int], None],
        arguments: dict[str, Any],
        seconds: float,
    ) -> Any:
        """Run a worker's task, which must not go without progress for ``seconds``."""
        try:
            return workers.run_file_job_in_new_worker(
                name,
                env=access.env,
                timeout=START_SECONDS + seconds,
                progress=progress,
                remote=asdict(access.remote),
                **arguments,
            )
        except WorkerError as error:
            if error.kind == "timeout":
                raise WorkerError(f"it made no progress for {format_duration(seconds)}") from error
            raise

    def _tracking_failures(self, access: Access, what: str, work: Callable[[], Any]) -> Any:
        """Do the work, and remember its failure for `status` and for the backoff."""
        try:
            result = work()
        except WorkerError as error:
            if error.kind in _LOCAL_ERRORS:
                raise
            direction = "download from" if what == "download" else "upload to"
            problem = f"the {direction} the shared cache failed: {error}"
            self._problem = (access.remote.url, problem)
            # One bad entry, or a remote that is read-only to us, says nothing about the rest.
            if what == "download" and error.kind != "corrupt":
                self._backoff_until = time.monotonic() + BACKOFF_SECONDS
            is_corrupt = error.kind == "corrupt"
            raise WorkerError(problem, "corrupt" if is_corrupt else "refused") from error
        self._problem, self._backoff_until = None, 0.0
        return result
