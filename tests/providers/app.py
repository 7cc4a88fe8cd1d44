"""An app with any provider, to run under `ortcache run`. It prints a line of JSON for each step.

A step loads `path` twice, through the cache and plainly. With `keep`, it then waits for a line.
"""

import glob
import importlib
import json
import os
import sys

import numpy as np
import onnxruntime as ort

job = json.loads(sys.argv[1])
ort.set_default_logger_severity(3)
name, is_plugin = job["provider"], False
site = os.path.dirname(os.path.dirname(ort.__file__))
for file in glob.glob(f"{site}/onnxruntime_*/__init__.py"):
    package = importlib.import_module(os.path.basename(os.path.dirname(file)))
    if job.get("named", name) in getattr(package, "get_ep_names", list)():
        ort.register_execution_provider_library(name, package.get_library_path())
        is_plugin = not job.get("by_name")


def create(path, options, entries=(), dimensions=(), **how):
    chosen = ort.SessionOptions()
    options = {key: value.replace("{site}", site) for key, value in options.items()}
    for entry in dict(entries).items():
        chosen.add_session_config_entry(*entry)
    for dimension in dict(dimensions).items():
        chosen.add_free_dimension_override_by_name(*dimension)
    if is_plugin:
        devices = [device for device in ort.get_ep_devices() if device.ep_name == name]
        chosen.add_provider_for_devices(devices[:1], options)
    return ort.InferenceSession(path, chosen, None if is_plugin else [(name, options)], **how)


def observe(session):
    meta, inputs = session.get_modelmeta(), session.get_inputs()
    values = (*inputs, *session.get_outputs(), *session.get_overridable_initializers())
    results = []
    for size in (1, 3):
        shapes = {v.name: [d if isinstance(d, int) else size for d in v.shape] for v in inputs}
        rng = np.random.RandomState(size)
        feed = {key: np.asarray(rng.uniform(-1, 1, shape), "f") for key, shape in shapes.items()}
        results += np.concatenate([out.ravel() for out in session.run(None, feed)]).tolist()
    shown = [meta.producer_name, meta.description, meta.custom_metadata_map]
    return {"shows": [*shown, [(v.name, v.shape) for v in values]], "results": results}


def swap_after_the_answer(newer, path):
    from ortcache._resolvers import daemon

    def call(*arguments, real=daemon.call_about_model, **how):
        daemon.call_about_model = real
        reply = real(*arguments, **how)
        os.replace(newer, path)
        return reply

    daemon.call_about_model = call


for step in job["steps"]:
    path, keep, own = step.pop("path"), step.pop("keep", False), step.pop("own", {})
    options, wait = job["options"] | step.pop("options", {}), step.pop("wait", None)
    if newer := step.pop("swap", None):
        swap_after_the_answer(newer, path)
    os.environ["ORTCACHE_DISABLE"] = "0"
    session = create(path, options | own, wait=wait, **step)
    found = {name: str(getattr(session.ortcache, name)) for name in ("state", "reason", "artifact")}
    found |= {"cached": observe(session), "providers": session.get_providers()}
    found["load_options"] = session.ortcache.load_options
    os.environ["ORTCACHE_DISABLE"] = "1"
    found["plain"] = observe(create(path, options, **step))
    print(json.dumps(found), flush=True)
    if keep:
        sys.stdin.readline()
    del session
