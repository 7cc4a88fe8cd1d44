"""Uploading artifacts to the shared cache and downloading them, on object storage or a folder.

    v1/files/<sha256>         each distinct file once
    v1/manifests/<key>.json   written last, so an artifact is there whole or not at all

Every file is checked in both directions: against the store's checksum when it is uploaded, and
against its SHA-256 when it is downloaded.

This runs in a worker process of its own, which the daemon can end at any time.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote

import msgspec
import obstore
import xxhash
from msgspec.structs import replace
from obstore.store import LocalStore

from ortcache import host
from ortcache._common import paths
from ortcache._common.protocol import OrtcacheError, one_line
from ortcache.config.settings import Remote
from ortcache.store import artifacts, bucket, integrity
from ortcache.store.artifacts import Manifest
from ortcache.store.integrity import DamagedFile
from ortcache.store.records import TENSOR, StoredFile

MAX_MANIFEST_BYTES = 16 << 20
# Parts in flight are all the memory that a transfer needs. S3 takes 10,000 parts at most.
PART_BYTES = 8 << 20
PARTS_IN_FLIGHT = 4
MAX_PARTS = 9_000
DOWNLOAD_CHUNK_BYTES = 1 << 20
_TENSOR = re.compile("[0-9a-f]{32}" + re.escape(TENSOR))
_SECRET = re.compile("secret|key|token|password|sas|account|signature", re.IGNORECASE)

Progress = Callable[[int, int], None]


class Corrupt(OrtcacheError):
    """The remote is reachable, but one of its entries is damaged."""

    kind = "corrupt"


class NoRoom(OrtcacheError):
    """A download would not fit into the local store."""

    kind = "disk"


class Blob(msgspec.Struct, frozen=True):
    """A file in the shared cache."""

    sha256: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]
    size: Annotated[int, msgspec.Meta(ge=0)]


class Entry(msgspec.Struct, frozen=True):
    """An artifact in the shared cache, with its files by their names in the artifact."""

    manifest: Manifest
    blobs: dict[str, Blob]


class SharedCache:
    def __init__(self, settings: Remote) -> None:
        self._settings = settings
        self._store: Any = None
        self._region: str | None = None
        # The path, if the remote is a folder.
        self._folder = None
        if settings.url and settings.url.startswith("file://"):
            folder = settings.url.removeprefix("file://")
            self._folder = folder if os.path.isdir(folder) else unquote(folder)

    def push(self, folder: Path, places: dict[str, str], force: bool, progress: Progress) -> int:
        """Upload the files in ``places`` as one artifact, and return how many bytes were sent.

        Raises DamagedFile, also if the remote has the artifact already. With ``force``, files are
        sent even if the remote has them.
        """
        manifest = artifacts.read_manifest(folder)
        if manifest is None or not places.keys() <= manifest.files.keys():
            raise Corrupt("the artifact was removed meanwhile")
        if self._folder:
            # The daemon's own umask would shut the team out. Follow the folder's mode instead.
            mode = os.stat(self._folder).st_mode if os.path.isdir(self._folder) else 0o755
            os.umask(~mode & 0o777 | 0o002)
        total, done, sent = sum(manifest.files[name].size for name in places), 0, 0

        def report(bytes_of_file: int = 0) -> None:
            progress(done + bytes_of_file, total)

        blobs = {
            name: _checked_blob(name, Path(place), manifest.files[name], report)
            for name, place in places.items()
        }
        with self._connected():
            # Asked even with ``force``, since this request finds the bucket's region.
            if self._is_complete(manifest.key, report) and not force:
                return 0
            for name, blob in blobs.items():
                if force or not self._has(blob, report):
                    self._upload(name, Path(places[name]), manifest.files[name], blob, report)
                    sent += blob.size
                done += blob.size
            entry = msgspec.json.encode(Entry(replace(manifest, files={}), blobs))
            obstore.put(self._store, _manifest_name(manifest.key), entry)
            return sent + len(entry)

    def pull(
        self, key: str, folder: Path, pool: Path, room: int, progress: Progress
    ) -> tuple[Manifest, dict[str, str]] | None:
        """Download an artifact into ``folder``, and return its manifest and checksums.

        Return None if the remote does not have it. Tensors that the local ``pool`` already has are
        copied from there. ``room`` is the most bytes that the artifact may take.
        """
        if self._folder and not os.path.isdir(self._folder):
            return None
        with self._connected():
            entry = self._entry(key)
            if entry is None:
                return None
            total = sum(blob.size for blob in entry.blobs.values())
            if total > room:
                raise NoRoom(f"the shared cache's artifact of {total:,} bytes does not fit here")
            checksums, done = {}, 0
            for name, blob in entry.blobs.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                sources = [self._download(name, blob)]
                if _TENSOR.fullmatch(name) and (pool / name).is_file():
                    sources.insert(0, _blocks_if_readable(pool / name))
                for chunks in sources:
                    digests = _Digests()
                    with host.retry_if_locked((folder / name).open, "wb") as file:
                        for chunk in chunks:
                            file.write(chunk)
                            digests.update(chunk)
                            progress(done + digests.size, total)
                    if digests.blob() == blob:
                        break
                else:
                    raise Corrupt(f"its copy of {name} does not match its SHA-256")
                checksums[name] = digests.xxh3.hexdigest()
                if _TENSOR.fullmatch(name) and name != checksums[name] + TENSOR:
                    raise Corrupt(f"its copy of {name} is not what its name says")
                done += blob.size
            return entry.manifest, checksums

    def _entry(self, key: str) -> Entry | None:
        if (found := self._get(_manifest_name(key))) is None:
            return None
        if found.meta["size"] > MAX_MANIFEST_BYTES:
            raise Corrupt("its manifest is too large")
        try:
            entry = msgspec.json.decode(bytes(found.bytes()), type=Entry)
        except msgspec.MsgspecError as error:
            raise Corrupt(f"its manifest cannot be read: {error}") from error
        if entry.manifest.key != key:
            raise Corrupt("its manifest belongs to another key")
        for name in entry.blobs:
            if not paths.stays_inside(name) or name.lower() == artifacts.MANIFEST:
                raise Corrupt(f"its manifest names {name!r}, which is outside the artifact")
        return entry

    def _is_complete(self, key: str, report: Callable[[], None]) -> bool:
        """Whether the remote has this artifact with all its files."""
        try:
            entry = self._entry(key)
        except Corrupt:
            return False
        return entry is not None and all(self._has(blob, report) for blob in entry.blobs.values())

    def _has(self, blob: Blob, report: Callable[[], None]) -> bool:
        """Whether the remote has an intact copy of this file.

        A copy in a folder is read and compared. Object storage guards its content with checksums
        of its own and charges for downloads, so there only the size is compared.
        """
        if self._folder:
            path, digests = Path(self._folder, _blob_name(blob)), _Digests()
            for block in _blocks_if_readable(path):
                digests.update(block)
                report()
            return path.exists() and digests.blob() == blob
        try:
            return obstore.head(self._store, _blob_name(blob))["size"] == blob.size
        except Exception as error:
            if bucket.is_absent(error):
                return False
            raise

    def _get(self, name: str) -> Any:
        """Return the object, or None. If the region is wrong, find the right one and try again."""
        try:
            return obstore.get(self._store, name)
        except Exception as error:
            if bucket.is_absent(error):
                return None
            if self._region or not (region := bucket.right_region(self._settings, error)):
                raise
        self._region, self._store = region, bucket.open_store(self._settings, region)
        return self._get(name)

    def _download(self, name: str, blob: Blob) -> Iterator[Any]:
        if (found := self._get(_blob_name(blob))) is None:
            raise Corrupt(f"its copy of {name} is missing")
        if found.meta["size"] != blob.size:
            raise Corrupt(f"its copy of {name} has the wrong size")
        yield from found.stream(min_chunk_size=DOWNLOAD_CHUNK_BYTES)

    def _upload(
        self, name: str, path: Path, expected: StoredFile, blob: Blob, report: Callable[[int], None]
    ) -> None:
        """The file is checked again as it is sent. If that fails, the object never appears."""
        part_bytes = max(PART_BYTES, blob.size // MAX_PARTS)

        def parts() -> Iterator[bytes]:
            checksum = xxhash.xxh3_128()
            with integrity.reading(name), path.open("rb") as file:
                while data := file.read(part_bytes):
                    checksum.update(data)
                    report(file.tell())
                    yield data
            if checksum.hexdigest() != expected.checksum:
                raise DamagedFile(name)

        obstore.put(
            self._store,
            _blob_name(blob),
            parts() if blob.size > part_bytes else b"".join(parts()),
            chunk_size=part_bytes,
            max_concurrency=PARTS_IN_FLIGHT,
        )

    @contextmanager
    def _connected(self) -> Iterator[None]:
        """Open the remote if necessary, and turn its errors into messages without secrets."""
        try:
            if self._store is None:
                folder = self._folder and LocalStore(self._folder, mkdir=True)
                self._store = folder or bucket.open_store(self._settings)
            yield
        except OrtcacheError:
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno:
                raise  # an error of the local disk
            raise OrtcacheError(self._redacted(error)) from None

    def _redacted(self, error: Exception) -> str:
        # What follows the first paragraph is a dump of the request; a server's reply may echo keys.
        text = str(error).partition("\n\nDebug source")[0]
        code = re.search(r"<Code>(\w+)</Code>", text)
        text = text.partition("<")[0] + (code[1] if code else "")
        text = re.sub(r"(https?://[^\s?]+)\?\S+", r"\1", text)
        for name, value in {**os.environ, **self._settings.options}.items():
            if _SECRET.search(name) and len(str(value)) >= 4:
                text = text.replace(str(value), "***")
        return one_line(text, 400)


class _Digests:
    """The shared cache's SHA-256 and the store's checksum, computed in one pass."""

    def __init__(self) -> None:
        self.sha256, self.xxh3, self.size = hashlib.sha256(), xxhash.xxh3_128(), 0

    def update(self, data: Any) -> None:
        view = memoryview(data)
        self.sha256.update(view)
        self.xxh3.update(view)
        self.size += view.nbytes

    def blob(self) -> Blob:
        return Blob(self.sha256.hexdigest(), self.size)


def _checked_blob(name: str, path: Path, expected: StoredFile, report: Callable[[], None]) -> Blob:
    """Compute a stored file's SHA-256, from bytes that have the right checksum."""
    digests = _Digests()
    with integrity.reading(name):
        for block in artifacts.blocks(path):
            digests.update(block)
            report()
    if digests.xxh3.hexdigest() != expected.checksum:
        raise DamagedFile(name)
    return digests.blob()


def _blocks_if_readable(file: Path) -> Iterator[memoryview]:
    """The file may be missing or vanish. Its digest then tells the caller that it is of no use."""
    with suppress(OSError):
        yield from artifacts.blocks(file)


def _manifest_name(key: str) -> str:
    return f"v1/manifests/{key}.json"


def _blob_name(blob: Blob) -> str:
    return f"v1/files/{blob.sha256}"
