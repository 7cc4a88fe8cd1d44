"""Repairs optimized graphs that ORT saves, but then refuses or reports differently on load.

Each repair answers a defect of particular ORT releases, which ``docs/reference/providers.md``
lists. None checks the release: a graph without the defect keeps its meaning.
"""

from collections.abc import Callable, Collection
from typing import Any

from ortcache.model.proto import pb
from ortcache.model.tensors import INT64
from ortcache.model.traversal import graphs, subgraphs

# From this version on, an initializer need not be an input.
IR_WITH_CONSTANTS = 4


def repair(model: pb.ModelProto) -> None:
    for graph in graphs(model.graph):
        _drop_stale_copies(graph)
    if model.ir_version < IR_WITH_CONSTANTS:
        _raise_ir_version(model)
    _repair_scopes(model.graph, frozenset())
    _drop_unused(model.graph)


def pin_outputs(model: pb.ModelProto, names: Collection[str]) -> None:
    """Make these outputs report the shapes that the graph declares, whatever ORT can infer.

    If a source's declared shapes are stale, ORT reports and saves what they have in common with the
    inferred shapes. When it loads the saved graph, it infers again and reports more. So each such
    output is passed through a Reshape to its own shape, computed in a way that shape inference
    cannot follow.
    """
    graph = model.graph
    produced = {name for node in graph.node for name in node.output}
    for name in (output.name for output in graph.output if output.name in names):
        if name not in produced:
            continue
        value, one, minus_one, shape, opaque_shape = (f"{name}/ortcache-pin{i}" for i in range(5))
        rename_uses(graph, {name: value})
        graph.initializer.add(name=one, data_type=INT64, dims=[1], int64_data=[1])
        graph.node.add(op_type="Neg", input=[one], output=[minus_one])
        graph.node.add(op_type="Shape", input=[value], output=[shape])
        graph.node.add(op_type="Reshape", input=[shape, minus_one], output=[opaque_shape])
        graph.node.add(op_type="Reshape", input=[value, opaque_shape], output=[name])


def _delete(field: Any, should_delete: Callable[[int, Any], bool]) -> None:
    for i in reversed(range(len(field))):
        if should_delete(i, field[i]):
            del field[i]


def _drop_stale_copies(graph: pb.GraphProto) -> None:
    """ORT 1.21 to 1.30 save a subgraph's initializers twice. The later copy is current."""
    last = {tensor.name: i for i, tensor in enumerate(graph.initializer)}
    _delete(graph.initializer, lambda i, tensor: last[tensor.name] != i)
    sparse = {tensor.values.name: i for i, tensor in enumerate(graph.sparse_initializer)}
    _delete(graph.sparse_initializer, lambda i, tensor: sparse[tensor.values.name] != i)
    _delete(graph.initializer, lambda _, tensor: tensor.name in sparse)


def _raise_ir_version(model: pb.ModelProto) -> None:
    """IR 3 requires each folded constant to be an input, but a branch has no inputs."""
    model.ir_version = IR_WITH_CONSTANTS
    for graph in graphs(model.graph):
        _drop_constant_inputs(graph)


def _drop_constant_inputs(graph: pb.GraphProto) -> None:
    constants = {tensor.name for tensor in graph.initializer}
    _delete(graph.input, lambda _, value: value.name in constants)


def _repair_scopes(graph: pb.GraphProto, outer: frozenset[str]) -> None:
    """Remove duplicate definitions in subgraphs. ``outer`` has the enclosing graphs' names."""
    if outer:
        # A subgraph that no optimizer touched keeps its Constant nodes beside their initializers.
        constants = {tensor.name for tensor in graph.initializer}
        _delete(graph.node, lambda _, n: n.op_type == "Constant" and n.output[0] in constants)
        # Inlining a function in several scopes gives its values the same names in each.
        clashes = outer.intersection(name for node in graph.node for name in node.output if name)
        if clashes:
            _rename(graph, {name: f"{name}/ortcache{len(outer)}" for name in clashes})
    names = None
    for node in graph.node:
        for subgraph in subgraphs(node):
            names = names or outer | defined_names(graph)
            # The empty name keeps ``outer`` from being empty, which would mean the main graph.
            _repair_scopes(subgraph, names.difference(node.output) | {""})


def _drop_unused(graph: pb.GraphProto) -> set[str]:
    """Drop the unused initializers that ORT would warn of. Return the outer names in use."""
    used = {value.name for value in (*graph.input, *graph.output)}
    for node in graph.node:
        used.update(node.input, *map(_drop_unused, subgraphs(node)))
    _delete(graph.initializer, lambda _, tensor: tensor.name not in used)
    return used - defined_names(graph)


def defined_names(graph: pb.GraphProto) -> set[str]:
    results = {name for node in graph.node for name in node.output}
    sparse = {tensor.values.name for tensor in graph.sparse_initializer}
    return results | sparse | {v.name for v in graph.input} | {t.name for t in graph.initializer}


def _rename(graph: pb.GraphProto, names: dict[str, str]) -> None:
    for value in graph.output:
        value.name = names.get(value.name, value.name)
    rename_uses(graph, names)


def rename_uses(graph: pb.GraphProto, names: dict[str, str]) -> None:
    for value in graph.value_info:
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for field in (node.input, node.output):
            field[:] = [names.get(name, name) for name in field]
        for subgraph in subgraphs(node):
            own = defined_names(subgraph)
            _rename(subgraph, {old: new for old, new in names.items() if old not in own})
