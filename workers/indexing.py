"""Reading and hashing a model to produce its row in the index.

Each model also has a note file, which only this module reads. It holds the model's outline, so that
a later read can say what has changed. It also holds the digests of the tensors in external data
files, so that only the files that have changed are read again.
"""

import contextlib
from pathlib import Path
from typing import Any

import msgspec

from ortcache._common.signature import Signature
from ortcache.model.comparison import compare
from ortcache.model.errors import ModelError, OrtFormat, Unfinished, Writing
from ortcache.model.files import Files
from ortcache.model.hashes import Analysis, analyze
from ortcache.model.outline import Outline, outline
from ortcache.store.paths import write_atomically
from ortcache.store.records import Model


class Note(msgspec.Struct):
    outline: Outline
    # For each file's signature: the offset, length and digest of each tensor in it.
    ranges: list[tuple[Signature, list[tuple[int, int, bytes]]]]


def read(path: str, note: str, background: bool) -> dict[str, Any]:
    """Return the model's index row, the number of bytes read, and what has changed.

    ``note`` is the path of the model's note. A ``background`` read gives way to a writer.
    """
    before = _load(Path(note))
    known_digests = {
        (signature, offset, length): digest
        for signature, ranges in (before.ranges if before else ())
        for offset, length, digest in ranges
    }
    changes: list[str] = []
    with Files(path, leave_to_writers=background) as files:
        try:
            found = analyze(files, known_digests)
        except ModelError as error:
            cause = error.__cause__
            is_lasting = not isinstance(cause, OSError) or isinstance(cause, _LASTING)
            kinds = {"unfinished": Unfinished, "writing": Writing, "ort": OrtFormat}
            traits = {trait for trait, kind in kinds.items() if isinstance(error, kind)}
            fields: dict[str, Any] = {
                "trusted": is_lasting and files.trusted,
                "problem": str(error),
            }
        else:
            traits = found.traits
            fields = {"trusted": files.trusted, "layout": found.layout, **vars(found.fingerprint)}
            if fields["trusted"]:
                now = _note(files, found)
                changes = compare(before.outline, now.outline).changes if before else []
                with contextlib.suppress(OSError):  # a full disk only costs the explanation
                    write_atomically(Path(note), msgspec.msgpack.encode(now), durable=False)
    if files.writing:
        traits.add("writing")
    model = Model(path, files.signatures, traits=tuple(sorted(traits)), **fields)
    return {"model": model, "bytes_read": files.bytes_read, "changes": changes}


# Errors that repeat for as long as the signature is the same, unlike those of a failing disk.
_LASTING = (FileNotFoundError, NotADirectoryError, PermissionError)


def _load(file: Path) -> Note | None:
    try:
        return msgspec.msgpack.decode(file.read_bytes(), type=Note)
    except (OSError, ValueError, msgspec.MsgspecError):
        return None


def _note(files: Files, found: Analysis) -> Note:
    ranges: dict[Signature, list[tuple[int, int, bytes]]] = {}
    if len(files.opened) > 1:
        for (file, offset, length), digest in found.digests.items():
            ranges.setdefault(file.signature, []).append((offset, length, digest))
    return Note(outline(found), list(ranges.items()))
