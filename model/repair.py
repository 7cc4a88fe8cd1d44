"""Mending the optimized graphs that ORT saves and then refuses to load."""

from collections.abc import Iterator

from ortcache.model.proto import pb


def repair(graph: pb.GraphProto, outer: frozenset[str] = frozenset()) -> None:
    initializers = {tensor.name for tensor in graph.initializer}
    if outer:
        # A subgraph that no optimizer touched keeps its Constant nodes beside their initializers.
        for i, node in reversed(list(enumerate(graph.node))):
            if node.op_type == "Constant" and node.output[0] in initializers:
                del graph.node[i]
        # Inlining a function in several scopes gives its values the same names in each.
        clashes = outer.intersection(name for node in graph.node for name in node.output if name)
        if clashes:
            _rename(graph, {name: f"{name}/ortcache{len(outer)}" for name in clashes})
    names = None
    for node in graph.node:
        for subgraph in _subgraphs(node):
            names = names or outer | _defined(graph)
            repair(subgraph, names.difference(node.output) | {""})


def _subgraphs(node: pb.NodeProto) -> Iterator[pb.GraphProto]:
    return (a.g for a in node.attribute if a.type == pb.AttributeProto.GRAPH)


def _defined(graph: pb.GraphProto) -> set[str]:
    results = {name for node in graph.node for name in node.output}
    return results | {value.name for value in graph.input} | {t.name for t in graph.initializer}


def _rename(graph: pb.GraphProto, names: dict[str, str]) -> None:
    for value in (*graph.output, *graph.value_info):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for field in (node.input, node.output):
            field[:] = [names.get(name, name) for name in field]
        for subgraph in _subgraphs(node):
            own = _defined(subgraph)
            _rename(subgraph, {old: new for old, new in names.items() if old not in own})
