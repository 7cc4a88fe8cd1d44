"""Models that are hard to save and load again are served all the same, bit for bit."""

import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto as T
from onnx import helper
from onnx.helper import make_node as node

import ortcache
from tests.support import generator
from tests.support.graphs import (
    branch,
    dense,
    if_model,
    model,
    observe,
    plain,
    rand,
    save,
    tensor,
    value,
)
from tests.support.harness import LONG


def strings():
    words = tensor("w", np.array([f"word {i}" for i in range(3000)], object))
    nodes = [node("ArgMax", ["x"], ["i"], axis=1), node("Gather", ["w", "i"], ["y"])]
    return model(nodes, [words], outputs=[value("y", None, T.STRING)])


def sparse():
    w = helper.make_sparse_tensor(
        tensor("w", rand(0, 512)), tensor("", np.arange(512) * 2), [32, 32]
    )
    return model([node("MatMul", ["x", "w"], ["y"])], sparse_initializer=[w])


def half_precision():
    nodes = [
        node("Cast", ["x"], ["h"], to=T.FLOAT16),
        node("MatMul", ["h", "w"], ["m"]),
        node("Sigmoid", ["m"], ["s"]),
        node("MatMul", ["s", "w"], ["n"]),
        node("Cast", ["n"], ["y"], to=T.FLOAT),
    ]
    return model(nodes, [tensor("w", rand(0).astype(np.float16))])


def overridable():
    made = dense()
    made.graph.input.append(value("w", (32, 32)))
    return made


def ir_3():
    nodes = [node("Transpose", ["w"], ["t"]), node("MatMul", ["x", "t"], ["y"])]
    made = model(nodes, [tensor("w", rand(0))], [value("x"), value("w", (32, 32))], opset=8)
    made.ir_version = 3
    return made


def large_shape_operand():
    nodes = [
        node("Split", ["x", "sizes"], [f"p{i}" for i in range(200)], axis=1),
        node("Sum", ["p0", "p199"], ["y"]),
    ]
    return model(nodes, [tensor("sizes", np.ones(200, np.int64))], [value("x", (2, 200))])


def constant_output():
    return model(
        [node("Relu", ["x"], ["y"])],
        [tensor("w", rand(0))],
        outputs=[value("y"), value("w", (32, 32))],
    )


def convolution():
    stats = [tensor(name, abs(rand(i, 16))) for i, name in enumerate("sbmv")]
    nodes = [
        node("Conv", ["x", "w"], ["c"]),
        node("BatchNormalization", ["c", *"sbmv"], ["n"]),
        node("Relu", ["n"], ["y"]),
    ]
    return model(
        nodes, [tensor("w", rand(0, 16, 16, 3, 3)), *stats], [value("x", ("batch", 16, 8, 8))]
    )


def constant_in_a_nested_branch():
    nodes = [
        node("Constant", [], ["k"], value=tensor("", rand(0))),
        node("MatMul", ["x", "k"], ["t"]),
    ]
    inner = node(
        "If",
        ["c"],
        ["u"],
        then_branch=helper.make_graph(nodes, "i", [], [value("t")]),
        else_branch=branch("Add", "x"),
    )
    return if_model(helper.make_graph([inner], "m", [], [value("u")]), branch("Mul", "x"))


def same_named_weights():
    return if_model(*(branch("MatMul", "w", [tensor("w", rand(seed))]) for seed in (0, 1)))


def check(made, path):
    session = ortcache.session(save(made, path), wait=True)
    assert session.ortcache.state == "hit", session.ortcache.reason
    assert observe(session) == plain(path)
    return session


@pytest.mark.parametrize(
    "make",
    [
        strings,
        sparse,
        half_precision,
        overridable,
        ir_3,
        large_shape_operand,
        constant_output,
        convolution,
        constant_in_a_nested_branch,
        same_named_weights,
    ],
)
def test_unusual_model(cache, path, make):
    check(make(), path)


def test_random_models_with_subgraphs_and_functions(cache, path):
    for seed in range(300) if LONG else (0, 1, 2, 83, 148):
        rng = random.Random(seed)
        made = generator.Generator(rng).model()
        for rewrite in rng.sample(generator.REWRITES, seed % 4):
            rewrite(made, rng)
        check(made, path)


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
    copies = [a.g.initializer[0].external_data for a in graph.node[0].attribute]
    assert copies[0][:3] == copies[1][:3]
    assert any(entry.key.startswith("prepacked") for entries in copies for entry in entries)
    # The weight and its prepacked form.
    assert session.ortcache.artifact.with_name("weights.bin").stat().st_size < 2.1 * weight.nbytes
