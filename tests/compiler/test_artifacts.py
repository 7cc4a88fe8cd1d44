"""Models that are hard to save and load again are served all the same, bit for bit."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper
from onnx.helper import make_node as node

import ortcache
from tests.support.awkward import merged_decoder, shadowed_in_a_branch
from tests.support.graphs import (
    if_model,
    observe,
    plain,
    rand,
    save,
    tensor,
    value,
)


def check(made, path):
    session = ortcache.session(save(made, path), wait=True)
    assert session.ortcache.state == "hit", session.ortcache.reason
    assert observe(session) == plain(path)
    return session


def test_each_distinct_range_is_stored_once(cache, path):
    def arm(op):
        nodes = [
            node("Transpose", ["w"], ["f"]),
            node("MatMul", ["x", "f"], ["m"]),
            node(op, ["m"], ["t"]),
        ]
        return helper.make_graph(nodes, "sub", [], [value("t", None)])

    weight = rand(0, 4096, 32)
    session = check(if_model(arm("Relu"), arm("Tanh"), [tensor("w", weight)]), path)
    graph = onnx.load(session.ortcache.artifact, load_external_data=False).graph
    copies = [weight.external_data for weight in graph.initializer if "/ortcache-" in weight.name]
    assert copies[0][:3] == copies[1][:3]
    assert any(entry.key.startswith("prepacked") for entries in copies for entry in entries)
    # The weight and its prepacked form.
    assert cache.status()["store"]["bytes"] < 2.1 * weight.nbytes


def test_a_weight_that_ends_both_branches_is_packed_once(cache, path):
    graph = onnx.load(
        check(merged_decoder(), path).ortcache.artifact, load_external_data=False
    ).graph
    assert [one.op_type for one in graph.node] == ["If", "MatMul"]
    assert [len(arm.g.initializer) for arm in graph.node[0].attribute] == [0, 0]


def test_a_shadowed_weight_keeps_its_name_in_a_branch_that_no_trial_reaches(cache, path):
    made = shadowed_in_a_branch()
    made.graph.input[1].CopyFrom(value("rate", (), onnx.TensorProto.INT64))
    made.graph.initializer.append(tensor("usual", np.int64(16000)))
    made.graph.node.insert(0, onnx.helper.make_node("Equal", ["rate", "usual"], ["c"]))
    session, feed = ortcache.session(save(made, path), wait=True), {"x": rand(2, 2, 32)}
    assert session.ortcache.state == "hit"
    for rate in (8000, 16000):
        feed["rate"] = np.array(rate)
        assert np.array_equal(session.run(None, feed), ort.InferenceSession(path).run(None, feed))
