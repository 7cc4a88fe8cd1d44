"""Pairs of small models that differ in one way, with the hashes that must tell them apart.

In each expectation, True means that the hash must differ and False that it must be equal. A hash
that is not listed may do either.
"""

from collections.abc import Callable

import numpy as np
from onnx import TensorProto as T
from onnx import helper
from onnx.helper import make_node as node

from tests.support.graphs import branch, dense, external, if_model, model, rand, tensor, value

SAME = {"structure": False, "weights": False, "metadata": False}
WEIGHTS = {"structure": False, "weights": True, "metadata": False}
STRUCTURE = {"structure": True}
METADATA = {"structure": False, "weights": False, "metadata": True}

PAIRS: dict[str, tuple[dict[str, bool], Callable]] = {}


def pair(expected):
    """Register a function that makes the first model with b=False, and the second with b=True."""

    def register(make):
        PAIRS[make.__name__] = (expected, make)
        return make

    return register


def two_layers(first, second, weights, extra=()):
    layers = [node("MatMul", ["x", first], ["h"]), node("MatMul", ["h", second], ["y"])]
    return model([*extra, *layers], weights)


# Models with the same names but different content.


@pair(WEIGHTS)
def retrained(b):
    return dense(rand(b))


@pair(WEIGHTS)
def one_value_in_the_middle_of_a_large_tensor(b):
    w = rand(0, 32, 100_003)
    w[17, 51_234] += b
    return dense(w)


@pair(STRUCTURE)
def other_channel_size(b):
    return dense(rand(0, 32, 16 if b else 8))


@pair(STRUCTURE)
def other_input_shape(b):
    return dense(x=value("x", (3 if b else 2, 32)))


@pair(STRUCTURE)
def other_attribute(b):
    return model([node("LeakyRelu", ["x"], ["y"], alpha=0.2 if b else 0.1)])


@pair(STRUCTURE)
def other_opset(b):
    return model([node("Softmax", ["x"], ["y"], axis=0)], opset=13 if b else 11)


@pair(WEIGHTS)
def layers_trade_weights(b):
    return two_layers("p", "q", [tensor("p", rand(b)), tensor("q", rand(not b))])


@pair(WEIGHTS)
def only_the_data_file_changes(b):
    return external(dense(rand(b)))


# Node order and internal names do not affect the hashes. Wiring and the interface do.


@pair(SAME)
def other_node_order(b):
    parts = [node("Relu", ["x"], ["p"]), node("Tanh", ["x"], ["q"])]
    return model([*(parts[::-1] if b else parts), node("Sub", ["p", "q"], ["y"])])


@pair(SAME)
def other_internal_names(b):
    w, h = ("onnx::MatMul_71", "/fc/out") if b else ("w", "h")
    nodes = [node("MatMul", ["x", w], [h], name=h + "_op"), node("Relu", [h], ["y"])]
    return model(nodes, [tensor(w, rand(0))])


@pair(STRUCTURE)
def same_nodes_other_wiring(b):
    parts = [node("Relu", ["x"], ["p"]), node("Tanh", ["x"], ["q"])]
    return model([*parts, node("Sub", ["q", "p"] if b else ["p", "q"], ["y"])])


@pair(STRUCTURE)
def output_renamed(b):
    name = "logits" if b else "y"
    return model([node("Relu", ["x"], [name])], outputs=[value(name)])


@pair(STRUCTURE)
def one_random_draw_or_two(b):
    draws = [node("RandomNormalLike", ["x"], ["p"])]
    if b:
        draws.append(node("RandomNormalLike", ["x"], ["q"]))
    return model([*draws, node("Sub", ["p", "q" if b else "p"], ["y"])])


@pair(STRUCTURE)
def empty_optional_input(b):
    clip = node("Clip", ["x", "", "c"] if b else ["x", "c"], ["y"])
    return model([clip], [tensor("c", np.float32(0.1))])


@pair(STRUCTURE)
def initializer_can_be_overridden(b):
    m = dense()
    if b:
        m.graph.input.append(value("w", (32, 32)))
    return m


# How a constant is stored does not affect the hashes.


@pair(SAME)
def inline_or_external(b):
    return external(dense()) if b else dense()


@pair(SAME)
def data_file_saved_again_at_other_offsets(b):
    return external(dense(), "weights.bin", 4096) if b else external(dense())


@pair(SAME)
def raw_or_typed_field(b):
    typed = helper.make_tensor("w", T.FLOAT, (32, 32), rand(0).ravel())
    return model([node("MatMul", ["x", "w"], ["y"])], [typed]) if b else dense()


@pair(SAME)
def initializer_or_constant_node(b):
    constant = node("Constant", [], ["w"], value=tensor("", rand(0)))
    return model([constant, node("MatMul", ["x", "w"], ["y"])]) if b else dense()


@pair(SAME)
def duplicated_or_shared_weight(b):
    copies = [tensor("p", rand(0)), tensor("q", rand(0))]
    return two_layers("p", "p", copies[:1]) if b else two_layers("p", "q", copies)


@pair(SAME)
def duplicated_or_aliased_through_identity(b):
    copies = [tensor("p", rand(0)), tensor("q", rand(0))]
    alias = [node("Identity", ["p"], ["q"])]
    return two_layers("p", "q", copies[:1], alias) if b else two_layers("p", "q", copies)


@pair(WEIGHTS)
def tied_weight_becomes_untied(b):
    if b:
        return two_layers("p", "q", [tensor("p", rand(0)), tensor("q", rand(1))])
    return two_layers("p", "q", [tensor("p", rand(0))], [node("Identity", ["p"], ["q"])])


# Subgraphs.


@pair(STRUCTURE)
def same_named_branches_trade_places(b):
    parts = [branch("Add", "w"), branch("Mul", "w")]
    return if_model(*(parts[::-1] if b else parts), [tensor("w", rand(0, 32))])


@pair(WEIGHTS)
def outer_weight_read_only_by_branches(b):
    return if_model(branch("Add", "w"), branch("Mul", "w"), [tensor("w", rand(b, 32))])


@pair(WEIGHTS)
def same_named_weight_in_each_branch(b):
    then = branch("Add", "w", [tensor("w", rand(0, 32))])
    return if_model(then, branch("Mul", "w", [tensor("w", rand(1 + b, 32))]))


@pair(SAME)
def weight_in_outer_scope_or_copied_into_branches(b):
    w = [tensor("w", rand(0, 32))]
    own, outer = (w, []) if b else ([], w)
    return if_model(branch("Add", "w", own), branch("Mul", "w", own), outer)


# Metadata.


@pair(METADATA)
def export_date_and_class_names(b):
    m = dense()
    helper.set_model_props(m, {"date": f"2026-01-0{1 + b}", "names": "dog" if b else "cat"})
    return m
