"""A provider that is listed but cannot start. The session that ORT falls back to is cached."""

import json
import re
from pathlib import Path

import pytest

from tests.support import providers
from tests.support.graphs import save, slow
from tests.support.harness import cli, run, tool

CPU, CUDA, TENSORRT, OPENVINO = (
    f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt", "OpenVINO")
)
APP = """import json, sys, numpy as np, onnxruntime as o
names, more = map(json.loads, sys.argv[2:])
session = o.InferenceSession(sys.argv[1], providers=names, **more)
feed = {x.name: np.ones(x.shape, "f") for x in session.get_inputs()}
print(session.get_providers(), session.run(None, feed)[0].tolist())
print(getattr(getattr(session, "ortcache", None), "state", None))"""


def state(python, model, names, **kwargs):
    """Return how it was served, after checking that the app prints what it would plainly."""

    def shown(done):
        *lines, last = done.stdout.splitlines()
        return lines, re.sub(r"\d{4}-\d\d-\d\d [\d:.]+", "", done.stderr), last

    command = (python, "-c", APP, model, json.dumps(names))
    *plain, _ = shown(run(*command, "{}"))
    *ours, found = shown(cli("run", "--wait", "--", *command, json.dumps(kwargs)))
    assert ours == plain
    return found


@pytest.mark.parametrize("names", [[CUDA, CPU], [CUDA], [TENSORRT, CUDA, CPU]], ids=str)
def test_the_real_wheel_without_a_gpu(cache, models, names):
    heavy = save(slow(0), models / "slow.onnx")
    assert state(tool("gpu"), heavy, names) == "building"
    assert state(tool("gpu"), heavy, names) == "hit"
    assert (cache.state(heavy), cache.counter("builds")) == ("ready", 1)
    cache.stop()
    assert state(tool("gpu"), heavy, names) == "hit"
    assert state(tool("gpu"), heavy, [CPU]) == "hit"


def test_a_session_that_waits_hits_at_once(cache, path):
    assert state(tool("gpu"), path, [TENSORRT, CUDA, CPU], wait=True) == "hit"


def test_a_command_names_the_cause(cache, path):
    said = cli("build", path, "-p", "cuda", "--python", tool("gpu"), code=1).stderr
    assert re.search(r"did not start.*libcu.*\nhint: ", said)


def test_a_provider_that_begins_to_work_is_noticed(cache, path, tmp_path):
    python = providers.copy_of(tool("openvino"), tmp_path / "app")
    (library,) = Path(tmp_path, "app").rglob("libonnxruntime_providers_openvino.so")
    aside = library.rename(tmp_path / library.name)
    assert state(python, path, [OPENVINO, CPU], wait=True) == "hit"
    aside.rename(library)
    for _ in range(2):
        assert state(python, path, [OPENVINO, CPU], wait=True) == "hit"
    assert cache.counter("builds") == 2
