"""Reading and checking the files of a bundle, which ``docs/reference/bundle-format.md`` specifies.

Apps use this to be served, and `export`, `verify` and `doctor` to see what an app would see.
"""

from __future__ import annotations

import os

from ortcache import _host
from ortcache._common import content, facts, paths
from ortcache._common.embedding import reraise_app_exception
from ortcache._common.protocol import OrtcacheError, decode
from ortcache._common.signature import SIZE, signature

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Json = dict[str, Any]

FORMAT = 1
MARKER, ENTRIES = "ortcache-bundle.json", "entries"
NAME_DIGITS = 32
# How near an entry came to serving. Of all that did not serve, the nearest gives the reason.
ABSENT, UNREADABLE, OTHER_CONTENT, OTHER_OPTIONS, OTHER_TOOLCHAIN, DAMAGED = range(6)
SLOWER = "checking the model and loading its entry takes longer than a plain load"
NOT_PORTABLE = "; an entry from `ortcache export --portable` serves any CPU"
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class Unfit(OrtcacheError):
    """A bundle or an entry that cannot serve."""

    def __init__(self, problem: str, nearness: float = UNREADABLE) -> None:
        super().__init__(problem)
        self.nearness = nearness


class Later(Unfit):
    """A bundle or an entry in a later format than this release reads."""


def folders() -> list[str]:
    """The bundles that ORTCACHE_BUNDLE names, in order."""
    named = os.environ.get(paths.BUNDLE, "").split(os.pathsep)
    return [paths.absolute(os.path.expanduser(one)) for one in named if one]


def entry_name(size: int, text: bytes) -> str:
    """An entry is named by the size of its model and by its own digest."""
    return f"{size}-{content.sha256(text).hexdigest()[:NAME_DIGITS]}.json"


def check_marker(folder: str) -> None:
    """Raises Unfit unless this is a bundle that this release can read."""
    if not os.path.isfile(f"{folder}/{MARKER}") and os.access(folder, os.X_OK):
        raise Unfit(f"it is no bundle, since it has no {MARKER}")
    _read(folder, MARKER)


def entry_names(folder: str, size: int | None = None) -> list[str]:
    """The names of all entries, or of those for a model of this size. Raises Unfit."""
    check_marker(folder)
    try:
        names = os.listdir(f"{folder}/{ENTRIES}")
    except FileNotFoundError:
        return []
    except OSError as error:
        raise Unfit(f"{ENTRIES} cannot be read: {error.strerror}") from None
    start = "" if size is None else f"{size}-"
    return sorted(n for n in names if n.startswith(start) and n[0] != "." and n.endswith(".json"))


def read_entry(folder: str, name: str) -> Json:
    """Raises Unfit unless the entry matches its name, and all its files lie in the bundle."""
    entry, text = _read(folder, f"{ENTRIES}/{name}")
    try:
        is_contained = all(map(paths.stays_inside, (entry["graph"], *entry["files"])))
        if is_contained and name == entry_name(entry["source"][0]["size"], text):
            return entry
    except _MALFORMED as error:
        reraise_app_exception(error)
    raise Unfit(f"{ENTRIES}/{name} is damaged")


def describe_mismatch(entry: Json, before: facts.Facts, after: facts.Facts) -> tuple[str, str]:
    """Return the kind of miss and its reason, which suggests --portable if that would help."""
    kind, reason = facts.describe_change(before, after)
    any_cpu = entry["rules"] | {"cpu": [""]}
    is_of_cpu = facts.narrowed(before, any_cpu, "") == facts.narrowed(after, any_cpu, "")
    can_be_portable = not (entry["rules"]["drivers"] or entry.get("portable"))
    return kind, reason + NOT_PORTABLE if is_of_cpu and can_be_portable else reason


def read_text(path: str) -> bytes:
    """Read a text file as it was written, even if git has changed its line ends."""
    with open(path, "rb") as file:
        return file.read().replace(b"\r\n", b"\n")


def check_sizes(folder: str, entry: Json) -> None:
    for name, file in entry["files"].items():
        if not (seen := signature(f"{folder}/{name}")):
            raise Unfit(f"its file {name} is missing", DAMAGED)
        if seen[SIZE] != file["size"] and not _has_other_line_ends(f"{folder}/{name}", file):
            raise Unfit(f"its file {name} has {seen[SIZE]:,} of {file['size']:,} bytes", DAMAGED)


def check_digests(folder: str, files: Json, digests: content.Digests) -> None:
    found = digests.of(f"{folder}/{name}" for name in files)
    for name, file in files.items():
        path = f"{folder}/{name}"
        if found[path] != file["sha256"] and not _has_other_line_ends(path, file):
            raise Unfit(f"its file {name} does not match its SHA-256", DAMAGED)


def is_beside(data: str, model: str) -> bool:
    """Whether a data file lies where ORT allows it: below the model's folder, or its target's."""
    allowed = (_host.real_path(os.path.dirname(model)), os.path.dirname(_host.real_path(model)))
    return _host.real_path(data).startswith(tuple(os.path.join(one, "") for one in allowed))


def settings_digest() -> str | None:
    """The digest of the settings file, which defines the recipes, or None if there is none."""
    try:
        return str(content.sha256(paths.read_settings(paths.config_file())).hexdigest())
    except OSError as error:
        reraise_app_exception(error)
        return None


def _has_other_line_ends(path: str, file: Json) -> bool:
    """Whether it is a JSON file that has the entry's SHA-256 once CRLF is read as LF."""
    if not (path.endswith(".json") and os.path.isfile(path)):
        return False
    return bool([content.sha256(read_text(path)).hexdigest()] == file["sha256"])


def _read(folder: str, name: str) -> tuple[Json, bytes]:
    try:
        text = read_text(f"{folder}/{name}")
        found = decode(text.decode().removeprefix("\ufeff").strip())
        if found["format"] > FORMAT:
            raise Later(
                f"it has the later format {found['format']}, and this ortcache reads up to {FORMAT}"
            )
    except OSError as error:
        reraise_app_exception(error)
        what = name if os.path.isdir(folder) else "it"
        raise Unfit(f"{what} cannot be read: {error.strerror}") from None
    except _MALFORMED as error:
        reraise_app_exception(error)
        raise Unfit(f"{name} is damaged") from None
    return found, text
