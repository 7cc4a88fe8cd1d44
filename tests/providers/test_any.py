"""What must hold for any provider. `make providers ARGS=tensorrt` runs it for that one."""

import numpy as np
import pytest
from onnx.helper import make_node as node

from ortcache.compiler.providers import description_of
from tests.support import providers, systems
from tests.support.graphs import dense, external, model, rand, save, seeded, tensor, value
from tests.support.harness import cli, cli_json


@pytest.fixture(params=providers.NAMES)
def provider(request, cache):
    return providers.provider(request.param)


def split():
    """No accelerator takes the node in the middle."""
    nodes = [
        node("MatMul", ["x", "w"], ["a"]),
        node("Normalizer", ["a"], ["b"], domain="ai.onnx.ml", norm="L2"),
        node("MatMul", ["b", "v"], ["c"]),
        node("Relu", ["c"], ["y"]),
    ]
    weights = [tensor("w", rand(0, 32, 512)), tensor("v", rand(1, 512, 32))]
    inputs, outputs = [value("unused"), value("x")], [value("y"), value("a", (2, 512))]
    made = model(nodes, weights, inputs, outputs, value_info=[value("b", (2, 512))])
    made.opset_import.add(domain="ai.onnx.ml", version=1)
    return external(made)


def quantized():
    def through(name):
        return [
            node("QuantizeLinear", [name, "s", "z"], [f"{name}q"]),
            node("DequantizeLinear", [f"{name}q", "s", "z"], [f"{name}d"]),
        ]

    nodes = [*through("x"), node("DequantizeLinear", ["w", "ws", "z"], ["wd"])]
    nodes += [node("MatMul", ["xd", "wd"], ["y"]), *through("y")]
    numbers = {"s": np.float32(0.05), "ws": np.float32(0.004), "z": np.uint8(128)}
    numbers["w"] = np.random.default_rng(0).integers(0, 255, (32, 64), np.uint8)
    return model(nodes, [tensor(*one) for one in numbers.items()], outputs=[value("yd", (2, 64))])


def test_static_shapes_and_changed_weights(cache, provider, path):
    first = provider.hit(save(seeded(0, date="monday"), path))
    assert provider.hit(save(seeded(0, date="tuesday"), path))["cached"]["shows"][2]["date"]
    assert cache.counter("builds") == 1
    assert provider.hit(save(seeded(1), path))["cached"]["results"] != first["cached"]["results"]
    provider.hit(save(seeded(0), path), wait=None)
    assert (cache.counter("builds"), cli_json("verify")["damaged"]) == (2, [])


def test_dynamic_shapes(cache, provider, path):
    """It is a hit, or else the reason is the shapes. Either way nothing is built twice."""
    steps = []
    for seed in (0, 0, 1):
        made = save(dense(rand(seed), value("x", ("n", 32))), path.with_name(f"{seed}") / path.name)
        steps.append({"path": made, "wait": True})
    for found in provider.run(*steps):
        assert found["state"] == "hit" or "free dimensions" in found["reason"], found["reason"]
    assert (cache.counter("builds") <= 2, cache.counter("build_failures")) == (True, 0)
    provider.hit(steps[0]["path"], dimensions={"n": 2})


@pytest.mark.parametrize("made", [split, quantized])
def test_a_model_that_is(cache, provider, path, made):
    provider.hit(save(made(), path))
    assert " tried: " in cli("explain", path).stdout


def test_the_apps_own_cache_never_serves_old_weights(provider, path, tmp_path):
    if not description_of(provider.name).folder_options:
        assert "cache" not in str(provider.hit(path)["load_options"]["provider_options"])
        return
    own = provider.own_cache(tmp_path / "own")
    provider.hit(path, own=own)
    provider.session(save(seeded(1), path), own=own, wait=False)
    provider.hit(save(seeded(2), path), own=own)
    assert not list((tmp_path / "own").iterdir())


def test_a_command_builds_what_an_app_hits(cache, provider, path):
    cli("build", path, *provider.way(), env=provider.env)
    provider.hit(path, wait=None)
    assert (cache.counter("builds"), cache.counter("hits")) == (1, 1)


def test_a_bundle(cache, provider, path, tmp_path):
    provider.hit(save(split(), path), env=provider.env)
    cli("export", folder := tmp_path / "bundle", path, env=provider.env)
    cache.stop()
    env = {"ORTCACHE_BUNDLE": str(folder), "ORTCACHE_DIR": systems.NO_STORE}
    before = sorted(folder.rglob("*"))
    found = provider.hit(path, env=env, wait=None, own=provider.own_cache(tmp_path / "own"))
    rows = cli_json("verify", folder, "--python", provider.python, env=provider.env)["entries"]
    assert found["artifact"] in [row["artifact"] for row in rows if row["state"] == "hit"]
    assert (sorted(folder.rglob("*")), list((tmp_path / "own").iterdir())) == (before, [])
    other = provider.session(path, env=env, entries={"session.disable_quant_qdq": "1"})
    assert "disable_quant_qdq" in other["reason"]
