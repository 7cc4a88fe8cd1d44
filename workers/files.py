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
from google.protobuf.message import DecodeError

from ortcache import host
from ortcache._common.protocol import OrtcacheError
from ortcache.model import branch_matmul, datafile, metadata, repair, splitting, tiny, wire
from ortcache.model.errors import ModelError, Unfinished
from ortcache.model.files import CHANGED, Files, when_free
from ortcache.model.proto import pb
from ortcache.store import artifacts
from ortcache.store.paths import write_atomically
from ortcache.store.records import StoredFile
from ortcache.workers import indexing
from ortcache.workers.process import failure_of
from ortcache.workers.snapshot import snapshot

PROGRESS_SECONDS = 0.1


def stamp(
    graph: str,
    target: str,
    source: str,
    expected: str,
    data: Any = None,
    tune: bool = False,
    pool: str | None = None,
) -> Any:
    """Write the graph with the source's metadata, and return that as ORT will show it.

    With ``data``, the name that its data file has and the one that it is to have, both are mended.
    With ``tune``, the graph is also changed to load faster.
    With ``pool``, the folder of the stored tensors, each large tensor gets a file of its own.
    """
    model = pb.ModelProto.FromString(host.retry_if_locked(Path(graph).read_bytes))
    with Files(source) as files:
        try:
            described = metadata.take(wire.scan(when_free(files.model)).model)
        except ModelError as error:
            raise Unfinished(CHANGED) from error
        if metadata.metadata_hash(described) != expected:
            raise Unfinished(CHANGED)
        rewritten = False
        if data:
            repair.repair(model)
            naming = splitting.Naming(artifacts.tensor_name, Path(pool)) if pool else None
            rewritten = datafile.arrange(model, Path(data[0]), Path(data[1]), files, naming)
        if tune:
            branch_matmul.sink_matmuls(model.graph)
    metadata.stamp(model, described)
    Path(target).write_bytes(model.SerializeToString())
    return {"metadata": metadata.shown(described), "data_changed": rewritten}


def pin_outputs(graph: str, names: list[str]) -> None:
    model = pb.ModelProto.FromString(host.retry_if_locked(Path(graph).read_bytes))
    repair.pin_outputs(model, names)
    write_atomically(Path(graph), model.SerializeToString(), durable=False)


def write_tiny(path: str) -> None:
    Path(path).write_bytes(tiny.model().SerializeToString())


def rest() -> None:
    """Answering shows that the worker is fit for another job."""


def seal(folder: str, known: dict[str, str] | None = None) -> Any:
    return artifacts.seal(Path(folder), known)


def check(files: Any) -> Any:
    return artifacts.check(msgspec.convert(files, dict[str, StoredFile]))


def quantize(source: str, target: str) -> None:
    from ortcache.workers import quantizer

    try:
        quantizer.quantize(source, target)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # onnxruntime's quantizer refuses models with all kinds of errors
        raise ModelError(f"{type(error).__name__}: {error}") from error


def pull(remote: Any, key: str, folder: str, pool: str, room: int) -> Any:
    return _shared_cache(remote).pull(key, Path(folder), Path(pool), room, _Progress())


def push(remote: Any, folder: str, places: dict[str, str], force: bool) -> Any:
    return _shared_cache(remote).push(Path(folder), places, force, _Progress())


def _shared_cache(remote: dict[str, Any]) -> Any:
    from ortcache.config.settings import Remote

    try:
        from ortcache.store.remote import SharedCache
    except ModuleNotFoundError as error:
        raise OrtcacheError(
            "obstore is not installed; install the extra ortcache[remote]"
        ) from error
    except ImportError as error:
        raise OrtcacheError(f"obstore does not work here: {error}") from error
    return SharedCache(Remote(**remote))


class _Progress:
    replies: TextIO

    def __init__(self) -> None:
        self.last = 0.0

    def __call__(self, done: int, total: int) -> None:
        if time.monotonic() - self.last > PROGRESS_SECONDS:
            self.last = time.monotonic()
            print(json.dumps({"progress": [done, total]}), file=self.replies, flush=True)


TASKS: dict[str, Callable[..., Any]] = {
    task.__name__: task
    for task in (
        indexing.read,
        snapshot,
        stamp,
        pin_outputs,
        write_tiny,
        host.gpus,
        rest,
        seal,
        check,
        quantize,
        pull,
        push,
    )
}


def _answer(job: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"result": msgspec.to_builtins(TASKS[job.pop("task")](**job))}
    except Unfinished as error:
        return {"error": str(error), "kind": "changed"}
    except ModelError as error:
        return {"error": str(error), "kind": "file"}
    except OrtcacheError as error:
        return {"error": str(error), "kind": getattr(error, "kind", "refused")}
    except DecodeError as error:  # a graph that ORT saved is cut short, as on a full disk
        return {"error": f"the saved graph is damaged: {error}", "kind": "file"}
    except Exception as error:
        failure = failure_of(error)
        return {"error": str(failure), "kind": failure.kind}


def main() -> None:
    host.allow_long_paths()
    _Progress.replies = replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with contextlib.suppress(BrokenPipeError):
        for line in sys.stdin:
            print(json.dumps(_answer(json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    main()
