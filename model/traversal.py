"""Iterates over the subgraphs and tensors of a model's protobuf, for code that rewrites it."""

from collections.abc import Iterator

from google.protobuf.message import Message

from ortcache.model import wire
from ortcache.model.proto import pb


def subgraphs(node: pb.NodeProto) -> Iterator[pb.GraphProto]:
    return (a.g for a in node.attribute if a.type == pb.AttributeProto.GRAPH)


def graphs(graph: pb.GraphProto) -> Iterator[pb.GraphProto]:
    """Yield the graph and every graph that is nested in it."""
    yield graph
    for node in graph.node:
        for subgraph in subgraphs(node):
            yield from graphs(subgraph)


def tensors(message: Message) -> Iterator[pb.TensorProto]:
    """Yield every tensor. onnx's own helper skips sparse tensors and parts of functions."""
    if isinstance(message, pb.TensorProto):
        yield message
        return
    tensor_fields = wire.LEADS_TO_TENSOR[message.DESCRIPTOR.name]
    for field, value in message.ListFields():
        if field.number in tensor_fields:
            for inner in [value] if isinstance(value, Message) else value:
                yield from tensors(inner)
