"""Uploading artifacts to the shared cache and downloading them. ``objects.py`` has its layout.

Every file is checked in both directions: against the store's checksum when it is uploaded, and
against its SHA-256 when it is downloaded. A signature is checked before anything is downloaded.

This runs in a worker process of its own, which the daemon can end at any time.
"""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
import xxhash
from msgspec.structs import replace

from ortcache import host
from ortcache._common import paths
from ortcache._common.protocol import OrtcacheError
from ortcache.config.settings import Remote
from ortcache.store import artifacts, integrity, remote_extra
from ortcache.store.artifacts import Manifest
from ortcache.store.claims import COLLECTING, Claim
from ortcache.store.integrity import DamagedFile
from ortcache.store.objects import FILES, MANIFESTS, UPLOADS, Corrupt, Objects
from ortcache.store.records import SIGNATURES, TENSOR, StoredFile

if TYPE_CHECKING:
    from ortcache.store.signing import Signer

# Parts in flight are all the memory that a transfer needs. S3 takes 10,000 parts at most.
PART_BYTES = 8 << 20
PARTS_IN_FLIGHT = 4
MAX_PARTS = 9_000
DOWNLOAD_CHUNK_BYTES = 1 << 20
# If this many machines in turn have not delivered, the model probably fails on all of them.
MAX_BUILDERS_AWAITED = 2
_TENSOR = re.compile("[0-9a-f]{32}" + re.escape(TENSOR))

Json = dict[str, Any]
Progress = Callable[[int, int], None]


class Untrusted(OrtcacheError):
    """An entry lacks the signature that the settings require."""

    kind = "untrusted"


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
        self._objects = Objects(settings)
        self._claim: Claim | None = None

    def push(
        self, keys: list[str], folder: Path, places: dict[str, str], force: bool, progress: Progress
    ) -> int:
        """Upload the files in ``places`` as one artifact, and return how many bytes were sent.

        It gets an entry under each key. Nothing is sent if the first key's entry is complete, and
        signed by us if we sign. With ``force``, everything is. Raises DamagedFile in either case.
        """
        manifest = artifacts.read_manifest(folder)
        if manifest is None or not places.keys() <= manifest.files.keys():
            raise Corrupt("the artifact was removed meanwhile")
        total, done, sent = sum(manifest.files[name].size for name in places), 0, 0

        def report(bytes_of_file: int = 0) -> None:
            progress(done + bytes_of_file, total)

        blobs = {
            name: _checked_blob(name, Path(place), manifest.files[name], report)
            for name, place in places.items()
        }
        with self._objects.connected(to_write=True):
            # Asked even with ``force``, since this request finds the bucket's region.
            if self._is_complete(keys[0], report) and not force:
                return 0
            with self._protected_from_gc(blobs, report):
                for name, blob in blobs.items():
                    if force or not self._has(blob, report):
                        self._upload(name, Path(places[name]), manifest.files[name], blob, report)
                        sent += blob.size
                    done += blob.size
                for key in reversed(keys):
                    sent += self._write_entry(Entry(replace(manifest, key=key, files={}), blobs))
            return sent

    def claim(
        self, keys: list[str], seconds: float, progress: Progress
    ) -> Literal["claimed", "present", "unclaimed"]:
        """Wait while another machine holds the claim on the first key, for at most so many seconds.

        A machine that uploads its builds then takes the claim, unless any key has an entry.
        ``progress`` is called only while it waits.
        """
        may_take, deadline = self._settings.upload, time.monotonic() + seconds
        if self._objects.is_missing and not may_take:
            return "unclaimed"
        self._claim = claim = Claim(self._objects, keys[0])
        with self._objects.connected(to_write=may_take):
            while True:
                is_held = claim.is_held_by_another()
                if is_held and not may_take and claim.looks_abandoned():
                    is_held = False
                # A holder uploads before it releases, so the entry is looked for last.
                if not is_held and may_take and not self._has_usable_entry(keys):
                    is_held = not claim.take()
                if self._has_usable_entry(keys):
                    claim.release()
                    return "present"
                if claim.is_ours:
                    return "claimed"
                is_futile = len(claim.other_owners) > MAX_BUILDERS_AWAITED
                # A claim that can be neither taken nor seen is one that we have no right to read.
                is_futile |= not (claim.other_owners or claim.is_held_by_another())
                if not is_held or is_futile or time.monotonic() > deadline:
                    return "unclaimed"
                progress(0, 0)
                claim.pause()

    def renew_claim(self) -> None:
        if self._claim and self._claim.is_ours:
            with self._objects.connected():
                self._claim.renew()

    def release_claim(self) -> None:
        if self._claim and self._claim.is_ours:
            with self._objects.connected():
                self._claim.release()

    def pull(
        self, keys: list[str], folder: Path, pool: Path, room: int, progress: Progress
    ) -> tuple[Manifest, dict[str, str]] | None:
        """Download the artifact of the first of these keys that has one into ``folder``.

        Return its manifest and checksums, or None. Tensors that the local ``pool`` already has are
        copied from there. ``room`` is the most bytes that the artifact may take.
        """
        if self._objects.is_missing:
            return None
        with self._objects.connected():
            if not (entry := self._first_entry(keys)):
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

    @cached_property
    def _signer(self) -> "Signer | None":
        if not self._settings.signing_key:
            return None
        with remote_extra.required():
            from ortcache.store.signing import Signer
        return Signer(self._settings.signing_key)

    @property
    def _trusted_keys(self) -> list[str]:
        """A machine that signs must not download, and then sign, what anybody has written."""
        if not self._settings.trusted_keys and self._signer:
            return [self._signer.public_key]
        return list(self._settings.trusted_keys)

    def _document(self, key: str) -> Json | None:
        if (text := self._objects.read(_manifest_name(key))) is None:
            return None
        try:
            return msgspec.json.decode(text, type=Json)
        except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
            raise Corrupt(f"its manifest cannot be read: {error}") from error

    def _entry(self, key: str, trusted_keys: list[str]) -> Entry | None:
        """With no ``trusted_keys``, it need not be signed."""
        if (document := self._document(key)) is None:
            return None
        if trusted_keys:
            with remote_extra.required():
                from ortcache.store import signing
            if problem := signing.refusal(document, trusted_keys):
                raise Untrusted(problem)
        try:
            entry = msgspec.convert(document, Entry)
        except msgspec.MsgspecError as error:
            raise Corrupt(f"its manifest cannot be read: {error}") from error
        if entry.manifest.key != key and trusted_keys:
            raise Untrusted("it was signed for another key, and has been moved")
        if entry.manifest.key != key:
            raise Corrupt("its manifest belongs to another key")
        for name in entry.blobs:
            if not paths.stays_inside(name) or name.lower() == artifacts.MANIFEST:
                raise Corrupt(f"its manifest names {name!r}, which is outside the artifact")
        return entry

    def _first_entry(self, keys: list[str]) -> Entry | None:
        entries = (self._entry(key, self._trusted_keys) for key in keys)
        return next(filter(None, entries), None)

    def _has_usable_entry(self, keys: list[str]) -> bool:
        try:
            return self._first_entry(keys) is not None
        except (Corrupt, Untrusted):
            return False

    def _is_complete(self, key: str, report: Callable[[], None]) -> bool:
        """Whether the remote has this artifact with all its files, and our signature if we sign."""
        try:
            entry = self._entry(key, [self._signer.public_key] if self._signer else [])
        except (Corrupt, Untrusted):
            return False
        return entry is not None and all(self._has(blob, report) for blob in entry.blobs.values())

    def _write_entry(self, entry: Entry) -> int:
        """Return its size. If the same entry is there already, it keeps its signatures."""
        key, document = entry.manifest.key, msgspec.json.decode(msgspec.json.encode(entry))
        with suppress(Corrupt):
            old = self._document(key) or {}
            if old | {SIGNATURES: None} == document | {SIGNATURES: None}:
                document = old
        text = msgspec.json.encode(self._signer.signed(document) if self._signer else document)
        self._objects.put(_manifest_name(key), text)
        return len(text)

    @contextmanager
    def _protected_from_gc(
        self, blobs: dict[str, Blob], report: Callable[[], None]
    ) -> Iterator[None]:
        """Keep `gc --remote` from deleting these files, as ``remote_gc.py`` explains."""
        name = f"{UPLOADS}/{os.urandom(16).hex()}"
        self._objects.put(name, "".join(f"{blob.sha256}\n" for blob in blobs.values()).encode())
        try:
            collecting = Claim(self._objects, COLLECTING)
            while collecting.is_held_by_another():
                report()
                collecting.pause()
            # Otherwise every later upload would wait for a gc that has died.
            if collecting.has_expired() and collecting.take():
                collecting.release()
            yield
        finally:
            with suppress(Exception):  # gc removes it after a day
                self._objects.withdraw(name)

    def _has(self, blob: Blob, report: Callable[[], None]) -> bool:
        """Whether the remote has an intact copy of this file.

        A copy in a folder is read and compared. Object storage guards its content with checksums
        of its own and charges for downloads, so there only the size is compared.
        """
        if self._objects.folder:
            path, digests = Path(self._objects.folder, _blob_name(blob)), _Digests()
            for block in _blocks_if_readable(path):
                digests.update(block)
                report()
            return path.exists() and digests.blob() == blob
        found = self._objects.head(_blob_name(blob))
        return found is not None and found.size == blob.size

    def _download(self, name: str, blob: Blob) -> Iterator[Any]:
        if (found := self._objects.get(_blob_name(blob))) is None:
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

        self._objects.put(
            _blob_name(blob),
            parts() if blob.size > part_bytes else b"".join(parts()),
            chunk_size=part_bytes,
            max_concurrency=PARTS_IN_FLIGHT,
        )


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
    return f"{MANIFESTS}/{key}.json"


def _blob_name(blob: Blob) -> str:
    return f"{FILES}/{blob.sha256}"
