"""Hashes byte ranges of files on several cores, without holding them in memory.

A value of up to one chunk is hashed directly. A longer value's digest is the hash of its chunks'
digests, so that a single huge tensor is spread over the cores too. The chunk size is therefore part
of the hash's definition, while the block size only affects speed.
"""

import threading
from collections.abc import Iterable, Iterator

from xxhash import xxh3_128, xxh3_128_digest

from ortcache import host
from ortcache._common.buffers import read_buffer
from ortcache.model.errors import Unfinished
from ortcache.model.files import CHANGED, MAX_OPEN_FILES, File

CHUNK_BYTES = 4 << 20
# The size of one read. A block is small enough to be hashed from the CPU's cache, just after the
# kernel has copied it there.
BLOCK_BYTES = 512 << 10
# Memory bandwidth runs out before more threads would help.
MAX_THREADS = 8

# A file, an offset and a length.
Range = tuple[File, int, int]


def digest_bytes(data: bytes) -> bytes:
    """Return the digest that ``digest_ranges`` gives for the same bytes in a file."""
    if len(data) <= CHUNK_BYTES:
        return xxh3_128_digest(data)
    view = memoryview(data)
    starts = range(0, len(data), CHUNK_BYTES)
    return _join([xxh3_128_digest(view[at : at + CHUNK_BYTES]) for at in starts])


def _join(chunks: list[bytes]) -> bytes:
    return chunks[0] if len(chunks) == 1 else xxh3_128_digest(b"".join(chunks), seed=1)


def digest_ranges(ranges: Iterable[Range]) -> dict[Range, bytes]:
    """Return each range's digest. Raises Unfinished if a file changes meanwhile."""
    by_file: dict[File, set[tuple[int, int]]] = {}
    for file, offset, length in ranges:
        by_file.setdefault(file, set()).add((offset, length))
    digests = {}
    files = list(by_file)
    for first in range(0, len(files), MAX_OPEN_FILES):
        batch = files[first : first + MAX_OPEN_FILES]
        wanted = [(file, *span) for file in batch for span in sorted(by_file[file])]
        closed = [file for file in batch if file.fd < 0]
        try:
            for file in closed:
                file.open()
            chunks = _digest_chunks([chunk for whole in wanted for chunk in _chunks(whole)])
            if not all(file.is_as_opened() for file in batch):
                raise Unfinished(CHANGED)
        finally:
            for file in closed:
                file.close()
        for whole in wanted:
            digests[whole] = _join([chunks[chunk] for chunk in _chunks(whole)])
    return digests


def _chunks(whole: Range) -> list[Range]:
    file, offset, length = whole
    if length <= CHUNK_BYTES:
        return [whole]
    starts = range(0, length, CHUNK_BYTES)
    return [(file, offset + at, min(CHUNK_BYTES, length - at)) for at in starts]


def _read_groups(chunks: list[Range]) -> Iterator[list[Range]]:
    """Group neighbouring chunks that fit into one block, so that one read covers them."""
    group: list[Range] = []
    end = 0
    for chunk in chunks:
        file, offset, length = chunk
        if group:
            near = file is group[0][0] and end <= offset <= end + 4096
            if not near or offset + length - group[0][1] > BLOCK_BYTES:
                yield group
                group = []
        group.append(chunk)
        end = offset + length
    if group:
        yield group


def _digest_chunks(chunks: list[Range]) -> dict[Range, bytes]:
    digests: dict[Range, bytes] = {}
    # The threads share this iterator, so that each group is taken by exactly one of them.
    groups = iter(list(_read_groups(chunks)))
    errors: list[BaseException] = []

    def work() -> None:
        buffer = read_buffer(BLOCK_BYTES)
        try:
            for group in groups:
                if errors:
                    return
                _digest_group(group, buffer, digests)
        except BaseException as error:
            errors.append(error)

    count = min(host.usable_cores(), MAX_THREADS, sum(chunk[2] for chunk in chunks) // CHUNK_BYTES)
    helpers = [threading.Thread(target=work) for _ in range(count - 1)]
    for thread in helpers:
        thread.start()
    if chunks:
        work()
    for thread in helpers:
        thread.join()
    if errors:
        raise errors[0]
    return digests


def _digest_group(group: list[Range], buffer: memoryview, digests: dict[Range, bytes]) -> None:
    """Hash a single chunk block by block, or several small chunks from one block."""
    file, start, _ = group[0]
    end = group[-1][1] + group[-1][2]
    state = xxh3_128()
    for at in range(start, end, BLOCK_BYTES):
        block = buffer[: min(BLOCK_BYTES, end - at)]
        if host.read_into(file.fd, block, at) != len(block):
            raise Unfinished(CHANGED)
        if len(group) == 1:
            state.update(block)
    if len(group) == 1:
        digests[group[0]] = state.digest()
    else:
        for chunk in group:
            digests[chunk] = xxh3_128_digest(buffer[chunk[1] - start : chunk[1] - start + chunk[2]])
