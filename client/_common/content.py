"""The SHA-256 of models, piece by piece, in threads that go on while a session is being loaded.

Before 1.32 ORT keeps the GIL for the whole load, so a thread gets no further than the one call that
it is in. There each thread's first piece is mapped, and hashed in one call. A mapping of a file
that is then cut ends the process, so that is done only where the host says that it is safe.
"""

from __future__ import annotations

import _thread
import os

from ortcache import _host
from ortcache._common.buffers import read_buffer
from ortcache._common.protocol import OrtcacheError
from ortcache._common.signature import SIZE, signature

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any, TypeAlias

    from ortcache._common.signature import Signature

    # A file's path, or a model that was passed as bytes.
    Source: TypeAlias = "str | InMemory"
    # A source, the signature that it must keep, and an offset.
    Piece = tuple[Source, Signature, int]

# These are part of the bundle's format.
PIECE_BYTES = 32 << 20
SAMPLES, SAMPLE_BYTES, SAMPLE_DIGITS = 8, 4096, 16
MAX_THREADS = 4
# Less than this is hashed in the time that a thread takes to start.
_THREAD_BYTES = 1 << 20
_BLOCK_BYTES = 512 << 10


class Changed(OrtcacheError):
    def __init__(self, source: Source) -> None:
        super().__init__(f"{source} changed while it was read")


class InMemory:
    """A model that was passed as bytes. Those would be hashed whole as the key of a dictionary."""

    def __init__(self, model: bytes) -> None:
        self.view = memoryview(model)


def sha256(data: Any = b"") -> Any:
    import hashlib  # it loads OpenSSL, which only an app with a bundle needs

    return hashlib.sha256(data)


def signature_of(source: Source) -> Signature | None:
    return signature(source) if isinstance(source, str) else (0, 0, len(source.view), 0, 0)


def size_of(source: Source) -> int:
    return os.path.getsize(source) if isinstance(source, str) else len(source.view)


def sample(source: Source, count: int = SAMPLES, length: int = SAMPLE_BYTES) -> str:
    """Tells most files of one size apart at once. It proves nothing."""

    def digest(size: int, read: Callable[[int], Any]) -> str:
        offsets = (max(0, size - length) * number // (count - 1) for number in range(count))
        return str(sha256(b"".join(map(read, offsets))).hexdigest()[:SAMPLE_DIGITS])

    if isinstance(source, InMemory):
        return digest(len(source.view), lambda offset: source.view[offset : offset + length])
    fd = _host.open_to_read(source)
    try:
        return digest(os.fstat(fd).st_size, lambda offset: _host.read_at(fd, length, offset))
    finally:
        _host.stop_reading(fd)


class Digests:
    """Each file is read once, for as long as its signature stays."""

    def __init__(self) -> None:
        self._seen: dict[Source, Signature] = {}
        self._todo: list[Piece] = []
        self._done: dict[Piece, str | Exception] = {}
        self._working: list[Any] = []

    def begin(self, sources: Iterable[Source], holds_gil: bool = False) -> None:
        """Start hashing these files in threads.

        With ``holds_gil``, the caller is about to keep the GIL for long. This then returns only
        when each thread has got to a call in which it needs the GIL no more.
        """
        for source in sources:
            if not (seen := signature_of(source)):
                size_of(source)  # for its error
                raise Changed(source)
            if seen != self._seen.get(source):
                self._seen[source] = seen
                self._todo += _pieces(source, seen)
        self._todo.sort(key=_length)
        large = sum(_length(piece) >= _THREAD_BYTES for piece in self._todo)
        cores = _host.usable_cores()
        # gevent's and eventlet's threads would switch to other greenlets, and overlap nothing.
        if cores > 1 and isinstance(_thread.start_new_thread, type(len)):
            sha256()
            for _ in range(min(large, MAX_THREADS, 2 * cores if holds_gil else cores)):
                self._start_thread(holds_gil)

    def of(self, sources: Iterable[Source]) -> dict[Source, list[str]]:
        """Wait for the digest of each piece of these files. Raises Changed or OSError."""
        sources = list(sources)
        self.begin(source for source in sources if source not in self._seen)
        try:
            while piece := self._take():
                self._done[piece] = _digest(piece)
            while self._working:
                self._working.pop().acquire()
        except BaseException:
            self.cancel()
            raise
        return {source: self._finished(source) for source in sources}

    def cancel(self) -> None:
        """The threads end with their present pieces."""
        self._todo.clear()
        self._seen.clear()

    def _finished(self, source: Source) -> list[str]:
        seen, found = self._seen[source], []
        for piece in _pieces(source, seen):
            if isinstance(digest := self._done[piece], Exception):
                raise digest
            found.append(digest)
        if signature_of(source) != seen:
            raise Changed(source)
        return found

    def _take(self) -> Piece | None:
        try:
            return self._todo.pop()
        except IndexError:
            return None

    def _start_thread(self, holds_gil: bool) -> None:
        begun, ended = _thread.allocate_lock(), _thread.allocate_lock()
        waiting = [begun] if holds_gil else []

        def let_go() -> None:
            while waiting:
                waiting.pop().release()

        def work() -> None:
            try:
                while piece := self._take():
                    try:
                        self._done[piece] = _digest(piece, let_go if waiting else None)
                    except Exception as error:
                        self._done[piece] = error
            finally:
                let_go()
                ended.release()

        begun.acquire()
        ended.acquire()
        try:
            _thread.start_new_thread(work, ())
        except RuntimeError:  # ``of`` then does its share
            return
        self._working.append(ended)
        if holds_gil:
            begun.acquire()


def _pieces(source: Source, seen: Signature) -> list[Piece]:
    return [(source, seen, offset) for offset in range(0, seen[SIZE], PIECE_BYTES)]


def _length(piece: Piece) -> int:
    return min(PIECE_BYTES, piece[1][SIZE] - piece[2])


def _digest(piece: Piece, in_one_call: Callable[[], None] | None = None) -> str:
    """``in_one_call`` is called when nothing but the hashing is left."""
    (source, seen, offset), left, digest = piece, _length(piece), sha256()
    if isinstance(source, InMemory):
        if in_one_call:
            in_one_call()
        return str(sha256(source.view[offset : offset + left]).hexdigest())
    fd = _host.open_to_read(source)
    try:
        mapped = in_one_call and _host.map_safely(fd, offset, left)
        if in_one_call and mapped:
            with mapped:
                in_one_call()
                digest.update(mapped)
            left = 0
        else:
            if in_one_call:
                in_one_call()
            block = read_buffer(min(left, _BLOCK_BYTES))
            while left and (count := _host.read_into(fd, block[:left], offset)):
                digest.update(block[:count])
                offset, left = offset + count, left - count
        if left or _host.signature_of(fd) != seen:
            raise Changed(source)
    finally:
        _host.stop_reading(fd)
    return str(digest.hexdigest())
