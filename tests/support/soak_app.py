"""An app for `ortcache run`: for each line, it creates a session and says what a run gives."""

import json
import sys

import numpy as np
import onnxruntime as ort

for line in sys.stdin:
    path, wait = json.loads(line)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = ort.InferenceSession(path, options, wait=wait)
    except Exception as error:
        print(json.dumps(["refused", str(error)]), flush=True)
        continue
    result = session.run(None, {"x": np.ones((2, 32), np.float32)})[0]
    print(json.dumps([session.ortcache.state, np.unique(result).tolist()]), flush=True)
