"""The index of a bundle, which leads to a model's entries among those of many fine-tunes.

Fine-tunes have one size, so the names of their entries do not tell them apart, and reading every
entry would take longer than the load. So for each size, a text file has a line for each entry. It
starts with clues to the model's content, the cheapest first.

The index is only a hint. An entry is still checked against the model, and one that the index lacks,
as after an export by release 0.2.0, is still found. ``docs/reference/bundle-format.md`` specifies
the format.
"""

from __future__ import annotations

import os

from ortcache._common import bundle_format, content
from ortcache._common.embedding import reraise_app_exception

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    from ortcache._common.content import Source

FOLDER = "index"
# Every clue has this many hexadecimal digits.
_DIGITS = 12
_CLUES = 4
# The clues take up this much of a line, each with its space.
_CLUES_END = _CLUES * (_DIGITS + 1)
# A smaller file is hashed in about the time that probing it would take.
_PROBED_BYTES = 4 << 20
_PROBES, _PROBE_BYTES = 256, 64
_SLOWER, _FASTER = "slower", "faster"


def file_name(size: int) -> str:
    return f"{FOLDER}/{size}.txt"


def read(folder: str, size: int) -> list[str]:
    """The lines for models of this size, or none if their file is missing or damaged."""
    try:
        checksum, _, body = bundle_format.read_text(f"{folder}/{file_name(size)}").partition(b"\n")
    except OSError as error:
        reraise_app_exception(error)
        return []
    return body.decode("latin-1").splitlines() if checksum == _checksum(body) else []


def text(lines: list[str]) -> bytes:
    body = "".join(f"{one}\n" for one in sorted(lines)).encode("latin-1")
    return _checksum(body) + b"\n" + body


def _checksum(body: bytes) -> bytes:
    return bytes(content.sha256(body).hexdigest(), "ascii")


def content_clues(model: str, data: list[str], digests: content.Digests) -> str:
    """The start of the lines for a model with these data files."""
    return "".join(clue() for clue, _ in _clues(model, lambda: data, digests))


def line(clues: str, entry_name: str, *, model_name: str, is_slower: bool) -> str:
    return f"{clues}{_clue([model_name])}{_SLOWER if is_slower else _FASTER} {entry_name}"


def entry_name(of_line: str) -> str:
    return of_line.rpartition(" ")[2]


def narrow(
    lines: list[str],
    model: Source,
    data_of: Callable[[str], Sequence[Source]],
    digests: content.Digests,
) -> Iterator[list[str]]:
    """Yield the names of the entries that may be this model's: perhaps a guess, and then all.

    A clue is computed only while the lines are of several contents. ``data_of`` returns the paths
    of the data files that the entry with this name lists.
    """

    def data() -> Sequence[Source]:
        return data_of(entry_name(lines[0]))  # by then, all lines are of one model file

    found, has_guessed = "", False
    for clue, is_hash in _clues(model, data, digests):
        if _are_of_one_content(lines):
            break
        if is_hash and all(_SLOWER in one for one in lines):
            lines = lines[:1]  # None of them would be served, and one is enough to say why.
            break
        if is_hash and not has_guessed and isinstance(model, str):
            # The entry that was exported by this name can load while the model is being hashed.
            has_guessed, name = True, _clue([os.path.basename(model)])
            named = [one for one in lines if one.startswith(name, _CLUES_END)]
            if named and _are_of_one_content(named):
                yield list(map(entry_name, named))
        found += clue()
        lines = [one for one in lines if one.startswith(found)]
    yield list(map(entry_name, lines))


def _are_of_one_content(lines: list[str]) -> bool:
    """The lines are sorted."""
    return not lines or lines[0][:_CLUES_END] == lines[-1][:_CLUES_END]


def _clues(
    model: Source, data: Callable[[], Sequence[Source]], digests: content.Digests
) -> list[tuple[Callable[[], str], bool]]:
    """The function that computes each clue, and whether that hashes whole files."""

    def probed(paths: Sequence[Source]) -> str:
        large = (path for path in paths if content.size_of(path) > _PROBED_BYTES)
        return _clue([content.sample(path, _PROBES, _PROBE_BYTES) for path in large])

    def hashed(paths: Sequence[Source]) -> str:
        found = digests.of(paths)
        return _clue([piece for path in paths for piece in found[path]])

    return [
        (lambda: probed([model]), False),
        (lambda: hashed([model]), True),
        (lambda: probed(data()), False),
        (lambda: hashed(data()), True),
    ]


def _clue(parts: list[str]) -> str:
    return f"{content.sha256(os.fsencode(''.join(parts))).hexdigest()[:_DIGITS]} "
