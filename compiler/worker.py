"""Creates one ORT session, to build an artifact or to test-load one, and says what it saw.

The daemon runs this file by its path under the app's own interpreter, where ortcache may not be
installed. So it imports only the standard library and onnxruntime, and keeps to Python 3.10.
It knows nothing about providers: the job has every option. One line of JSON in, one out.
"""

from __future__ import annotations

import importlib.util
import json
import os
import sys
import threading
import time
from typing import Any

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


def import_runtime() -> tuple[Any, list[int] | None]:
    """Also the signature of its libraries' folder, taken first in case an upgrade is under way."""
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    site = os.environ.get("ORTCACHE_SITE")
    if site and site not in sys.path:
        sys.path.insert(0, site)
    spec, stamp = importlib.util.find_spec("onnxruntime"), None
    if spec and spec.origin:
        s = os.stat(os.path.join(os.path.dirname(spec.origin), "capi"))
        stamp = [s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns]
    import onnxruntime

    return onnxruntime, stamp


def describe_runtime(ort: Any) -> dict[str, Any]:
    return {
        "version": ort.__version__,
        "package": getattr(ort, "package_name", ""),
        "build": ort.get_build_info(),
        "folder": os.path.dirname(os.path.abspath(ort.__file__)),
        "providers": ort.get_available_providers(),
    }


def create_session(ort: Any, job: dict[str, Any]) -> Any:
    given = job["options"]
    options = ort.SessionOptions()
    for name, value in given["session_options"].items():
        setattr(options, name, type(getattr(options, name))(value))
    for name, value in given["config_entries"].items():
        options.add_session_config_entry(name, value)
    for name, value in given["dimensions"].items():
        options.add_free_dimension_override_by_name(name, value)
    for name, value in given["denotations"].items():
        options.add_free_dimension_override_by_denotation(name, value)
    providers = list(zip(given["providers"], given["provider_options"], strict=True))
    for name, library in job["plugins"].items():
        if not any(device.ep_name == name for device in ort.get_ep_devices()):
            ort.register_execution_provider_library(name, library)
    for name, provider_options in providers:
        if wanted := job["devices"].get(name):
            offered = [device for device in ort.get_ep_devices() if device.ep_name == name]
            devices = [d for d in offered if [d.device.vendor_id, d.device.device_id] in wanted]
            options.add_provider_for_devices(devices, provider_options)
    if job["accelerated"] and getattr(ort, "cuda_version", "") and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()  # in an app, importing torch often does this
    return ort.InferenceSession(
        BytesPath(job["model"]),
        options,
        None if job["devices"] else providers,
        disabled_optimizers=job["disabled_optimizers"],
        enable_fallback=0,
    )


def run() -> dict[str, Any]:
    # Before the job arrives: the daemon starts a worker while the step before is still under way.
    ort, stamp = import_runtime()
    job = json.loads(sys.stdin.readline())
    threading.Thread(target=exit_with_daemon, daemon=True).start()
    result: dict[str, Any] = {"runtime": describe_runtime(ort), "stamp": stamp}
    if "model" in job:
        result["started"], cpu_before = time.time(), time.process_time()
        session = create_session(ort, job)
        result["ended"], result["cpu_seconds"] = time.time(), time.process_time() - cpu_before
        groups = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        result["interface"] = [[(v.name, v.type, v.shape) for v in group] for group in groups]
        result["metadata"] = {name: getattr(session.get_modelmeta(), name) for name in METADATA}
        result["providers"] = session.get_providers()
    return result


def exit_with_daemon() -> None:
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    # ORT and its providers print to standard output.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        reply: dict[str, Any] = {"result": run()}
    except MemoryError:
        raise
    except Exception as error:
        passing = isinstance(error, (ImportError, OSError)) or "bad_alloc" in str(error)
        reply = {"error": str(error) or repr(error), "kind": "setup" if passing else "refused"}
    print(json.dumps(reply), file=replies, flush=True)
    os._exit(0)  # some providers crash or hang on their way out


if __name__ == "__main__":
    main()
