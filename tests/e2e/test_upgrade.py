"""What the real release 0.1.0 has stored, and its daemon and its client."""

import os
import sys

import pytest

import ortcache
from ortcache._common import VERSION
from tests.support import systems
from tests.support.apps import session_under
from tests.support.awkward import feeds_for, folded_in_a_branch, odd_sized_weights
from tests.support.graphs import dense, observe, plain, rand, save, seeded
from tests.support.harness import ORTCACHE, cli, cli_json, run, tool
from tests.support.releases import compare, python_of, save_with_feeds

pytestmark = systems.unix("release 0.1.0 has no daemon on Windows")


def old(*arguments, **kwargs):
    return run(tool("ortcache-0.1.0", "ortcache"), *arguments, **kwargs)


def saved(made, path):
    return save_with_feeds(made, feeds_for(made), path)


def test_a_sound_artifact_is_kept_where_it_is(cache, path):
    artifact = old("lookup", save(folded_in_a_branch(), path), "--wait").stdout.strip()
    old("daemon", "stop")
    assert "unchecked" in cli("explain", path).stdout
    session = ortcache.session(path, wait=True)
    assert (str(session.ortcache.artifact), observe(session)) == (artifact, plain(path))
    assert " tried: " in cli("explain", path).stdout
    assert (cache.counter("builds"), cli_json("verify")["damaged"]) == (1, [])


def test_what_crashed_apps_is_mended_and_what_failed_is_built(cache, models):
    crashing = saved(odd_sized_weights(), models / "crashing.onnx")
    failed = saved(folded_in_a_branch(), models / "failed.onnx")
    old("build", crashing, "--python", python_of("1.24"))
    old("build", failed, "--python", python_of("1.24"), code=1)
    assert set(compare("1.24", [crashing, failed]).values()) == {"equal"}
    status = cache.status()
    assert (status["daemon"]["version"], status["counters"]["builds"]) == (VERSION, 2)
    assert (len(cache.folders()), cli_json("verify")["damaged"]) == (2, [])


def test_a_wrong_artifact_is_built_again(cache, models):
    """0.1.0 copied one of these data files over the other."""
    made = dense()
    made.graph.node.add(op_type="Add", input=["y", "v"], output=["z"])
    made.graph.output[0].name = "z"
    del made.graph.initializer[:]
    for name, location, rows in (("w", "data", 32), ("v", "link/../data", 2)):
        weight = made.graph.initializer.add(
            name=name, data_type=1, dims=[rows, 32], data_location=1
        )
        weight.external_data.add(key="location", value=location)
    (models / "sub/deep").mkdir(parents=True)
    (models / "link").symlink_to("sub/deep")
    path = save(
        (made, {"data": rand(0).tobytes(), "sub/data": rand(1).tobytes()}), models / "m.onnx"
    )
    old("build", path)
    session = ortcache.session(path, wait=True)
    assert (session.ortcache.state, observe(session)) == ("hit", plain(path))
    assert "an earlier release's artifact was unsound" in cache.history(path)


def test_what_it_pushed_is_checked_when_it_is_pulled(
    cache, make_cache, models, tmp_path, monkeypatch
):
    monkeypatch.setenv("ORTCACHE_REMOTE", f"file://{tmp_path}/shared")
    path = saved(odd_sized_weights(), models / "model.onnx")
    with make_cache("other").current():
        old("push", path, "--python", python_of("1.24"))
    assert compare("1.24", [path]) == {path: "equal"}
    assert (cache.counter("builds"), cache.counter("downloads")) == (0, 1)


def test_a_compiled_artifact_is_not_compiled_again(cache, path):
    providers = [["OpenVINOExecutionProvider", {"device_type": "CPU"}]]
    old("build", path, "--python", tool("openvino"), "-p", "openvino", "-o", "device_type=CPU")
    (folder,) = cache.folders()
    found = session_under(
        tool("openvino"), path, providers, env={"PATH": os.path.dirname(ORTCACHE)}
    )
    assert (found["state"], found["cached"]) == ("hit", found["plain"])
    assert (cache.folders(), cache.counter("builds")) == ([folder], 1)
    assert "would take a second compile" in cli("explain", path).stdout


def test_a_client_does_not_use_an_old_daemon_that_it_cannot_replace(cache, path):
    old("build", path, "--python", tool("older"))
    only_old = {"PATH": os.path.dirname(tool("ortcache-0.1.0"))}
    assert (
        "does not try its artifacts" in session_under(tool("older"), path, env=only_old)["reason"]
    )


@pytest.mark.parametrize("command", [[], [ORTCACHE, "run", "--"]], ids=["alone", "under run"])
def test_the_old_client_is_served(cache, path, command):
    old("daemon", "start") if command else cli("daemon", "start")
    code = "import sys, ortcache; print(ortcache.session(sys.argv[1], wait=True).ortcache.state)"
    assert run(*command, tool("ortcache-0.1.0"), "-c", code, path).stdout == "hit\n"
    assert cli_json("status")["daemon"]["version"] == VERSION
    assert session_under(sys.executable, path)["state"] == "hit"
    assert observe(ortcache.session(save(seeded(0), path))) == plain(path)
