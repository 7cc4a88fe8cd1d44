"""Serving a session from a bundle, with no process, socket or write. See ``docs/bundles.md``.

No signature survives a copy, so the model is hashed. That takes about as long as a hit, so the
likeliest entry is loaded meanwhile, and dropped if the hashes then differ.
"""

from __future__ import annotations

import json
import os

from ortcache import content, facts, host, paths
from ortcache.guest import let_through
from ortcache.protocol import LEVEL, OrtcacheError, one_line, release
from ortcache.signature import SIZE, signature

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    Json = dict[str, Any]
    # A bundle, one of its entries, and the ask as that entry's recipe completes it.
    Candidate = tuple[str, Json, Json]

FORMAT = 1
MARKER, ENTRIES = "ortcache-bundle.json", "entries"
# An entry of this size is hashed whole on each load. Of a larger one, only such a graph is.
HASHED_BYTES = 8 << 20
_RELEASES_THE_GIL = [1, 32]
# How near an entry came. The nearest gives the reason.
_ABSENT, _UNREADABLE, _CONTENT, _OPTIONS, _TOOLCHAIN, _DAMAGED = range(6)
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class Unfit(OrtcacheError):
    """A bundle or an entry that cannot serve."""

    def __init__(self, problem: str, nearness: float = _UNREADABLE) -> None:
        super().__init__(problem)
        self.nearness = nearness


class Later(Unfit):
    """It is of a later format."""


def folders() -> list[str]:
    named = os.environ.get(paths.BUNDLE, "").split(os.pathsep)
    return [paths.absolute(os.path.expanduser(one)) for one in named if one]


def entry_name(size: int, text: bytes) -> str:
    return f"{size}-{content.sha256(text).hexdigest()[:32]}.json"


def entry_names(folder: str, size: int | None = None) -> list[str]:
    """Of all, or of those for a model of this size. Raises Unfit."""
    if not os.path.isfile(f"{folder}/{MARKER}") and os.access(folder, os.X_OK):
        raise Unfit(f"it is no bundle, since it has no {MARKER}")
    _read(folder, MARKER)
    try:
        names = os.listdir(f"{folder}/{ENTRIES}")
    except FileNotFoundError:
        return []
    except OSError as error:
        raise Unfit(f"{ENTRIES} cannot be read: {error.strerror}") from None
    start = "" if size is None else f"{size}-"
    return sorted(n for n in names if n.startswith(start) and n[0] != "." and n.endswith(".json"))


def read_entry(folder: str, name: str) -> Json:
    """Raises Unfit."""
    entry, text = _read(folder, f"{ENTRIES}/{name}")
    try:
        names = (entry["graph"], *entry["files"])
        if all(map(paths.stays_inside, names)) and name == entry_name(
            entry["source"][0]["size"], text
        ):
            return entry
    except _MALFORMED as error:
        let_through(error)
    raise Unfit(f"{ENTRIES}/{name} is damaged")


def check_sizes(folder: str, entry: Json) -> None:
    for name, file in entry["files"].items():
        if not (seen := signature(f"{folder}/{name}")):
            raise Unfit(f"its file {name} is missing", _DAMAGED)
        if seen[SIZE] != file["size"]:
            raise Unfit(f"its file {name} has {seen[SIZE]:,} of {file['size']:,} bytes", _DAMAGED)


def check_digests(folder: str, files: Json, digests: content.Digests) -> None:
    found = digests.of(f"{folder}/{name}" for name in files)
    for name, file in files.items():
        if found[f"{folder}/{name}"] != file["sha256"]:
            raise Unfit(f"its file {name} does not match its SHA-256", _DAMAGED)


def settings_digest() -> str | None:
    try:
        return str(content.sha256(paths.read_settings(paths.config_file())).hexdigest())
    except OSError as error:
        let_through(error)
        return None


class Search:
    """For one request. Take ``next`` until ``confirm`` holds. Neither raises anything of ours."""

    def __init__(self, bundles: list[str], path: str, ask: Json) -> None:
        self._path, self._ask = path, ask
        self._digests, self._samples = content.Digests(), dict[str, str]()
        self._problems: list[tuple[float, str]] = []
        self._left = self._candidates(bundles)
        self._offered: Candidate | None = None

    @property
    def problem(self) -> str | None:
        return max(self._problems, key=lambda one: one[0], default=(0, None))[1]

    def next(self, ahead: bool) -> Json | None:
        """A hit as the daemon gives it. With ``ahead``, its content may yet turn out to differ."""
        for candidate in self._left:
            ahead, self._offered = ahead and not self._offered, candidate
            try:
                reply = self._prepare(*candidate, ahead)
            except Exception as error:
                self._note(candidate[0], error)
                continue
            if ahead or self.confirm():
                return reply
        self.end()
        return None

    def confirm(self, failure: Exception | None = None) -> bool:
        """Whether the last hit stands, which it does not if its load ended in this ``failure``."""
        assert self._offered
        folder, entry, _ = self._offered
        try:
            sources = self._sources(entry)
            for path, found in self._digests.of(sources).items():
                if found != sources[path]["sha256"]:
                    raise self._differs(path)
            check_digests(folder, _hashed(entry), self._digests)
            if failure:
                raise Unfit(f"its entry did not load: {one_line(failure)}", _DAMAGED)
        except Exception as error:
            self._note(folder, error)
            return False
        return True

    def end(self) -> None:
        self._digests.cancel()
        self._left = iter(())

    def _candidates(self, bundles: list[str]) -> Iterator[Candidate]:
        """In the order of the bundles; within one, those that were exported by this name first."""
        if not (os.path.isfile(self._path) and (seen := signature(self._path))):
            return
        for folder in bundles:
            entries = []
            self._note(folder, Unfit("it has no entry for a model of this content", _ABSENT))
            try:
                names = entry_names(folder, seen[SIZE])
            except Exception as error:
                self._note(folder, error)
                continue
            for name in names:
                try:
                    entries.append(read_entry(folder, name))
                except Exception as error:
                    self._note(folder, error)
            entries.sort(key=lambda entry: entry.get("name") != os.path.basename(self._path))
            for entry in entries:
                try:
                    ask = self._matched(entry)
                except Exception as error:
                    self._note(folder, error)
                    continue
                yield folder, entry, ask

    def _matched(self, entry: Json) -> Json:
        """All that is quick to compare. Return the completed ask."""
        for path, file in self._sources(entry).items():
            if not (seen := signature(path)):
                raise Unfit(f"the model's data file {path} is missing", _CONTENT)
            if seen[SIZE] != file["size"]:
                raise self._differs(path)
            self._samples[path] = self._samples.get(path) or content.sample(path)
            if self._samples[path] != file["sample"]:
                raise self._differs(path)
            if path != self._path and not is_beside(path, self._path):
                raise Unfit(f"the model's data file {path} leads out of its folder", _CONTENT)
        ask = _completed(self._ask, entry["recipe"])
        for name, describe, nearness in (
            ("request", facts.of_request, _OPTIONS),
            ("toolchain", facts.of_toolchain, _TOOLCHAIN),
        ):
            if (found := describe(ask, entry["rules"])) != entry[name]:
                odd = len(found.items() ^ entry[name].items())
                raise Unfit(facts.describe_change(entry[name], found)[1], nearness + 0.5 / odd)
        return ask

    def _prepare(self, folder: str, entry: Json, ask: Json, ahead: bool) -> Json:
        check_sizes(folder, entry)
        hashed, graph = _hashed(entry), entry["graph"]
        holds_gil = ahead and release(ask["runtime"]["version"])[:2] < _RELEASES_THE_GIL
        self._digests.begin(self._sources(entry), holds_gil)
        if graph in hashed:  # ORT would complain of a damaged one on standard error
            check_digests(folder, {graph: hashed[graph]}, content.Digests())
        stored, dropped = entry["load_options"], tuple(entry["rules"]["dropped"])
        reply = {
            "state": "hit",
            "artifact": os.path.normpath(f"{folder}/{graph}"),
            "load_options": facts.load_options(stored, ask, dropped),
            "reason": None,
            "added_metadata": entry["added_metadata"],
            "bundle": folder,
        }
        if "recipe" in ask:
            level = {LEVEL: ask["session_options"][LEVEL]}
            plain = stored | {"session_options": level, "config_entries": {}}
            reply["source_options"] = facts.load_options(plain, ask)
        return reply

    def _sources(self, entry: Json) -> Json:
        model, *data = entry["source"]
        folder = os.path.dirname(self._path)
        return {self._path: model} | {host.beside(folder, file["location"]): file for file in data}

    def _differs(self, path: str) -> Unfit:
        what = "the model" if path == self._path else f"the model's data file {path}"
        return Unfit(f"the content of {what} differs from what was exported", _CONTENT)

    def _note(self, folder: str, error: Exception) -> None:
        let_through(error)
        nearness = getattr(error, "nearness", _CONTENT)
        problem = one_line(error) if isinstance(error, (OrtcacheError, OSError)) else repr(error)
        self._problems.append((nearness, f"the bundle {folder} did not serve: {problem}"))


def _read(folder: str, name: str) -> tuple[Json, bytes]:
    try:
        with open(f"{folder}/{name}", "rb") as file:
            found = json.loads(text := file.read())
        if found["format"] > FORMAT:
            raise Later(
                f"it has the later format {found['format']}, and this ortcache reads up to {FORMAT}"
            )
    except OSError as error:
        let_through(error)
        what = name if os.path.isdir(folder) else "it"
        raise Unfit(f"{what} cannot be read: {error.strerror}") from None
    except _MALFORMED as error:
        let_through(error)
        raise Unfit(f"{name} is damaged") from None
    return found, text


def _hashed(entry: Json) -> Json:
    files: Json = entry["files"]
    if sum(file["size"] for file in files.values()) <= HASHED_BYTES:
        return files
    graph = files[entry["graph"]]
    return {entry["graph"]: graph} if graph["size"] <= HASHED_BYTES else {}


def is_beside(data: str, model: str) -> bool:
    """ORT refuses any other."""
    allowed = (host.real_path(os.path.dirname(model)), os.path.dirname(host.real_path(model)))
    return host.real_path(data).startswith(tuple(os.path.join(one, "") for one in allowed))


def _completed(ask: Json, recipe: Json | None) -> Json:
    """A recipe counts as it was at the export, since there may be no settings here."""
    named, its = ask.get("recipe"), recipe and recipe["name"]
    if not named and not (recipe and recipe["quantizes"]):
        return ask
    if not recipe or named != its:
        before, after = ({"recipe": name} if name else {} for name in (its, named))
        raise Unfit(facts.describe_change(before, after)[1], _OPTIONS)
    if settings_digest() not in (None, recipe["settings"]):
        raise Unfit(f"the settings differ from those that defined the recipe {its!r}", _TOOLCHAIN)
    defaults = {one["name"]: one["options"] for one in recipe["providers"]}
    own = [
        one | {"options": defaults.get(one["name"], {}) | one["options"]}
        for one in ask.get("providers", ())
    ]
    tables = ("session_options", "config_entries", "dimensions")
    merged = {table: recipe[table] | ask.get(table, {}) for table in tables}
    return ask | merged | {"providers": own or recipe["providers"]}
