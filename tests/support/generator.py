"""Generates random runnable models, and edits them, for the property tests of the hashes.

Each function in ``REWRITES`` keeps a model's meaning, so the hashes must stay the same. Each one in
``CHANGES`` alters it, and returns the name of the hash that must change, or None if it may be
either.
"""

import itertools

import numpy as np
import onnx
from onnx import TensorProto as T
from onnx import helper, numpy_helper
from onnx.helper import make_node as node

from tests.support.graphs import model, rand, tensor, value

BINARY = ("Add", "Sub", "Mul", "Max")


class Generator:
    """Makes models with nested subgraphs, a function and a sparse weight.

    Every value is float[2, 32], so any node can read any value. Each step is followed by a
    LeakyRelu with a unique alpha, so that no two steps are interchangeable and every edit has an
    effect.
    """

    def __init__(self, rng):
        self.rng = rng
        self.numbers = itertools.count(1)

    def name(self):
        return f"v{next(self.numbers)}"

    def add_unique_node(self, source, nodes):
        number = next(self.numbers)
        nodes.append(node("LeakyRelu", [source], [f"v{number}"], alpha=number / 512))
        return f"v{number}"

    def weight(self, weights, array=None):
        weights.append(
            tensor(self.name(), rand(next(self.numbers), 2, 32) if array is None else array)
        )
        return weights[-1].name

    def body(self, values, depth):
        """Return nodes, initializers, and the name of a result that depends on all of them."""
        rng, nodes, weights, made = self.rng, [], [], []
        values = [*values, self.weight(weights)]
        made.append(values[-1])
        for _ in range(rng.randint(1, 4)):
            a, b, out = rng.choice(values), rng.choice(values), self.name()
            kinds = ["binary", "function"]
            if depth < 2:
                kinds += ["If", "Loop", "Scan"]
            kind = rng.choice(kinds)
            if kind == "binary":
                nodes.append(node(rng.choice(BINARY), [a, b], [out]))
            elif kind == "function":
                nodes.append(node("F", [a, b], [out], domain="local"))
            elif kind == "If":
                branches = {
                    f"{side}_branch": self.graph(values, depth, []) for side in ("then", "else")
                }
                nodes.append(node("If", ["c"], [out], **branches))
            elif kind == "Loop":
                inputs = [
                    value(self.name(), (), T.INT64),
                    value(self.name(), (), T.BOOL),
                    value(self.name()),
                ]
                body = self.graph([*values, inputs[2].name], depth, inputs)
                body.node.append(node("Identity", [inputs[1].name], [again := self.name()]))
                body.output.insert(0, value(again, (), T.BOOL))
                nodes.append(
                    node("Loop", [self.weight(weights, np.int64(2)), "", a], [out], body=body)
                )
            else:
                inputs = [value(self.name()), value(self.name(), (32,))]
                body = self.graph([*values, inputs[0].name], depth, inputs)
                nodes.append(node("Scan", [a, b], [out], body=body, num_scan_inputs=1))
            values.append(self.add_unique_node(out, nodes))
            made.append(values[-1])
        nodes.append(node("Mean", made, [result := self.name()]))
        return nodes, weights, result

    def graph(self, values, depth, inputs):
        nodes, weights, result = self.body(values, depth + 1)
        return helper.make_graph(nodes, "sub", inputs, [value(result)], weights)

    def model(self):
        nodes, weights, result = self.body(["x"], 0)
        sparse = helper.make_sparse_tensor(
            tensor("s", rand(0, 3)), tensor("", np.int64([1, 5, 9])), [2, 32]
        )
        nodes.append(node("Add", [result, "s"], ["y"]))
        inputs = [value("x"), value("c", (), T.BOOL)]
        made = model(nodes, weights, inputs, sparse_initializer=[sparse])
        inner = [
            node("Constant", [], ["k"], value=tensor("", rand(0, 32))),
            node("Sub", ["a", "k"], ["d"]),
            node("Mul", ["d", "b"], ["r"]),
        ]
        made.functions.append(
            helper.make_function("local", "F", ["a", "b"], ["r"], inner, made.opset_import)
        )
        made.opset_import.append(helper.make_opsetid("local", 1))
        return made


def graphs_in(graph):
    yield graph
    for one in graph.node:
        for attribute in one.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def _replace(field, items):
    """Set a repeated field's items. They are copied first, since they may be its own."""
    copies = [type(item).FromString(item.SerializeToString()) for item in items]
    del field[:]
    field.extend(copies)


def _new_name(rng):
    return f"n{rng.getrandbits(60)}"


def _pick(made, rng, field):
    """Return a random item of this field in any graph, with that graph."""
    candidates = [
        (graph, item) for graph in graphs_in(made.graph) for item in getattr(graph, field)
    ]
    return rng.choice(candidates) if candidates else (None, None)


def shuffle(made, rng):
    _replace(made.opset_import, made.opset_import[::-1])
    for graph in list(graphs_in(made.graph))[::-1]:
        for one in graph.node:
            _replace(one.attribute, one.attribute[::-1])
        _replace(graph.initializer, rng.sample(list(graph.initializer), len(graph.initializer)))
        # ORT accepts any order in the main graph, and any topological order in a subgraph.
        remaining, order = rng.sample(list(graph.node), len(graph.node)), []
        while remaining:
            not_yet_produced = (
                set() if graph is made.graph else {n for one in remaining for n in one.output}
            )
            order.append(
                remaining.pop(
                    next(i for i, one in enumerate(remaining) if not not_yet_produced & _reads(one))
                )
            )
        _replace(graph.node, order)


def _reads(one):
    inner = (n for a in one.attribute for graph in graphs_in(a.g) for n in graph.node)
    return {name for reader in (one, *inner) for name in reader.input}


def rename(made, rng):
    names = {name: name for name in ("", "x", "y", "c")}
    for scope in (*graphs_in(made.graph), *made.functions):
        lists = [field for one in scope.node for field in (one.input, one.output)]
        if isinstance(scope, onnx.FunctionProto):
            lists += [scope.input, scope.output]
        else:
            sparse = [one.values for one in scope.sparse_initializer]
            for named in (*scope.input, *scope.output, *scope.initializer, *sparse):
                named.name = names.setdefault(named.name, _new_name(rng))
        for field in lists:
            field[:] = [names.setdefault(name, _new_name(rng)) for name in field]
        for one in scope.node:
            one.name, one.doc_string = _new_name(rng), _new_name(rng)


def add_unused(made, rng):
    rng.choice(list(graphs_in(made.graph))).initializer.append(tensor(_new_name(rng), rand(1, 3)))


def make_typed(made, rng):
    """Move a weight's values from ``raw_data`` to its typed field."""
    _, weight = _pick(made, rng, "initializer")
    if weight and weight.raw_data:
        array = numpy_helper.to_array(weight)
        weight.CopyFrom(
            helper.make_tensor(weight.name, weight.data_type, weight.dims, array.ravel())
        )


def make_constant_node(made, rng):
    graph, weight = _pick(made, rng, "initializer")
    if weight:
        graph.node.insert(0, node("Constant", [], [weight.name], value=weight))
        graph.initializer.remove(weight)
    for sparse in made.graph.sparse_initializer:
        made.graph.node.insert(0, node("Constant", [], [sparse.values.name], sparse_value=sparse))
    del made.graph.sparse_initializer[:]


def alias_in_outer_scope(made, rng):
    """Move a weight to the main graph, and read it through an Identity."""
    graph, weight = _pick(made, rng, "initializer")
    if weight:
        outer = T.FromString(weight.SerializeToString())
        outer.name = _new_name(rng)
        graph.node.insert(0, node("Identity", [outer.name], [weight.name]))
        graph.initializer.remove(weight)
        made.graph.initializer.append(outer)


def duplicate_for_one_use(made, rng):
    graph, weight = _pick(made, rng, "initializer")
    if not weight:
        return
    for one in graph.node:
        if weight.name in one.input:
            graph.initializer.append(weight)
            graph.initializer[-1].name = one.input[list(one.input).index(weight.name)] = _new_name(
                rng
            )
            return


REWRITES = (
    rename,
    add_unused,
    make_typed,
    make_constant_node,
    alias_in_outer_scope,
    duplicate_for_one_use,
    shuffle,
)


def _nodes(made, *ops):
    scopes = (*graphs_in(made.graph), *made.functions)
    return [one for scope in scopes for one in scope.node if one.op_type in ops]


def other_value(made, rng):
    weights = [weight for graph in graphs_in(made.graph) for weight in graph.initializer]
    weights += [made.graph.sparse_initializer[0].values, made.graph.sparse_initializer[0].indices]
    weight = rng.choice([*weights, made.functions[0].node[0].attribute[0].t])
    data = bytearray(weight.raw_data)
    data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    weight.raw_data = bytes(data)
    return "weights"


def other_operator(made, rng):
    rng.choice(_nodes(made, *BINARY)).op_type = "Min"
    return "structure"


def other_attribute(made, rng):
    rng.choice(_nodes(made, "LeakyRelu")).attribute[0].f += 1
    return "structure"


def other_wiring(made, rng):
    one = rng.choice([n for n in _nodes(made, "Mean", "Scan", *BINARY) if n.input[0] != n.input[1]])
    one.input[0], one.input[1] = one.input[1], one.input[0]
    return  # If both inputs are constants, only the weights hash changes.


def other_source(made, rng):
    rng.choice(_nodes(made, "LeakyRelu")).input[0] = "x"
    return "structure"


def dead_node(made, rng):
    rng.choice(list(graphs_in(made.graph))).node.append(node("Neg", ["x"], [_new_name(rng)]))
    return "structure"


def other_declared_type(made, rng):
    _pick(made, rng, "output")[1].type.tensor_type.elem_type = T.DOUBLE
    return "structure"


CHANGES = (
    other_value,
    other_operator,
    other_attribute,
    other_wiring,
    other_source,
    dead_node,
    other_declared_type,
)
