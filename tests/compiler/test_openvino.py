"""A real compiling provider."""

import dataclasses
from pathlib import Path

import onnx
import pytest
from onnx.helper import make_node as node

import ortcache
from tests.support.apps import session_under
from tests.support.graphs import (
    branch,
    dense,
    external,
    if_model,
    model,
    rand,
    save,
    seeded,
    tensor,
    value,
)
from tests.support.harness import app, cli, tool, until
from tests.support.providers import provider

EP = "OpenVINOExecutionProvider"


@pytest.fixture
def openvino(cache):
    python = tool("openvino")
    cli("daemon", "start")

    def under(path, python=python, **options):
        return session_under(python, path, [[EP, {"device_type": "CPU", **options}]])

    return under


def operators(found):
    return [
        one.op_type for one in onnx.load(found["artifact"], load_external_data=False).graph.node
    ]


def check_hit(found):
    assert found["state"] == "hit", found["reason"]
    assert found["cached"] == found["plain"]
    assert EP in found["cached"][-1]
    return found


def test_a_hit_loads_the_compiled_model_with_the_current_metadata(cache, openvino, path):
    for date in ("monday", "tuesday"):
        made = seeded(0, date=date)
        made.producer_name, made.doc_string, made.model_version = "exporter", date, 3
        found = check_hit(openvino(save(made, path)))
        assert operators(found) == ["EPContext"]
        assert Path(found["artifact"]).with_name("tried.txt").exists()
    assert cache.counter("builds") == 1
    moved = path.parent / "compiled"
    Path(found["artifact"]).parent.rename(moved)
    assert "already compiled" in ortcache.lookup(next(moved.glob("*.onnx")), wait=True).reason


def test_new_weights_give_new_results_where_its_own_cache_gives_the_old(openvino, path, tmp_path):
    own = str(tmp_path / "own")
    first = check_hit(openvino(path, cache_dir=own))
    second = openvino(save(seeded(1), path), cache_dir=own)
    assert second["plain"] == first["plain"], "the provider's own cache is no longer stale"
    assert second["state"] == "hit"
    assert second["cached"] == openvino(path)["plain"] != first["plain"]


def test_an_if_with_same_named_branches(openvino, path):
    arms = (branch("MatMul", "w", [tensor("w", rand(seed))]) for seed in (0, 1))
    found = check_hit(openvino(save(if_model(*arms, condition=(1,)), path)))
    assert "EPContext" in operators(found)


def test_a_model_that_is_partly_left_to_the_cpu(openvino, path):
    nodes = [
        node("MatMul", ["x", "w"], ["a"]),
        node("Relu", ["a"], ["b"]),
        node("FastGelu", ["b", "v"], ["c"], domain="com.microsoft"),
        node("Normalizer", ["c"], ["y"], domain="ai.onnx.ml", norm="L2"),
    ]
    made = model(nodes, [tensor("w", rand(0, 32, 512)), tensor("v", rand(1, 512))])
    for domain in ("com.microsoft", "ai.onnx.ml"):
        made.opset_import.add(domain=domain, version=1)
    found = check_hit(openvino(save(external(made), path)))
    assert {"EPContext", "Normalizer"} <= set(operators(found))


def with_scalar_input(seed):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Mul", ["h", "s"], ["y"])]
    return model(nodes, [tensor("w", rand(seed))], [value("x"), value("s", ())])


def test_what_epcontext_cannot_hold_gets_a_cache_folder_of_its_own(cache, openvino, path):
    def blobs():
        return {p: p.stat().st_mtime_ns for f in cache.folders() for p in f.glob("cache/*")}

    for seed in (0, 1):
        assert check_hit(openvino(save(with_scalar_input(seed), path)))["artifact"] == str(path)
    before = blobs()
    assert len(before) == len(cache.folders()) == 2
    check_hit(openvino(save(with_scalar_input(0), path.with_name("other.onnx"))))
    assert (blobs(), cache.counter("builds")) == (before, 2)


def test_a_source_that_changes_between_the_answer_and_the_load(cache, openvino, path):
    """Beside the old content's folder, the provider would give the old results."""
    check_hit(openvino(save(with_scalar_input(0), path)))
    newer = save(with_scalar_input(1), path.with_name("newer.bin"))
    swap = f"""import os, ortcache._resolvers.daemon as c
call = c.call_about_model
def swapping(*arguments, **how):
    c.call_about_model = call
    return call(*arguments, **how), os.replace({str(newer)!r}, {str(path)!r})
c.call_about_model = lambda *arguments, **how: swapping(*arguments, **how)[0]
"""
    found = session_under(tool("openvino"), path, [[EP, {"device_type": "CPU"}]], prelude=swap)
    assert "changed meanwhile" in found["reason"]
    assert found["cached"] == found["plain"]


def test_overridable_initializers_survive(openvino, path):
    made = dense()
    made.graph.input.append(value("w", (32, 32)))
    check_hit(openvino(save(made, path)))


def test_a_model_of_which_it_takes_nothing_bypasses(cache, openvino, path):
    made = model([node("Normalizer", ["x"], ["y"], domain="ai.onnx.ml", norm="L2")])
    made.opset_import.add(domain="ai.onnx.ml", version=1)
    found = openvino(save(made, path))
    assert (found["state"], "takes no node" in found["reason"]) == ("bypassed", True)
    until(lambda: not cache.folders())  # the folder that it was lent has stayed empty


@pytest.mark.parametrize("has_daemon", [True, False])
def test_the_wheel_as_shipped_is_found_out_once_and_waited_for_by_nobody(cache, path, has_daemon):
    shipped = dataclasses.replace(provider("openvino"), python=tool("openvino-shipped"))
    if has_daemon:
        cli("daemon", "start")
    found = [shipped.session(save(seeded(seed), path)) for seed in (0, 1)]
    for one in found:
        assert (one["state"], "copy libopenvino_ir_frontend" in one["reason"]) == ("failed", True)
    assert [one["stderr"].count("copy libopenvino_ir_frontend") for one in found] == [1, 0]
    until(lambda: cache.state(path) == "failed")
    until(lambda: "copy libopenvino_ir_frontend" in cli("doctor", code=None).stdout)
    assert "copy libopenvino_ir_frontend" in cli("build", path, *shipped.way(), code=1).stderr
    assert (cache.folders(), cache.counter("builds")) == ([], 0)


@pytest.mark.parametrize(
    ("option", "word"), [("bad=1", "option: bad"), ("device_type=X", "type=X")]
)
def test_a_bad_option_is_tried_once(cache, path, option, word):
    way = [path, "--python", tool("openvino"), "-p", "openvino", "-o", option]
    assert word in cli("build", *way, code=1).stderr
    assert word in cli("lookup", *way, "--wait", code=1).stderr
    assert (cache.folders(), cache.history(path).count(word)) == ([], 1)


def test_with_the_cpu_fallback_disabled(cache, openvino, path, tmp_path):
    code = f"""import json, sys, ortcache
options = ortcache.SessionOptions()
options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
providers = [("{EP}", dict(device_type="CPU", cache_dir=sys.argv[2]))]
sessions = [ortcache.session(sys.argv[1], options, providers, wait=w) for w in (False, True)]
print(json.dumps([session.ortcache.state for session in sessions]))"""
    assert app(tool("openvino"), code, path, tmp_path / "own") == ["building", "hit"]
