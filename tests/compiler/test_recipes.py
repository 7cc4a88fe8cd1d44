import os

import numpy as np
import onnx

import ortcache
from tests.support.graphs import branch, dense, if_model, observe, plain, rand, save, tensor, value
from tests.support.harness import cli


def test_a_recipe_for_a_watched_folder(cache, models, path, gate):
    cache.configure("[recipes.one]\nproviders = 'cpu'\ndimensions = { batch = 1 }")
    save(dense(x=value("x", ("batch", 32))), path)
    cli("watch", models, "--recipe", "one")
    for state in ("building", "hit"):
        session = ortcache.session(path, recipe="one")
        assert (session.ortcache.state, session.get_inputs()[0].shape) == (state, [1, 32])
        if state == "building":
            gate.open()
            cache.await_build(path, 1)
    session.set_providers(["CPUExecutionProvider"])
    assert session.get_inputs()[0].shape == [1, 32]
    assert "did you mean 'one'" in ortcache.lookup(path, recipe="onne").reason
    assert "no recipe 'two'" in cli("build", path, "--recipe", "two", code=1).stderr


def test_int8_reaches_into_subgraphs_and_only_those_who_name_it(cache, models, path):
    cache.configure("[recipes.small]\nquantize = 'int8'")
    weight = rand(0, 32, 2048)
    made = if_model(branch("MatMul", "w"), branch("MatMul", "w"), [tensor("w", weight)])
    onnx.helper.set_model_props(made, {"names": "cat"})
    before = (save(made, path).stat().st_ctime_ns, models.stat().st_mtime_ns)
    session = ortcache.session(path, recipe="small")
    assert session.ortcache.state == "hit", session.ortcache.reason
    seen, expected = observe(session), plain(path)
    assert seen[:3] == expected[:3]
    assert seen[3:] != expected[3:]
    np.testing.assert_allclose(seen[3:], expected[3:], atol=0.5)

    graph = onnx.load(session.ortcache.artifact, load_external_data=False).graph
    scopes = [graph, *(a.g for one in graph.node for a in one.attribute if a.HasField("g"))]
    large = [t for scope in scopes for t in scope.initializer if list(t.dims) == [32, 2048]]
    assert {t.data_type for t in large} == {onnx.TensorProto.INT8}
    assert len({t.external_data[1].value for t in large}) == 1
    assert (os.listdir(models), (path.stat().st_ctime_ns, models.stat().st_mtime_ns)) == (
        ["model.onnx"],
        before,
    )

    assert observe(ortcache.session(path, wait=True)) == expected
    assert f"quantize is not set, and was int8 with onnx {onnx.__version__}" in cache.history(path)
