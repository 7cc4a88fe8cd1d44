"""Asks workers about a request's accelerators and plugins, and caches their answers.

Listing GPUs or registering a plugin loads a vendor's library, which can hang or crash. So the
daemon never does it itself. Each answer is cached under a hash of what it depends on.
"""

import os
from glob import escape, glob
from typing import Any

import msgspec
from msgspec.structs import replace

from ortcache import host
from ortcache._common.signature import signature
from ortcache.compiler.ask import Ask, Provider, Runtime, interpreter, short_id
from ortcache.compiler.provider_options import description_of
from ortcache.workers.process import PROBE_SECONDS, WorkerError, WorkerGroup, with_variables

# A driver normally starts in a second or two. One that hangs must not block an app for long.
DRIVER_SECONDS = 20.0
MAX_ANSWERS = 256


class Devices:
    def __init__(self) -> None:
        self._answers: dict[str, Any] = {}

    def gpus(self, ask: Ask, workers: WorkerGroup, driver: str) -> list[str]:
        """Return the GPUs as the driver numbers them under the app's environment variables.

        The driver has to be asked, because the kernel's own list may be empty or in another order.
        """
        name = short_id([driver, ask.env, host.accelerators()])
        if (found := self._answers.get(name)) is None:
            # This worker runs under the daemon's interpreter, so it needs the daemon's PYTHON*
            # variables.
            env = with_variables({k: v for k, v in ask.env.items() if not k.startswith("PYTHON")})
            env |= {k: v for k, v in os.environ.items() if k.startswith("PYTHON")}
            found = workers.run_file_job_in_new_worker(
                "gpus", env=env, timeout=DRIVER_SECONDS, driver=driver
            )
            self._remember(name, found)
        return list(found)

    def completed(self, ask: Ask, runtime: Runtime, workers: WorkerGroup) -> Ask:
        """Add the details of the request's plugins that the caller did not give.

        A command can only name a plugin, which is then looked for among the interpreter's packages,
        or those of the wheel that a native library is part of.
        """
        site = os.path.dirname(runtime.folder)
        is_command = not (ask.runtime or ask.site) and (ask.strict or not ask.library)
        packages = []
        if is_command:
            ask = _with_dll_folders(ask, site)
            packages = sorted(glob(f"{escape(site)}/onnxruntime_*/__init__.py"))
        incomplete = [
            provider
            for provider in ask.providers
            if not provider.about
            and (provider.library or (packages and provider.name not in runtime.providers))
        ]
        if not incomplete:
            return ask
        job = {
            "task": "plugins",
            "providers": msgspec.to_builtins(
                [replace(provider, options={}) for provider in incomplete]
            ),
            "packages": [os.path.basename(os.path.dirname(file)) for file in packages],
        }
        python, files = (
            interpreter(ask),
            (*packages, *(provider.library for provider in incomplete)),
        )
        name = short_id([job, vars(python), [signature(file) for file in files if file]])
        if (found := self._answers.get(name)) is None:
            with workers.session_worker(python) as worker:
                try:
                    found = workers.run(worker, job, PROBE_SECONDS)
                except WorkerError as error:
                    raise error.within(f"{incomplete[0].name} cannot be registered") from error
            self._remember(name, found)
        merged = [
            msgspec.to_builtins(provider) | found.get(provider.name, {})
            for provider in ask.providers
        ]
        return replace(ask, providers=msgspec.convert(merged, tuple[Provider, ...]))

    def _remember(self, name: str, answer: Any) -> None:
        if len(self._answers) >= MAX_ANSWERS:
            self._answers.clear()
        self._answers[name] = answer


def _with_dll_folders(ask: Ask, site: str) -> Ask:
    """Add the providers' DLL folders to the search path, as an app on Windows would."""
    named = (name for provider in ask.providers for name in description_of(provider).dll_folders)
    folders = [os.path.normpath(f"{site}/{name}") for name in named]
    if not (found := [folder for folder in folders if glob(f"{escape(folder)}/*.dll")]):
        return ask
    search = os.pathsep.join(filter(None, (*found, ask.env.get(host.LIBRARY_PATH))))
    return replace(ask, env=ask.env | {host.LIBRARY_PATH: search})
