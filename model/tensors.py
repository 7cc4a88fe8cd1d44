"""Reduces each constant to a type, a shape and the bytes that ``raw_data`` would hold.

A tensor therefore has the same digest whether it is stored raw, in a typed field or externally.

A tensor that is not encoded as its type requires is irregular, and is not interpreted. Its message
is hashed as it stands, so it cannot equal any regular tensor.
"""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ortcache.model import wire
from ortcache.model.errors import ModelError, Unfinished
from ortcache.model.files import File, Files
from ortcache.model.proto import pb
from ortcache.model.ranges import Range, digest_bytes

FLOAT, UINT8, INT32, INT64, STRING, BOOL = 1, 2, 6, 7, 8, 9

# For each element type: the bits of one element, the typed field that may hold the values, and the
# ``struct`` format of that field's entries.
ENCODINGS: dict[int, tuple[int, str, str]] = {
    FLOAT: (32, "float_data", "f"),
    UINT8: (8, "int32_data", "B"),
    3: (8, "int32_data", "b"),
    5: (16, "int32_data", "h"),
    INT32: (32, "int32_data", "i"),
    INT64: (64, "int64_data", "q"),
    STRING: (0, "string_data", ""),
    BOOL: (8, "int32_data", "B"),
    11: (64, "double_data", "d"),
    12: (32, "uint64_data", "I"),
    13: (64, "uint64_data", "Q"),
    14: (64, "float_data", "f"),
    15: (128, "double_data", "d"),
    **dict.fromkeys((4, 10, 16), (16, "int32_data", "H")),
    **dict.fromkeys((17, 18, 19, 20, 24), (8, "int32_data", "B")),
    **dict.fromkeys((21, 22, 23), (4, "int32_data", "B")),
    **dict.fromkeys((25, 26), (2, "int32_data", "B")),
    **dict.fromkeys((27, 28), (6, "int32_data", "B")),
}
_TYPED_FIELDS = {wire.FLOAT_DATA: "float_data", wire.DOUBLE_DATA: "double_data"}
_DESCRIPTIVE_FIELDS = frozenset(("name", "doc_string", "metadata_props", "dims", "data_type"))
_EXTERNAL_KEYS = frozenset(("location", "offset", "length", "checksum"))
_CONSTANT_ATTRIBUTES = {
    "value_float": (FLOAT, "f", pb.AttributeProto.FLOAT),
    "value_floats": (FLOAT, "floats", pb.AttributeProto.FLOATS),
    "value_int": (INT64, "i", pb.AttributeProto.INT),
    "value_ints": (INT64, "ints", pb.AttributeProto.INTS),
    "value_string": (STRING, "s", pb.AttributeProto.STRING),
    "value_strings": (STRING, "strings", pb.AttributeProto.STRINGS),
}


@dataclass(slots=True, eq=False)
class Constant:
    """A constant value of the graph, however the model stores it."""

    name: str
    # What the structure hash covers: the element type, the shape, and a tag if the tensor is sparse
    # or irregular.
    form: tuple[Any, ...]
    size: int
    # The content, as digests and as ranges that have yet to be read. A regular dense tensor has
    # exactly one part.
    parts: list[bytes | Range]
    irregular: bool = False

    def digest(self, read: dict[Range, bytes]) -> bytes:
        digests = [part if isinstance(part, bytes) else read[part] for part in self.parts]
        return digests[0] if len(digests) == 1 else digest_bytes(b"".join(digests))


class TensorReader:
    """Turns one model's tensor messages into constants, without reading large payloads."""

    def __init__(self, files: Files, model: File, payloads: list[wire.Payload]) -> None:
        self.files = files
        self.model = model
        self.payloads = payloads

    def dense(self, tensor: pb.TensorProto, name: str) -> Constant:
        fields = {field.name: value for field, value in tensor.ListFields()}
        kind, dims = fields.get("data_type", 0), tuple(fields.get("dims", ()))
        bits, typed, _ = ENCODINGS.get(kind, (-1, "", ""))
        count = math.prod(dims)
        # The size is -1 if the type is unknown or a dimension is negative.
        size = (count * bits + 7) // 8 if bits >= 0 and min(dims, default=0) >= 0 else -1
        data_fields = fields.keys() - _DESCRIPTIVE_FIELDS
        data_fields.discard("data_location")
        raw = fields.get("raw_data", b"")
        # This stays None unless the tensor is regular.
        part: bytes | Range | None = None
        ranges = []
        if payload := self._payload(raw):
            ranges.append((self.model, payload.offset, payload.length))
        if fields.get("data_location"):
            ranges.append(external := self._external(tensor, name, size))
            keys = [entry.key for entry in tensor.external_data]
            if not _EXTERNAL_KEYS.issuperset(keys) or len(set(keys)) != len(keys):
                # Other keys can point anywhere in the file, as those of prepacked weights do, so
                # the whole file is hashed.
                ranges.append((external[0], 0, external[0].size))
            elif data_fields == {"external_data"} and external[2] == size and bits:
                part = external
        elif data_fields == {"raw_data"} and bits:
            if not payload:
                part = digest_bytes(raw) if len(raw) == size else None
            elif payload.length == size and _TYPED_FIELDS.get(payload.field, typed) == typed:
                part = ranges[0]
        elif data_fields <= {typed} and size >= 0:
            data = _as_raw(tensor, kind, fields.get(typed, ()), count)
            if data is not None and (len(data) == size or kind == STRING):
                part, size = digest_bytes(data), len(data)
        if part is not None:
            return Constant(name, (kind, dims), size, [part])
        literal = pb.TensorProto()
        literal.CopyFrom(tensor)
        literal.ClearField("name")
        parts: list[bytes | Range] = [digest_bytes(literal.SerializeToString()), *ranges]
        form = (kind, dims, "irregular", payload.field if payload else None)
        return Constant(name, form, size=max(size, 0), parts=parts, irregular=True)

    def sparse(self, tensor: pb.SparseTensorProto, name: str) -> Constant:
        values, indices = self.dense(tensor.values, name), self.dense(tensor.indices, name)
        form = (values.form[0], tuple(tensor.dims), "sparse", values.form, indices.form)
        size, parts = values.size + indices.size, values.parts + indices.parts
        return Constant(name, form, size, parts, irregular=values.irregular or indices.irregular)

    def of_constant_node(self, attribute: pb.AttributeProto, name: str) -> Constant | None:
        """Return the value of a Constant node's attribute, or None to keep the node."""
        key, declared = attribute.name, attribute.type
        if attribute.ref_attr_name:
            return None
        if key == "value" and declared == pb.AttributeProto.TENSOR:
            return self.dense(attribute.t, name)
        if key == "sparse_value" and declared == pb.AttributeProto.SPARSE_TENSOR:
            return self.sparse(attribute.sparse_tensor, name)
        kind, field, expected = _CONSTANT_ATTRIBUTES.get(key, (0, "", -1))
        if declared != expected:
            return None
        value = getattr(attribute, field)
        if field in ("f", "i", "s"):
            values, dims = [value], []
        else:
            values, dims = value, [len(value)]
        if kind == FLOAT and any(map(math.isnan, values)):
            return None  # Converting to a Python float can change a NaN's bits.
        typed: dict[str, Any] = {ENCODINGS[kind][1]: values}
        return self.dense(pb.TensorProto(data_type=kind, dims=dims, **typed), name)

    def whole_file(self, location: bytes) -> Constant:
        """Return a file that a node refers to as a constant, so that it is hashed."""
        file = self.files.data(location)
        return Constant(file.path, (UINT8, (), "file"), file.size, [(file, 0, file.size)])

    def _payload(self, raw: bytes) -> wire.Payload | None:
        """Return the payload that ``wire.scan`` replaced with this marker, if it is one."""
        if raw.startswith(wire.MARKER):
            index = int.from_bytes(raw[len(wire.MARKER) :], "little")
            if index < len(self.payloads):
                return self.payloads[index]
        return None

    def _external(self, tensor: pb.TensorProto, name: str, size: int) -> Range:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        numbers = [entries.get(key, "0") or "0" for key in ("offset", "length")]
        if not all(n.isascii() and n.isdigit() and len(n) < 20 for n in numbers):
            raise ModelError(f"tensor {name!r} has an offset or length that is no number")
        offset, length = int(numbers[0]), int(numbers[1]) or size
        if length < 0:
            raise ModelError(f"tensor {name!r} has external data of unknown length")
        file = self.files.data(entries.get("location", ""))
        if offset + length > file.size:
            raise Unfinished(
                f"{file.what} is too short: it has {file.size:,} bytes, "
                f"and tensor {name!r} ends at {offset + length:,}"
            )
        return file, offset, length


def _as_raw(tensor: pb.TensorProto, kind: int, values: Sequence[Any], count: int) -> bytes | None:
    """Return a typed field's values as ``raw_data`` would hold them, or None if they do not fit."""
    bits, typed, code = ENCODINGS[kind]
    if kind == STRING:
        joined = b"".join(len(value).to_bytes(8, "little") + value for value in values)
        return joined if len(values) == count else None
    if code in "fd" and values:
        return _float_bits(tensor, typed, len(values) * struct.calcsize(code))
    try:
        data = b"".join(
            struct.pack(f"<{len(batch)}{code}", *batch)
            for batch in (values[at : at + 65536] for at in range(0, len(values), 65536))
        )
    except struct.error:
        return None
    if kind == BOOL and max(data, default=0) > 1:
        return None
    if bits == 6:
        return _pack_six_bits(data) if len(data) == count and max(data, default=0) < 64 else None
    return data


def _float_bits(tensor: pb.TensorProto, field: str, size: int) -> bytes:
    """Take the bytes from the serialized field, because Python's floats change some NaNs."""
    alone = pb.TensorProto()
    alone.CopyFrom(tensor)
    for descriptor, _ in tensor.ListFields():
        if descriptor.name != field:
            alone.ClearField(descriptor.name)
    return alone.SerializeToString()[-size:]


def _pack_six_bits(data: bytes) -> bytes:
    groups = (data[at : at + 4] for at in range(0, len(data), 4))
    words = (sum(value << 6 * i for i, value in enumerate(group)) for group in groups)
    return b"".join(word.to_bytes(3, "little") for word in words)[: (len(data) * 6 + 7) // 8]


def type_name(kind: int) -> str:
    known = pb.TensorProto.DataType.DESCRIPTOR.values_by_number.get(kind)
    return known.name.lower() if known else f"type{kind}"
