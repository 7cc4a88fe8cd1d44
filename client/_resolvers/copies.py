"""Models that are passed as bytes. The store keeps a copy, which is then a model like any other.

A copy is named by its size, a sample of its bytes, and their CRC-32. To find it, the bytes are
compared with each copy of that size and sample, which is exact and quicker than any hash that
Python has. The CRC is computed only to store one. ``native/copies.c`` does the same.

The daemon decides what gets a copy. A default session on the CPU is loaded plainly first, so that
the daemon can go by the time that this took, as it does for a file.
"""

from __future__ import annotations

import itertools
import os
from binascii import crc32

from ortcache import _host
from ortcache._common import paths, protocol
from ortcache._common.buffers import read_buffer
from ortcache._common.embedding import reraise_app_exception
from ortcache._common.protocol import NotRunning, OrtcacheError
from ortcache._common.signature import SIZE
from ortcache._resolvers import Miss, connection, daemon, records

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ortcache._common.messages import KeepParams, KeepReply
    from ortcache._common.signature import Seen
    from ortcache._resolvers import Request

SAMPLES = 256
# While no daemon runs to decide, a copy is made only if the disk has this many times its size free.
UNJUDGED_ROOM_FACTOR = 50
STORED = "its bytes are now stored, and an artifact is built if that saves time"
UNJUDGED = "no daemon was running to decide whether its bytes are stored; one is being started"
OVER_FILE_LIMIT = "its bytes exceed this process's limit on files"
NOT_WRITTEN = "its bytes could not be stored"
_BLOCK_BYTES = 256 << 10


def set_path(request: Request) -> Miss | None:
    """Find or make the copy, and give the request its path. Return a miss if that comes later."""
    request.check_interpreter()
    assert request.model_bytes
    if found := find(paths.cache_dir(), request.model_bytes):
        request.copy, request.path = found, found[0]
        return None
    # A CPU session that does not wait loads first, so that the daemon can use its load time.
    decides_now = bool(request.wait) or not request.is_session or not request.is_for_cpu()
    if not decides_now and request.wait is None:
        return _NotStored(request)
    try:
        number = _ask_to_store(request, None, start=True if decides_now else "to replace")
    except NotRunning:
        return _NotStored(request)
    _store(request, number)
    return None


def find(root: str, model: bytes) -> Seen | None:
    """The copy of these bytes, with the signature that it had while it was compared."""
    folder, stem = os.path.join(root, paths.COPIES), _stem(model)
    try:
        names = [name for name in os.listdir(folder) if name.startswith(stem)]
    except (FileNotFoundError, NotADirectoryError):
        return None
    # Fine-tunes of one model mostly differ in the same place. So the block in which the last copy
    # differed is compared first, and any number of them cost little more than one.
    first_block = 0
    for name in names:
        found, first_block = _compare(os.path.join(folder, name), model, first_block)
        if found:
            return found
    return None


class _NotStored(Miss):
    """The bytes are loaded plainly, and may get a copy afterwards."""

    def __init__(self, request: Request) -> None:
        super().__init__("the model was passed as bytes, which are not stored yet")
        self._request = request

    def conclude(self, seconds: float | None) -> Miss:
        request = self._request
        if request.wait is not None:
            seconds = None  # it is built however quickly it loads
        try:
            try:
                number = _ask_to_store(request, seconds, start="to replace")
            except NotRunning:
                _start_daemon_and_check_defaults(request, seconds)
                number = crc32(request.model_bytes or b"")
            _store(request, number)
        except Exception as error:
            reraise_app_exception(error)
            return daemon.Bypass(request, protocol.one_line(error)).conclude(None)
        daemon.ask_for_build(request, seconds)
        return Miss(STORED, "building")


def _ask_to_store(request: Request, seconds: float | None, start: connection.Start) -> int:
    """Raise the daemon's refusal, or return the CRC-32 for the copy's name."""
    model = request.model_bytes or b""
    params: KeepParams = {"ask": request.ask, "size": len(model), "seconds": seconds}

    def ask() -> KeepReply:
        reply: KeepReply = connection.call("keep", params, start=start, wait=request.wait)
        if reply["reason"]:
            raise OrtcacheError(reply["reason"])
        return reply

    # The CRC comes second, since most refusals need only the size and the load time.
    deleted, number = ask().get("deleted", []), crc32(model)
    if (name := f"{_stem(model)}{number}.onnx") in deleted:
        # This copy was deleted earlier, so ask by name whether it may be stored again.
        params["name"], params["wait"] = name, request.wait
        ask()
    return number


def _start_daemon_and_check_defaults(request: Request, seconds: float | None) -> None:
    """Start a daemon, and raise OrtcacheError unless the default settings would allow a copy.

    The decision cannot wait for that daemon, since the bytes are gone after the app's call. If the
    real settings forbid the copy, the daemon deletes it.
    """
    import shutil

    if problem := records.start_daemon():
        raise OrtcacheError(problem)
    may_be_refused = request.ask.get("opaque") or request.ask.get("unrecorded")
    if may_be_refused or not paths.is_ours_to_write(root := paths.cache_dir()):
        raise OrtcacheError(UNJUDGED)
    if seconds is not None and not protocol.pays(seconds, protocol.DEFAULT_MIN_SAVING):
        if not records.has_default_settings():
            raise OrtcacheError(UNJUDGED)
        raise OrtcacheError(protocol.too_quick(seconds, protocol.DEFAULT_MIN_SAVING))
    if shutil.disk_usage(root).free < UNJUDGED_ROOM_FACTOR * len(request.model_bytes or b""):
        raise OrtcacheError(UNJUDGED)


def _store(request: Request, number: int) -> None:
    model, folder = request.model_bytes or b"", os.path.join(paths.cache_dir(), paths.COPIES)
    if len(model) > _host.file_size_limit():
        raise OrtcacheError(OVER_FILE_LIMIT)
    _host.make_folder(folder)
    partial = os.path.join(folder, f".{os.urandom(6).hex()}")
    fd = _host.open_file(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
    try:
        with open(fd, "wb") as file:
            file.write(model)
        _link_to_a_free_name(partial, os.path.join(folder, _stem(model)), number, model)
    finally:
        try:
            os.unlink(partial)
        except PermissionError as error:  # a virus scanner has it, and the daemon will remove it
            reraise_app_exception(error)
    if not (found := find(paths.cache_dir(), model)):
        raise OrtcacheError(NOT_WRITTEN)
    request.copy, request.path = found, found[0]


def _link_to_a_free_name(partial: str, stem: str, first_number: int, model: bytes) -> None:
    """A link replaces nothing, such as the same bytes that another process has just stored."""
    for number in itertools.count(first_number):
        try:
            os.link(partial, path := f"{stem}{number}.onnx")
            return
        except FileExistsError:
            if _compare(path, model, 0)[0]:
                return


def _stem(model: bytes) -> str:
    sample, size = 0, len(model)
    for number in range(SAMPLES):
        sample = (sample * 257 + model[number * size // SAMPLES]) & 0xFFFFFFFF
    return f"{size}-{sample}-"


def _compare(path: str, model: bytes, first_block: int) -> tuple[Seen | None, int]:
    """Return the file if it equals the bytes, and the offset for the next comparison to start."""
    try:
        fd = _host.open_to_read(path)
    except FileNotFoundError:
        return None, first_block
    try:
        seen = _host.signature_of(fd)
        if seen[SIZE] != len(model):
            return None, first_block
        buffer = read_buffer(min(_BLOCK_BYTES, len(model)))
        for offset in (
            *range(first_block, len(model), _BLOCK_BYTES),
            *range(0, first_block, _BLOCK_BYTES),
        ):
            block = buffer[: len(model) - offset]
            if _host.read_into(fd, block, offset) != len(block) or not model.startswith(
                block, offset
            ):
                return None, offset
    finally:
        _host.stop_reading(fd)
    return (path, seen), first_block
