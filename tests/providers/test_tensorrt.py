"""What we do for TensorRT, against a stand-in for it and for NVIDIA's driver. No GPU is used."""

import json
import os
from pathlib import Path

import pytest
from onnx.helper import make_node as node

from tests.support import systems
from tests.support.graphs import dense, model, rand, save, seeded, tensor, value
from tests.support.harness import cli, cli_json, program, run, until

DRIVER = """#include <stdlib.h>
#include <string.h>
static const char *names[] = {"H100", "H100", "L4"};
static int shown(void) {
    const char *chosen = getenv("CUDA_VISIBLE_DEVICES");
    return chosen ? atoi(chosen) : 0;
}
int cuInit(int flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuDeviceGetCount(int *count) { *count = 3 - shown(); return 0; }
int cuDeviceGet(int *device, int number) { *device = shown() + number; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, names[device]); return 0; }
"""
WAY = ("-p", "tensorrt")


@pytest.fixture
def compiles(cache, tmp_path, monkeypatch):
    """A function that gives what was done for the test's own models."""
    (log := tmp_path / "log").touch()
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("tensorrt")))
    monkeypatch.setenv("TRT_TEST_LOG", str(log))

    def read(what="did"):
        lines = map(json.loads, log.read_text().splitlines())
        return [
            one[what] for one in lines if one["model"] != "tiny.onnx" and one["did"] != "nothing"
        ]

    return read


def test_a_fine_tune_compiles_with_the_timings_of_the_builds_before(cache, compiles, path):
    for seed in (0, 1):
        cli("build", save(seeded(seed), path), *WAY)
    assert compiles() == ["cold compile", "warm compile"]
    assert not [file for folder in cache.folders() for file in folder.rglob("*.timing")]
    assert [file.read_text().count("tactic") for file in cache.root.rglob("*.timing")] == [2]


def test_the_apps_own_timings_are_used_and_left_alone(compiles, path, tmp_path):
    (tmp_path / "sm90.timing").write_text("its own")
    cli("build", path, *WAY, "-o", f"trt_timing_cache_path={tmp_path}")
    assert (compiles(), (tmp_path / "sm90.timing").read_text()) == (["warm compile"], "its own")


def test_its_variables_still_count(cache, compiles, path):
    cli("build", path, *WAY)
    found = cli_json("lookup", path, *WAY, "--wait", env={"ORT_TENSORRT_FP16_ENABLE": "1"})
    assert [one.get("trt_fp16_enable") for one in compiles("options")] == [None, "True"]
    assert found["load_options"]["provider_options"][0]["trt_fp16_enable"] == "True"
    assert cli_json("lookup", path, *WAY, "-o", "trt_fp16_enable=true") == found | {
        "load_options": found["load_options"] | {"provider_options": [{"trt_fp16_enable": "true"}]}
    }


def test_a_split_graph_gets_a_folder_with_the_engines_of_its_one_compile(cache, compiles, path):
    nodes = [
        node("MatMul", ["x", "w"], ["a"]),
        node("Normalizer", ["a"], ["y"], domain="ai.onnx.ml"),
    ]
    nodes[1].attribute.add(name="norm", s=b"L2", type=3)
    made = model(nodes, [tensor("w", rand(0))])
    made.opset_import.add(domain="ai.onnx.ml", version=1)
    found = cli_json("lookup", save(made, path), *WAY, "--wait")
    folder = found["load_options"]["provider_options"][0]["trt_engine_cache_path"]
    assert (found["artifact"], os.listdir(folder)) == (str(path), ["model.onnx.engine"])
    assert compiles() == ["cold compile"]
    # A partition's shapes may depend on the data, so a session must be able to add engines.
    env = {name: os.environ[name] for name in ("PYTHONPATH", "TRT_TEST_LOG")}
    ask = {"providers": [{"name": "TensorrtExecutionProvider"}], "env": env}
    reply = cache.call("lookup", path=str(path), ask=ask, wait=True, borrows=True)
    lent = reply["loan"]["load_options"]["provider_options"][0]["trt_engine_cache_path"]
    assert (lent != folder, os.listdir(lent)) == (True, ["model.onnx.engine"])


def test_free_dimensions_get_a_folder_that_starts_empty_or_else_need_a_profile(
    cache, compiles, path
):
    save(dense(x=value("x", ("n", 32))), path)
    env = {name: os.environ[name] for name in ("PYTHONPATH", "TRT_TEST_LOG")}
    ask = {"providers": [{"name": "TensorrtExecutionProvider"}], "env": env}
    reply = cache.call("lookup", path=str(path), ask=ask, wait=True, borrows=True)
    assert (reply["state"], "only as it runs" in reply["reason"]) == ("bypassed", True)
    lent = reply["loan"]["load_options"]["provider_options"][0]
    assert os.listdir(lent["trt_engine_cache_path"]) == []
    assert lent["trt_timing_cache_path"].startswith(reply["loan"]["folder"])
    assert compiles() == []
    cli("build", path, *WAY, "-o", "trt_profile_min_shapes=x:1x32")
    assert compiles() == ["cold compile"]


def test_a_device_that_is_full_is_tried_again(cache, compiles, path, tmp_path):
    made = seeded(0)
    made.doc_string = "too large"
    (tmp_path / "busy").touch()
    assert "Failed to allocate memory" in cli("build", save(made, path), *WAY, code=1).stderr
    (tmp_path / "busy").unlink()
    until(lambda: cache.state(path) == "ready")


@systems.unix("it builds a stand-in for the driver of Linux")
def test_the_key_has_the_chosen_gpus_model_and_not_its_number(cache, compiles, path, tmp_path):
    (driver := tmp_path / "driver").mkdir()
    run(program("cc"), "-shared", "-fPIC", "-o", driver / "libcuda.so.1", "-xc", "-", input=DRIVER)

    def artifact(number, **env):
        env["LD_LIBRARY_PATH"] = str(driver)
        way = (*WAY, "-o", f"device_id={number}", "--wait")
        return cli_json("lookup", path, *way, env=env)["artifact"]

    assert artifact(0) == artifact(1) == artifact(0, CUDA_VISIBLE_DEVICES="1")
    assert artifact(2) == artifact(0, CUDA_VISIBLE_DEVICES="2") != artifact(0)
    assert cache.counter("builds") == 2
    assert "gpu is L4, driver 13000, and was H100, driver 13000" in cache.history(path)
