"""Checking a file as it leaves the store, by `export` or `push`.

A hit relies on stat, which cannot see bit rot. A copy gets new digests and goes to other machines,
so its bytes are first compared with the checksum that was taken when the artifact was built.
"""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ortcache._common.protocol import OrtcacheError
from ortcache.store import artifacts
from ortcache.store.records import StoredFile


class DamagedFile(OrtcacheError):
    """A file of a stored artifact is not what was built."""

    kind = "damaged"

    def __init__(self, name: str) -> None:
        super().__init__(
            f"its artifact was damaged: {name} is missing or has the wrong checksum",
            "run `ortcache verify`; if this happens again, check the disk",
        )


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Report a stored file as damaged if it is missing, or if the disk cannot read it."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.EIO):
            raise DamagedFile(name) from error
        raise


def check(name: str, path: Path, expected: StoredFile) -> None:
    """Raise DamagedFile unless the file has the size and the checksum that its manifest lists."""
    with reading(name):
        if (path.stat().st_size, artifacts.checksum(path)) != (expected.size, expected.checksum):
            raise DamagedFile(name)
