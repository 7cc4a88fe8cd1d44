"""Moves the external and sparse weights of branches into the main graph.

ORT refuses a branch's external data if the file is a hard or symbolic link, and accepts the same
tensor in the main graph. Installers such as uv and pnpm, Bazel and backup tools all make links.
ORT also saves a sparse tensor with indices smaller than int64, and accepts those only in the main
graph.
"""

import itertools
from collections.abc import Iterator

from ortcache.model.proto import pb
from ortcache.model.repair import defined_names, rename_uses
from ortcache.model.traversal import graphs, subgraphs, tensors


def has_external(model: pb.ModelProto) -> bool:
    """Whether a node, and so any branch or loop body, has a tensor with external data."""
    return any(tensor.data_location for node in model.graph.node for tensor in tensors(node))


def of_branches(model: pb.ModelProto) -> list[pb.TensorProto]:
    return [tensor for branch in list(graphs(model.graph))[1:] for tensor in branch.initializer]


def unmovable(model: pb.ModelProto) -> list[pb.TensorProto]:
    """Return the branches' weights that ``hoist`` leaves where they are."""
    names = set(_shadowed(model.graph, frozenset()))
    return [tensor for tensor in of_branches(model) if tensor.name in names]


def _shadowed(graph: pb.GraphProto, outer: frozenset[str]) -> Iterator[str]:
    """Yield the names that both a graph and one around it define.

    Which of the two values ORT uses depends on what the sibling branches read, contrary to the
    specification. So renaming either could change the results.
    """
    own = defined_names(graph)
    yield from own & outer
    for node in graph.node:
        for subgraph in subgraphs(node):
            yield from _shadowed(subgraph, outer.union(own).difference(node.output))


def hoist(model: pb.ModelProto) -> None:
    numbers, shadowed = itertools.count(), set(_shadowed(model.graph, frozenset()))
    for branch in list(graphs(model.graph))[1:]:
        weights = {tensor.name for tensor in branch.initializer if tensor.data_location}
        weights |= {sparse.values.name for sparse in branch.sparse_initializer}
        weights -= shadowed | {value.name for value in branch.input}
        if not weights:
            continue
        # ORT lists them in the order of a hash table, and the new names must be reproducible.
        names = {name: f"{name}/ortcache-{next(numbers)}" for name in sorted(weights)}
        rename_uses(branch, names)
        for name in sorted(weights & {value.name for value in branch.output}):
            # A branch cannot return an outer value as it is.
            branch.node.add(op_type="Identity", input=[names[name]], output=[name])
        for tensor in [one for one in branch.initializer if one.name in names]:
            tensor.name = names[tensor.name]
            model.graph.initializer.append(tensor)
            branch.initializer.remove(tensor)
        for sparse in [one for one in branch.sparse_initializer if one.values.name in names]:
            sparse.values.name = names[sparse.values.name]
            model.graph.sparse_initializer.append(sparse)
            branch.sparse_initializer.remove(sparse)
