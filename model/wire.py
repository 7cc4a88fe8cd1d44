"""Parsing a model without reading its weights.

The scanner follows the protobuf wire format into those messages that are large and can hold a
tensor. It replaces each large payload by a short marker and notes where the payload lies. The
rest, the skeleton, goes to protobuf unchanged, so protobuf alone decides what is valid and what
repeated or reordered fields mean.
"""

from dataclasses import dataclass

from google.protobuf.message import DecodeError

from ortcache.model.errors import ModelError, malformed, recognize
from ortcache.model.files import File
from ortcache.model.proto import pb

# Below a page, noting a payload's place costs more than copying it.
LIFT_BYTES = 4096
# The largest real graphs have some 100,000 nodes and 30 MB without their weights.
MAX_NODES = 1_000_000
MAX_SKELETON_BYTES = 512 << 20
# protobuf's own limit, in ORT too. A subgraph takes three levels, so 31 can nest.
MAX_DEPTH = 100
TOO_DEEP = f"its messages nest deeper than the limit of {MAX_DEPTH} (about 30 subgraphs)"
TOO_MANY_NODES = f"it has more than the limit of {MAX_NODES:,} nodes"

MARKER = b"\x93ortcache\x00lifted"
RAW_DATA, FLOAT_DATA, DOUBLE_DATA = 9, 4, 10
_PAYLOADS = {RAW_DATA: 1, FLOAT_DATA: 4, DOUBLE_DATA: 8}
_WINDOW_BYTES = 2048
_MAX_WINDOW_BYTES = 1 << 20
_MAX_HEADER_BYTES = 20

# For each message, the fields that lead to a tensor.
LEADS_TO_TENSOR: dict[str, dict[int, str]] = {
    "ModelProto": {7: "GraphProto", 20: "TrainingInfoProto", 25: "FunctionProto"},
    "TrainingInfoProto": {1: "GraphProto", 2: "GraphProto"},
    "FunctionProto": {7: "NodeProto", 11: "AttributeProto"},
    "GraphProto": {1: "NodeProto", 5: "TensorProto", 15: "SparseTensorProto"},
    "NodeProto": {5: "AttributeProto"},
    "AttributeProto": {
        **dict.fromkeys((5, 10), "TensorProto"),
        **dict.fromkeys((6, 11), "GraphProto"),
        **dict.fromkeys((22, 23), "SparseTensorProto"),
    },
    "SparseTensorProto": {1: "TensorProto", 2: "TensorProto"},
    "TensorProto": {},
}


@dataclass(frozen=True, slots=True)
class Lifted:
    """A payload that stayed in the file. Its tensor's ``raw_data`` is the marker and an index."""

    offset: int
    length: int
    field: int


@dataclass(frozen=True)
class Skeleton:
    model: pb.ModelProto
    lifted: list[Lifted]
    size: int


def scan(file: File) -> Skeleton:
    if error := recognize(file.read(0, min(file.size, 64))):
        raise error
    scanner = _Scanner(file)
    data = scanner.message("ModelProto", "", 0, file.size, 0)
    model = pb.ModelProto()
    try:
        model.ParseFromString(data)
    except DecodeError as error:
        too_deep = "depth" in str(error).lower() or "nesting" in str(error).lower()
        raise ModelError(TOO_DEEP) if too_deep else malformed("protobuf cannot parse it") from error
    return Skeleton(model, scanner.lifted, len(data))


def varint(data: bytes, at: int) -> tuple[int, int]:
    """The number that starts here, and where it ends."""
    value = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise malformed("a number is too long")


def _header(field: int, length: int) -> bytes:
    out = bytearray()
    for value in (field << 3 | 2, length):
        while value > 0x7F:
            out.append(value & 0x7F | 0x80)
            value >>= 7
        out.append(value)
    return bytes(out)


class _Scanner:
    def __init__(self, file: File) -> None:
        self.file = file
        self.lifted: list[Lifted] = []
        self.window = b""
        self.base = 0
        self.kept = 0
        self.nodes = 0

    def message(self, kind: str, parent: str, start: int, end: int, depth: int) -> bytes:
        if depth > MAX_DEPTH:
            raise ModelError(TOO_DEEP)
        inner = LEADS_TO_TENSOR[kind]
        fields = self.fields(inner, kind == "TensorProto", start, end)
        if kind == "TensorProto":
            # protobuf joins typed payloads, also across repeats of an attribute's one tensor.
            alone = len(fields) == 1 and (fields[0][0] == RAW_DATA or parent == "GraphProto")
            fields = fields if alone else []
        parts = []
        for field, head, body, stop in fields:
            if stop - body < LIFT_BYTES or (stop - body) % (1 if inner else _PAYLOADS[field]):
                continue
            parts.append(self.keep(start, head))
            if inner:
                content = self.message(inner[field], kind, body, stop, depth + 1)
            else:
                content = MARKER + len(self.lifted).to_bytes(8, "little")
                self.lifted.append(Lifted(body, stop - body, field))
                field = RAW_DATA
            parts += (_header(field, len(content)), content)
            start = stop
        parts.append(self.keep(start, end))
        return b"".join(parts)

    def fields(
        self, inner: dict[int, str], is_tensor: bool, at: int, end: int
    ) -> list[tuple[int, int, int, int]]:
        """Number, start, payload start and end of the large fields, or of a tensor's payloads."""
        found: list[tuple[int, int, int, int]] = []
        node_tag = next((n << 3 | 2 for n, kind in inner.items() if kind == "NodeProto"), -1)
        window, base = self.window, self.base
        groups = 0
        while at < end:
            i = at - base
            if i < 0 or (
                i + _MAX_HEADER_BYTES > len(window) and base + len(window) < self.file.size
            ):
                window, base, i = self.slide(at), at, 0
            try:
                tag = window[i]
                tag, i = (tag, i + 1) if tag < 0x80 else varint(window, i)
                wire = tag & 7
                if wire in (0, 2):
                    value = window[i]
                    value, i = (value, i + 1) if value < 0x80 else varint(window, i)
            except IndexError:
                raise self.overrun(self.file.size + 1) from None
            head, body = at, base + i
            if wire == 2:
                at = body + value
            elif wire > 5 or tag < 8:
                raise malformed(f"there is no valid field at byte {head:,}")
            else:
                at = body + (0, 8, 0, 0, 0, 4)[wire]
                groups += (wire == 3) - (wire == 4)
            if at > end:
                raise self.overrun(at)
            if groups:
                continue  # fields inside a group belong to an unknown message
            if tag == node_tag:
                self.nodes += 1
                if self.nodes > MAX_NODES:
                    raise ModelError(TOO_MANY_NODES)
            if is_tensor:
                if tag >> 3 in _PAYLOADS and len(found) < 2:
                    found.append((tag >> 3, head, body if wire == 2 else at, at))
            elif at - body >= LIFT_BYTES and tag >> 3 in inner:
                found.append((tag >> 3, head, body, at))
        return found

    def slide(self, at: int) -> bytes:
        # Runs of small fields get ever larger reads; a jump over a payload starts small again.
        onward = 0 <= at - self.base < len(self.window) + _WINDOW_BYTES // 4
        size = min(2 * len(self.window), _MAX_WINDOW_BYTES) if onward else 0
        size = min(max(size, _WINDOW_BYTES), self.file.size - at)
        self.window, self.base = self.file.read(at, size), at
        return self.window

    def keep(self, start: int, end: int) -> bytes:
        self.kept += end - start
        if self.kept > MAX_SKELETON_BYTES:
            raise ModelError(f"its graph alone exceeds the limit of {MAX_SKELETON_BYTES >> 20} MiB")
        if start == end or (self.base <= start and end <= self.base + len(self.window)):
            return self.window[start - self.base : end - self.base]
        return self.file.read(start, end - start)

    def overrun(self, needed: int) -> ModelError:
        if needed <= self.file.size:
            return malformed("a field is longer than the message around it")
        if self.file.read(0, 1) != b"\x08":  # writers start with the IR version
            return malformed("it does not start as one")
        return ModelError(f"it is cut off: {self.file.size:,} bytes of at least {needed:,}")
