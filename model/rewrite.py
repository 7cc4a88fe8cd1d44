"""Rewriting what ORT has built. Only staged files are ever changed."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import Message

from ortcache.model import metadata, wire
from ortcache.model.errors import ModelError
from ortcache.model.files import File, Files
from ortcache.model.proto import pb
from ortcache.model.ranges import BLOCK_BYTES, digest_ranges
from ortcache.model.tensors import INT32, INT64

PAGE_BYTES = 4096
# Moving the rest of the data file is not worth a smaller saving than this share of it.
MIN_SAVING = 0.01
# Room for the sizes of a Split into 8,000 parts.
MAX_SHAPE_BYTES = 64 << 10


def read_metadata(file: File) -> pb.ModelProto:
    return metadata.take(wire.scan(file).model)


def tensors(message: Message) -> Iterator[pb.TensorProto]:
    """Every tensor; onnx's own walker skips sparse ones and parts of functions."""
    if isinstance(message, pb.TensorProto):
        yield message
        return
    leads = wire.LEADS_TO_TENSOR[message.DESCRIPTOR.name]
    for field, value in message.ListFields():
        if field.number in leads:
            for inner in [value] if isinstance(value, Message) else value:
                yield from tensors(inner)


def check_self_contained(model: pb.ModelProto, folder: Path) -> None:
    """ORT may leave a tensor where it was, and does not always report a write that failed."""
    for tensor in tensors(model):
        if tensor.data_location:
            entry = {item.key: item for item in tensor.external_data}
            data = folder / entry["location"].value
            if not data.is_file():
                raise ModelError(f"tensor {tensor.name!r} still points at the source's data")
            if max(map(sum, _places(entry))) > data.stat().st_size:
                raise ModelError(f"{data.name} was not written in full")


def inline_shapes(model: pb.ModelProto, folder: Path) -> None:
    """Bring back the tensors that shape inference may need, since it reads no external data."""
    for tensor in tensors(model):
        if tensor.data_location and tensor.data_type in (INT32, INT64) and len(tensor.dims) <= 1:
            entry = {item.key: item for item in tensor.external_data}
            (offset, length), *prepacked = _places(entry)
            if length <= MAX_SHAPE_BYTES and not prepacked:
                with (folder / entry["location"].value).open("rb") as data:
                    data.seek(offset)
                    tensor.raw_data = data.read(length)
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")


def compact(model: pb.ModelProto, data: Path) -> None:
    """Keep each distinct range of the data file once, and point the model's tensors at it.

    Constant folding copies a weight into each branch that reads it, and ORT prepacks each copy.
    """
    entries = [
        {entry.key: entry for entry in tensor.external_data}
        for tensor in tensors(model)
        if any(e.key == "location" and e.value == data.name for e in tensor.external_data)
    ]
    places = sorted({place for entry in entries for place in _places(entry)})
    lengths = Counter(length for _, length in places)
    if len(lengths) == len(places):
        return
    with Files(data) as files:
        file = files.model()
        digests = digest_ranges((file, *place) for place in places if lengths[place[1]] > 1)
        first: dict[Any, tuple[int, int]] = {}
        twin = {p: first.setdefault(digests.get((file, *p), p), p) for p in places}
        if sum(p[1] for p in places if twin[p] != p) < max(PAGE_BYTES, file.size * MIN_SAVING):
            return
        moved = _close_gaps(file, list(first.values()))
    for entry in entries:
        _repoint(entry, {place[0]: moved[twin[place]] for place in _places(entry)})


def _prepacked(value: str) -> tuple[str, list[list[str]]]:
    """ORT writes ``key|offset;length;checksum|offset;length;checksum...``."""
    key, *blobs = value.split("|")
    return key, [blob.split(";") for blob in blobs]


def _places(entry: dict[str, pb.StringStringEntryProto]) -> Iterator[tuple[int, int]]:
    yield int(entry["offset"].value), int(entry["length"].value)
    for name, item in entry.items():
        if name.startswith("prepacked"):
            yield from ((int(blob[0]), int(blob[1])) for blob in _prepacked(item.value)[1])


def _repoint(entry: dict[str, pb.StringStringEntryProto], offsets: dict[int, int]) -> None:
    entry["offset"].value = str(offsets[int(entry["offset"].value)])
    for name, item in entry.items():
        if name.startswith("prepacked"):
            key, blobs = _prepacked(item.value)
            moved = (";".join([str(offsets[int(blob[0])]), *blob[1:]]) for blob in blobs)
            item.value = "|".join([key, *moved])


def _close_gaps(file: File, places: list[tuple[int, int]]) -> dict[tuple[int, int], int]:
    """Slide each range down by whole pages, which keeps the alignment that ORT gave it."""
    moved, end = {}, 0
    with open(file.path, "r+b") as out:
        for offset, length in places:
            moved[offset, length] = start = offset - (offset - end) // PAGE_BYTES * PAGE_BYTES
            if start != offset:
                out.seek(start)
                for at in range(0, length, BLOCK_BYTES):
                    out.write(file.read(offset + at, min(BLOCK_BYTES, length - at)))
            end = start + length
        out.truncate(end)
    return moved
