"""The shared cache as a set of named objects, on object storage or in a folder.

v1/files/<sha256>         each distinct file once
v1/manifests/<key>.json   an entry; written last, so an artifact is there whole or not at all
v1/claims/<name>.<n>      who is building a key, or collecting garbage (``claims.py``)
v1/uploads/<id>           the files that an upload in progress relies on
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import obstore
from obstore.exceptions import AlreadyExistsError
from obstore.store import LocalStore

from ortcache._common.protocol import OrtcacheError, one_line
from ortcache.config.settings import Remote
from ortcache.store import bucket

FILES, MANIFESTS, CLAIMS, UPLOADS = "v1/files", "v1/manifests", "v1/claims", "v1/uploads"
MAX_TEXT_BYTES = 16 << 20
_SECRET = re.compile("secret|key|token|password|sas|account|signature", re.IGNORECASE)


class Corrupt(OrtcacheError):
    """The remote is reachable, but one of its entries is damaged."""

    kind = "corrupt"


class Listed(NamedTuple):
    size: int
    # In seconds since the epoch, by the remote's own clock.
    modified: float
    version: str | None


class Objects:
    """A connection to the shared cache. Call its methods inside ``with connected():``."""

    def __init__(self, settings: Remote, *, for_gc: bool = False) -> None:
        """For gc, each request has a time limit, and a denial never counts as a missing object."""
        self.settings, self._for_gc = settings, for_gc
        self.store: Any = None
        self._region: str | None = None
        # The path, if the remote is a folder.
        self.folder = None
        if settings.url and settings.url.startswith("file://"):
            folder = settings.url.removeprefix("file://")
            self.folder = folder if os.path.isdir(folder) else unquote(folder)

    @property
    def is_missing(self) -> bool:
        """Whether it is a folder that no upload has created yet."""
        return bool(self.folder and not os.path.isdir(self.folder))

    @contextmanager
    def connected(self, *, to_write: bool = False) -> Iterator[None]:
        """Open the remote if necessary, and turn its errors into messages without secrets."""
        if to_write and self.folder:
            # The daemon's own umask would shut the team out. Follow the folder's mode instead.
            mode = 0o755 if self.is_missing else os.stat(self.folder).st_mode
            os.umask(~mode & 0o777 | 0o002)
        try:
            if self.store is None:
                folder = self.folder and LocalStore(self.folder, mkdir=True)
                self.store = folder or self._open_bucket()
            yield
        except OrtcacheError:
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno:
                raise  # an error of the local disk
            raise OrtcacheError(self._redacted(error)) from None

    def get(self, name: str) -> Any:
        """Return the object, or None. If the region is wrong, find the right one and try again."""
        try:
            return obstore.get(self.store, name)
        except Exception as error:
            if bucket.is_absent(error, may_list=self._for_gc):
                return None
            if self._region or not (region := bucket.right_region(self.settings, error)):
                raise
        self._region = region
        self.store = self._open_bucket()
        return self.get(name)

    def read(self, name: str) -> bytes | None:
        """Return the content of a small object."""
        if (found := self.get(name)) is None:
            return None
        if found.meta["size"] > MAX_TEXT_BYTES:
            raise Corrupt(f"its {name} is too large")
        return bytes(found.bytes())

    def head(self, name: str) -> Listed | None:
        try:
            return _listed(obstore.head(self.store, name))
        except Exception as error:
            if bucket.is_absent(error, may_list=self._for_gc):
                return None
            raise

    def list(self, folder: str) -> dict[str, Listed]:
        pages = obstore.list(self.store, folder)
        return {item["path"]: _listed(item) for page in pages for item in page}

    def put(self, name: str, data: Any, **options: Any) -> None:
        obstore.put(self.store, name, data, **options)

    def create(self, name: str, data: bytes) -> None:
        """Write the object only if it does not exist. Some S3 servers ignore that condition."""
        with suppress(AlreadyExistsError):
            obstore.put(self.store, name, data, mode="create")

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            obstore.delete(self.store, name)

    def withdraw(self, name: str) -> None:
        """Delete the object. A writer that has no right to do so leaves it empty instead."""
        try:
            self.delete(name)
        except obstore.exceptions.BaseError:
            self.put(name, b"")

    def delete_partial_files(self, before: float) -> None:
        """In a folder, a killed upload leaves a file such as ``<name>#1``, which no list shows."""
        for file in Path(self.folder).glob("v1/*/*#*") if self.folder else ():
            with suppress(FileNotFoundError):
                if file.stat().st_mtime < before:
                    file.unlink()

    def _open_bucket(self) -> Any:
        return bucket.open_store(self.settings, self._region, limits_requests=self._for_gc)

    def _redacted(self, error: Exception) -> str:
        # What follows the first paragraph is a dump of the request; a server's reply may echo keys.
        text = str(error).partition("\n\nDebug source")[0]
        code = re.search(r"<Code>(\w+)</Code>", text)
        text = text.partition("<")[0] + (code[1] if code else "")
        text = re.sub(r"(https?://[^\s?]+)\?\S+", r"\1", text)
        for name, value in {**os.environ, **self.settings.options}.items():
            if _SECRET.search(name) and len(str(value)) >= 4:
                text = text.replace(str(value), "***")
        return one_line(text, 400)


def _listed(item: Any) -> Listed:
    return Listed(item["size"], item["last_modified"].timestamp(), item["e_tag"])
