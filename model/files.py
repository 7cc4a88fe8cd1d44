"""Opens a model and its data files, and decides whether their signatures can be trusted.

A signature is what stat reports about a file. It can stand for the content only if any later write
will change it. That fails in two cases:

1. A write in the same clock tick as the previous one leaves the timestamps unchanged. So a file
   that was just written is read only after the tick has passed.
2. A writable mapping, or one long write(), changes bytes after stat has its final value. So a
   signature is not trusted while any process has the file open for writing.

Files are read with pread and never mapped, because truncating a mapped file causes SIGBUS.
"""

import os
import stat
import time
from collections.abc import Callable

from ortcache import host
from ortcache._common import paths
from ortcache._common.signature import COARSE_TICK_SECONDS, SIZE, Seen, signature, unchanged
from ortcache.model.errors import ModelError, Unfinished, Writing

# A model with one data file for each tensor has thousands of them, and macOS allows 256 open files
# by default.
MAX_OPEN_FILES = 64

CHANGED = "it changed while it was being read"
_KINDS = {stat.S_IFDIR: "a folder", stat.S_IFIFO: "a FIFO", stat.S_IFSOCK: "a socket"}


class File:
    """One open file, with the signature that it had when it was first opened.

    ``what`` is how error messages refer to the file. ``trusted`` is true if any later write will
    change the signature.
    """

    def __init__(self, path: str, what: str) -> None:
        self.path = path
        self.what = what
        self.fd = -1
        self.open()
        self.signature = host.signature_of(self.fd)
        self.size, changed_ns = self.signature[SIZE], self.signature[-1]
        writer = host.has_writer(self.fd)
        age = time.time() - changed_ns / 1e9
        self.writing = bool(writer)
        # If writers cannot be detected, or the timestamps look coarse, only the file's age can show
        # that no write is under way.
        if writer is None or changed_ns % 10_000_000 == 0:
            self.trusted = not writer and abs(age) > COARSE_TICK_SECONDS
        else:
            self.trusted = not writer
        if self.trusted and age < host.TICK_SECONDS:
            time.sleep(min(host.TICK_SECONDS - age, host.TICK_SECONDS))

    def open(self) -> None:
        if self.fd >= 0:
            return
        try:
            # Check the type first, because merely opening a device can have side effects.
            if (kind := stat.S_IFMT(os.stat(host.openable(self.path)).st_mode)) != stat.S_IFREG:
                raise ModelError(
                    f"{self.what} is {_KINDS.get(kind, 'a device')}, not a regular file"
                )
            self.fd = host.open_to_read(self.path)
        except (FileNotFoundError, NotADirectoryError) as error:
            raise Unfinished(f"{self.what} does not exist") from error
        except BlockingIOError as error:
            raise Writing(f"{self.what} is still open for writing") from error
        except PermissionError as error:
            raise ModelError(f"{self.what} cannot be read: permission denied") from error

    def read(self, offset: int, length: int) -> bytes:
        data = host.read_at(self.fd, length, offset)
        if len(data) != length:
            raise Unfinished(CHANGED)
        return data

    def is_as_opened(self) -> bool:
        return host.signature_of(self.fd) == self.signature

    def close(self) -> None:
        if self.fd >= 0:
            host.stop_reading(self.fd)
            self.fd = -1


def when_free(open_it: Callable[[], File]) -> File:
    """Open a file that ortcache wrote, and retry while a virus scanner has it locked."""

    def attempt() -> File:
        try:
            return open_it()
        except Writing as error:
            raise PermissionError(str(error)) from error

    return host.retry_if_locked(attempt)


class Files:
    """The files that one read of a model has opened or looked for.

    Missing files are recorded too, so that a failed read is repeated when one of them appears. With
    ``leave_to_writers``, a file that is open for writing raises Unfinished.
    """

    def __init__(self, path: str | os.PathLike[str], *, leave_to_writers: bool = False) -> None:
        self.path = paths.absolute(path)
        self._leave_to_writers = leave_to_writers
        self.seen: dict[str, File | Seen] = {}
        self.bytes_read = 0
        self._by_location: dict[str | bytes, File] = {}

    def model(self) -> File:
        return self._open(self.path, "the file")

    def data(self, location: str | bytes) -> File:
        """Return the data file at this location, or raise if ORT would refuse the location.

        The file is returned closed, because a model may have more data files than can be open at
        once.
        """
        if file := self._by_location.get(location):
            return file
        name = os.fsdecode(location)
        what = f"the data file {name!r}"
        if not name or "\0" in name:
            raise ModelError("a tensor has external data, but no usable location")
        if os.path.isabs(name):
            raise ModelError(f"{what} has an absolute path, which ONNX Runtime refuses")
        folder = os.path.dirname(self.path)
        path = host.beside(folder, name)
        allowed = (host.real_path(folder), os.path.dirname(host.real_path(self.path)))
        if not host.real_path(path).startswith(tuple(os.path.join(a, "") for a in allowed)):
            self.seen[path] = (path, signature(path))
            raise ModelError(f"{what} lies outside the model's folder, which ONNX Runtime refuses")
        self._by_location[location] = file = self._open(path, what)
        file.close()
        return file

    def _open(self, path: str, what: str) -> File:
        if not isinstance(file := self.seen.get(path), File):
            self.seen[path] = (path, signature(path))
            self.seen[path] = file = File(path, what)
            if file.writing and self._leave_to_writers:
                raise Unfinished(f"{what} is still open for writing")
        elif file.path == self.path:
            # The external data is in the model file. Closing it must not close the model's handle.
            return File(path, what)
        return file

    @property
    def opened(self) -> list[File]:
        return [file for file in self.seen.values() if isinstance(file, File)]

    @property
    def signatures(self) -> tuple[Seen, ...]:
        return tuple(
            (f.path, f.signature) if isinstance(f, File) else f for f in self.seen.values()
        )

    @property
    def trusted(self) -> bool:
        return all(file.trusted for file in self.opened) and unchanged(self.signatures)

    @property
    def writing(self) -> bool:
        return any(file.writing for file in self.opened)

    def __enter__(self) -> "Files":
        return self

    def __exit__(self, *exception: object) -> None:
        for file in (*self.opened, *self._by_location.values()):
            file.close()
