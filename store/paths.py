"""The paths under ``ORTCACHE_DIR``, creating that folder safely, and writing files atomically.

Each format has its version in its name, so that releases with different formats can share a store.
``docs/reference/store-format.md`` says what each file holds.
"""

import os
import stat
from pathlib import Path

import xxhash

from ortcache import host
from ortcache._common import paths
from ortcache._common.protocol import OrtcacheError
from ortcache.model.version import HASH_VERSION
from ortcache.store import deferred_deletes
from ortcache.store.records import TENSOR, FolderName, is_graph_file

_HINT = "set ORTCACHE_DIR to a folder for ortcache alone"
_TAG = (
    "Signature: 8a477f597d28d172789f06886806bc55\n"
    "# ortcache can rebuild what this folder holds. See https://bford.info/cachedir/\n"
)


class StorePaths:
    def __init__(self, root: str | None = None) -> None:
        self.root = Path(root or paths.cache_dir())
        self.index = self.root / "index.sqlite3"
        self.artifacts = self.root / "artifacts-v1"
        self.tensors = self.root / "tensors-v1"
        self._artifacts, self._tensors = f"{self.artifacts}{os.sep}", f"{self.tensors}{os.sep}"
        # Providers' timing caches, and the requests that were too quick to build.
        self.timing_caches = self.root / "kept-v1"
        self.unbuilt_requests = self.root / "quick-v1"
        self.copies = self.root / paths.COPIES
        self.ready = self.root / paths.READY
        self.journal = self.root / paths.JOURNAL
        self.start_log = self.root / paths.START_LOG
        self.outlines = self.root / f"outlines-v{HASH_VERSION}"
        self.staging = self.root / "staging-v1"
        # These are not in the index, because they cannot be rebuilt if it is lost.
        self.watched = self.root / "watched-v1.json"
        self.spare_watched = self.root / "spare-watched-v1.json"
        self.pins = self.root / "pins-v1.json"
        # Apps lock a byte of the first for each artifact in use, and put crash markers in the next.
        self.holds = self.root / "holds-v1"
        self.marks = self.root / "first-runs-v1"
        self.lock = self.root / paths.LOCK
        self.log = self.root / "daemon.log"
        self.socket = paths.socket_path(str(self.root))

    def place(self, folder: str, name: str) -> str:
        """The path of a file of the artifact with this folder, which may be in the pool."""
        if FolderName.parse(folder).is_pooled:
            if name.endswith(TENSOR):
                return f"{self._tensors}{name}"
            if is_graph_file(name):
                return f"{self._tensors}{folder}-{name}"
        return self._artifacts + f"{folder}/{name}".replace("/", os.sep)

    def graph_owner(self, name: str) -> str:
        """The folder of the artifact that a graph in the pool belongs to. It undoes ``place``."""
        return name.partition("-model-")[0]

    def check(self) -> bool:
        """Raise OrtcacheError if this folder cannot be the store. Return whether it is empty.

        A folder with somebody else's files is used only if it is private.
        """
        tag, root = self.root / "CACHEDIR.TAG", Path(host.real_path(str(self.root)))
        # Look at the folders before the tag: a daemon that is starting writes its tag first.
        taken = [folder for folder in self._folders() if folder.exists()]
        is_tagged = tag.is_file() and b"ortcache" in tag.read_bytes()
        if taken and not (tag.exists() or self.lock.exists() or self.index.exists()):
            raise OrtcacheError(
                f"{taken[0]} is not ortcache's, so {self.root} cannot be the cache", _HINT
            )
        is_store = is_tagged or (self.index.exists() and self.artifacts.exists())
        names = os.listdir(root) if root.is_dir() else []
        others = set(names) - {*paths.BEFORE_A_DAEMON, os.path.basename(paths.config_file())}
        if others and not is_store and not host.is_private(str(root)):
            raise OrtcacheError(
                f"{self.root} holds other files, such as {min(others)}, so it cannot be the cache",
                _HINT,
            )
        if root.is_dir() and (
            root.stat().st_mode & stat.S_ISVTX or str(root) == os.path.expanduser("~")
        ):
            raise OrtcacheError(
                f"{root} is a shared or home folder, and cannot be the cache", _HINT
            )
        if not paths.is_utf8(f"{self.root}{root}"):
            problem = f"ONNX Runtime cannot save to {self.root}, since that name is not UTF-8"
            raise OrtcacheError(problem, "set ORTCACHE_DIR to another folder")
        return not others

    def unwritable_folders(self) -> list[Path]:
        """The store's own folders that are there, but in which nothing can be built."""
        present = (folder for folder in self._folders() if folder.exists())
        return [one for one in present if not (one.is_dir() and host.may_write(str(one)))]

    def create(self) -> None:
        is_empty = self.check()
        for name in (host.real_path(str(self.root)), *host.socket_parts(self.socket)[:1]):
            _make_private(Path(name))
        # Backup tools skip a tagged folder, so one with somebody else's files is never tagged.
        if is_empty:
            (self.root / "CACHEDIR.TAG").write_text(_TAG)
            # Clients take a store with no such folder for release 0.1.0's, and wait for the daemon.
            self.ready.mkdir(mode=0o700, exist_ok=True)
        self.lock.touch()
        for folder in self._folders():
            folder.mkdir(mode=0o700, exist_ok=True)

    def _folders(self) -> tuple[Path, ...]:
        """Those from which the daemon deletes whatever it does not know."""
        return self.artifacts, self.outlines, self.staging, self.marks, self.tensors

    def outline(self, model: str) -> Path:
        return self.outlines / self.outline_name(model)

    def outline_name(self, model: str) -> str:
        return xxhash.xxh3_128_hexdigest(os.fsencode(model))


def copy_name(model: str) -> str:
    """The file name if this is a copy of a model that an app passed as bytes, and otherwise "".

    It goes by the folder's name alone, since an app may reach the store through another symlink.
    """
    folder, _, name = model.rpartition(os.sep)
    return name if folder.endswith(os.sep + paths.COPIES) else ""


def _make_private(folder: Path) -> None:
    host.make_folder(str(folder))
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or host.owner(str(folder)) != host.user_id():
        raise OrtcacheError(f"{folder} is not a folder that this user owns", _HINT)
    if not host.is_private(str(folder)):
        host.make_private(str(folder))


def write_atomically(path: Path, data: bytes, *, durable: bool = True) -> None:
    """Readers see the old content or the new. Leftovers of a crash start with a dot."""
    # On Windows, tempfile tries names without end in a folder that cannot be written.
    temporary = path.with_name(f".{os.urandom(8).hex()}")
    try:
        with open(
            host.open_file(str(temporary), os.O_WRONLY | os.O_CREAT | os.O_EXCL), "wb"
        ) as file:
            file.write(data)
        if durable:
            sync(temporary)
        move(temporary, path)
    except BaseException:
        deferred_deletes.discard([temporary])
        raise


def move(source: Path, target: str | Path) -> Path:
    """Rename, replacing any file that is there."""
    return host.retry_if_locked(source.replace, target)


def sync(path: str | Path) -> None:
    host.make_durable(path)
