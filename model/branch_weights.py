"""Moves the external and sparse weights of branches into the main graph.

ORT refuses a branch's external data if the file is a hard or symbolic link, and accepts the same
tensor in the main graph. Installers such as uv and pnpm, Bazel and backup tools all make links.
ORT also saves a sparse tensor with narrow indices, which it then accepts only in the main graph.
"""

import itertools

from ortcache.model.proto import pb
from ortcache.model.repair import rename_uses
from ortcache.model.traversal import graphs, tensors


def has_external(model: pb.ModelProto) -> bool:
    """Whether a node, and so any branch or loop body, has a tensor with external data."""
    return any(tensor.data_location for node in model.graph.node for tensor in tensors(node))


def hoist(model: pb.ModelProto) -> None:
    numbers = itertools.count()
    for branch in list(graphs(model.graph))[1:]:
        weights = {tensor.name for tensor in branch.initializer if tensor.data_location}
        weights |= {sparse.values.name for sparse in branch.sparse_initializer}
        weights -= {value.name for value in branch.input}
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
