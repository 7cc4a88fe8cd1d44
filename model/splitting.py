"""Splits a staged data file into files that are named by their content.

Each large tensor gets its own file, and the small ones are packed into a few more. A fine-tune then
has the same files as its base model, except for the tensors that differ, and the store keeps each
file once. For that to work, tensors are assigned to files by their sizes alone, which are the same
in all fine-tunes of a model.
"""

import io
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ortcache import host
from ortcache._common.buffers import read_buffer
from ortcache.model import external_data
from ortcache.model.external_data import PREPACKED, Span
from ortcache.model.proto import pb
from ortcache.model.ranges import BLOCK_BYTES

# A tensor of this size gets its own file.
LARGE_BYTES = 256 << 10
# Smaller tensors get their own files too, down to SMALLEST_BYTES, until the remaining ones are at
# most REST_SHARE of the data.
SMALLEST_BYTES = 16 << 10
REST_SHARE = 0.005
# The remaining tensors are packed into files of this share of the data, so that a change to one of
# them stores little again.
REST_FILE_SHARE = 0.001
MAX_FILES = 4000
# On systems where each file is costly, a small model is still split into about this many.
FEW_FILES = 16
# Below this size, a data file without a large tensor is not worth splitting, and prepacked weights
# are not worth dropping.
SMALL_FILE_BYTES = 1 << 20
# ORT packs each weight again at every load, and only then maps the stored form. Storing that form
# therefore saves private memory in each process but no time, and it costs disk space and cold
# reads. Beyond these limits a cold hit would be no faster than a plain session.
MAX_PACKED_SHARE = 2 / 3
MAX_PACKED_BYTES = 256 << 20
# A model counts as a fine-tune if this share of its bytes is stored already. Its own large tensors
# are then stored without prepacked forms, so that it costs only what has changed.
FAMILY_SHARE = 0.1
# The data file is truncated after each copy of this size, which bounds the extra disk space.
STEP_BYTES = 32 << 20

# The span of one tensor, followed by those of its prepacked forms.
Group = list[Span]


class Naming(NamedTuple):
    """How to name a file by its content, where to look for such files, and what they may hold."""

    name_of: Callable[[Path], str]
    # The folder of the shared tensors that are stored already.
    pool: Path
    # Whether prepacked forms stay whatever they cost.
    keeps_prepacked: bool = False


def is_worth_splitting(lengths: list[int]) -> bool:
    return sum(lengths) >= SMALL_FILE_BYTES or max(lengths, default=0) >= LARGE_BYTES


def is_worth_packing(raw: int, packed: int) -> bool:
    return packed <= min(MAX_PACKED_BYTES, max(SMALL_FILE_BYTES, raw * MAX_PACKED_SHARE))


def split(tensors: list[pb.TensorProto], saved: Path, naming: Naming) -> list[str]:
    """Replace ``saved``, which holds these tensors, with files beside it. Return their names."""
    tensor_spans = [
        list(external_data.spans_of(external_data.entry_of(tensor))) for tensor in tensors
    ]
    all_spans = sorted({span for spans in tensor_spans for span in spans})
    original = external_data.first_equal(saved, all_spans)
    raw = {original[spans[0]] for spans in tensor_spans}
    packed = {original[span] for spans in tensor_spans for span in spans[1:]} - raw
    if not (naming.keeps_prepacked or is_worth_packing(_total_length(raw), _total_length(packed))):
        tensor_spans = [spans[:1] for spans in tensor_spans]
    # ORT looks for a prepacked form in the file of its tensor, so they stay together.
    groups: dict[Span, Group] = {}
    for spans in tensor_spans:
        groups.setdefault(original[spans[0]], []).extend(original[span] for span in spans)
    files = _assign_files([list(dict.fromkeys(group)) for group in groups.values()])
    starts = [
        external_data.aligned_offsets(list(dict.fromkeys(span for group in file for span in group)))
        for file in files
    ]
    parts = [saved.with_name(f"{saved.name}.{number}") for number in range(len(files))]
    _move_data(saved, dict(zip(parts, starts, strict=True)))
    names = _name_files(parts, files, naming)
    for part, name in zip(parts, names, strict=True):
        host.retry_if_locked(part.replace, saved.with_name(name))
    number_of = {group[0]: number for number, file in enumerate(files) for group in file}
    for tensor, spans in zip(tensors, tensor_spans, strict=True):
        number = number_of[original[spans[0]]]
        # The prepacked forms may have been dropped above, or by ``_name_files``.
        if len(spans) == 1 or files[number] == [[original[spans[0]]]]:
            _drop_prepacked(tensor)
        moved = {span: starts[number][original[span]] for span in spans}
        external_data.repoint(external_data.entry_of(tensor), names[number], moved.__getitem__)
    return names


def _total_length(spans: Iterable[Span]) -> int:
    return sum(length for _, length in spans)


def _name_files(parts: list[Path], files: list[list[Group]], naming: Naming) -> list[str]:
    """Return each file's name by its content.

    If the names show that the model is a fine-tune, the prepacked forms of its own large tensors
    are cut off their files, and removed from ``files`` too.
    """
    with ThreadPoolExecutor(2) as threads:
        names = list(threads.map(naming.name_of, parts))
    sizes = [part.stat().st_size for part in parts]
    new = [index for index, name in enumerate(names) if not (naming.pool / name).exists()]
    is_fine_tune = sum(sizes[index] for index in new) <= sum(sizes) * (1 - FAMILY_SHARE)
    if naming.keeps_prepacked or not is_fine_tune:
        return names
    for index in new:
        (tensor, *prepacked), *other_tensors = files[index]
        if prepacked and not other_tensors:
            files[index] = [[tensor]]
            host.retry_if_locked(os.truncate, parts[index], tensor[1])
            names[index] = naming.name_of(parts[index])
    return names


def _drop_prepacked(tensor: pb.TensorProto) -> None:
    for at in reversed(range(len(tensor.external_data))):
        if tensor.external_data[at].key.startswith(PREPACKED):
            del tensor.external_data[at]


def _assign_files(groups: list[Group]) -> list[list[Group]]:
    """Return the groups of each file: one file for each large group, and a few for the rest."""
    sizes = list(map(_total_length, groups))
    rest = total = sum(sizes)
    min_file_bytes = min(host.WORTH_A_FILE_BYTES, total // FEW_FILES)
    large = set()
    for index in sorted(range(len(groups)), key=lambda index: -sizes[index])[:MAX_FILES]:
        threshold = SMALLEST_BYTES if rest > total * REST_SHARE else LARGE_BYTES
        if sizes[index] < max(min_file_bytes, threshold):
            break
        large.add(index)
        rest -= sizes[index]
    rest_files: dict[int, list[Group]] = {}
    rest_file_bytes = max(min_file_bytes, SMALLEST_BYTES, int(total * REST_FILE_SHARE))
    filled = 0
    for index, group in enumerate(groups):
        if index not in large:
            rest_files.setdefault(filled // rest_file_bytes, []).append(group)
            filled += sizes[index]
    return [[groups[index]] for index in sorted(large)] + list(rest_files.values())


def _move_data(saved: Path, files: dict[Path, dict[Span, int]]) -> None:
    """Copy each span of ``saved`` to its offset in its new files, and remove ``saved``.

    The copy runs backwards and truncates ``saved`` as it goes, so the data is never on disk twice.
    """
    targets: dict[Span, list[tuple[Path, int]]] = {}
    for file, starts in files.items():
        file.touch()
        for span, start in starts.items():
            targets.setdefault(span, []).append((file, start))
    if len(targets) == len(files) == 1:
        ((offset, length),) = targets
        if offset == 0:
            # A single tensor at the start of the file needs no copy.
            with host.retry_if_locked(io.FileIO, saved, "r+") as data:
                data.truncate(length)
            host.retry_if_locked(saved.replace, *files)
            return
    block = read_buffer(BLOCK_BYTES)
    with host.retry_if_locked(io.FileIO, saved, "r+") as data:
        for (offset, length), destinations in sorted(targets.items(), reverse=True):
            for step in reversed(range(0, length, STEP_BYTES)):
                for file, start in destinations:
                    with external_data.open_for_update(file) as out:
                        data.seek(offset + step)
                        out.seek(start + step)
                        left = min(STEP_BYTES, length - step)
                        while count := data.readinto(block[:left]):
                            left -= out.write(block[:count])
                data.truncate(offset + step)
    host.retry_if_locked(saved.unlink)
