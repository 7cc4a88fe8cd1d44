"""The daemon's side of the shared cache.

Transfers run in a worker process (``store/remote.py``). This module limits how long they may take
and remembers the last failure, so that a remote in trouble costs a bounded wait and nothing else.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import structs

from ortcache._common import environment
from ortcache.compiler.held_claims import HeldClaim
from ortcache.compiler.kinds import Kind
from ortcache.compiler.pipeline import UNUSABLE_ERRORS, Pipeline
from ortcache.config import reading
from ortcache.config.settings import Remote
from ortcache.config.units import format_duration, format_size
from ortcache.store.artifacts import Manifest
from ortcache.workers.process import WorkerError, WorkerGroup, file_worker
from ortcache.workers.tasks import Task

# After a download has failed, builds do not use that remote for this long.
BACKOFF_SECONDS = 60.0
# Below this rate a download is abandoned for a local build, unless `pull` asked for it.
MIN_BYTES_PER_SECOND = 1_000_000
# An upload gets this multiple of remote.timeout, since it reports progress only after each part.
UPLOAD_TIMEOUT_FACTOR = 6
# Added to each timeout, since the time that a worker takes to start is not the remote's fault.
START_SECONDS = 2.0
# The longest pause of a worker between two looks at a claim, with a margin.
CLAIM_PAUSE_SECONDS = 5.0
WAITING = "waiting for another machine's build"
# The kinds of error that concern only one entry.
ENTRY_ERRORS = ("corrupt", "untrusted")
# The kinds of error that say nothing about the remote.
_LOCAL_ERRORS = ("cancelled", "changed", "setup", "memory", "provider", "disk", "damaged")


@dataclass(frozen=True)
class Access:
    """A remote with the variables to reach it. It holds credentials, so it is never shown."""

    remote: Remote
    env: dict[str, str]

    def __repr__(self) -> str:
        return f"Access({self.remote.url})"

    def uploading(self) -> "Access":
        """Return it for `push`, which uploads its builds whatever the settings say."""
        return replace(self, remote=structs.replace(self.remote, upload=True))


class Sharing:
    def __init__(self, settings: reading.LiveSettings) -> None:
        self._settings = settings
        # The URL and the message of the last failure.
        self._problem: tuple[str | None, str] | None = None
        self._backoff_until = 0.0
        # By key, why an entry was refused for its signature. It stays until that key succeeds.
        self._refused: dict[str, tuple[str | None, str]] = {}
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
        url, problem = self._problem or [(remote.url, None), *self._refused.values()][-1]
        return {"url": url, "upload": remote.upload, "problem": problem} if url else None

    def download(self, access: Access, pipeline: Pipeline, insist: bool) -> Manifest | None:
        """Download, check and try the remote's artifact. Return None if the remote has none.

        With ``insist``, neither a recent failure nor a low rate ends the attempt.
        """
        if not insist and (problem := self._recent_problem(access)):
            raise WorkerError(problem)
        self._settings.reload()
        if self._settings.problem:
            # The mistake may be in trusted_keys, which the last good settings lack.
            raise WorkerError("nothing is downloaded while the settings are wrong")
        started = time.monotonic()

        def progress(done: int, total: int) -> None:
            pipeline.announce(f"downloading {format_size(done)} of {format_size(total)}")
            allowed = START_SECONDS + access.remote.timeout + done / MIN_BYTES_PER_SECOND
            if not insist and time.monotonic() - started > allowed:
                raise WorkerError(f"it is slower than {format_size(MIN_BYTES_PER_SECOND)}/s")

        def work() -> Manifest | None:
            pipeline.clear()
            pipeline.announce("asking the shared cache")
            arguments = {
                "keys": list(kinds),
                "folder": str(pipeline.folder),
                "pool": pipeline.pool,
                "room": min(pipeline.cap, pipeline.room()),
            }
            found = self._transfer(
                "pull", access, pipeline.workers, progress, arguments, access.remote.timeout
            )
            if not found:
                return None
            manifest, checksums = msgspec.convert(found[0], Manifest), found[1]
            try:
                if manifest.kind != kinds[manifest.key].name:
                    raise WorkerError("its manifest names another kind of artifact")
                return pipeline.adopt(manifest, checksums)
            except WorkerError as error:
                if error.kind in UNUSABLE_ERRORS:
                    error.kind = "corrupt"
                raise

        kinds = _usable_keys(pipeline)
        key = next(iter(kinds))
        self._refused.pop(key, None)
        try:
            result: Manifest | None = self._tracking_failures(access, "download", work)
        except WorkerError as error:
            if error.kind == "untrusted":
                problem = f"{os.path.basename(pipeline.model.path)}: {error}"
                self._problem = self._refused[key] = (access.remote.url, problem)
            raise
        return result

    def claim(
        self, task: Task, access: Access, pipeline: Pipeline
    ) -> HeldClaim | Literal["present", "unclaimed"]:
        """Wait while another machine builds the artifact, and return "present" once it is uploaded.

        Otherwise this machine is to build it. It gets the claim if it will upload the result and
        the remote allows that. The claim lasts until the task is done.
        """
        if not (access.remote.upload or task.may_wait()):
            return "unclaimed"

        def waiting(*_: int) -> None:
            if not task.may_wait():
                raise WorkerError("an app needs it now")
            task.announce(WAITING)
            task.step_aside()

        job = {
            "task": "claim",
            "remote": structs.asdict(access.remote),
            "keys": list(_usable_keys(pipeline)),
            "seconds": pipeline.timeout,
        }
        timeout = START_SECONDS + CLAIM_PAUSE_SECONDS + access.remote.timeout
        with contextlib.ExitStack() as cleanup:
            # At a low priority, it could miss its renewals on a busy machine.
            worker = file_worker(access.env, urgent=True)
            cleanup.callback(worker.close)
            try:
                outcome = task.workers.run(worker, job, timeout, waiting)
            except WorkerError as error:
                if error.kind == "cancelled":
                    raise
                task.notes.append(("remote", f"it is built without a claim: {error}"))
                return "unclaimed"
            if outcome != "claimed":
                return "present" if outcome == "present" else "unclaimed"
            claim = HeldClaim(worker, task.done, timeout)
            cleanup.pop_all()
            return claim

    def upload(
        self,
        task: Task,
        access: Access,
        keys: list[str],
        folder: str,
        places: dict[str, str],
        force: bool,
    ) -> int:
        """Upload an artifact under these keys, and return how many bytes were sent."""

        def progress(done: int, total: int) -> None:
            task.announce(f"uploading {format_size(done)} of {format_size(total)}")

        def push() -> Any:
            arguments = {"keys": keys, "folder": folder, "places": places, "force": force}
            seconds = access.remote.timeout * UPLOAD_TIMEOUT_FACTOR
            sent = self._transfer("push", access, task.workers, progress, arguments, seconds)
            if sent and access.remote.signing_key:
                self._refused.pop(keys[0], None)
            return sent

        if task.urgent:
            return int(self._tracking_failures(access, "upload", push))
        # Uploads that nobody waits for go one at a time. The artifact may be gone by its turn.
        with self._uploading:
            if not Path(folder).exists() or self._recent_problem(access):
                return 0
            return int(self._tracking_failures(access, "upload", push))

    def _recent_problem(self, access: Access) -> str | None:
        """Return the failure for which builds leave this remote alone, if there is one."""
        url, problem = self._problem or (None, None)
        is_recent = time.monotonic() < self._backoff_until
        return problem if is_recent and url == access.remote.url else None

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
                remote=structs.asdict(access.remote),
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
            if error.kind == "untrusted":
                problem = f"an entry of the shared cache was refused: {error}"
            self._problem = (access.remote.url, problem)
            # One bad entry, or a remote that is read-only to us, says nothing about the rest.
            if error.kind in ENTRY_ERRORS:
                raise WorkerError(problem, error.kind) from error
            if what == "download":
                self._backoff_until = time.monotonic() + BACKOFF_SECONDS
            raise WorkerError(problem, "refused") from error
        self._problem, self._backoff_until = None, 0.0
        return result


def _usable_keys(pipeline: Pipeline) -> dict[str, Kind]:
    """Return the keys under which the remote may have an artifact that would load, best first."""
    plan = pipeline.plan
    found = plan.candidates(pipeline.model).items()
    return {key: kind for key, kind in found if kind in plan.usable_kinds}
