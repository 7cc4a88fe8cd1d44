"""Providers that the app registers from a library: QNN compiles, and WebGPU only has kernels."""

import dataclasses
import json
import os
import subprocess
from pathlib import Path

import onnx
import pytest

from tests.support import systems
from tests.support.awkward import parse
from tests.support.graphs import rand, save, seeded
from tests.support.harness import cli, cli_json, run, tool, until
from tests.support.providers import copy_of, provider

BACKEND = {"backend_path": "{site}/onnxruntime_qnn/libQnnHtp.so", "htp_arch": "73"}


def test_environments_at_other_paths_share_until_the_sdk_differs(cache, make_cache, path, tmp_path):
    remote = {"ORTCACHE_REMOTE": f"file://{tmp_path}/shared"}
    cache.configure(f"[remote]\nurl = '{remote['ORTCACHE_REMOTE']}'\nupload = true")
    other, copy = make_cache("other"), copy_of(tool("plugins"), tmp_path / "env")
    qnn = dataclasses.replace(provider("qnn"), options=BACKEND | {"soc_model": "60"})
    for ours in (qnn, provider("webgpu")):
        theirs, uploads = dataclasses.replace(ours, python=copy), cache.counter("uploads")
        assert ours.hit(path)["artifact"] == theirs.hit(path)["artifact"]
        until(lambda uploads=uploads: cache.counter("uploads") > uploads)
        theirs.hit(path, env=other.env | remote)
    assert (cache.counter("builds"), other.counter("builds")) == (2, 0)
    assert ".tools" not in json.dumps(cli_json("explain", path)["recipes"][0]["options"])

    (sdk,) = (tmp_path / "env").glob("lib/*/site-packages/onnxruntime_qnn/libQnnSystem.so")
    with sdk.open("ab") as file:
        file.write(b"another release")
    dataclasses.replace(qnn, python=copy).hit(path)
    assert cache.counter("builds") == 3
    assert "library.libQnnSystem.so is" in cache.history(path)


def test_orts_own_check_stays_in_the_artifact_and_out_of_the_apps_sight(cache, path):
    qnn = provider("qnn")
    for date in ("today", "later"):
        graph = onnx.load(qnn.hit(save(seeded(0, date=date), path))["artifact"])
        assert [node.op_type for node in graph.graph.node] == ["EPContext"]
        names = [entry.key for entry in graph.metadata_props]
        assert names == ["date", f"ep_compatibility_info.{qnn.name}"]
    assert cache.counter("builds") == 1


def test_a_plugin_that_only_has_kernels_gets_a_saved_graph(cache, path):
    found = provider("webgpu").hit(path)
    assert "EPContext" not in [node.op_type for node in onnx.load(found["artifact"]).graph.node]


def test_a_plugin_that_cannot_load_what_it_saves_is_found_out_once(cache, path):
    """Under another name, QNN does not know its own EPContext nodes."""
    qnn, other = provider("qnn"), save(seeded(1), path.with_name("other.onnx"))
    job = {"provider": "NewExecutionProvider", "named": qnn.name}
    first, second = (qnn.run({"path": one}, **job)[0] for one in (path, other))
    for found in (first, second):
        assert (found["state"], "cannot load what it saves" in found["reason"]) == ("failed", True)
    assert [one["stderr"].count("can save this app no time") for one in (first, second)] == [1, 0]
    assert not cache.folders()
    until(lambda: "cannot load what it saves" in cli("doctor", code=None).stdout)


def test_a_plugin_that_ort_does_not_start_by_name_spoils_nothing(cache, path):
    qnn = provider("qnn")
    qnn.hit(path)
    (found,) = qnn.run({"path": path, "wait": True}, by_name=True)
    assert (found["state"], "did not start" in cache.history(path)) == ("hit", True)
    # ORT has fallen back to the CPU, so that is the session that was cached.
    graph = onnx.load(found["artifact"], load_external_data=False).graph
    assert "EPContext" not in [node.op_type for node in graph.node]
    qnn.hit(path, wait=None)


def test_a_build_does_not_share_the_device_with_its_app(cache, path):
    webgpu = provider("webgpu")
    cache.configure("[build]\nmin_saving = 0")
    webgpu.hit(path)
    path = save(seeded(1), path.with_name("new.onnx"))  # the first would be rebuilt unasked
    with webgpu.living(path) as found:
        assert found["state"] == "building"
        until(lambda: "no app has the model on the device" in str(cache.model(path)["reason"]))
        # Another model's build, which nobody waits for either, overtakes it.
        cli("lookup", save(seeded(2), path.with_name("other.onnx")), code=1)
        cache.await_build(path.with_name("other.onnx"), 2)
        assert cache.state(path) == "pending"
    cache.await_build(path, 3)
    webgpu.hit(path, wait=None)


@pytest.mark.parametrize("is_terminal", [pytest.param(True, marks=systems.terminal), False])
def test_a_person_who_waits_is_told_what_for(cache, path, gate, is_terminal):
    ours, theirs = os.openpty() if is_terminal else os.pipe()
    webgpu = provider("webgpu")
    command, env = webgpu.command([{"path": path, "wait": 4.5}]), os.environ | webgpu.env
    subprocess.run(command, env=env, stdout=subprocess.DEVNULL, stderr=theirs, check=True)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as screen:
        lines = [line for line in screen.read(1 << 16).splitlines() if b"ortcache" in line]
    told = (
        b"ortcache: waiting while 'model.onnx' is built for WebGpu, so that later starts are quick"
    )
    assert lines == [told] * is_terminal


def test_what_the_first_release_compiled_moves_to_its_present_key(cache, path):
    qnn = provider("qnn")
    command = qnn.command([{"path": path, "wait": True}])[3:]
    old = Path(tool("ortcache-0.1.0", "ortcache"))
    (site,) = old.parents[1].glob("lib/*/site-packages")
    (client := path.parent / "client").mkdir()
    (client / "ortcache").symlink_to(site / "ortcache")
    run(old, "daemon", "start")
    assert '"hit"' in run(old, "run", "--", *command, env={"PYTHONPATH": str(client)}).stdout
    (before,) = cache.folders()
    qnn.hit(path)
    assert (cache.counter("builds"), len(cache.folders()), before.exists()) == (1, 1, False)


def test_a_graph_whose_nodes_would_move_to_another_provider_is_not_served(cache, path):
    """Only the CPU has Selu in this opset, and ORT moves the Casts that it saved around each."""
    steps = " ".join(f"m{i} = MatMul(x{i}, w) x{i + 1} = Selu(m{i})" for i in range(3))
    text = (
        f"g(float[2,32] x) => (float[2,32] y) {{ x0 = Cast<to=10>(x) {steps} y = Cast<to=1>(x3) }}"
    )
    save(parse(text, opset=17, w=(rand(0) / 8).astype("float16")), path)
    for _ in range(2):
        found = provider("webgpu").session(path, wait=True)
        assert (found["state"], "another provider" in found["reason"]) == ("bypassed", True)
    assert (cache.folders(), cache.counter("builds")) == ([], 1)


def test_a_session_that_captures_its_runs_is_tried_all_the_same(cache, path):
    webgpu = provider("webgpu")
    cli("build", path, *webgpu.way(), "-o", "enableGraphCapture=1", env=webgpu.env)
    assert "tried: it gave the model's results on 4 inputs" in cli("explain", path).stdout
