"""Moving a MatMul that ends both branches of an If to after it.

On every load ORT packs and hashes a weight once for each node that reads it, which is most of a
hit. A decoder that is merged from two has its largest weight at the end of each branch. The same
kernel then gets the same operands, so the bits stay.
"""

from typing import Any

from ortcache.model.proto import pb
from ortcache.model.rewrite import graphs, subgraphs


def merge_tails(graph: pb.GraphProto) -> None:
    """For a graph whose equal weights share their range of the data file."""
    for at in reversed(range(len(graph.node))):
        node = graph.node[at]
        arms = list(subgraphs(node)) if (node.domain, node.op_type) == ("", "If") else []
        for number, result in enumerate(node.output if arms else ()):
            tails = [tail for arm in arms if (tail := _tail(arm, number))]
            if not result or len(tails) != 2 or _place(tails[0][1]) != _place(tails[1][1]):
                continue
            operand = node.output[number] = f"{result}/ortcache-operand"
            weight = graph.initializer.add()
            # The copy that names the packed form, if one does.
            weight.CopyFrom(max((w for _, w in tails), key=lambda w: len(w.external_data)))
            weight.name = f"{result}/ortcache-weight"
            product = pb.NodeProto(op_type="MatMul", input=[operand, weight.name], output=[result])
            graph.node.insert(at + 1, product)
            for arm, (last, own) in zip(arms, tails, strict=True):
                arm.output[number].name = last.input[0]
                arm.output[number].type.tensor_type.ClearField("shape")
                arm.node.remove(last)
                arm.initializer.remove(own)


def _tail(arm: pb.GraphProto, number: int) -> tuple[pb.NodeProto, pb.TensorProto] | None:
    """The MatMul that gives this result, with a mapped weight that nothing else reads."""
    makers = {name: node for node in arm.node for name in node.output}
    last = makers.get(arm.output[number].name)
    if last is None or (last.domain, last.op_type) != ("", "MatMul") or last.input[0] not in makers:
        return None
    uses = [name for inner in graphs(arm) for node in inner.node for name in node.input]
    uses += [value.name for inner in graphs(arm) for value in inner.output]
    weight = next((w for w in arm.initializer if w.name == last.input[1] and w.data_location), None)
    is_alone = all(uses.count(name) == 1 for name in (*last.input, *last.output))
    return (last, weight) if weight and is_alone else None


def _place(weight: pb.TensorProto) -> Any:
    entries = {e.key: e.value for e in weight.external_data if not e.key.startswith("prepacked")}
    return weight.data_type, list(weight.dims), entries
