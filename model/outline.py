"""A model in brief, with names: enough to say what changed once the old file is gone."""

from array import array
from typing import Any

from msgspec import Struct

from ortcache.model import metadata
from ortcache.model.hashes import Analysis
from ortcache.model.proto import pb
from ortcache.model.scope import Node
from ortcache.model.tensors import Constant, type_name
from ortcache.model.walk import Body, digest, text

_MAX_SHOWN_CHARACTERS = 60


class TensorLine(Struct, frozen=True, array_like=True, gc=False):
    name: str
    type: str
    digest: bytes


class NodeLine(Struct, frozen=True, array_like=True, gc=False):
    name: str
    op: str
    # The rest does not depend on names, so it finds a node again in a renamed graph.
    attributes: tuple[tuple[str, str], ...]
    sources: tuple[str, ...]


class Outline(Struct, frozen=True):
    structure: str
    weights: str
    # Whatever has a name and a short value: "opset ai.onnx", "input x", "metadata date".
    facts: dict[str, str]
    metadata: dict[str, str]
    # One entry for each use, in canonical order.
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
    labels = {f"metadata {key!r}": value for key, value in shown.pop("custom_metadata_map").items()}
    labels |= {name.replace("_", " "): str(value) for name, value in shown.items()}
    uses = [
        use for body in (analysis.main, *dict(analysis.functions).values()) for use in body.uses
    ]
    lines = {
        use: TensorLine(text(use.name), tensor_type(use), use.digest(analysis.digests))
        for use in set(uses)
    }
    described: dict[bytes, tuple[str, str]] = {}
    nodes = [
        _node_line(body, node, described) for _, body in analysis.bodies() for node in body.order
    ]
    hashes = analysis.fingerprint
    return Outline(hashes.structure, hashes.weights, facts, labels, [lines[u] for u in uses], nodes)


def opsets(model: pb.ModelProto) -> dict[str, int]:
    return {text(opset.domain) or "ai.onnx": opset.version for opset in model.opset_import}


def interface(analysis: Analysis) -> dict[str, dict[str, str]]:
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
    if which is None or which == "opaque_type":
        return "opaque" if which else "unknown"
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


def _node_line(body: Body, node: Node, described: dict[bytes, tuple[str, str]]) -> NodeLine:
    scope = body.scope
    sources = []
    for name in node.inputs:
        if producer := scope.producers.get(name):
            sources.append(text(producer.op))
        else:
            sources.append(
                "nothing" if not name else "a constant" if scope.constant(name) else "an input"
            )
    attributes = []
    for record in body.attributes[node].records:
        if isinstance(record, bytes):
            if record not in described:
                described[record] = _plain_attribute(pb.AttributeProto.FromString(record))
            attributes.append(described[record])
        elif not body.attributes[node].subgraphs:  # a subgraph's nodes speak for themselves
            attributes.append(
                (text(record[0][1]) if record and record[0][0] == 1 else "", _short(record))
            )
    name = text(node.proto.name or next(iter(node.outputs), ""))
    return NodeLine(name, text(node.op), tuple(attributes), tuple(sources))


def _plain_attribute(attribute: pb.AttributeProto) -> tuple[str, str]:
    values: list[Any] = []
    for field, value in attribute.ListFields():
        if field.name not in ("name", "type"):
            values += value if hasattr(value, "extend") else [value]
    words = [
        _float(v) if isinstance(v, float) else text(v) if isinstance(v, bytes) else str(v)
        for v in values
    ]
    shown = ",".join(words)
    return text(attribute.name), shown if len(shown) <= _MAX_SHOWN_CHARACTERS else _short(shown)


def _float(value: float) -> str:
    """With as few digits as tell it from any other 32-bit float."""
    forms = (f"{value:.{digits}g}" for digits in (6, 7, 8))
    return next((f for f in forms if array("f", [float(f)])[0] == value), f"{value:.9g}")


def _short(value: object) -> str:
    return "#" + digest("shown", value).hex()[:8]
