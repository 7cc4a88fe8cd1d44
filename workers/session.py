"""The session worker, which creates ORT sessions to build artifacts and to test them.

The daemon runs this file by its path under the app's own interpreter, where ortcache may not be
installed. So it uses only the standard library, onnxruntime, the client and ``ortcache.host``, and
must run on Python 3.10. For a native app it runs under the daemon's interpreter, with ``native.py``
in place of onnxruntime.

Each job is a line of JSON that names a method of ``Tasks``, and each reply is a line of JSON. The
job spells out every option, so this file knows nothing about particular providers.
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
# For each kind of failure: the error messages that blame the machine and not the model.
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
    """A path in the only form in which ORT accepts a file name that is not UTF-8."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __fspath__(self) -> bytes:
        return os.fsencode(self.name)


def load(spec: Any) -> Any:
    """Import a module from its spec."""
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def from_client(name: str) -> Any:
    """Import a module of the ortcache that this file belongs to, even if the app has another.

    The package's ``__init__`` is skipped, so that only the requested module is loaded.
    """
    if getattr(sys.modules.get("ortcache"), "__path__", None) != [CLIENT]:
        for known in [one for one in sys.modules if one.partition(".")[0] == "ortcache"]:
            del sys.modules[known]
        sys.modules["ortcache"] = package = types.ModuleType("ortcache")
        package.__path__ = [CLIENT]
    return importlib.import_module(f"ortcache.{name}")


def import_runtime(host: Any) -> tuple[Any, list[int] | None]:
    """Import the app's onnxruntime, and return it with the signature of its libraries.

    The signature is taken first, so an upgrade during the import shows up later as a change.
    """
    # The folders in which the app found its packages, since it may have changed sys.path.
    sites = json.loads(os.environ["ORTCACHE_SITES"])
    if library := sites.get("library"):
        stamp = host.signature(library)
        # Load the library before numpy, which would otherwise load the system's C++ runtime in
        # place of the one that this library needs.
        api = importlib.import_module("ortcache.workers.c_api").Api(library)
        ort = importlib.import_module("ortcache.workers.native").module(api)
        if ort.runtime["package"]:  # the packages of plugins lie beside that wheel
            sys.path.append(os.path.dirname(ort.runtime["folder"]))
        return ort, stamp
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


def describe_runtime(ort: Any, host: Any) -> dict[str, Any]:
    return getattr(ort, "runtime", None) or {
        "version": ort.__version__,
        "package": getattr(ort, "package_name", ""),
        "build": ort.get_build_info(),
        "folder": os.path.dirname(os.path.abspath(ort.__file__)),
        "providers": ort.get_available_providers(),
        "machine": host.process_architecture(),
    }


def create_session(ort: Any, job: dict[str, Any], chosen: dict[str, list[Any]]) -> Any:
    """Create the job's session. ``chosen`` holds the devices selected for plugin providers."""
    given = job["options"]
    options = ort.SessionOptions()
    for library in job["custom_ops"]:
        options.register_custom_ops_library(library)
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
        elif chosen and name != "CPUExecutionProvider":  # only a native app can mix the two ways
            options.add_provider(name, provider_options)
    return ort.InferenceSession(
        BytesPath(job["model"]),
        options,
        None if chosen else providers,
        disabled_optimizers=job["disabled_optimizers"],
        enable_fallback=0,
    )


class Tasks:
    """The jobs that the daemon can request. The worker holds at most one open session."""

    def __init__(self, host: Any) -> None:
        self.ort, self.stamp = import_runtime(host)
        self.host, self.devices = host, from_client("_ort.plugins")
        self.trial = load(importlib.util.spec_from_file_location("trial", f"{HERE}/trial.py"))
        self.session: Any = None
        self.has_libraries = False

    def probe(self, job: dict[str, Any]) -> dict[str, Any]:
        """Describe this onnxruntime."""
        return {"runtime": describe_runtime(self.ort, self.host), "stamp": self.stamp}

    def plugins(self, job: dict[str, Any]) -> dict[str, Any]:
        """Register the job's plugin providers, and describe each as an app's client would.

        A provider without a library is looked up in the installed packages, and gets its first
        device.
        """
        self.load_libraries(())
        installed: dict[str, str] = {}
        found = {}
        for package in job["packages"]:
            with contextlib.suppress(Exception):  # most candidates are not plugins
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
        """Load the GPU libraries once, before any plugin that may need them.

        In the app, importing torch often has this effect.
        """
        if not self.has_libraries:
            self.has_libraries = True
            if getattr(self.ort, "cuda_version", "") and hasattr(self.ort, "preload_dlls"):
                self.ort.preload_dlls()
            for package in packages:
                with contextlib.suppress(Exception):  # the system may have the libraries
                    importlib.import_module(package)

    def register(self, provider: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Register a plugin provider. Return the devices that the app chose, and a description."""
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
        """Create a session, which saves an artifact if the options say so, and describe it."""
        self.session = None
        result = self.probe(job)
        if job["accelerated"]:
            self.load_libraries(job["imports"])
        registered = {one["name"]: self.register(one) for one in job["plugins"]}
        result["about"] = {name: found.get("about") for name, (_, found) in registered.items()}
        chosen = {name: devices for name, (devices, _) in registered.items() if devices}
        memory_before = self.private_memory() if job["measure"] else 0
        result["started"], cpu_before = time.time(), time.process_time()
        with contextlib.ExitStack() as limits:
            # Constant folding can make the saved model arbitrarily large.
            if job["max_file_bytes"] is not None:
                limits.callback(self.host.limit_files(job["max_file_bytes"]))
            self.session = session = create_session(self.ort, job, chosen)
        result["ended"], result["cpu_seconds"] = time.time(), time.process_time() - cpu_before
        result["private_bytes"] = self.private_memory() - memory_before if job["measure"] else 0
        groups = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        result["interface"] = [[(v.name, v.type, v.shape) for v in group] for group in groups]
        try:
            result["metadata"] = {name: getattr(session.get_modelmeta(), name) for name in METADATA}
        except UnicodeDecodeError:  # an app cannot read it either, and the model runs all the same
            result["metadata"] = None
        result["providers"] = session.get_providers()
        result["cases"] = self.trial.cases(session)
        return result

    def private_memory(self) -> int:
        """Freed memory goes back to the system first, so each load starts as in a new process."""
        self.host.release_memory()
        return int(self.host.private_memory())

    def run_options(self) -> Any:
        options = self.ort.RunOptions()
        # A provider that captures its first run would only replay that afterwards.
        options.add_run_config_entry("gpu_graph_id", "-1")
        return options

    def observe(self, job: dict[str, Any]) -> Any:
        """Run the source model's session on one test case."""
        with contextlib.ExitStack() as limits:
            if job["limit_memory"]:
                limits.callback(self.host.limit_memory(self.trial.MAX_RUN_BYTES))
            return self.trial.observe(self.session, self.run_options(), job)

    def find_undefined(self, job: dict[str, Any]) -> Any:
        """Run the source model's session on one test case, with other garbage in its memory."""
        run_options, fill = self.run_options(), self.host.fill_new_memory
        return self.trial.find_undefined(self.session, run_options, job, fill)

    def compare(self, job: dict[str, Any]) -> Any:
        """Run the artifact's session on one test case, and say how its results differ."""
        return self.trial.compare(self.session, self.run_options(), job)

    def reset(self, job: dict[str, Any]) -> None:
        """Close the session, so that the worker is ready for another job."""
        self.session = None


def read_jobs(jobs: queue.SimpleQueue[str]) -> None:
    """Queue the jobs from standard input, and exit the process when it closes.

    This runs in a thread, so that the worker ends with the daemon even in the middle of a job.
    """
    while line := sys.stdin.readline():
        jobs.put(line)
    os._exit(1)  # some providers crash or hang in a normal shutdown


def failure(error: Exception) -> dict[str, str]:
    """Return the reply for an exception, with the kind of failure.

    "refused" is permanent, so it is used only for ORT's own errors that name no shortage.
    """
    text = str(error) or repr(error)
    kind = next((kind for kind, words in SHORTAGES.items() if re.search(words, text)), None)
    if isinstance(error, (ImportError, OSError)):
        kind = kind or "setup"
    if isinstance(error, (AttributeError, NameError, TypeError, KeyError, IndexError)):
        return {"error": f"an internal error in ortcache: {error!r}", "kind": "internal"}
    is_from_ort = type(error) is RuntimeError or type(error).__module__.startswith("onnxruntime")
    return {"error": text, "kind": kind or ("refused" if is_from_ort else "file")}


def main() -> None:
    # Keep standard output for the replies. What ORT and its providers print goes to standard error.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != HERE]
    host = from_client("host")
    host.allow_long_paths()
    host.use_one_heap()
    jobs: queue.SimpleQueue[str] = queue.SimpleQueue()
    if host.READS_IN_BACKGROUND:
        threading.Thread(target=read_jobs, args=(jobs,), daemon=True).start()
    tasks = None
    while True:
        try:
            # Import onnxruntime before the first job arrives, since workers are started early.
            tasks = tasks or Tasks(host)
            line = jobs.get() if host.READS_IN_BACKGROUND else sys.stdin.readline()
            if not line:
                os._exit(1)
            job = json.loads(line)
            reply = {"result": getattr(tasks, job["task"])(job)}
        except Exception as error:
            reply = failure(error)
        print(json.dumps(reply), file=replies, flush=True)
        if tasks is None:
            os._exit(1)


if __name__ == "__main__":
    main()
