"""A small summary of a model, from which a later change can be described.

The daemon stores an outline for each model, because the old file is gone by the time that `explain`
is asked what changed. The field names and their order are part of that stored format.
"""

from array import array
from typing import Any

from msgspec import Struct

from ortcache.model import metadata
from ortcache.model.graph_hash import HashedGraph, digest, text
from ortcache.model.hashes import Analysis
from ortcache.model.proto import pb
from ortcache.model.scope import Node
from ortcache.model.tensors import Constant, type_name

_MAX_SHOWN_CHARACTERS = 60


class TensorLine(Struct, frozen=True, array_like=True, gc=False):
    name: str
    type: str
    digest: bytes


class NodeLine(Struct, frozen=True, array_like=True, gc=False):
    name: str
    op: str
    # These two fields contain no value names, so they identify a node in a renamed graph.
    attributes: tuple[tuple[str, str], ...]
    sources: tuple[str, ...]


class Outline(Struct, frozen=True):
    structure: str
    weights: str
    # The IR version, the opsets and the interface, under labels such as "opset ai.onnx".
    facts: dict[str, str]
    metadata: dict[str, str]
    # One entry for each use of a constant, in canonical order.
    tensors: list[TensorLine]
    nodes: list[NodeLine]


def outline(analysis: Analysis) -> Outline:
    model = analysis.model
    facts = {"IR version": str(model.ir_version)}
    facts |= {f"opset {domain}": str(version) for domain, version in opsets(model).items()}
    for role, values in interface(analysis).items():
        facts |= {f"{role} {name!r}": kind for name, kind in values.items()}
        facts[f"order of {role}s"] = ", ".join(values)
    shown = metadata.shown(analysis.metadata)
    metadata_values = {
        f"metadata {key!r}": value for key, value in shown.pop("custom_metadata_map").items()
    }
    metadata_values |= {name.replace("_", " "): str(value) for name, value in shown.items()}
    uses = [
        use for graph in (analysis.main, *dict(analysis.functions).values()) for use in graph.uses
    ]
    lines = {
        use: TensorLine(text(use.name), tensor_type(use), use.digest(analysis.digests))
        for use in set(uses)
    }
    attribute_cache: dict[bytes, tuple[str, str]] = {}
    nodes = [
        _node_line(graph, node, attribute_cache)
        for _, graph in analysis.graphs()
        for node in graph.order
    ]
    hashes = analysis.fingerprint
    return Outline(
        structure=hashes.structure,
        weights=hashes.weights,
        facts=facts,
        metadata=metadata_values,
        tensors=[lines[use] for use in uses],
        nodes=nodes,
    )


def opsets(model: pb.ModelProto) -> dict[str, int]:
    return {text(opset.domain) or "ai.onnx": opset.version for opset in model.opset_import}


def interface(analysis: Analysis) -> dict[str, dict[str, str]]:
    """Return the names and types of the inputs, overridable initializers and outputs."""
    scope = analysis.main.scope
    groups = {
        "input": [(name, kind) for name, kind, default in scope.inputs if not default],
        "overridable initializer": [
            (name, kind) for name, kind, default in scope.inputs if default
        ],
        "output": scope.outputs,
    }
    return {
        role: {text(name): _value_type(pb.TypeProto.FromString(kind)) for name, kind in values}
        for role, values in groups.items()
    }


def tensor_type(constant: Constant) -> str:
    kind, dims, *mark = constant.form
    return " ".join([*mark[:1], f"{type_name(kind)}[{','.join(map(str, dims))}]"])


def _value_type(declared: pb.TypeProto) -> str:
    which = declared.WhichOneof("value")
    if which is None:
        return "unknown"
    if which == "opaque_type":
        return "opaque"
    inner = getattr(declared, which)
    if which == "map_type":
        return f"map({type_name(inner.key_type)}, {_value_type(inner.value_type)})"
    if "tensor" not in which:
        return f"{which.removesuffix('_type')}({_value_type(inner.elem_type)})"
    dims = [
        str(dim.dim_value) if dim.HasField("dim_value") else text(dim.dim_param) or "?"
        for dim in inner.shape.dim
    ]
    return type_name(inner.elem_type) + (f"[{','.join(dims)}]" if inner.HasField("shape") else "")


def _node_line(
    graph: HashedGraph, node: Node, attribute_cache: dict[bytes, tuple[str, str]]
) -> NodeLine:
    scope = graph.scope
    sources = []
    for name in node.inputs:
        if producer := scope.producers.get(name):
            sources.append(text(producer.op))
        elif not name:
            sources.append("nothing")
        elif scope.constant(name):
            sources.append("a constant")
        else:
            sources.append("an input")
    attributes = []
    for record in graph.attributes[node].records:
        if isinstance(record, bytes):
            if record not in attribute_cache:
                attribute_cache[record] = _describe_attribute(pb.AttributeProto.FromString(record))
            attributes.append(attribute_cache[record])
        elif not graph.attributes[node].subgraphs:  # A subgraph's nodes get their own lines.
            has_name = record and record[0][0] == pb.AttributeProto.NAME_FIELD_NUMBER
            attributes.append((text(record[0][1]) if has_name else "", _short_hash(record)))
    name = text(node.proto.name or next(iter(node.outputs), ""))
    return NodeLine(name, text(node.op), tuple(attributes), tuple(sources))


def _describe_attribute(attribute: pb.AttributeProto) -> tuple[str, str]:
    values: list[Any] = []
    for field, value in attribute.ListFields():
        if field.name not in ("name", "type"):
            values += value if hasattr(value, "extend") else [value]
    shown = ",".join(map(_format_value, values))
    return text(attribute.name), shown if len(shown) <= _MAX_SHOWN_CHARACTERS else _short_hash(
        shown
    )


def _format_value(value: object) -> str:
    if isinstance(value, float):
        return _format_float(value)
    if isinstance(value, bytes):
        return text(value)
    return str(value)


def _format_float(value: float) -> str:
    """Use the fewest digits, from six up, that identify the value as a 32-bit float."""
    forms = (f"{value:.{digits}g}" for digits in (6, 7, 8))
    return next((f for f in forms if array("f", [float(f)])[0] == value), f"{value:.9g}")


def _short_hash(value: object) -> str:
    return "#" + digest("shown", value).hex()[:8]
