"""Creates a cached and a plain session under another interpreter, and returns what each shows.

That interpreter may have only onnxruntime and an ortcache client. It cannot import the tests' own
helpers, which need onnx, so the app is a self-contained script.
"""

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
    """Return the lookup's state, reason and artifact, and the cached and plain results.

    ``prelude`` is code to run first, and ``kwargs`` go to ``ortcache.session``.
    """
    return app(
        python,
        prelude + CODE,
        path,
        json.dumps({"providers": providers, "kwargs": kwargs}),
        env=env,
    )
