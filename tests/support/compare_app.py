"""An app for `ortcache run` that checks whether each model is a hit that equals a plain session.

Each argument is a model, with its feeds pickled beside it. For each model the app prints "plain"
once the plain session has run, and then a verdict. If the process crashes, the last line therefore
shows whether ORT or the artifact is to blame.
"""

import os
import pickle
import sys
import tempfile
import warnings

import numpy as np
import onnxruntime as ort

# Models with these words in their path give random values, so only types and shapes are compared.
RANDOM = ("bernoulli", "training_dropout")


def comparable(result, exact):
    """Convert a result so that ``==`` compares it bit for bit, including NaNs."""
    if isinstance(result, list):
        return [comparable(item, exact) for item in result]
    if not isinstance(result, np.ndarray):
        return result
    data = result.tolist() if result.dtype == object else result.tobytes()
    return result.dtype, result.shape, data if exact else None


def observe(path, *, use_cache):
    """Return a session's lookup, its interface and results, and what it wrote to stderr."""
    os.environ["ORTCACHE_DISABLE"] = "" if use_cache else "1"
    with open(path + ".feeds", "rb") as file, tempfile.TemporaryFile() as stderr:
        os.dup2(stderr.fileno(), 2)
        feeds = pickle.load(file)
        session = ort.InferenceSession(path, wait=True)
        exact = not any(word in path for word in RANDOM)
        groups = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        seen = {
            "interface": [[(v.name, v.type, v.shape) for v in group] for group in groups],
            "results": comparable([session.run(None, feed) for feed in feeds], exact),
        }
        stderr.seek(0)
        return session.ortcache, seen, stderr.read()


def verdict(path):
    try:
        _, expected, plain_stderr = observe(path, use_cache=False)
    except Exception:
        return "unrunnable"
    print("plain", flush=True)
    found, seen, stderr = observe(path, use_cache=True)
    if found.state != "hit":
        return f"missed: {found.reason}"
    for name in seen:
        if seen[name] != expected[name]:
            return f"wrong: other {name}"
    if stderr and not plain_stderr:
        return f"noisy: {stderr}"
    # A graph that is stored beside the shared tensors starts with the name of its artifact's
    # folder.
    name = found.artifact.name.rpartition("-model-")[0] or found.artifact.parent.name
    is_tried = os.path.exists(f"{os.environ['ORTCACHE_DIR']}/artifacts-v1/{name}/tried.txt")
    return "equal" if is_tried else "equal, untried"


warnings.simplefilter("ignore")
for name in sys.argv[1:]:
    print(verdict(name), flush=True)
os._exit(0)
