"""The folders of artifacts. Each is staged, sealed, renamed into place, and later renamed away.

Each folder describes itself in a manifest, so the index can be rebuilt from the disk. Its files
never change. Only graph files for other metadata come and go, each by one rename.
"""

import errno
import json
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import xxhash
from msgspec.structs import replace

from ortcache import host
from ortcache._bookkeeping import holds
from ortcache._common import paths
from ortcache._common.buffers import read_buffer
from ortcache._common.signature import Signature, signature
from ortcache.store import deferred_deletes
from ortcache.store.paths import StorePaths, sync, write_atomically
from ortcache.store.records import EP_CACHE as EP_CACHE
from ortcache.store.records import TENSOR, Artifact, StoredFile

MANIFEST = "manifest.json"
_BLOCK_BYTES = 256 << 10
# Syncing in parallel lets one commit of the file system's journal serve several files.
_SYNCS_AT_ONCE = 8


class Manifest(msgspec.Struct, frozen=True):
    key: str
    kind: str
    label: str
    # Inputs, outputs and overridable initializers, as ORT shows them for the source.
    interface: list[Any]
    plain_seconds: float
    files: dict[str, StoredFile] = {}
    load_seconds: float = 0.0


@contextmanager
def staging(store: StorePaths) -> Iterator[Path]:
    """A scratch folder on the store's file system. After a crash, the next start deletes it."""
    store.staging.mkdir(exist_ok=True)
    (folder := store.staging / os.urandom(4).hex()).mkdir(mode=0o700)
    try:
        yield folder
    finally:
        deferred_deletes.discard([folder])


def listing(folder: Path) -> list[str]:
    """Every file below the folder but the manifest, by its relative name."""
    found = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return sorted(name for name in found if name != MANIFEST)


def signatures(folder: Path) -> dict[str, Signature | None]:
    return {name: signature(folder / name) for name in listing(folder)}


def blocks(path: Path) -> Iterator[memoryview]:
    buffer = read_buffer(_BLOCK_BYTES)
    with host.retry_if_locked(lambda: path.open("rb", buffering=0)) as file:
        while count := file.readinto(buffer):
            yield buffer[:count]


def checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    for block in blocks(path):
        digest.update(block)
    return digest.hexdigest()


def flush_ahead(folder: Path) -> None:
    """Start the syncs that ``seal`` will wait for, unless open files would lock ORT out."""
    if not host.LOCKS_OPEN_FILES:
        _in_background(lambda: list(map(sync, (folder / name for name in listing(folder)))))


def _in_background(work: Callable[[], object]) -> None:
    def attempt() -> None:
        with suppress(OSError):
            work()

    with suppress(RuntimeError):  # no thread can start
        threading.Thread(target=attempt, daemon=True).start()


def tensor_name(path: Path) -> str:
    return checksum(path) + TENSOR


def seal(folder: Path, known: dict[str, str] | None = None) -> dict[str, StoredFile]:
    """Make staged files read-only and durable, and compute the checksums that are not known."""
    files, names = {}, listing(folder)
    with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:
        synced = pool.map(sync, [folder / name for name in names])
        for name in names:
            path = folder / name
            if not name.startswith(EP_CACHE + "/"):
                host.make_read_only(path)
            files[name] = StoredFile(path.stat().st_size, (known or {}).get(name) or checksum(path))
        list(synced)
    return files


def check(files: dict[str, StoredFile]) -> dict[str, StoredFile | None]:
    """Return, by path, each file with its present signature, or None if its checksum is wrong."""
    checked: dict[str, StoredFile | None] = dict.fromkeys(files)
    for name, file in files.items():
        path, before = Path(name), signature(name)
        with suppress(FileNotFoundError):
            if path.is_file() and checksum(path) == file.checksum and signature(path) == before:
                checked[name] = replace(file, signature=before)
    return checked


def read_manifest(folder: Path) -> Manifest | None:
    try:
        return msgspec.convert(
            json.loads(host.retry_if_locked((folder / MANIFEST).read_bytes)), Manifest
        )
    except (OSError, ValueError, msgspec.ValidationError):
        return None


def write_manifest(folder: Path, manifest: Manifest) -> None:
    # Signatures hold only on this disk, and the folder may be copied into a container image.
    files = {name: replace(file, signature=None) for name, file in manifest.files.items()}
    text = json.dumps(msgspec.to_builtins(replace(manifest, files=files)), indent=1)
    write_atomically(folder / MANIFEST, text.encode())
    sync(folder)


def index_row(folder: str, manifest: Manifest, used: float) -> Artifact:
    """The index's row for the artifact in this folder."""
    return Artifact(
        key=manifest.key,
        folder=folder,
        kind=manifest.kind,
        label=manifest.label,
        files=manifest.files,
        plain_seconds=manifest.plain_seconds,
        used=used,
    )


def is_held(store: StorePaths, folder: Path) -> bool:
    """Whether a session uses it. Release 0.1.0's client and third-party ones lock the folder."""
    return is_locked(store, holds.byte_of(folder.name)) or paths.is_locked(str(folder))


def is_locked(store: StorePaths, byte: int) -> bool:
    """Whether an app has locked this byte of the file of holds."""
    try:
        with open(store.holds, "rb", 0, opener=host.open_file) as file:
            return host.is_byte_locked(file.fileno(), byte)
    except FileNotFoundError:
        return False


def is_being_written(path: str) -> bool:
    fd = host.open_to_read(path)
    try:
        return bool(host.has_writer(fd))
    finally:
        host.stop_reading(fd)


def is_link(path: str) -> bool:
    """Whether the file is a symbolic link, or has a hard link."""
    with suppress(OSError):
        return os.path.islink(path) or os.stat(path).st_nlink > 1
    return False


def stage(staged: Path, places: dict[str, str]) -> None:
    """Copy an artifact's files. ORT would refuse a branch's data behind a hard link."""
    for name, place in places.items():
        (staged / name).parent.mkdir(parents=True, exist_ok=True)
        host.retry_if_locked(shutil.copyfile, place, staged / name)


def remove(store: StorePaths, folder: Path) -> None:
    """Rename it first, so that no partial artifact is left. Live sessions keep their mappings."""
    doomed = store.staging / f"removed-{folder.name}"
    try:
        folder.rename(doomed)
    except OSError:
        # A full disk refuses a rename, and so does Windows while a file in the folder is open.
        # Without its manifest, what remains is never taken for an artifact.
        deferred_deletes.try_to_delete(folder / MANIFEST)
        doomed = folder
    deferred_deletes.discard([doomed])


def delete(doomed: Iterable[Path]) -> None:
    """Delete files that no session uses. Raises OSError if one cannot be deleted."""

    def attempt(path: Path) -> None:
        if not deferred_deletes.try_to_delete(path):
            raise PermissionError(errno.EACCES, f"{path} cannot be deleted")

    for path in doomed:
        host.retry_if_locked(attempt, path)
