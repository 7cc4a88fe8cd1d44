"""The data file of a graph that ORT has saved. Only staged files are ever changed.

Whatever the release left behind, afterwards:

- The graph needs no other file. 1.20 leaves a subgraph's tensors in the source's data.
- Large initializers are in the file, to be mapped. 1.20 keeps those of subgraphs inline.
- Shape operands are in the graph, since shape inference reads no external data.
- Each range starts on a 64-byte boundary. Kernels read packed weights with aligned loads, and 1.21
  to 1.30 put them anywhere: such a model loads well and is SIGSEGV at its first run.
- Equal ranges are there once. Constant folding copies a weight into each branch that reads it.
"""

import math
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ortcache.model.errors import ModelError
from ortcache.model.files import Files
from ortcache.model.proto import pb
from ortcache.model.ranges import BLOCK_BYTES, digest_ranges
from ortcache.model.rewrite import graphs, tensors
from ortcache.model.tensors import ENCODINGS, INT32, INT64

ALIGNMENT = 64
PAGE_BYTES = 4096
# A smaller tensor is not worth a mapping.
MIN_MAPPED_BYTES = 1024
# Moving the rest of the data file is not worth a smaller saving than this share of it.
MIN_SAVING = 0.01
# Room for the sizes of a Split into 500,000 parts.
MAX_SHAPE_BYTES = 4 << 20

# An offset and a length.
Place = tuple[int, int]
Entry = dict[str, pb.StringStringEntryProto]


def arrange(model: pb.ModelProto, saved: Path, target: Path, source: Files) -> bool:
    """Turn the file ``saved`` into ``target``. Return whether any byte of it had to change."""
    size = saved.stat().st_size if saved.exists() else 0
    for tensor in filter(_is_external, tensors(model)):
        entry = _entry(tensor)
        if entry["location"].value != saved.name:
            _bring_in(tensor, entry, source)
        elif max(map(sum, _places(entry))) > size:
            # ORT does not always report a write that failed.
            raise ModelError(f"{target.name} was not written in full")
        elif _is_shape(tensor) and len(places := list(_places(entry))) == 1:
            with saved.open("rb") as data:
                data.seek(places[0][0])
                _inline(tensor, data.read(places[0][1]))
    large = [
        tensor
        for graph in graphs(model.graph)
        for tensor in graph.initializer
        if tensor.HasField("raw_data") and _size(tensor) >= MIN_MAPPED_BYTES
        if not _is_shape(tensor)
    ]
    if large:
        with _writable(saved) as out:
            for tensor in large:
                _move_out(tensor, out)
    entries = [_entry(tensor) for tensor in tensors(model) if _is_external(tensor)]
    moved = _lay_out(saved, sorted({place for entry in entries for place in _places(entry)}))
    for entry in entries:
        _repoint(entry, target.name, moved)
    if saved.exists():
        saved.rename(target)
    return bool(large or moved)


def _is_external(tensor: pb.TensorProto) -> bool:
    return bool(tensor.data_location)


def _size(tensor: pb.TensorProto) -> int:
    return (math.prod(tensor.dims) * ENCODINGS.get(tensor.data_type, (0,))[0] + 7) // 8


def _is_shape(tensor: pb.TensorProto) -> bool:
    is_list = tensor.data_type in (INT32, INT64) and len(tensor.dims) <= 1
    return is_list and _size(tensor) <= MAX_SHAPE_BYTES


def _entry(tensor: pb.TensorProto) -> Entry:
    return {item.key: item for item in tensor.external_data}


def _inline(tensor: pb.TensorProto, data: bytes) -> None:
    tensor.raw_data = data
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _bring_in(tensor: pb.TensorProto, entry: Entry, source: Files) -> None:
    offset, length = (int(key in entry and entry[key].value) for key in ("offset", "length"))
    file = source.data(entry["location"].value)
    file.open()
    _inline(tensor, file.read(offset, length or _size(tensor)))
    file.close()


def _move_out(tensor: pb.TensorProto, out: BinaryIO) -> None:
    offset = out.seek(_rounded_up(out.seek(0, os.SEEK_END), ALIGNMENT))
    length = out.write(tensor.raw_data)
    tensor.ClearField("raw_data")
    tensor.data_location = pb.TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in (("location", ""), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def _writable(file: Path) -> BinaryIO:
    file.touch()
    return file.open("r+b")


def _prepacked(value: str) -> tuple[str, list[list[str]]]:
    """ORT writes ``key|offset;length;checksum|offset;length;checksum...``."""
    key, *blobs = value.split("|")
    return key, [blob.split(";") for blob in blobs]


def _places(entry: Entry) -> Iterator[Place]:
    yield int(entry["offset"].value), int(entry["length"].value)
    for name, item in entry.items():
        if name.startswith("prepacked"):
            yield from ((int(blob[0]), int(blob[1])) for blob in _prepacked(item.value)[1])


def _repoint(entry: Entry, location: str, moved: dict[Place, int]) -> None:
    def offset(start: str, length: str) -> str:
        return str(moved.get((int(start), int(length)), start))

    entry["location"].value = location
    entry["offset"].value = offset(entry["offset"].value, entry["length"].value)
    for name, item in entry.items():
        if name.startswith("prepacked"):
            key, blobs = _prepacked(item.value)
            item.value = "|".join([key, *(";".join([offset(*b[:2]), *b[1:]]) for b in blobs)])


def _lay_out(file: Path, places: list[Place]) -> dict[Place, int]:
    """Move the ranges within the file, if need be, and return where they went."""
    twin = _twins(file, places)
    kept = [place for place in places if twin[place] == place]
    total = sum(length for _, length in places)
    saving = total - sum(length for _, length in kept)
    aligned = not any(offset % ALIGNMENT for offset, _ in places)
    if aligned and saving < max(PAGE_BYTES, total * MIN_SAVING):
        return {}
    start, end = {}, 0
    for place in kept:
        # Large ranges get pages of their own, as ORT gives them.
        start[place] = _rounded_up(end, PAGE_BYTES if place[1] >= BLOCK_BYTES else ALIGNMENT)
        end = start[place] + place[1]
    # The order stays, so no move overwrites what a later one reads, and no second file is needed.
    down = [place for place in kept if start[place] < place[0]]
    up = [place for place in reversed(kept) if start[place] > place[0]]
    with _writable(file) as out:
        for offset, length in down + up:
            to = start[offset, length]
            for at in range(0, length, BLOCK_BYTES)[:: 1 if to < offset else -1]:
                out.seek(offset + at)
                block = out.read(min(BLOCK_BYTES, length - at))
                out.seek(to + at)
                out.write(block)
        out.truncate(end)
    return {place: start[twin[place]] for place in places}


def _twins(file: Path, places: list[Place]) -> dict[Place, Place]:
    """For each range, the first with the same bytes."""
    lengths = Counter(length for _, length in places)
    if len(lengths) == len(places):
        return {place: place for place in places}
    with Files(file) as files:
        opened = files.model()
        digests = digest_ranges((opened, *place) for place in places if lengths[place[1]] > 1)
    first: dict[Any, Place] = {}
    return {p: first.setdefault(digests.get((opened, *p), p), p) for p in places}


def _rounded_up(offset: int, step: int) -> int:
    return -(-offset // step) * step
