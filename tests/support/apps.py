"""An app to run under another interpreter, which has ortcache-client and no onnx."""

import json

from tests.support.harness import app

CODE = """import json, sys, numpy as np, onnxruntime as ort, ortcache
path, given = sys.argv[1], json.loads(sys.argv[2])
providers = [tuple(p) if isinstance(p, list) else p for p in given["providers"]]

def observe(session):
    meta, inputs = session.get_modelmeta(), session.get_inputs()
    seen = [meta.producer_name, meta.description, meta.version, meta.custom_metadata_map]
    seen += [[(v.name, v.shape) for v in (*inputs, *session.get_outputs(), *session.get_overridable_initializers())]]
    for flag in (True, False):
        make = lambda v: np.full(v.shape, flag) if "bool" in v.type else (np.arange(np.prod(v.shape), dtype="f") / 9 + 1).reshape(v.shape)
        seen += [out.tolist() for out in session.run(None, {v.name: make(v) for v in inputs})]
    return [*seen, session.get_providers()]

session = ortcache.session(path, providers=providers, **given["kwargs"])
found = session.ortcache
print(json.dumps({
    "state": found.state, "reason": found.reason, "artifact": found.artifact and str(found.artifact),
    "cached": observe(session), "plain": observe(ort.InferenceSession(path, providers=providers)),
}))"""


def session_under(python, path, providers=("CPUExecutionProvider",), env=None, **kwargs):
    return app(python, CODE, path, json.dumps({"providers": providers, "kwargs": kwargs}), env=env)
