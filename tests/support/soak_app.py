"""The Python app of the soak test, which runs under `ortcache run`.

It prints "ready" once it has imported onnxruntime. Each line of its input then describes a session,
as "SOURCE WAIT PATH": SOURCE is "path" or "bytes", and WAIT is ortcache's ``wait`` in JSON. It
answers with a line of JSON, which has either the least and the greatest value of the output "y" for
an input of ones, or the error from creating the session. ``soak_app.c`` is its native counterpart.
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort


def run_session(model, wait):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    try:
        session = ort.InferenceSession(model, options, wait=wait)
    except Exception as error:
        return {"error": str(error)}
    (y,) = session.run(["y"], {"x": np.ones((2, 32), np.float32)})
    return {"state": session.ortcache.state, "range": [float(y.min()), float(y.max())]}


print("ready", flush=True)
for line in sys.stdin:
    source, wait, path = line.rstrip("\n").split(" ", 2)
    model = Path(path).read_bytes() if source == "bytes" else path
    print(json.dumps(run_session(model, json.loads(wait))), flush=True)
