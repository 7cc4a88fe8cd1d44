"""An app to run under another interpreter, which has ortcache-client and no onnx."""

import json

from tests.support.harness import app

CODE = """import json, sys, numpy as np, onnxruntime as ort, ortcache
path, given = sys.argv[1], json.loads(sys.argv[2])
providers = [tuple(p) if isinstance(p, list) else p for p in given["providers"]]

def observe(session):
    meta, inputs = session.get_modelmeta(), session.get_inputs()
    seen = [meta.producer_name, meta.description, meta.version, meta.custom_metadata_map]
    values = (*inputs, *session.get_outputs(), *session.get_overridable_initializers())
    seen += [(v.name, v.shape) for v in values]
    for flag in (True, False):
        ramp = lambda shape: (np.arange(np.prod(shape), dtype="f") / 9 + 1).reshape(shape)
        make = lambda v: np.full(v.shape, flag) if "bool" in v.type else ramp(v.shape)
        seen += [out.tolist() for out in session.run(None, {v.name: make(v) for v in inputs})]
    return [*seen, session.get_providers()]

session = ortcache.session(path, providers=providers, **given["kwargs"])
found = session.ortcache
print(json.dumps({
    "state": found.state, "reason": found.reason, "artifact": str(found.artifact),
    "cached": observe(session), "plain": observe(ort.InferenceSession(path, providers=providers)),
}))"""


def session_under(
    python, path, providers=("CPUExecutionProvider",), env=None, prelude="", **kwargs
):
    return app(
        python,
        prelude + CODE,
        path,
        json.dumps({"providers": providers, "kwargs": kwargs}),
        env=env,
    )
