"""Artifacts are built by the app's own onnxruntime, and served to no other."""

import os
import sys
from pathlib import Path

import onnxruntime
import psutil

import ortcache
from tests.support.apps import session_under
from tests.support.graphs import save, seeded
from tests.support.harness import ORTCACHE, cli, cli_json, run, tool

PATH = {"PATH": os.path.dirname(ORTCACHE)}


def test_two_versions_against_one_daemon(cache, path):
    older = tool("older")
    assert "no `ortcache` on PATH" in session_under(older, path, env={"PATH": "/nowhere"})["reason"]
    found = [session_under(python, path, env=PATH, wait=True) for python in (older, sys.executable)]
    assert [one["state"] for one in found] == ["hit", "hit"]
    assert all(one["cached"] == one["plain"] for one in found)
    assert found[0]["artifact"] != found[1]["artifact"]
    assert cli("lookup", path, "--python", older).stdout == found[0]["artifact"] + "\n"
    save(seeded(1), path)
    cache.await_build(path, 4)
    assert session_under(older, path)["state"] == "hit"


def test_equal_toolchains_share(cache, path, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    twin = {"PYTHONPATH": str(Path(onnxruntime.__file__).parents[1])}
    cli("build", path, "--python", tmp_path / "env", env=twin)
    assert ortcache.lookup(path).state == "hit"


def test_an_upgrade_is_a_miss_with_that_reason(cache, path, tmp_path):
    """The environment's onnxruntime is a link, first to the real older one."""
    older = Path(tool("older")).parents[1]
    run(tool("older"), "-m", "venv", "--without-pip", tmp_path / "env")
    site = tmp_path / "env/lib/python3.10/site-packages"
    for package in (older / "lib/python3.10/site-packages").iterdir():
        if not package.name.startswith("_virtualenv"):
            (site / package.name).symlink_to(package)
    python = tmp_path / "env/bin/python"
    assert session_under(python, path, env=PATH, wait=True)["state"] == "hit"
    (site / "onnxruntime").unlink()
    (site / "onnxruntime").symlink_to(
        Path(tool("newer")).parents[1] / "lib/python3.10/site-packages/onnxruntime"
    )
    missed = session_under(python, path)
    assert missed["state"] == "building"
    assert "the runtime is onnxruntime 1.23.2, and was onnxruntime 1.22.1" in missed["reason"]
    cache.await_build(path, 2)


def test_a_worker_with_another_toolchain_publishes_nothing(cache, path):
    ask = ortcache._ort.describing.describe(None, None, None, {})
    ask["runtime"]["version"] = "1.0.0"
    reply = cache.call("lookup", path=str(path), ask=ask, wait=True)
    assert (reply["state"], "restart the app" in reply["reason"]) == ("failed", True)
    assert not cache.folders()


def test_the_variables_that_matter_reach_the_worker_and_the_key(cache, path, gate, monkeypatch):

    with monkeypatch.context() as patch:
        patch.setenv("ORT_OF_THE_FIRST_APP", "1")
        cli("daemon", "start")
    monkeypatch.setenv("ORT_DISABLE_FLASH_ATTENTION", "1")
    ortcache.lookup(path)
    seen = psutil.Process(gate.await_arrival()).environ()
    assert (seen["ORT_DISABLE_FLASH_ATTENTION"], "ORT_OF_THE_FIRST_APP" in seen) == ("1", False)
    gate.open()
    cache.await_build(path, 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert ortcache.lookup(path).state == "hit"
    monkeypatch.delenv("ORT_DISABLE_FLASH_ATTENTION")
    assert "ORT_DISABLE_FLASH_ATTENTION is not set, and was 1" in ortcache.lookup(path).reason


def test_a_missing_provider_or_interpreter(cache, path, tmp_path):
    assert (
        "CUDAExecutionProvider is not available" in cli("build", path, "-p", "cuda", code=1).stderr
    )
    assert cli_json("lookup", path, "-p", "cuda", code=1)["state"] == "failed"
    cli("watch", path.parent, "-p", "cuda", code=1)
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare")
    assert (
        "no working onnxruntime" in cli("build", path, "--python", tmp_path / "bare", code=1).stderr
    )
    assert (cache.folders(), cache.status()["watched"]) == ([], [])
    cli("build", path, "-p", "cuda", "-p", "cpu")
    assert cache.state(path) == "ready"
