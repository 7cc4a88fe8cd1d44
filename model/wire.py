"""Parses a model without reading its weights.

The scanner follows the protobuf wire format into the messages that are large and can hold a tensor.
It replaces each large payload with a short marker, and records where the payload lies in the file.
Everything else, the skeleton, is passed to protobuf unchanged. So protobuf alone decides what is
valid, and what repeated or reordered fields mean.
"""

from dataclasses import dataclass

from google.protobuf.message import DecodeError

from ortcache.model.errors import ModelError, malformed, recognize
from ortcache.model.files import File
from ortcache.model.proto import pb

# A payload of at least this size is left in the file. Below a page, recording its position costs
# more than copying it.
MIN_PAYLOAD_BYTES = 4096
# The largest real graphs have some 100,000 nodes and 30 MB without their weights.
MAX_NODES = 1_000_000
MAX_SKELETON_BYTES = 512 << 20
# This is protobuf's own limit, which ORT has too. A subgraph takes three levels, so 31 can nest.
MAX_DEPTH = 100
TOO_DEEP = f"its messages nest deeper than the limit of {MAX_DEPTH} (about 30 subgraphs)"
TOO_MANY_NODES = f"it has more than the limit of {MAX_NODES:,} nodes"

MARKER = b"\x93ortcache\x00lifted"
# The numbers of the TensorProto fields whose bytes can be hashed directly from the file.
RAW_DATA, FLOAT_DATA, DOUBLE_DATA = 9, 4, 10
_ELEMENT_BYTES = {RAW_DATA: 1, FLOAT_DATA: 4, DOUBLE_DATA: 8}
_WINDOW_BYTES = 2048
_MAX_WINDOW_BYTES = 1 << 20
_MAX_HEADER_BYTES = 20

# For each type of message, the fields that can lead to a tensor, with their own types.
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
class Payload:
    """A tensor's data that was left in the file.

    In the skeleton, that tensor's ``raw_data`` holds ``MARKER`` and the index of this payload.
    """

    offset: int
    length: int
    field: int


@dataclass(frozen=True)
class Skeleton:
    model: pb.ModelProto
    payloads: list[Payload]
    size: int


def scan(file: File) -> Skeleton:
    """Parse a model, and leave its large payloads in the file. Raises ModelError."""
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
    return Skeleton(model, scanner.payloads, len(data))


def varint(data: bytes, at: int) -> tuple[int, int]:
    """Return the varint that starts at this offset, and the offset after it."""
    value = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise malformed("a number is too long")


def _header(field: int, length: int) -> bytes:
    """Encode the tag and length of a length-delimited field."""
    out = bytearray()
    for value in (field << 3 | 2, length):
        while value > 0x7F:
            out.append(value & 0x7F | 0x80)
            value >>= 7
        out.append(value)
    return bytes(out)


class _Scanner:
    """Reads the file through a window of bytes, which starts at the offset ``base``."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.payloads: list[Payload] = []
        self.window = b""
        self.base = 0
        self.skeleton_bytes = 0
        self.nodes = 0

    def message(self, kind: str, parent: str, start: int, end: int, depth: int) -> bytes:
        """Return the message between these offsets, with markers for its large payloads."""
        if depth > MAX_DEPTH:
            raise ModelError(TOO_DEEP)
        inner = LEADS_TO_TENSOR[kind]
        fields = self.fields(inner, kind == "TensorProto", start, end)
        if kind == "TensorProto":
            # protobuf concatenates typed fields, even across repeats of an attribute's tensor. So
            # a typed payload is certain to be the whole value only in a graph's initializer.
            is_replaceable = len(fields) == 1 and (
                fields[0][0] == RAW_DATA or parent == "GraphProto"
            )
            if not is_replaceable:
                fields = []
        parts = []
        for field, head, body, stop in fields:
            if stop - body < MIN_PAYLOAD_BYTES:
                continue
            if not inner and (stop - body) % _ELEMENT_BYTES[field]:
                continue  # It is malformed, which protobuf will report.
            parts.append(self.copy(start, head))
            if inner:
                content = self.message(inner[field], kind, body, stop, depth + 1)
            else:
                content = MARKER + len(self.payloads).to_bytes(8, "little")
                self.payloads.append(Payload(body, stop - body, field))
                field = RAW_DATA
            parts += (_header(field, len(content)), content)
            start = stop
        parts.append(self.copy(start, end))
        return b"".join(parts)

    def fields(
        self, inner: dict[int, str], is_tensor: bool, at: int, end: int
    ) -> list[tuple[int, int, int, int]]:
        """List a message's large fields that can lead to a tensor, or a tensor's data fields.

        Each is given as its number and the offsets of its tag, its content and its end. This loop
        runs for every field of the graph, so it decodes one-byte varints inline and uses the wire
        types as literals: 0 is a varint, 1 and 5 are 64 and 32 bits, 2 is length-delimited, and 3
        and 4 start and end a group.
        """
        found: list[tuple[int, int, int, int]] = []
        node_tag = next((n << 3 | 2 for n, kind in inner.items() if kind == "NodeProto"), -1)
        window, base = self.window, self.base
        groups = 0
        while at < end:
            i = at - base
            if i < 0 or (
                i + _MAX_HEADER_BYTES > len(window) and base + len(window) < self.file.size
            ):
                window, base, i = self.move_window(at), at, 0
            try:
                tag = window[i]
                tag, i = (tag, i + 1) if tag < 0x80 else varint(window, i)
                wire_type = tag & 7
                if wire_type in (0, 2):
                    value = window[i]
                    value, i = (value, i + 1) if value < 0x80 else varint(window, i)
            except IndexError:
                raise self.overrun(self.file.size + 1) from None
            head, body = at, base + i
            if wire_type == 2:
                at = body + value
            elif wire_type > 5 or tag < 8:
                raise malformed(f"there is no valid field at byte {head:,}")
            else:
                at = body + (0, 8, 0, 0, 0, 4)[wire_type]
                groups += (wire_type == 3) - (wire_type == 4)
            if at > end:
                raise self.overrun(at)
            if groups:
                continue  # The fields inside a group belong to an unknown message.
            if tag == node_tag:
                self.nodes += 1
                if self.nodes > MAX_NODES:
                    raise ModelError(TOO_MANY_NODES)
            if is_tensor:
                if tag >> 3 in _ELEMENT_BYTES and len(found) < 2:
                    found.append((tag >> 3, head, body if wire_type == 2 else at, at))
            elif at - body >= MIN_PAYLOAD_BYTES and tag >> 3 in inner:
                found.append((tag >> 3, head, body, at))
        return found

    def move_window(self, at: int) -> bytes:
        # Reads grow while the scan passes small fields, and start small again after a jump.
        is_sequential = 0 <= at - self.base < len(self.window) + _WINDOW_BYTES // 4
        size = min(2 * len(self.window), _MAX_WINDOW_BYTES) if is_sequential else 0
        size = min(max(size, _WINDOW_BYTES), self.file.size - at)
        self.window, self.base = self.file.read(at, size), at
        return self.window

    def copy(self, start: int, end: int) -> bytes:
        """Return bytes that go into the skeleton unchanged, and count them against its limit."""
        self.skeleton_bytes += end - start
        if self.skeleton_bytes > MAX_SKELETON_BYTES:
            raise ModelError(f"its graph alone exceeds the limit of {MAX_SKELETON_BYTES >> 20} MiB")
        if start == end or (self.base <= start and end <= self.base + len(self.window)):
            return self.window[start - self.base : end - self.base]
        return self.file.read(start, end - start)

    def overrun(self, needed: int) -> ModelError:
        """Return the error for a field that ends at ``needed``, beyond its message."""
        if needed <= self.file.size:
            return malformed("a field is longer than the message around it")
        if self.file.read(0, 1) != b"\x08":  # Every writer starts with the IR version.
            return malformed("it does not start as one")
        return ModelError(f"it is cut off: {self.file.size:,} bytes of at least {needed:,}")
