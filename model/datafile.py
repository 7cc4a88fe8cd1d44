"""Normalizes the external data file of a graph that ORT has saved.

Each release of ORT leaves that file with different defects. Only files in the staging folder are
changed. Afterwards the following holds for every release:

- The graph needs no other file. ORT 1.20 leaves a subgraph's tensors in the source's data file.
- Large initializers are in the file, where they can be mapped. ORT 1.20 leaves those of subgraphs
  inline.
- Small initializers may be inline, since ORT maps each external tensor separately in each session.
- Shape operands are inline, because shape inference does not read external data.
- Each span starts on a 64-byte boundary. Kernels read prepacked weights with aligned loads, but ORT
  1.21 to 1.30 put them anywhere. Such a model loads, and then crashes in its first run.
- Equal spans are stored once, if that saves enough. Constant folding copies a weight into each
  branch that reads it.
"""

import math
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from ortcache import host
from ortcache.model import splitting
from ortcache.model.errors import ModelError
from ortcache.model.external_data import (
    ALIGNMENT,
    PAGE_BYTES,
    Entry,
    Span,
    aligned_offsets,
    entry_of,
    first_equal,
    open_for_update,
    repoint,
    rounded_up,
    spans_of,
)
from ortcache.model.files import Files
from ortcache.model.proto import pb
from ortcache.model.ranges import BLOCK_BYTES
from ortcache.model.tensors import ENCODINGS, INT32, INT64
from ortcache.model.traversal import graphs, tensors

# A smaller tensor is not worth a mapping.
MIN_MAPPED_BYTES = 1024
# Mapping a tensor below this size takes longer than copying it. But artifacts do not share their
# graphs, so each fine-tune stores the inline tensors again. They may be this share of the weights.
SMALL_BYTES, INLINE_SHARE = 64 << 10, 0.002
# So few mappings do not matter.
FEW_TENSORS = 16
# If more small tensors than this are left, and the average tensor is small too, they all go inline.
# A hit would otherwise be slower than a plain load.
MANY_TENSORS = 128
# Far enough below protobuf's limit of 2 GB.
MAX_INLINE_BYTES = 512 << 20
# Removing duplicates moves the data behind them, which is only worth doing if it saves this share
# of the file.
MIN_SAVING = 0.01
# The largest shape operand that is kept inline. It has room for the sizes of a Split into 500,000
# parts.
MAX_SHAPE_BYTES = 4 << 20


def arrange(
    model: pb.ModelProto,
    saved: Path,
    target: Path,
    source: Files,
    naming: splitting.Naming | None = None,
    inline: Sequence[pb.TensorProto] = (),
) -> bool:
    """Turn the data file ``saved`` into ``target``, and update the model to match.

    With ``naming``, a data file that is large enough is split into files that artifacts can share,
    and ``target`` is not written. Return whether the data changed, so that its checksum is out of
    date. The tensors in ``inline`` go inside the graph if that has room for them.
    """
    size = saved.stat().st_size if saved.exists() else 0
    weights = [tensor for graph in graphs(model.graph) for tensor in graph.initializer]
    inline_bytes = largest_inline(list(map(_size, weights))) if naming else 0
    chosen = set(map(id, inline)) if sum(map(_size, inline)) <= MAX_INLINE_BYTES else set()

    def goes_inline(tensor: pb.TensorProto) -> bool:
        return id(tensor) in chosen or 0 < _size(tensor) <= inline_bytes

    for tensor in filter(_is_external, tensors(model)):
        entry = entry_of(tensor)
        if entry["location"].value != saved.name:
            _inline_from_source(tensor, entry, source)
        elif max(map(sum, spans_of(entry))) > size:
            # ORT does not always report a write that failed.
            raise ModelError(f"{target.name} was not written in full")
        elif goes_inline(tensor) or (_may_be_shape(tensor) and not _is_packed(entry)):
            with host.retry_if_locked(lambda: saved.open("rb")) as data:
                offset, length = next(spans_of(entry))
                data.seek(offset)
                _inline(tensor, data.read(length))
    large = [
        tensor
        for tensor in weights
        if tensor.HasField("raw_data") and _size(tensor) >= MIN_MAPPED_BYTES
        if not (goes_inline(tensor) or _may_be_shape(tensor))
    ]
    if large:
        saved.touch()
        with open_for_update(saved) as out:
            for tensor in large:
                _append_to_file(tensor, out)
    external = list(filter(_is_external, tensors(model)))
    entries = list(map(entry_of, external))
    if naming and splitting.is_worth_splitting([next(spans_of(one))[1] for one in entries]):
        splitting.split(external, saved, naming)
        return True
    if (inline_bytes or chosen) and not entries:
        saved.unlink(missing_ok=True)
    moved = _compact(saved, sorted({span for entry in entries for span in spans_of(entry)}))
    for entry in entries:
        repoint(entry, target.name, lambda span: moved.get(span, span[0]))
    if saved.exists():
        host.retry_if_locked(saved.replace, target)
    return bool(large or moved)


def largest_inline(sizes: list[int]) -> int:
    """Return the size up to which tensors go inside the graph, given the sizes of all.

    Only the sizes count, so all fine-tunes of a model are laid out alike.
    """
    sizes = [size for size in sizes if size >= MIN_MAPPED_BYTES]
    if len(sizes) <= FEW_TENSORS:
        return 0
    total, small = sum(sizes), [size for size in sizes if size < SMALL_BYTES]
    largest = spent = 0
    for size, count in sorted(Counter(small).items()):
        spent += size * count
        if spent <= min(total * INLINE_SHARE, MAX_INLINE_BYTES):
            largest = size
    are_many_left = sum(size > largest for size in small) > MANY_TENSORS
    if are_many_left and total < SMALL_BYTES * len(sizes) and spent <= MAX_INLINE_BYTES:
        return max(small)
    return largest


def _is_packed(entry: Entry) -> bool:
    return len(list(spans_of(entry))) > 1


def _is_external(tensor: pb.TensorProto) -> bool:
    return bool(tensor.data_location)


def _size(tensor: pb.TensorProto) -> int:
    """0 for a type that this release does not know."""
    bits = ENCODINGS[tensor.data_type][0] if tensor.data_type in ENCODINGS else 0
    return (math.prod(tensor.dims) * bits + 7) // 8


def _may_be_shape(tensor: pb.TensorProto) -> bool:
    is_list = tensor.data_type in (INT32, INT64) and len(tensor.dims) <= 1
    return is_list and _size(tensor) <= MAX_SHAPE_BYTES


def _inline(tensor: pb.TensorProto, data: bytes) -> None:
    tensor.raw_data = data
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _inline_from_source(tensor: pb.TensorProto, entry: Entry, source: Files) -> None:
    offset = int(entry["offset"].value) if "offset" in entry else 0
    length = int(entry["length"].value) if "length" in entry else 0
    file = source.data(entry["location"].value)
    file.open()
    _inline(tensor, file.read(offset, length or _size(tensor)))
    file.close()


def _append_to_file(tensor: pb.TensorProto, out: BinaryIO) -> None:
    offset = out.seek(rounded_up(out.seek(0, os.SEEK_END), ALIGNMENT))
    length = out.write(tensor.raw_data)
    tensor.ClearField("raw_data")
    tensor.data_location = pb.TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in (("location", ""), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def _compact(file: Path, spans: list[Span]) -> dict[Span, int]:
    """Align the spans and drop duplicates, in place and only if that is needed.

    Return the new offset of each span, or nothing if the file was left alone.
    """
    original = first_equal(file, spans)
    distinct = [span for span in spans if original[span] == span]
    total = sum(length for _, length in spans)
    saving = total - sum(length for _, length in distinct)
    aligned = not any(offset % ALIGNMENT for offset, _ in spans)
    if aligned and saving < max(PAGE_BYTES, total * MIN_SAVING):
        return {}
    start = aligned_offsets(distinct)
    # The spans keep their order. So if those that move down go first to last, and those that move
    # up go last to first, no move overwrites unread data and no second file is needed.
    down = [span for span in distinct if start[span] < span[0]]
    up = [span for span in reversed(distinct) if start[span] > span[0]]
    with open_for_update(file) as out:
        for offset, length in down + up:
            destination = start[offset, length]
            blocks = range(0, length, BLOCK_BYTES)
            if destination > offset:
                blocks = blocks[::-1]
            for at in blocks:
                out.seek(offset + at)
                block = out.read(min(BLOCK_BYTES, length - at))
                out.seek(destination + at)
                out.write(block)
        out.truncate(start[distinct[-1]] + distinct[-1][1])
    return {span: start[original[span]] for span in spans}
