"""Creates an ORT session, to build an artifact or to try one, and says what it saw.

The daemon runs this file by its path under the app's own interpreter, where ortcache may not be
installed. So it has only the standard library, onnxruntime and our client, and keeps to 3.10.
For a native app it runs under the daemon's, with ``native.py`` in onnxruntime's place.
It knows nothing about providers: the job has every option. Each job is a line of JSON, and so is
its answer.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import json
import os
import queue
import re
import sys
import threading
import time
import types
from typing import Any

HERE = os.path.dirname(os.path.realpath(__file__))
CLIENT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
SHORTAGES = {
    "memory": "MemoryError|bad_alloc|allocate memory|[Oo]ut of memory|pthread_create|new thread"
    "|Resource temporarily unavailable|Too many open files|failed to map segment|paging file",
    "disk": "No space left|File too large|quota exceeded|Input/output error|not enough space",
}
METADATA = (
    "producer_name",
    "graph_name",
    "domain",
    "description",
    "graph_description",
    "version",
    "custom_metadata_map",
)


class BytesPath:
    """ORT takes a file name that is not UTF-8 only in this form."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __fspath__(self) -> bytes:
        return os.fsencode(self.name)


def load(spec: Any) -> Any:
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def from_client(name: str) -> Any:
    """Of the client that lies beside us, whichever the app has, and without the rest of it."""
    if getattr(sys.modules.get("ortcache"), "__path__", None) != [CLIENT]:
        for known in [one for one in sys.modules if one.partition(".")[0] == "ortcache"]:
            del sys.modules[known]
        sys.modules["ortcache"] = package = types.ModuleType("ortcache")
        package.__path__ = [CLIENT]
    return importlib.import_module(f"ortcache.{name}")


def import_runtime(host: Any) -> tuple[Any, list[int] | None]:
    """Also the signature of its libraries' folder, taken first in case an upgrade is under way."""
    # The app may have found its packages through a sys.path of its own making.
    sites = json.loads(os.environ["ORTCACHE_SITES"])
    if library := sites.get("library"):
        stamp = host.signature(library)
        # Before numpy, which would bring in the system's C++ library in place of this one's own.
        api = importlib.import_module("ortcache.workers.c_api").Api(library)
        return importlib.import_module("ortcache.workers.native").module(api), stamp
    sys.path += sites.values()
    specs = {
        name: importlib.machinery.PathFinder.find_spec(name, [site]) for name, site in sites.items()
    }
    if specs.get("numpy") and "numpy" not in sys.modules:
        load(specs["numpy"])
    spec = specs.get("onnxruntime") or importlib.util.find_spec("onnxruntime")
    if not spec or not spec.origin:
        raise ModuleNotFoundError("No module named 'onnxruntime'")
    stamp = host.signature(os.path.join(os.path.dirname(spec.origin), "capi"))
    return sys.modules.get("onnxruntime") or load(spec), stamp


def describe_runtime(ort: Any) -> dict[str, Any]:
    return getattr(ort, "runtime", None) or {
        "version": ort.__version__,
        "package": getattr(ort, "package_name", ""),
        "build": ort.get_build_info(),
        "folder": os.path.dirname(os.path.abspath(ort.__file__)),
        "providers": ort.get_available_providers(),
    }


def create_session(ort: Any, job: dict[str, Any], chosen: dict[str, list[Any]]) -> Any:
    given = job["options"]
    options = ort.SessionOptions()
    # Idle threads would spin on the cores that apps need.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for name, value in given["session_options"].items():
        setattr(options, name, type(getattr(options, name))(value))
    for name, value in given["config_entries"].items():
        options.add_session_config_entry(name, value)
    for name, value in given["dimensions"].items():
        options.add_free_dimension_override_by_name(name, value)
    for name, value in given["denotations"].items():
        options.add_free_dimension_override_by_denotation(name, value)
    providers = list(zip(given["providers"], given["provider_options"], strict=True))
    for name, provider_options in providers:
        if name in chosen:
            options.add_provider_for_devices(chosen[name], provider_options)
    return ort.InferenceSession(
        BytesPath(job["model"]),
        options,
        None if chosen else providers,
        disabled_optimizers=job["disabled_optimizers"],
        enable_fallback=0,
    )


class Tasks:
    def __init__(self, host: Any) -> None:
        self.ort, self.stamp = import_runtime(host)
        self.host, self.devices = host, from_client("_ort.plugins")
        self.trial = load(importlib.util.spec_from_file_location("trial", f"{HERE}/trial.py"))
        self.session: Any = None
        self.has_libraries = False

    def probe(self, job: dict[str, Any]) -> dict[str, Any]:
        return {"runtime": describe_runtime(self.ort), "stamp": self.stamp}

    def plugins(self, job: dict[str, Any]) -> dict[str, Any]:
        """Each as an app would describe it. One that is only named gets its first device."""
        self.load_libraries(())
        installed: dict[str, str] = {}
        found = {}
        for package in job["packages"]:
            with contextlib.suppress(Exception):  # most are no plugins
                module = importlib.import_module(package)
                installed |= dict.fromkeys(module.get_ep_names(), module.get_library_path())
        for provider in job["providers"]:
            name = provider["name"]
            if not provider.get("library") and name in installed:
                provider = {"name": name, "library": installed[name], "ordinals": [0]}
            if provider.get("library"):
                found[name] = self.register(provider)[1]
        return found

    def load_libraries(self, packages: Any) -> None:
        """Before any plugin, which may need them. In an app, importing torch often does this."""
        if not self.has_libraries:
            self.has_libraries = True
            if getattr(self.ort, "cuda_version", "") and hasattr(self.ort, "preload_dlls"):
                self.ort.preload_dlls()
            for package in packages:
                with contextlib.suppress(Exception):  # the system may have the libraries
                    importlib.import_module(package)

    def register(self, provider: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The devices that the app has chosen, if any, and their description."""
        ort, name = self.ort, provider["name"]
        if provider.get("library") and not self.devices.offered(ort, name):
            ort.register_execution_provider_library(name, provider["library"])
        offered = self.devices.offered(ort, name)
        ids = [[one.device.vendor_id, one.device.device_id] for one in offered]
        # Release 0.1.0's client gives no ordinals.
        ordinals = provider.get("ordinals") or [
            ids.index(one) if one in ids else len(ids) for one in provider.get("devices", ())
        ]
        if max(ordinals, default=0) >= len(offered):
            raise OSError(f"{name} does not find {'the' if ordinals else 'any'} device here")
        if chosen := [offered[ordinal] for ordinal in ordinals]:
            return chosen, self.devices.by_devices(ort, chosen)
        return [], self.devices.by_name(ort, name)

    def open(self, job: dict[str, Any]) -> dict[str, Any]:
        self.session = None
        result = self.probe(job)
        if job["accelerated"]:
            self.load_libraries(job["imports"])
        registered = {one["name"]: self.register(one) for one in job["plugins"]}
        result["about"] = {name: found.get("about") for name, (_, found) in registered.items()}
        chosen = {name: devices for name, (devices, _) in registered.items() if devices}
        result["started"], cpu_before = time.time(), time.process_time()
        with contextlib.ExitStack() as limits:
            # Folded constants can make a saved model any size.
            if job["max_file_bytes"] is not None:
                limits.callback(self.host.limit_files(job["max_file_bytes"]))
            self.session = session = create_session(self.ort, job, chosen)
        result["ended"], result["cpu_seconds"] = time.time(), time.process_time() - cpu_before
        groups = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        result["interface"] = [[(v.name, v.type, v.shape) for v in group] for group in groups]
        try:
            result["metadata"] = {name: getattr(session.get_modelmeta(), name) for name in METADATA}
        except UnicodeDecodeError:  # an app cannot read it either, and the model runs all the same
            result["metadata"] = None
        result["providers"] = session.get_providers()
        result["cases"] = self.trial.cases(session)
        return result

    def observe(self, job: dict[str, Any]) -> Any:
        with contextlib.ExitStack() as limits:
            if job["limit_memory"]:
                limits.callback(self.host.limit_memory(self.trial.MAX_RUN_BYTES))
            return self.trial.observe(self.session, self.ort.RunOptions(), job)

    def compare(self, job: dict[str, Any]) -> Any:
        return self.trial.compare(self.session, self.ort.RunOptions(), job)

    def rest(self, job: dict[str, Any]) -> None:
        self.session = None


def read_jobs(jobs: queue.SimpleQueue[str]) -> None:
    """In a thread, so that the worker ends with the daemon in the middle of a job too."""
    while line := sys.stdin.readline():
        jobs.put(line)
    os._exit(1)  # some providers crash or hang on their way out


def failure(error: Exception) -> dict[str, str]:
    """Only ORT's own word is a refusal of the model, and not even that if it names a shortage."""
    text = str(error) or repr(error)
    kind = next((kind for kind, words in SHORTAGES.items() if re.search(words, text)), None)
    if isinstance(error, (ImportError, OSError)):
        kind = kind or "setup"
    if isinstance(error, (AttributeError, NameError, TypeError, KeyError, IndexError)):
        return {"error": f"an internal error in ortcache: {error!r}", "kind": "internal"}
    is_orts = type(error) is RuntimeError or type(error).__module__.startswith("onnxruntime")
    return {"error": text, "kind": kind or ("refused" if is_orts else "file")}


def main() -> None:
    # ORT and its providers print to standard output.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != HERE]
    (host := from_client("host")).allow_long_paths()
    jobs: queue.SimpleQueue[str] = queue.SimpleQueue()
    if host.READS_IN_BACKGROUND:
        threading.Thread(target=read_jobs, args=(jobs,), daemon=True).start()
    tasks = None
    while True:
        try:
            # Before a job arrives: the daemon starts a worker while the step before is under way.
            tasks = tasks or Tasks(host)
            job = json.loads(
                jobs.get() if host.READS_IN_BACKGROUND else sys.stdin.readline() or os._exit(1)
            )
            reply = {"result": getattr(tasks, job["task"])(job)}
        except Exception as error:
            reply = failure(error)
        print(json.dumps(reply), file=replies, flush=True)
        if tasks is None:
            os._exit(1)


if __name__ == "__main__":
    main()
