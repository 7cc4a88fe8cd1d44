"""Reads and rewrites where a saved graph's tensors lie in its external data file.

A tensor's ``external_data`` gives the span of its own bytes. If ORT has saved prepacked weights, it
also gives the span of each prepacked form. Whoever moves the data must update all of them.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from ortcache import host
from ortcache.model.files import Files, when_free
from ortcache.model.proto import pb
from ortcache.model.ranges import BLOCK_BYTES, digest_ranges

ALIGNMENT = 64
PAGE_BYTES = 4096
PREPACKED = "prepacked"

# A span of a data file, as its offset and length.
Span = tuple[int, int]
# A tensor's ``external_data`` items, by key.
Entry = dict[str, pb.StringStringEntryProto]


def entry_of(tensor: pb.TensorProto) -> Entry:
    return {item.key: item for item in tensor.external_data}


def spans_of(entry: Entry) -> Iterator[Span]:
    """Yield the span of the tensor itself, and then those of its prepacked forms."""
    yield int(entry["offset"].value), int(entry["length"].value)
    for name, item in entry.items():
        if name.startswith(PREPACKED):
            yield from ((int(blob[0]), int(blob[1])) for blob in _parse_prepacked(item.value)[1])


def repoint(entry: Entry, location: str, new_offset: Callable[[Span], int]) -> None:
    """Point the tensor and its prepacked forms at their new offsets in the file ``location``."""

    def offset(start: str, length: str) -> str:
        return str(new_offset((int(start), int(length))))

    entry["location"].value = location
    entry["offset"].value = offset(entry["offset"].value, entry["length"].value)
    for name, item in entry.items():
        if name.startswith(PREPACKED):
            key, blobs = _parse_prepacked(item.value)
            for blob in blobs:
                blob[0] = offset(blob[0], blob[1])
            item.value = "|".join([key, *map(";".join, blobs)])


def first_equal(file: Path, spans: list[Span]) -> dict[Span, Span]:
    """Map each span to the first span that holds the same bytes."""
    if len({length for _, length in spans}) == len(spans):
        return {span: span for span in spans}
    with Files(file) as files:
        opened = when_free(files.model)
        # Only spans that agree in their length and first bytes are worth hashing.
        samples = {
            (offset, length): (length, bytes(opened.read(offset, min(length, ALIGNMENT))))
            for offset, length in spans
        }
        counts = Counter(samples.values())
        digests = digest_ranges((opened, *span) for span in spans if counts[samples[span]] > 1)
    first: dict[bytes | Span, Span] = {}
    return {span: first.setdefault(digests.get((opened, *span), span), span) for span in spans}


def open_for_update(file: Path) -> BinaryIO:
    return host.retry_if_locked(lambda: file.open("r+b"))


def aligned_offsets(spans: list[Span]) -> dict[Span, int]:
    """Return the offset of each span if they are written one after another.

    Large spans start on a page boundary, as they do when ORT writes them.
    """
    start, end = {}, 0
    for span in spans:
        start[span] = rounded_up(end, PAGE_BYTES if span[1] >= BLOCK_BYTES else ALIGNMENT)
        end = start[span] + span[1]
    return start


def rounded_up(offset: int, step: int) -> int:
    return -(-offset // step) * step


def _parse_prepacked(value: str) -> tuple[str, list[list[str]]]:
    """ORT writes ``key|offset;length;checksum|offset;length;checksum...``."""
    key, *blobs = value.split("|")
    return key, [blob.split(";") for blob in blobs]
