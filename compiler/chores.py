"""The worker for all that reads models or moves many bytes, under the daemon's interpreter.

It takes jobs from standard input until that ends. A crash or a held GIL here reaches no lookup.
"""

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

import msgspec

from ortcache import host
from ortcache.compiler import indexing
from ortcache.model import metadata, rewrite
from ortcache.model.errors import ModelError, Unfinished
from ortcache.model.files import CHANGED, Files
from ortcache.model.proto import pb
from ortcache.model.repair import repair
from ortcache.protocol import OrtcacheError
from ortcache.store import artifacts
from ortcache.store.records import StoredFile

PROGRESS_SECONDS = 0.1


def snapshot(files: list[Any], into: str) -> str:
    """Copy a model with its data, and be sure that the copy is what was hashed.

    A build reads its source for minutes, and no check afterwards can tell that a symlink or a
    folder was swapped and swapped back meanwhile. Nothing can be done to this copy.
    """
    folder = os.path.dirname(files[0][0])
    # Under the folder's own name, for a location that leaves the folder and comes back.
    base = os.path.join(into, os.path.basename(os.path.realpath(folder)) or "root")
    copies = [os.path.join(base, path.removeprefix(folder).lstrip("/")) for path, _ in files]
    for (path, seen), copy in zip(files, copies, strict=True):
        if not os.path.normpath(copy).startswith(base + "/"):
            raise ModelError(f"its data file {path} is reached through a parent folder")
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        with Files(path, leave_to_writers=True) as opened, open(copy, "wb") as out:
            file = opened.model()
            if file.signature != tuple(seen):
                raise Unfinished(CHANGED)
            host.copy_contents(file.fd, out.fileno())
            if not file.is_as_opened():
                raise Unfinished(CHANGED)
    return copies[0]


def stamp(graph: str, target: str, source: str, expected: str, data: str | None = None) -> Any:
    """Write the graph with the source's metadata, and return that as ORT will show it.

    With ``data``, the graph is fresh from ORT: it is mended, and that file checked and compacted.
    """
    try:
        with Files(source) as files:
            described = rewrite.read_metadata(files.model())
    except ModelError as error:
        raise Unfinished(CHANGED) from error
    if metadata.metadata_hash(described) != expected:
        raise Unfinished(CHANGED)
    model = pb.ModelProto.FromString(Path(graph).read_bytes())
    if data:
        repair(model.graph)
        rewrite.check_self_contained(model, Path(data).parent)
        rewrite.inline_shapes(model, Path(data).parent)
        rewrite.compact(model, Path(data))
    metadata.stamp(model, described)
    Path(target).write_bytes(model.SerializeToString())
    return metadata.shown(described)


def seal(folder: str, known: dict[str, str] | None = None) -> Any:
    return artifacts.seal(Path(folder), known)


def check(folder: str, files: Any) -> Any:
    return artifacts.check(Path(folder), msgspec.convert(files, dict[str, StoredFile]))


def quantize(source: str, target: str) -> None:
    from ortcache.compiler import quantizer

    quantizer.quantize(source, target)


def pull(remote: Any, key: str, folder: str, room: int) -> Any:
    return _shared_cache(remote).pull(key, Path(folder), room, _Progress())


def push(remote: Any, folder: str, graph: str, force: bool) -> Any:
    return _shared_cache(remote).push(Path(folder), graph, force, _Progress())


def _shared_cache(remote: dict[str, Any]) -> Any:
    from ortcache.config.settings import Remote

    try:
        from ortcache.store.remote import SharedCache
    except ModuleNotFoundError as error:
        raise OrtcacheError(
            "obstore is not installed; install the extra ortcache[remote]"
        ) from error
    return SharedCache(Remote(**remote))


class _Progress:
    replies: TextIO

    def __init__(self) -> None:
        self.last = 0.0

    def __call__(self, done: int, total: int) -> None:
        if time.monotonic() - self.last > PROGRESS_SECONDS:
            self.last = time.monotonic()
            print(json.dumps({"progress": [done, total]}), file=self.replies, flush=True)


CHORES: dict[str, Callable[..., Any]] = {
    chore.__name__: chore
    for chore in (indexing.read, snapshot, stamp, seal, check, quantize, pull, push)
}


def _answer(job: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"result": msgspec.to_builtins(CHORES[job.pop("chore")](**job))}
    except Unfinished as error:
        return {"error": str(error), "kind": "changed"}
    except OrtcacheError as error:
        return {"error": str(error), "kind": getattr(error, "kind", "refused")}
    except OSError as error:
        return {"error": error.strerror or str(error), "kind": "disk"}
    except MemoryError:
        raise
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}", "kind": "refused"}


def main() -> None:
    _Progress.replies = replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with contextlib.suppress(BrokenPipeError):
        for line in sys.stdin:
            print(json.dumps(_answer(json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    main()
