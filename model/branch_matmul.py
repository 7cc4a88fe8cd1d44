"""Sinks a MatMul that ends both branches of an If to after the If.

On every load, ORT packs and hashes a weight once for each node that reads it, and that is most of
the time of a hit. A merged decoder, which has one branch with and one without a key-value cache,
ends both with its largest weight. After the rewrite that weight is packed once. The same kernel
still gets the same operands, so the results are bit for bit the same.
"""

from typing import Any

from ortcache.model.proto import pb
from ortcache.model.traversal import graphs, subgraphs


def sink_matmuls(graph: pb.GraphProto) -> None:
    """Rewrite each such If in the main graph.

    Weights are compared by their location, so ``datafile.arrange`` must have merged equal ones.
    """
    for at in reversed(range(len(graph.node))):
        node = graph.node[at]
        if (node.domain, node.op_type) != ("", "If"):
            continue
        branches = list(subgraphs(node))
        for position, result in enumerate(node.output):
            matmuls = [found for branch in branches if (found := _final_matmul(branch, position))]
            if (
                not result
                or len(matmuls) != 2
                or _storage(matmuls[0][1]) != _storage(matmuls[1][1])
            ):
                continue
            operand = node.output[position] = f"{result}/ortcache-operand"
            weight = graph.initializer.add()
            # If one of the two copies refers to a prepacked form, take that one.
            weight.CopyFrom(max((w for _, w in matmuls), key=lambda w: len(w.external_data)))
            weight.name = f"{result}/ortcache-weight"
            product = pb.NodeProto(op_type="MatMul", input=[operand, weight.name], output=[result])
            graph.node.insert(at + 1, product)
            for branch, (matmul, branch_weight) in zip(branches, matmuls, strict=True):
                branch.output[position].name = matmul.input[0]
                branch.output[position].type.tensor_type.ClearField("shape")
                branch.node.remove(matmul)
                branch.initializer.remove(branch_weight)


def _final_matmul(
    branch: pb.GraphProto, position: int
) -> tuple[pb.NodeProto, pb.TensorProto] | None:
    """Return the MatMul that produces this output of the branch, and its weight.

    Return None unless the weight is external and nothing else reads the MatMul's inputs or output.
    """
    producers = {name: node for node in branch.node for name in node.output}
    matmul = producers.get(branch.output[position].name)
    if (
        matmul is None
        or (matmul.domain, matmul.op_type) != ("", "MatMul")
        or matmul.input[0] not in producers
    ):
        return None
    uses = [name for inner in graphs(branch) for node in inner.node for name in node.input]
    uses += [value.name for inner in graphs(branch) for value in inner.output]
    weight = next(
        (w for w in branch.initializer if w.name == matmul.input[1] and w.data_location), None
    )
    is_used_once = all(uses.count(name) == 1 for name in (*matmul.input, *matmul.output))
    return (matmul, weight) if weight and is_used_once else None


def _storage(weight: pb.TensorProto) -> Any:
    entries = {e.key: e.value for e in weight.external_data if not e.key.startswith("prepacked")}
    return weight.data_type, list(weight.dims), entries
