"""Every field of onnx.proto is classed, and the fingerprint treats it as its class says."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.helper import make_node as node

from ortcache.model import ModelError, fingerprint, wire
from tests.support.graphs import model, rand, save, tensor, value

# Message: the fields that count, those that are metadata, and those that do not count.
CLASSES = {
    "ModelProto": (
        "ir_version opset_import graph training_info functions configuration",
        "producer_name domain model_version doc_string metadata_props",
        "producer_version",
    ),
    "GraphProto": (
        "node initializer sparse_initializer input output value_info quantization_annotation",
        "name doc_string",
        "metadata_props",
    ),
    "NodeProto": (
        "input output op_type domain overload attribute device_configurations",
        "",
        "name doc_string metadata_props",
    ),
    "AttributeProto": (
        "name ref_attr_name type f i s t g sparse_tensor tp "
        "floats ints strings tensors graphs sparse_tensors type_protos",
        "",
        "doc_string",
    ),
    "TensorProto": (
        "dims data_type segment float_data int32_data string_data int64_data name raw_data "
        "external_data data_location double_data uint64_data",
        "",
        "doc_string metadata_props",
    ),
    "FunctionProto": (
        "name input output attribute attribute_proto node opset_import domain overload value_info",
        "",
        "doc_string metadata_props",
    ),
    "ValueInfoProto": ("name type", "", "doc_string metadata_props"),
    "SparseTensorProto": ("values indices dims", "", ""),
    "OperatorSetIdProto": ("domain version", "", ""),
}
# These are hashed as they are serialized, with all that they hold or will hold.
WHOLE = {
    *("TypeProto", "TrainingInfoProto", "TensorAnnotation", "DeviceConfigurationProto"),
    *("NodeDeviceConfigurationProto", "Segment", "StringStringEntryProto"),
}
FIELDS = [
    (message, field, kind)
    for message, classes in CLASSES.items()
    for kind, fields in zip(("content", "metadata", "nothing"), classes, strict=True)
    for field in fields.split()
]


def reachable(descriptor, found):
    if found.setdefault(descriptor.name, descriptor) is descriptor and descriptor.name not in WHOLE:
        for field in descriptor.fields:
            if field.message_type and field.message_type.name not in found:
                reachable(field.message_type, found)
    return found


def test_onnx_has_no_field_that_is_not_classed():
    messages = reachable(onnx.ModelProto.DESCRIPTOR, {})
    fields = {
        (n, f.name) for n, message in messages.items() if n not in WHOLE for f in message.fields
    }
    assert fields == {(message, field) for message, field, _ in FIELDS}


def test_the_scanner_knows_every_way_to_a_tensor():
    for name, message in reachable(onnx.ModelProto.DESCRIPTOR, {}).items():
        leads = {
            field.number: field.message_type.name
            for field in message.fields
            if field.message_type and "TensorProto" in holdings(field.message_type)
        }
        assert wire.LEADS_TO_TENSOR.get(name, {}) == leads


def holdings(descriptor, found=None):
    found = found or set()
    found.add(descriptor.name)
    for field in descriptor.fields:
        if field.message_type and field.message_type.name not in found:
            holdings(field.message_type, found)
    return found


def sample():
    sparse = helper.make_sparse_tensor(tensor("s", rand(1, 2)), tensor("", np.int64([0, 3])), [32])
    nodes = [
        node("MatMul", ["x", "w"], ["h"]),
        node("LeakyRelu", ["h"], ["r"], alpha=0.1),
        node("F", ["r", "s"], ["y"], domain="local"),
    ]
    made = model(
        nodes, [tensor("w", rand(0))], sparse_initializer=[sparse], value_info=[value("h")]
    )
    body = [node("Add", ["a", "b"], ["c"])]
    function = helper.make_function("local", "F", ["a", "b"], ["c"], body, made.opset_import)
    function.value_info.append(value("c"))
    made.functions.append(function)
    return made, {
        "ModelProto": made,
        "GraphProto": made.graph,
        "NodeProto": made.graph.node[1],
        "AttributeProto": made.graph.node[1].attribute[0],
        "TensorProto": made.graph.initializer[0],
        "FunctionProto": made.functions[0],
        "ValueInfoProto": made.graph.input[0],
        "SparseTensorProto": made.graph.sparse_initializer[0],
        "OperatorSetIdProto": made.opset_import[0],
    }


def disturb(message, name):
    field, held = message.DESCRIPTOR.fields_by_name[name], getattr(message, name)
    repeated = hasattr(held, "extend")
    if field.message_type and repeated:
        held.pop() if held else held.add()
    elif field.message_type:
        message.ClearField(name) if message.HasField(name) else held.SetInParent()
    elif repeated:
        held.append({field.TYPE_STRING: "z", field.TYPE_BYTES: b"z"}.get(field.type, 1))
    else:
        setattr(message, name, held + {str: "z", bytes: b"z"}.get(type(held), 1))


@pytest.mark.parametrize(("message", "field", "kind"), FIELDS)
def test_field(message, field, kind, tmp_path):
    made, parts = sample()
    before = fingerprint(save(made, tmp_path / "a.onnx"))
    disturb(parts[message], field)
    try:
        after = fingerprint(save(made, tmp_path / "b.onnx"))
    except ModelError:
        assert field in ("graph", "opset_import", "data_location")
        return
    content = (before.structure, before.weights) != (after.structure, after.weights)
    metadata = before.metadata != after.metadata
    assert (content, metadata) == (kind == "content", kind == "metadata")


@pytest.mark.parametrize("message", CLASSES)
def test_an_unknown_field_counts(message, tmp_path):
    found = set()
    for extra in (b"", b"\xc0\x3e\x01", b"\xc0\x3e\x02"):
        made, parts = sample()
        parts[message].MergeFromString(extra)
        found.add(fingerprint(save(made, tmp_path / "m.onnx")).structure)
    assert len(found) == 3
