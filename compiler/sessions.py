"""Creates a plan's sessions in worker processes, with the app's own onnxruntime.

The app's environment can change between its request and the build. So every session is checked
against the plan, and nothing is built with another toolchain than the key names.
"""

import os
import re
import shutil
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from ortcache import host
from ortcache._common import log, option_digests
from ortcache._common.messages import LoadOptions
from ortcache._common.protocol import one_line
from ortcache.compiler import toolchain
from ortcache.compiler.ask import Runtime, interpreter, short_id
from ortcache.compiler.plan import Plan
from ortcache.config.names import short_name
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
    # The folder for copies of the files that provider options name.
    copies: Path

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
            "options": self._with_copies(options),
            "custom_ops": ask.custom_ops,
            "max_file_bytes": room,
            "measure": measure,
            "disabled_optimizers": ask.disabled_optimizers,
            "plugins": msgspec.to_builtins(plugins),
            "accelerated": plan.description.accelerated,
            # The daemon's own packages are not a native app's.
            "imports": () if ask.library else plan.description.imports,
        }
        try:
            opened = self._run_retrying_if_locked(worker, job)
            self._check_toolchain(worker, opened, options)
            self._check_option_files()
        except WorkerError as error:
            self._check_option_files()
            error.args = (log.without_secrets(str(error), self._option_values()),)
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

    def _option_values(self) -> list[tuple[str, str]]:
        ask = self.plan.ask
        tables = (ask.env, ask.config_entries, *(provider.options for provider in ask.providers))
        return [item for table in tables for item in table.items()]

    def _copy_of(self, path: str) -> Path:
        return self.copies / short_id(path) / os.path.basename(path)

    def _with_copies(self, options: LoadOptions) -> LoadOptions:
        """Give the provider copies, so that it reads what was hashed, and writes no user's file."""
        ask, copies = self.plan.ask, {}
        for path in ask.digests.keys() - set(ask.custom_ops):
            if not (copy := self._copy_of(path)).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileNotFoundError):  # the check after the load reports that
                    shutil.copyfile(path, copy)
            copies[path] = str(copy)
        chosen = [
            {k: copies.get(v, v) for k, v in one.items()} for one in options["provider_options"]
        ]
        return {**options, "provider_options": chosen}

    def _check_option_files(self) -> None:
        """Raise if a file that an option names differs from the one that was hashed for the key.

        A custom-operator library is not copied, since it finds its dependencies by its location.
        """
        ask = self.plan.ask
        for path, digest in ask.digests.items():
            used = path if path in ask.custom_ops else str(self._copy_of(path))
            if not os.path.isfile(used) or option_digests.of_file(used) != digest:
                raise WorkerError(
                    f"{path}, which an option names, changed during the build", "setup"
                )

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
        if not toolchain.software(ask, runtime).items() <= plan.toolchain.items():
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
                lines = worker.output.decode(errors="replace").splitlines()
                about_it = [line for line in lines if short_name(name).lower() in line.lower()]
                # ORT logs the cause as an error, and then a general warning.
                if about_it:
                    cause = next((line for line in about_it if "[E:" in line), about_it[-1])
                    message += f": {one_line(cause)}"
                raise WorkerError(message, "provider")
