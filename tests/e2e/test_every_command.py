"""A user's whole day, on the CPU and under OpenVINO. CI runs it on Linux and under Wine."""

import json
import os
import sys

import pytest

from tests.support import environments
from tests.support.apps import session_under
from tests.support.graphs import layers, save
from tests.support.harness import cli, cli_json, run, tool

APP = """import json, sys, numpy as np, onnxruntime as ort
session = ort.InferenceSession(sys.argv[1], providers=list(map(tuple, json.loads(sys.argv[2]))))
print(session.get_providers(), session.run(None, {"x": np.ones((2, 32), "f")})[0].tolist())"""


@pytest.mark.parametrize("provider", ["CPU", "OpenVINO"])
def test_a_whole_day(cache, models, tmp_path, provider):
    python, options = (
        (tool("openvino"), {"device_type": "CPU"}) if provider != "CPU" else (sys.executable, {})
    )
    providers = [[f"{provider}ExecutionProvider", options]]
    way = ["--python", python, "-p", provider, *(f"-o{k}={v}" for k, v in options.items())]
    path = save(made := layers(0), models / "my model.onnx")

    def hit(**env):
        found = session_under(python, path, providers, env=env)
        assert (found["reason"], found["cached"]) == (None, found["plain"])
        assert providers[0][0] in found["cached"][-1]
        return found

    cli("watch", models, *way)
    cache.await_build(path, 1)
    first = hit()
    command = ("--", python, "-c", APP, path, json.dumps(providers))
    plainly = cli("run", *command, env={"ORTCACHE_DISABLE": "1"}).stdout
    assert cli("run", "--require-hit", *command).stdout == plainly

    before, weight = path.stat(), made.graph.initializer[1]
    weight.raw_data = bytes(4) + weight.raw_data[4:]
    os.utime(save(made, path), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    cache.await_build(path, 2)
    assert (second := hit())["cached"] != first["cached"]
    assert cli("lookup", path, *way).stdout == second["artifact"] + "\n"
    assert "3 of 3 lookups" in cli("status").stdout
    # The two artifacts share nearly all their bytes, so gc would take both if it were free to.
    cli("pin", path)
    assert len(cli_json("gc", "--max-size", cache.status()["store"]["bytes"] - 1)["removed"]) == 1
    cli("unpin", path)

    cli("export", bundle := tmp_path / "bundle", path, *way)
    assert cli_json("verify", bundle, "--python", python)["entries"][0]["state"] == "hit"
    assert hit(ORTCACHE_BUNDLE=str(bundle))["artifact"].startswith(str(bundle))
    remote = {"ORTCACHE_REMOTE": (tmp_path / "team").as_uri()}
    cli("push", path, *way, env=remote)
    cli("unwatch", models)
    cli("rm", path)
    cli("pull", path, *way, env=remote)
    assert (cache.counter("builds"), cache.counter("downloads")) == (2, 1)
    if provider == "CPU":
        check_the_other_commands(cache, path)


def check_the_other_commands(cache, path):
    python = environments.layered(path.parents[1] / "app")
    assert "enabled" in cli("enable", python).stdout
    assert run(python, "-I", "-c", environments.APP, path).stdout.split() == ["hit"]
    for words, shown in (
        (("disable", python), "disabled"),
        (("build", path), "ready"),
        (("explain", path), "downloaded"),
        (("hash", path), path.name),
        (("inspect", path), "x  float[2,32]"),
        (("diff", path, path), "equivalent"),
        (("pin", path), "pinned"),
        (("ls",), "pinned"),
        (("unpin", path), "unpinned"),
        (("verify",), "all intact"),
        (("doctor",), "this user's alone"),
        (("config",), str(cache.root)),
        (("env",), "PYTHONPATH"),
        (("daemon", "restart"), "is running"),
        (("clear", "--yes"), "leaving 0 B"),
        (("daemon", "stop"), "stopped"),
        (("daemon", "logs"), "INFO stopped"),
    ):
        assert shown in cli(*words).stdout, words
