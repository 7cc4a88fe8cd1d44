"""Hashing the bytes of tensors where they lie, on several cores.

A value of up to one chunk is hashed as it is. A longer one is hashed as the digests of its
chunks, so that a single huge tensor spreads over the cores too.
"""

import threading
from collections.abc import Iterable, Iterator

from xxhash import xxh3_128, xxh3_128_digest

from ortcache import host
from ortcache.model.errors import Unfinished
from ortcache.model.files import CHANGED, MAX_OPEN_FILES, File

CHUNK_BYTES = 4 << 20
# Small enough to be hashed from the CPU's cache, just after the kernel has copied it there.
BLOCK_BYTES = 512 << 10
# Memory bandwidth runs out before more threads would help.
MAX_THREADS = 8

Range = tuple[File, int, int]


def digest_bytes(data: bytes) -> bytes:
    if len(data) <= CHUNK_BYTES:
        return xxh3_128_digest(data)
    view = memoryview(data)
    starts = range(0, len(data), CHUNK_BYTES)
    return _join([xxh3_128_digest(view[at : at + CHUNK_BYTES]) for at in starts])


def _join(chunks: list[bytes]) -> bytes:
    return chunks[0] if len(chunks) == 1 else xxh3_128_digest(b"".join(chunks), seed=1)


def digest_ranges(ranges: Iterable[Range]) -> dict[Range, bytes]:
    by_file: dict[File, set[tuple[int, int]]] = {}
    for file, offset, length in ranges:
        by_file.setdefault(file, set()).add((offset, length))
    digests = {}
    files = list(by_file)
    for first in range(0, len(files), MAX_OPEN_FILES):
        batch = files[first : first + MAX_OPEN_FILES]
        wanted = [(file, *place) for file in batch for place in sorted(by_file[file])]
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


def _runs(chunks: list[Range]) -> Iterator[list[Range]]:
    """Group neighbours that fit into one block, which then takes one read."""
    run: list[Range] = []
    end = 0
    for chunk in chunks:
        file, offset, length = chunk
        if run:
            near = file is run[0][0] and end <= offset <= end + 4096
            if not near or offset + length - run[0][1] > BLOCK_BYTES:
                yield run
                run = []
        run.append(chunk)
        end = offset + length
    if run:
        yield run


def _digest_chunks(chunks: list[Range]) -> dict[Range, bytes]:
    digests: dict[Range, bytes] = {}
    runs = iter(list(_runs(chunks)))
    errors: list[BaseException] = []

    def work() -> None:
        buffer = memoryview(bytearray(BLOCK_BYTES))
        try:
            for run in runs:
                if errors:
                    return
                _digest_run(run, buffer, digests)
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


def _digest_run(run: list[Range], buffer: memoryview, digests: dict[Range, bytes]) -> None:
    file, start, _ = run[0]
    end = run[-1][1] + run[-1][2]
    state = xxh3_128()
    for at in range(start, end, BLOCK_BYTES):
        block = buffer[: min(BLOCK_BYTES, end - at)]
        if host.read_into(file.fd, block, at) != len(block):
            raise Unfinished(CHANGED)
        if len(run) == 1:
            state.update(block)
    if len(run) == 1:
        digests[run[0]] = state.digest()
    else:
        for chunk in run:
            digests[chunk] = xxh3_128_digest(buffer[chunk[1] - start : chunk[1] - start + chunk[2]])
