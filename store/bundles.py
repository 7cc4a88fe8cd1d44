"""Writing and checking bundles, in the format that ``docs/reference/bundle-format.md`` specifies.

Every file but the index is named by its content and never changes, and an entry is written after
all the files that it names. So apps can use a bundle while it grows, and an export can be
interrupted anywhere.

A bundle's SHA-256 digests are computed during the export, so they would vouch for damaged bytes as
well as for sound ones. Two rules prevent that:

- Each file of the artifact is compared with the store's checksum, and each copy with its SHA-256.
- An existing entry is never believed merely because its own digests match. It stays only if it has
  the files that the checked artifact yields. Release 0.2.0 did not check what it exported.
"""

import contextlib
import json
import os
import re
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from ortcache import host
from ortcache._common import bundle_format, bundle_index, content
from ortcache._common.bundle_format import ENTRIES, MARKER, Unfit
from ortcache._common.protocol import OrtcacheError
from ortcache.model import branch_weights
from ortcache.model.external_data import Span
from ortcache.model.proto import pb
from ortcache.model.reproducible import canonical
from ortcache.store import artifacts, integrity
from ortcache.store.integrity import DamagedFile
from ortcache.store.paths import move, sync
from ortcache.store.records import TENSOR

Json = dict[str, Any]
# Each call reads a file's content from its start.
Blocks = Callable[[], Iterator[bytes]]

# Every file has this time, so that equal bundles make equal image layers. Zip starts in 1980.
EPOCH = 315_619_200
_PARTIAL = ".ortcache-partial"
# Without this file, git may take a tensor for text, and change its line ends.
_GIT_ATTRIBUTES = ".gitattributes"
# This must divide content.PIECE_BYTES, so that no block belongs to two digests.
_BLOCK_BYTES = 1 << 20
_SYNCS_AT_ONCE = 8
_ENTRY_NAME = re.compile(r"\d+-[0-9a-f]{32}\.json")
_TENSOR_NAME = re.compile("[0-9a-f]{32}" + re.escape(TENSOR))
_LINKED_BRANCH = (
    "its files are links, which ORT refuses for a weight in a branch; "
    "install the bundle by copying, or `ortcache rm` the model and export it again"
)
_USAGE_HINT = "name a bundle, or a new or empty folder, and then the models"
# Two entries that agree in these parts serve the same requests.
_CONDITIONS = ("source", "request", "toolchain", "recipe", "portable")


def source(paths: list[str], digests: content.Digests) -> list[Json]:
    """Describe a model and its data files for an entry. The model comes first in ``paths``."""
    found, folder = digests.of(paths), os.path.dirname(paths[0])
    locations = [path.removeprefix(folder).replace(os.sep, "/").lstrip("/") for path in paths[1:]]
    return [
        {
            "location": location,
            "size": os.path.getsize(path),
            "sample": content.sample(path),
            "sha256": found[path],
        }
        for location, path in zip(["", *locations], paths, strict=True)
    ]


def damage(folder: str, entry: Json, digests: content.Digests) -> str | None:
    """Return what is wrong with an entry's files, or None if they are as the entry describes."""
    try:
        bundle_format.check_sizes(folder, entry)
        bundle_format.check_digests(folder, entry["files"], digests)
        for name in entry["files"]:
            if not bundle_format.is_beside(f"{folder}/{name}", f"{folder}/{entry['graph']}"):
                raise Unfit(f"its file {name} is a link to elsewhere, which ORT does not follow")
        is_linked = any(
            artifacts.is_link(f"{folder}/{name}")
            for name in entry["files"]
            if name.endswith(TENSOR)
        )
        if is_linked and branch_weights.has_external(
            pb.ModelProto.FromString(Path(folder, entry["graph"]).read_bytes())
        ):
            raise Unfit(_LINKED_BRANCH)
    except (OrtcacheError, OSError) as error:
        return str(error)
    return None


@dataclass(frozen=True)
class Stored:
    """An artifact in the store."""

    folder: Path
    graph: str
    # The path of each of its other files, by the name that the graph uses.
    places: dict[str, str]


@contextlib.contextmanager
def writing(folder: str) -> Iterator["Writer"]:
    """Open a bundle, or create it. Exports into the same bundle take turns."""
    root = Path(folder)
    if root.exists() and not root.is_dir():
        raise OrtcacheError(f"{folder} is no folder", _USAGE_HINT)
    _make_folder(root)
    while (lock := host.lock_folder(folder)) is None:
        time.sleep(0.1)
    try:
        writer = Writer(root)
        try:
            yield writer
        finally:
            writer.tidy()
    finally:
        os.close(lock)


class Writer:
    """Adds entries to a bundle, each in two steps: ``copy`` and then ``commit``."""

    def __init__(self, root: Path) -> None:
        self.added_bytes = 0
        self._root = root
        self._digests = content.Digests()
        self._unsynced: set[Path] = set()
        self._committed: list[Json] = []
        # The tensors that were deleted because an earlier export had copied them damaged.
        self._deleted_tensors: set[str] = set()
        try:
            bundle_format.entry_names(str(root))
        except bundle_format.Later as error:
            raise OrtcacheError(f"{root} cannot be added to: {error}", _USAGE_HINT) from error
        except Unfit:
            self._write_marker()
        if not os.path.lexists(root / _GIT_ATTRIBUTES):
            self._put(_GIT_ATTRIBUTES, _from_bytes(b"* -text\n"))

    def copy(self, wanted: Json, artifact: Stored, clues: str) -> Json:
        """Add the files that the bundle lacks, and return the entry to commit. Raises DamagedFile.

        ``wanted`` is that entry without its files, and ``clues`` are its model's for the index.
        """
        if earlier := next((e for e in self._committed if _serve_same_requests(e, wanted)), None):
            return earlier
        checked = _read_checked(artifact, with_provider_files=bool(wanted["rules"]["drivers"]))
        entry, files = _lay_out(checked, wanted)
        # An entry for the same requests may have another model name or other load options.
        for _, old in self._entries_like(wanted, clues):
            if (
                old
                and _serve_same_requests(old, wanted)
                and all(old.get(part) == wanted.get(part) for part in ("slower", "rules"))
            ):
                expected, old_files = _lay_out(checked, old)
                if expected == old:
                    entry, files = old, old_files
        self._digests.begin(
            str(self._root / name) for name in files if self._is_ordinary_file(name)
        )
        for name, file in files.items():
            self._put(name, file)
        return entry

    def commit(self, entry: Json, clues: str) -> None:
        """Write the entry, and remove those that are damaged or that it supersedes."""
        text = _json_text(entry)
        name = bundle_format.entry_name(_model_size(entry), text)
        others = dict(self._entries_like(entry, clues))
        others.pop(name, None)
        self._sync()
        self._put(f"{ENTRIES}/{name}", _from_bytes(text))
        self._sync()
        self._committed.append(entry)
        for old_name, old in others.items():
            is_replaced = old and _serve_same_requests(old, entry)
            if not old or is_replaced or _has_outdated_recipe(old, entry):
                host.retry_if_locked((self._root / ENTRIES / old_name).unlink, True)
            if old and is_replaced:
                self._delete_replaced_files(old, entry)
        self._add_to_index(entry, name, clues)

    def incomplete_entries(self) -> list[Json]:
        """Return the entries that shared a damaged tensor, and have not been exported again."""
        gone = {name for name in self._deleted_tensors if not (self._root / name).exists()}
        if not gone:
            return []
        return [entry for _, entry in self._entries() if entry and gone & entry["files"].keys()]

    def tidy(self) -> None:
        """Remove what an interrupted write has left, and reset the times of the folders."""
        with contextlib.suppress(OSError):
            (self._root / _PARTIAL).unlink()
        for folder, _, _ in os.walk(self._root):
            with contextlib.suppress(OSError):
                os.utime(folder, (EPOCH, EPOCH))

    def _write_marker(self) -> None:
        """Make a bundle of an empty folder, or of one that has lost its marker."""
        root = self._root
        others = set(os.listdir(root)) - {"lost+found", _PARTIAL, _GIT_ATTRIBUTES, MARKER}
        has_entries = any(_ENTRY_NAME.fullmatch(file.name) for file in root.glob(f"{ENTRIES}/*"))
        if others and not has_entries:
            text = f"{root} is no bundle, and holds other files, such as {min(others)}"
            raise OrtcacheError(text, _USAGE_HINT)
        with contextlib.suppress(PermissionError):  # a volume may belong to root
            root.chmod(stat.S_IMODE(root.stat().st_mode) | 0o755)
        self._put(MARKER, _from_bytes(_json_text({"format": bundle_format.FORMAT})))

    def _add_to_index(self, entry: Json, name: str, clues: str) -> None:
        root, size = str(self._root), _model_size(entry)
        others = set(bundle_format.entry_names(root, size)) - {name}
        lines = [
            one for one in bundle_index.read(root, size) if bundle_index.entry_name(one) in others
        ]
        is_slower = bool(entry.get("slower"))
        lines.append(bundle_index.line(clues, name, model_name=entry["name"], is_slower=is_slower))
        self._put(bundle_index.file_name(size), _from_bytes(bundle_index.text(lines)))
        self._sync()

    def _entries_like(self, entry: Json, clues: str) -> Iterator[tuple[str, Json | None]]:
        """Yield the entries for a model of this size, unless the index says that it is another."""
        root, size = str(self._root), _model_size(entry)
        lines = bundle_index.read(root, size)
        others = {bundle_index.entry_name(line) for line in lines if not line.startswith(clues)}
        return self._entries(set(bundle_format.entry_names(root, size)) - others)

    def _entries(self, names: set[str] | None = None) -> Iterator[tuple[str, Json | None]]:
        """Yield each entry of this format with its file name, or None for one that is damaged."""
        for name in bundle_format.entry_names(str(self._root)) if names is None else sorted(names):
            try:
                yield name, bundle_format.read_entry(str(self._root), name)
            except bundle_format.Later:
                continue
            except Unfit:
                yield name, None

    def _delete_replaced_files(self, old: Json, new: Json) -> None:
        """Delete the files that only ``old`` had, and its damaged tensors whoever shares them.

        Another entry with such a tensor would give wrong results. Without the tensor it misses,
        and `verify` reports it.
        """
        entries = [entry for _, entry in self._entries() if entry]
        damaged = self._damaged_tensors(old, new)
        self._deleted_tensors |= damaged
        unused = set(old["files"]).difference(*(entry["files"] for entry in entries))
        # An entry that cannot be read, such as one of a later format, may name any file.
        if len(entries) < len(bundle_format.entry_names(str(self._root))):
            unused = set()
        for name in damaged | unused:
            path = self._root / name
            with contextlib.suppress(OSError):  # Windows refuses while an app has it mapped
                if bundle_format.is_beside(str(path), str(self._root / MARKER)):
                    path.unlink()
                    if path.parent != self._root:
                        path.parent.rmdir()  # succeeds after the folder's last file

    def _damaged_tensors(self, old: Json, new: Json) -> set[str]:
        """Return the tensors of ``old`` that differ from those of the same graph in ``new``."""
        try:
            graphs = [(self._root / entry["graph"]).read_bytes() for entry in (old, new)]
        except OSError:
            return set()
        before, after = (_TENSOR_NAME.sub("", graph.decode("latin-1")) for graph in graphs)
        if before != after:
            return set()
        return set(filter(_TENSOR_NAME.fullmatch, old["files"].keys() - new["files"].keys()))

    def _is_ordinary_file(self, name: str) -> bool:
        """Whether it exists, is not a link, and can be read by every user."""
        try:
            mode = os.lstat(self._root / name).st_mode
        except OSError:
            return False
        return stat.S_ISREG(mode) and bool(mode & stat.S_IROTH)

    def _has(self, name: str, file: "_File") -> bool:
        if not self._is_ordinary_file(name):
            return False
        path = str(self._root / name)
        try:
            self._digests.begin([path])  # reads it again if it was replaced since the last time
            return bool(self._digests.of([path])[path] == file.description["sha256"])
        except (content.Changed, OSError):
            return False

    def _put(self, name: str, file: "_File") -> None:
        """Write a file by one rename, unless the bundle has an intact copy of it."""
        if self._has(name, file):
            return
        temporary, target = self._root / _PARTIAL, self._root / name
        _make_folder(target.parent)
        host.retry_if_locked(temporary.unlink, True)
        with temporary.open("xb") as out:

            def written() -> Iterator[bytes]:
                for block in file.blocks():
                    out.write(block)
                    yield block

            if _describe(written()) != file.description:
                raise DamagedFile(f"the file that was to become {name}")
        temporary.chmod(0o644)
        os.utime(temporary, (EPOCH, EPOCH))
        move(temporary, target)
        self.added_bytes += file.description["size"]
        self._unsynced |= {target, target.parent, self._root}

    def _sync(self) -> None:
        with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:
            list(pool.map(sync, self._unsynced))
        self._unsynced.clear()


class _File:
    """The content of a file that belongs in the bundle."""

    def __init__(self, blocks: Blocks) -> None:
        self.blocks = blocks
        self.description = _describe(blocks())
        # The part of its name that comes from its content.
        self.id: str = content.sha256("".join(self.description["sha256"]).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class _Checked:
    """An artifact in a bundle's form, made from files that had the right checksums."""

    graph: bytes
    tensors: list[_File]
    provider_files: dict[str, _File]


def _read_checked(artifact: Stored, with_provider_files: bool) -> _Checked:
    """Raises DamagedFile.

    The order of the reads matters. First each part of a stored file is described, then the whole
    file is compared with its checksum, and last ``_put`` compares each copy with its description.
    So damage is noticed whenever it appears.
    """
    manifest = artifacts.read_manifest(artifact.folder)
    # In the tensor pool, a graph's name starts with the name of its artifact's folder.
    graph_name = os.path.basename(artifact.graph).removeprefix(f"{artifact.folder.name}-")
    if not manifest or not manifest.files.keys() >= {graph_name, *artifact.places}:
        raise DamagedFile(artifacts.MANIFEST)
    with integrity.reading(graph_name):
        stored_graph = Path(artifact.graph).read_bytes()
    if xxhash.xxh3_128_hexdigest(stored_graph) != manifest.files[graph_name].checksum:
        raise DamagedFile(graph_name)

    tensors: dict[tuple[str, Span], _File] = {}

    def tensor_name(location: str, place: Span) -> str:
        if (location, place) not in tensors:
            tensors[location, place] = _from_range(artifact, location, place)
        return tensors[location, place].id + TENSOR

    graph = canonical(stored_graph, tensor_name)
    provider_files = {}
    if with_provider_files:
        for name in sorted(artifact.places.keys() - {location for location, _ in tensors}):
            provider_files[name] = _from_range(artifact, name, (0, manifest.files[name].size))
    for name, path in artifact.places.items():
        integrity.check(name, Path(path), manifest.files[name])
    return _Checked(graph, list(tensors.values()), provider_files)


def _lay_out(artifact: _Checked, wanted: Json) -> tuple[Json, dict[str, _File]]:
    """Return the complete entry, and its files by their names in the bundle."""
    options = _json_text(wanted["load_options"])
    stem = re.sub(r"[^\w.-]|^\.", "_", Path(wanted["name"]).stem[:64], flags=re.ASCII)
    stem += "-" + _from_bytes(artifact.graph + options).id[:16]
    files = {file.id + TENSOR: file for file in artifact.tensors} | artifact.provider_files
    files |= {f"{stem}.onnx": _from_bytes(artifact.graph), f"{stem}.json": _from_bytes(options)}
    # A provider finds its own files by their names, so those need a folder of their own.
    folder = ""
    if artifact.provider_files:
        listing = {name: file.description for name, file in artifact.provider_files.items()}
        folder = _from_bytes(_json_text(listing)).id + "/"
    files = {folder + name: file for name, file in files.items()}
    described = {name: file.description for name, file in files.items()}
    entry = wanted | {
        "format": bundle_format.FORMAT,
        "graph": f"{folder}{stem}.onnx",
        "files": described,
    }
    return entry, files


def _from_bytes(data: bytes) -> _File:
    starts = range(0, len(data), _BLOCK_BYTES)
    return _File(lambda: (data[start : start + _BLOCK_BYTES] for start in starts))


def _from_range(artifact: Stored, name: str, place: Span) -> _File:
    return _File(partial(_read_range, name, artifact.places[name], place))


def _read_range(name: str, path: str, place: Span) -> Iterator[bytes]:
    offset, length = place
    with integrity.reading(name), open(path, "rb") as file:
        file.seek(offset)
        for done in range(0, length, _BLOCK_BYTES):
            yield file.read(min(_BLOCK_BYTES, length - done))


def _describe(blocks: Iterable[bytes]) -> Json:
    """Return a file's size and SHA-256 digests, as an entry lists them."""
    size, pieces = 0, []
    for block in blocks:
        if size % content.PIECE_BYTES == 0:
            pieces.append(content.sha256())
        pieces[-1].update(block)
        size += len(block)
    return {"size": size, "sha256": [piece.hexdigest() for piece in pieces]}


def _model_size(entry: Json) -> int:
    return int(entry["source"][0]["size"])


def _serve_same_requests(entry: Json, other: Json) -> bool:
    return all(entry.get(part) == other.get(part) for part in _CONDITIONS)


def _has_outdated_recipe(entry: Json, newer: Json) -> bool:
    """Whether it is for the same model and recipe name, but the recipe was defined differently."""
    old, new = ((one["recipe"] or {}) | {"settings": None} for one in (entry, newer))
    return entry["source"] == newer["source"] and old.get("name") == new.get("name") and old != new


def _make_folder(folder: Path) -> None:
    """Create it and its parents so that every user can read them, whatever the umask."""
    if not folder.is_dir():
        if folder != folder.parent:
            _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)


def _json_text(value: Json) -> bytes:
    return (json.dumps(value, indent=1, sort_keys=True) + "\n").encode()
