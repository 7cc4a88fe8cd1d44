"""Creates one session and runs it once. Connecting and looking up are timed, imports apart."""

import hashlib
import importlib
import json
import os
import statistics
import sys
import time
from typing import Any

import numpy as np
import onnxruntime as ort

BEFORE_IMPORT = time.perf_counter()
import ortcache  # noqa: E402

IMPORT_SECONDS = time.perf_counter() - BEFORE_IMPORT
INFERENCE_SECONDS = 6


def kilobytes(what: str = "RssAnon") -> int:
    if not os.path.exists("/proc/self/status") or os.name == "nt":
        return 0
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(what))


def feed(session: Any) -> dict[str, Any]:
    tokens = np.int64([[1, 20, 30, 40, 50, 60, 70, 2]])
    if isinstance(length := session.get_inputs()[0].shape[-1], int):
        tokens = np.resize(tokens, (1, length))
    known = {
        **dict.fromkeys(("input_ids", "input"), tokens),
        "attention_mask": np.ones_like(tokens),
        "token_type_ids": np.zeros_like(tokens),
        "input_lengths": np.int64([8]),
        "scales": np.float32([0, 1, 0]),
        "style": np.full((1, 256), 0.1, np.float32),
        "speed": np.float32([1]),
        "encoder_hidden_states": np.full((1, 1500, 384), 0.1, np.float32),
        "use_cache_branch": np.array([False]),
    }
    past = np.zeros((1, 6, 1, 64), np.float32)
    return {value.name: known.get(value.name, past) for value in session.get_inputs()}


def inference(path: str) -> float:
    """A hit's time for a run over a plain session's: the median of pairs, in alternating order."""
    options = ortcache.SessionOptions()
    options.intra_op_num_threads = 1  # or each session's idle threads would spin beside the other
    hit = ortcache.session(path, options)
    os.environ["ORTCACHE_DISABLE"] = "1"
    plain = ort.InferenceSession(path, options)
    assert hit.ortcache.state == "hit", hit.ortcache
    given, ratios, deadline = feed(plain), [], time.monotonic() + INFERENCE_SECONDS
    while time.monotonic() < deadline:
        took = {}
        for session in (hit, plain)[:: 1 if len(ratios) % 2 else -1]:
            started = time.perf_counter()
            session.run(None, given)
            took[session] = time.perf_counter() - started
        ratios.append(took[hit] / took[plain])
    return statistics.median(ratios[2:])


def choose(job: dict[str, Any]) -> tuple[Any, Any]:
    """The session options and the providers. A plugin is registered, which is not timed."""
    options, providers = ortcache.SessionOptions(), [tuple(one) for one in job["providers"]]
    for dimension in job.get("dimensions", {}).items():
        options.add_free_dimension_override_by_name(*dimension)
    if not job.get("plugin"):
        return options if job.get("dimensions") else None, providers
    ((name, given),) = providers
    library = importlib.import_module(job["plugin"]).get_library_path()
    ort.register_execution_provider_library(name, library)
    options.add_provider_for_devices([d for d in ort.get_ep_devices() if d.ep_name == name], given)
    return options, None


def main() -> None:
    job = json.loads(sys.argv[1])
    if job.get("inference"):
        print(inference(job["path"]))
        return
    options, providers = choose(job)
    if not job.get("cached"):
        os.environ["ORTCACHE_DISABLE"] = "1"
    memory, started = kilobytes(), time.perf_counter()
    if job.get("cached"):
        session = ortcache.session(job["path"], options, providers, wait=job.get("wait"))
        assert session.ortcache.state == job.get("state", "hit"), session.ortcache
    elif job.get("load_options"):
        options = ortcache._ort.options.from_load_options(job["load_options"], options)
        session = ort.InferenceSession(job["path"], options, providers)
    else:
        session = ort.InferenceSession(job["path"], options, providers)
    found = {"load": time.perf_counter() - started, "memory": kilobytes() - memory}
    found["with_import"] = found["load"] + (IMPORT_SECONDS if job.get("cached") else 0)
    if job.get("cached"):
        served = session.ortcache
        found |= {"artifact": str(served.artifact), "load_options": served.load_options}
    results = session.run(None, feed(session)) if job.get("run", True) else []
    found["first"] = time.perf_counter() - started
    for _ in range(job.get("more_runs", 0)):
        session.run(None, feed(session))
    found["peak"] = kilobytes("VmHWM")
    digest = hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest()
    print(json.dumps({**found, "digest": digest}))


main()
