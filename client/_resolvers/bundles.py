"""Serving a session from a bundle, with no process, socket or write.

No signature survives a copy, so the model is hashed. That takes about as long as a hit, so the
likeliest entry is loaded meanwhile, and its session is dropped if the hashes then differ.
"""

from __future__ import annotations

import os

from ortcache import _host
from ortcache._common import bundle_format, bundle_index, content, facts
from ortcache._common.bundle_format import (
    ABSENT,
    DAMAGED,
    OTHER_CONTENT,
    OTHER_OPTIONS,
    OTHER_TOOLCHAIN,
    Unfit,
)
from ortcache._common.embedding import reraise_app_exception
from ortcache._common.protocol import LEVEL, OrtcacheError, one_line, release
from ortcache._common.signature import SIZE
from ortcache._resolvers import Offer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from ortcache._common.content import Source
    from ortcache._common.messages import Ask, LoadOptions
    from ortcache._resolvers import Miss, Request

    # An entry as it was read. It may have any shape, and whatever that raises is a reason.
    Entry = Any
    Resolve = Callable[[Request], Offer | Miss]

# An entry of this size is hashed whole on each load. Of a larger one, only such a graph is.
HASHED_BYTES = 8 << 20
BYTES_WITH_DATA = "its entry is for a model with data files, which bytes cannot have"
# From this release on, other threads can run while ORT loads a model.
_RELEASES_THE_GIL = [1, 32]


def resolve(request: Request, instead: Resolve) -> Offer | None:
    """Offer the next entry that may serve. If it then does not, ``instead`` is asked."""
    request.bundle_search = request.bundle_search or Search(request, instead)
    return next(request.bundle_search.offers, None)


class Search:
    """Goes through the entries for one request, and notes in it why they do not serve."""

    def __init__(self, request: Request, instead: Resolve) -> None:
        self._request, self._instead = request, instead
        given = request.model_bytes
        self._model: Source = content.InMemory(given) if given else request.path
        self._digests = content.Digests()
        self._samples: dict[Source, str] = {}
        self._nearest = -1.0
        self.offers = self._offers()

    def holds_up(self, folder: str, entry: Entry, load_error: str | None = None) -> bool:
        """Finish the hashing, and return whether the entry serves."""
        try:
            sources = self._sources(entry)
            for path, found in self._digests.of(sources).items():
                if found != sources[path]["sha256"]:
                    raise self._differs(path)
            bundle_format.check_digests(folder, _files_to_hash(entry), self._digests)
            if load_error:
                raise Unfit(f"its entry did not load: {load_error}", DAMAGED)
        except Exception as error:
            self._note(folder, error)
            return False
        return True

    def go_on(self) -> Offer | Miss:
        return self._instead(self._request)

    def _offers(self) -> Iterator[Offer]:
        # Only a session's first offer is loaded before it is checked.
        is_checked_later = self._request.is_session
        for folder, entry in self._entries():
            try:
                ask = self._matched(entry)
                self._begin_hashing(folder, entry, is_beside_load=is_checked_later)
                offer = _BundleOffer(self, folder, entry, ask)
            except Exception as error:
                self._note(folder, error)
                continue
            if is_checked_later or self.holds_up(folder, entry):
                yield offer
            is_checked_later = False
        self._digests.cancel()

    def _entries(self) -> Iterator[tuple[str, Entry]]:
        """Portable entries come last, since an exact one loads faster."""
        portable = []
        for folder, entry in self._all_entries():
            if entry.get("portable"):
                portable.append((folder, entry))
            else:
                yield folder, entry
        yield from portable

    def _all_entries(self) -> Iterator[tuple[str, Entry]]:
        """In the order of the bundles; within one, those that were exported by this name first."""
        is_readable = not isinstance(self._model, str) or os.path.isfile(self._model)
        if not (is_readable and (seen := content.signature_of(self._model))):
            return
        for folder in bundle_format.folders():
            self._note(folder, Unfit("it has no entry for a model of this content", ABSENT))
            tried: set[str] = set()
            try:
                for names in self._candidates(folder, seen[SIZE]):
                    yield from self._read(folder, [name for name in names if name not in tried])
                    tried.update(names)
            except Exception as error:
                self._note(folder, error)

    def _candidates(self, folder: str, size: int) -> Iterator[list[str]]:
        """The names of the entries that the index leads to, and then of those that it lacks."""

        def data_of(name: str) -> list[Source]:
            return list(self._sources(bundle_format.read_entry(folder, name)))[1:]

        bundle_format.check_marker(folder)
        lines = bundle_index.read(folder, size)
        try:
            for names in bundle_index.narrow(lines, self._model, data_of, self._digests):
                if lines and not names:
                    self._note(folder, self._differs(self._model))
                yield names
        except (OrtcacheError, OSError) as error:  # an entry or a data file cannot be read
            reraise_app_exception(error)
            lines = []
        indexed = set(map(bundle_index.entry_name, lines))
        yield [name for name in bundle_format.entry_names(folder, size) if name not in indexed]

    def _read(self, folder: str, names: list[str]) -> list[tuple[str, Entry]]:
        entries = []
        for name in names:
            try:
                entries.append(bundle_format.read_entry(folder, name))
            except Exception as error:
                self._note(folder, error)
        entries.sort(key=lambda entry: entry.get("name") != os.path.basename(self._request.path))
        return [(folder, entry) for entry in entries]

    def _matched(self, entry: Entry) -> Ask:
        """Make the quick comparisons, and return the ask as the entry's recipe completes it."""
        for path, file in self._sources(entry).items():
            if not (seen := content.signature_of(path)):
                raise Unfit(f"the model's data file {path} is missing", OTHER_CONTENT)
            if seen[SIZE] != file["size"]:
                raise self._differs(path)
            self._samples[path] = self._samples.get(path) or content.sample(path)
            if self._samples[path] != file["sample"]:
                raise self._differs(path)
            if path != self._model and not bundle_format.is_beside(str(path), str(self._model)):
                raise Unfit(f"the model's data file {path} leads out of its folder", OTHER_CONTENT)
        ask = _with_recipe(self._request.ask, entry["recipe"])
        if differing := facts.mismatch(entry, ask):
            kind, reason = bundle_format.describe_mismatch(entry, *differing)
            # The fewer facts differ, the nearer it is.
            bonus = 0.5 / len(differing[0].items() ^ differing[1].items())
            raise Unfit(reason, (OTHER_OPTIONS if kind == "options" else OTHER_TOOLCHAIN) + bonus)
        if entry.get("slower"):
            raise Unfit(bundle_format.SLOWER, DAMAGED)
        return ask

    def _begin_hashing(self, folder: str, entry: Entry, *, is_beside_load: bool) -> None:
        bundle_format.check_sizes(folder, entry)
        version = release(self._request.ask["runtime"]["version"])[:2]
        self._digests.begin(self._sources(entry), is_beside_load and version < _RELEASES_THE_GIL)
        # The graph is checked first, since ORT would complain of a damaged one on standard error.
        hashed, graph = _files_to_hash(entry), entry["graph"]
        if graph in hashed:
            bundle_format.check_digests(folder, {graph: hashed[graph]}, content.Digests())

    def _sources(self, entry: Entry) -> dict[Source, Any]:
        """What the entry says of the model and of each data file, by their paths here."""
        model, *data = entry["source"]
        if data and not isinstance(self._model, str):
            raise Unfit(BYTES_WITH_DATA, OTHER_CONTENT)
        folder, found = os.path.dirname(self._request.path), {self._model: model}
        return found | {_host.beside(folder, file["location"]): file for file in data}

    def _differs(self, path: Source) -> Unfit:
        what = "the model" if path == self._model else f"the model's data file {path}"
        return Unfit(f"the content of {what} differs from what was exported", OTHER_CONTENT)

    def _note(self, folder: str, error: Exception) -> None:
        reraise_app_exception(error)
        if (nearness := getattr(error, "nearness", OTHER_CONTENT)) > self._nearest:
            is_expected = isinstance(error, (OrtcacheError, OSError))
            problem = one_line(error) if is_expected else repr(error)
            self._nearest = nearness
            self._request.bundle_problem = f"the bundle {folder} did not serve: {problem}"


class _BundleOffer(Offer):
    def __init__(self, search: Search, folder: str, entry: Entry, ask: Ask) -> None:
        path = os.path.normpath(f"{folder}/{entry['graph']}")
        super().__init__(path, facts.load_options(entry, ask))
        self._search, self._folder, self._entry = search, folder, entry
        self.bundle, self.added_metadata = folder, entry["added_metadata"]
        if "recipe" in ask:
            plain: LoadOptions = entry["load_options"].copy()
            plain["session_options"] = {LEVEL: ask["session_options"][LEVEL]}
            plain["config_entries"] = {}
            self.source_options = facts.with_apps_options(plain, ask)

    def still_valid(self) -> bool:
        return self._search.holds_up(self._folder, self._entry)

    def reject(self, error: str | None) -> Offer | Miss:
        if error:  # if the model differs too, that is the better reason
            self._search.holds_up(self._folder, self._entry, error)
        return self._search.go_on()


def _files_to_hash(entry: Entry) -> dict[str, Any]:
    files: dict[str, Any] = entry["files"]
    if sum(file["size"] for file in files.values()) <= HASHED_BYTES:
        return files
    graph = files[entry["graph"]]
    return {entry["graph"]: graph} if graph["size"] <= HASHED_BYTES else {}


def _with_recipe(ask: Ask, recipe: Any) -> Ask:
    """A recipe counts as it was at the export, since there may be no settings here."""
    asked, exported = ask.get("recipe"), recipe and recipe["name"]
    if not asked and not (recipe and recipe["quantizes"]):
        return ask
    if not recipe or asked != exported:
        before, after = ({"recipe": name} if name else {} for name in (exported, asked))
        raise Unfit(facts.describe_change(before, after)[1], OTHER_OPTIONS)
    if bundle_format.settings_digest() not in (None, recipe["settings"]):
        problem = f"the settings differ from those that defined the recipe {exported!r}"
        raise Unfit(problem, OTHER_TOOLCHAIN)
    providers = [provider.copy() for provider in ask.get("providers", ())]
    defaults = {provider["name"]: provider["options"] for provider in recipe["providers"]}
    for provider in providers:
        provider["options"] = defaults.get(provider["name"], {}) | provider["options"]
    return {
        **ask,
        "providers": providers or recipe["providers"],
        "session_options": recipe["session_options"] | ask.get("session_options", {}),
        "config_entries": recipe["config_entries"] | ask.get("config_entries", {}),
        "dimensions": recipe["dimensions"] | ask.get("dimensions", {}),
    }
