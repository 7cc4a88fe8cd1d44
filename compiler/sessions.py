"""Creates a plan's sessions in worker processes, with the app's own onnxruntime.

The app's environment can change between its request and the build. So every session is checked
against the plan, and nothing is built with another toolchain than the key names.
"""

import re
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from ortcache import host
from ortcache._common.messages import LoadOptions
from ortcache.compiler import toolchain
from ortcache.compiler.ask import Runtime, interpreter, short_id
from ortcache.compiler.plan import Plan
from ortcache.store.records import Cost
from ortcache.workers.process import Worker, WorkerError, WorkerGroup

# Providers log that a device is out of memory, and then often fail with a message that names no
# cause.
_NO_DEVICE_MEMORY = re.compile(
    "(?i)out ?_?of ?_?(device_)?memory|Failed to allocate memory|_ALLOC_FAILED|than requested bytes"
)
# ORT's messages for a file that another program has locked, on Windows.
_FILE_LOCKED = re.compile(
    r"system error number (13|32)\b|errcode = 3[23]\b|another process|[Ss]haring violation"
)
_CLOSE_SECONDS = 10.0


def cost_of(opened: dict[str, Any]) -> Cost:
    """Return the cost of a load, from the reply of ``Sessions.open``."""
    seconds = max(0, min(opened["ended"] - opened["started"], opened["cpu_seconds"]))
    return Cost(seconds, opened["cpu_seconds"], max(0, opened["private_bytes"]))


@dataclass(frozen=True)
class Sessions:
    plan: Plan
    workers: WorkerGroup
    timeout: float

    def worker(self) -> AbstractContextManager[Worker]:
        """Return a worker. On the CPU, it may be left over from a build with this plan."""
        plan = self.plan
        python = interpreter(plan.ask)
        if plan.description.accelerated:
            # The worker ends with the build, which frees the device's state and memory.
            return self.workers.session_worker(python)
        # Some options stay in effect for the whole process, so only the same plan may reuse it.
        purpose = short_id([plan.id, vars(python), toolchain.stamp(plan.runtime)])
        return self.workers.session_worker(python, purpose)

    def open(
        self,
        worker: Worker,
        model: str,
        options: LoadOptions,
        room: int | None = None,
        *,
        measure: bool = False,
    ) -> Any:
        """Create a session in the worker, and return its interface, metadata and load time.

        ``room`` limits the size of each file that ORT writes. With ``measure``, the reply has the
        session's memory too.
        """
        plan, ask = self.plan, self.plan.ask
        plugins = [replace(p, options={}) for p in ask.providers if p.library or p.devices]
        job = {
            "task": "open",
            "model": model,
            "options": options,
            "max_file_bytes": room,
            "measure": measure,
            "disabled_optimizers": ask.disabled_optimizers,
            "plugins": msgspec.to_builtins(plugins),
            "accelerated": plan.description.accelerated,
            "imports": plan.description.imports,
        }
        try:
            opened = self._run_retrying_if_locked(worker, job)
            self._check_toolchain(worker, opened, options)
        except WorkerError as error:
            output = f"{error} {worker.output.decode(errors='replace')}"
            is_vague = error.kind in ("refused", "file", "crashed", "provider")
            if is_vague and plan.description.accelerated and _NO_DEVICE_MEMORY.search(output):
                raise WorkerError(f"the device is short of memory: {error}", "memory") from error
            # Some providers cannot open a path that is not ASCII. The failure is then blamed on
            # this file and not on the content, since a copy under another name may work.
            if error.kind == "refused" and plan.description.accelerated and not model.isascii():
                error.kind = "file"
            raise
        return opened

    def close(self, worker: Worker) -> None:
        """Close the worker's session, on systems where it keeps its files locked."""
        if host.LOCKS_OPEN_FILES and worker.is_alive():
            try:
                self.workers.run(worker, {"task": "reset"}, _CLOSE_SECONDS)
            except WorkerError:
                worker.close()

    def _run_retrying_if_locked(self, worker: Worker, job: dict[str, Any]) -> Any:
        def attempt() -> Any:
            try:
                return self.workers.run(worker, job, self.timeout)
            except WorkerError as error:
                if host.LOCKS_OPEN_FILES and worker.is_alive() and _FILE_LOCKED.search(str(error)):
                    raise PermissionError(str(error)) from error
                raise

        try:
            return host.retry_if_locked(attempt)
        except PermissionError as error:
            raise WorkerError(f"another program holds a file: {error}", "file") from error

    def _check_toolchain(self, worker: Worker, opened: Any, options: LoadOptions) -> None:
        """Raise unless the worker has the planned toolchain and all providers started."""
        plan, ask = self.plan, self.plan.ask
        runtime = msgspec.convert(opened["runtime"], Runtime)
        if not toolchain.software(ask, runtime).items() <= plan.facts.items():
            raise WorkerError(
                f"the app runs onnxruntime {plan.runtime.version}, but {ask.library or ask.python} "
                f"now has another build ({runtime.version}) or other libraries; restart the app",
                "setup",
            )
        for provider in ask.providers:
            if provider.library and opened["about"][provider.name] != provider.about:
                found = opened["about"][provider.name]
                raise WorkerError(
                    f"the app has {provider.about}, but {provider.name} has {found}", "setup"
                )
        for name in options["providers"]:
            if name not in opened["providers"]:
                message = f"{name} did not start, and ORT fell back"
                if last_stderr_line := worker.last_stderr_line():
                    message += f": {last_stderr_line}"
                raise WorkerError(message, "provider")
