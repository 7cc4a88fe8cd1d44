"""Writing and checking bundles, as ``docs/bundles.md`` specifies them.

Every file is named by its content and never changes, and an entry is written after all that it
names. So apps can use a bundle while it grows, and an export can be cut off at any point.
"""

import contextlib
import json
import os
import re
import stat
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ortcache import bundle, content, host
from ortcache.bundle import ENTRIES, MARKER, Unfit
from ortcache.model.external_data import Span as Place
from ortcache.model.reproducible import canonical
from ortcache.protocol import OrtcacheError
from ortcache.store.paths import move, sync
from ortcache.store.records import TENSOR

Json = dict[str, Any]
Blocks = Callable[[], Iterator[bytes]]

# The time of every file, so that equal bundles make equal image layers. Zip has none before 1980.
EPOCH = 315_619_200
_PARTIAL = ".ortcache-partial"
_BLOCK_BYTES = 1 << 20
_SYNCS_AT_ONCE = 8
_ENTRY = re.compile(r"\d+-[0-9a-f]{32}\.json")
_NEW = "name a bundle, or a new or empty folder, and then the models"
# Two entries that have these alike serve the same requests.
_CONDITIONS = ("source", "request", "toolchain", "recipe")


def source(paths: list[str], digests: content.Digests) -> list[Json]:
    """A model and its data files, as an entry describes them."""
    found, folder = digests.of(paths), os.path.dirname(paths[0])
    return [
        {
            "location": path.removeprefix(folder).replace(os.sep, "/").lstrip("/")
            if number
            else "",
            "size": os.path.getsize(path),
            "sample": content.sample(path),
            "sha256": found[path],
        }
        for number, path in enumerate(paths)
    ]


def damage(folder: str, entry: Json, digests: content.Digests) -> str | None:
    try:
        bundle.check_sizes(folder, entry)
        bundle.check_digests(folder, entry["files"], digests)
        graph = f"{folder}/{entry.get('graph')}"
        for name in entry["files"] if "graph" in entry else ():
            if not bundle.is_beside(f"{folder}/{name}", graph):
                raise Unfit(f"its file {name} is a link to elsewhere, which ORT does not follow")
    except (OrtcacheError, OSError) as error:
        return str(error)
    return None


@contextlib.contextmanager
def writing(folder: str) -> Iterator["Writer"]:
    """Exports into one bundle take turns."""
    if (root := Path(folder)).exists() and not root.is_dir():
        raise OrtcacheError(f"{folder} is no folder", _NEW)
    _make_folder(root)
    while (turn := host.lock_folder(folder)) is None:
        time.sleep(0.1)
    try:
        writer = Writer(root)
        try:
            yield writer
        finally:
            writer.tidy()
    finally:
        os.close(turn)


class Writer:
    def __init__(self, root: Path) -> None:
        self._root, self.added_bytes = root, 0
        self._digests = content.Digests()
        self._unsynced: set[Path] = set()
        try:
            bundle.entry_names(str(root))
            return
        except bundle.Later as error:
            raise OrtcacheError(f"{root} cannot be added to: {error}", _NEW) from error
        except Unfit:
            others = set(os.listdir(root)) - {"lost+found", _PARTIAL, MARKER}
        has_entries = any(_ENTRY.fullmatch(file.name) for file in root.glob(f"{ENTRIES}/*"))
        if others and not has_entries:
            text = f"{root} is no bundle, and holds other files, such as {min(others)}"
            raise OrtcacheError(text, _NEW)
        with contextlib.suppress(PermissionError):  # as for a volume that is root's
            root.chmod(root.stat().st_mode & 0o7777 | 0o755)
        self._put(MARKER, _whole(_text({"format": bundle.FORMAT})))

    def present(self, wanted: Json) -> Json | None:
        """An intact entry for the same requests."""
        alike = (entry for _, entry in self._entries(wanted) if entry and _is_alike(entry, wanted))
        return next((entry for entry in alike if self._is_sound(entry, self._digests)), None)

    def copy(self, wanted: Json, graph: str, others: dict[str, str]) -> Json:
        """Add an artifact's files, and return the entry that is yet to be committed."""
        files: Json = {}
        ranges: dict[tuple[str, Place], str] = {}

        def note(location: str, place: Place) -> str:
            if (location, place) not in ranges:
                described = _described(_part(others[location], place))
                files[name := _name(described) + TENSOR] = described
                ranges[location, place] = name
            return ranges[location, place]

        text = canonical(Path(graph).read_bytes(), note)
        blocks = {name: _part(others[at], place) for (at, place), name in ranges.items()}
        # A provider finds its own files by their names, so those need a folder.
        own = sorted(others.keys() - {location for location, _ in ranges})
        own = own if wanted["rules"]["drivers"] else []
        for name in own:
            blocks[name] = _part(others[name], (0, os.path.getsize(others[name])))
            files[name] = _described(blocks[name])
        folder = _name(_described(_whole(_text({n: files[n] for n in own})))) + "/" if own else ""
        options = _text(wanted["load_options"])
        stem = re.sub(r"[^\w.-]|^\.", "_", Path(wanted["name"]).stem[:64], flags=re.ASCII)
        stem += "-" + _name(_described(_whole(text + options)))[:16]
        for name, data in ((f"{stem}.onnx", text), (f"{stem}.json", options)):
            blocks[name] = _whole(data)
            files[name] = _described(blocks[name])
        for name, file in files.items():
            if not self._is_sound({"files": {folder + name: file}}, content.Digests()):
                self._put(folder + name, blocks[name])
        files = {folder + name: file for name, file in files.items()}
        return wanted | {"format": bundle.FORMAT, "graph": f"{folder}{stem}.onnx", "files": files}

    def commit(self, entry: Json) -> None:
        """It takes the place of any that are damaged, or have its recipe as that once was."""
        text, known = _text(entry), self._entries(entry)
        spent = [
            n for n, old in known if not old or _is_alike(old, entry) or _is_outdated(old, entry)
        ]
        self._sync()
        name = bundle.entry_name(entry["source"][0]["size"], text)
        self._put(f"{ENTRIES}/{name}", _whole(text))
        self._sync()
        for other in set(spent) - {name}:
            host.patiently((self._root / ENTRIES / other).unlink, True)
        self._digests = content.Digests()

    def tidy(self) -> None:
        with contextlib.suppress(OSError):
            (self._root / _PARTIAL).unlink()
        for folder, _, _ in os.walk(self._root):
            with contextlib.suppress(OSError):
                os.utime(folder, (EPOCH, EPOCH))

    def _entries(self, wanted: Json) -> Iterator[tuple[str, Json | None]]:
        """Those for a model of this size, with None for one that is damaged."""
        for name in bundle.entry_names(str(self._root), wanted["source"][0]["size"]):
            try:
                yield name, bundle.read_entry(str(self._root), name)
            except bundle.Later:
                continue
            except Unfit:
                yield name, None

    def _is_sound(self, entry: Json, digests: content.Digests) -> bool:
        found = (os.lstat(self._root / name).st_mode for name in entry["files"])
        is_whole = not damage(str(self._root), entry, digests)
        return is_whole and all(stat.S_ISREG(mode) and mode & stat.S_IROTH for mode in found)

    def _put(self, name: str, blocks: Blocks) -> None:
        partial, file = self._root / _PARTIAL, self._root / name
        _make_folder(file.parent)
        host.patiently(partial.unlink, True)
        with partial.open("xb") as out:
            self.added_bytes += sum(map(out.write, blocks()))
        partial.chmod(0o644)
        os.utime(partial, (EPOCH, EPOCH))
        move(partial, file)
        self._unsynced |= {file, file.parent, self._root}

    def _sync(self) -> None:
        with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:
            list(pool.map(sync, self._unsynced))
        self._unsynced.clear()


def _is_alike(entry: Json, other: Json) -> bool:
    return all(entry.get(part) == other[part] for part in _CONDITIONS)


def _is_outdated(entry: Json, newer: Json) -> bool:
    old, new = ((one["recipe"] or {}) | {"settings": None} for one in (entry, newer))
    return entry["source"] == newer["source"] and old.get("name") == new.get("name") and old != new


def _make_folder(folder: Path) -> None:
    """Whatever the umask."""
    if not folder.is_dir():
        if folder != folder.parent:
            _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)


def _text(value: Json) -> bytes:
    return (json.dumps(value, indent=1, sort_keys=True) + "\n").encode()


def _whole(data: bytes) -> Blocks:
    return lambda: (data[at : at + _BLOCK_BYTES] for at in range(0, len(data), _BLOCK_BYTES))


def _part(path: str, place: Place) -> Blocks:
    def blocks() -> Iterator[bytes]:
        with open(path, "rb") as file:
            file.seek(place[0])
            for at in range(0, place[1], _BLOCK_BYTES):
                wanted = min(_BLOCK_BYTES, place[1] - at)
                if len(block := file.read(wanted)) != wanted:
                    raise OrtcacheError(f"{path} is cut short", "run `ortcache verify`")
                yield block

    return blocks


def _described(blocks: Blocks) -> Json:
    size, pieces = 0, []
    for block in blocks():
        if not size % content.PIECE_BYTES:
            pieces.append(content.sha256())
        pieces[-1].update(block)
        size += len(block)
    return {"size": size, "sha256": [piece.hexdigest() for piece in pieces]}


def _name(described: Json) -> str:
    return str(content.sha256("".join(described["sha256"]).encode()).hexdigest()[:32])
