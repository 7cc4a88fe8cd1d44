"""The file worker, which parses models, hashes and copies files, and talks to the remote cache.

It runs under the daemon's interpreter, in a separate process so that a crash or a held GIL cannot
delay a lookup. Each line of standard input is a JSON job that names one of ``TASKS`` and gives its
arguments. The worker answers each with a line of JSON, and exits when its input ends.
"""

import contextlib
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import msgspec
from google.protobuf.message import DecodeError

from ortcache import host
from ortcache._common.protocol import OrtcacheError
from ortcache.model import (
    branch_matmul,
    branch_weights,
    datafile,
    metadata,
    repair,
    splitting,
    tiny,
    wire,
)
from ortcache.model.errors import ModelError, Unfinished
from ortcache.model.files import CHANGED, Files, when_free
from ortcache.model.proto import pb
from ortcache.model.traversal import graphs
from ortcache.store import artifacts
from ortcache.store.paths import write_atomically
from ortcache.store.records import StoredFile
from ortcache.workers import indexing, transfers
from ortcache.workers.process import failure_of
from ortcache.workers.snapshot import snapshot


def stamp(
    graph: str,
    target: str,
    source: str,
    expected: str,
    data: Any = None,
    tune: bool = False,
    pool: str | None = None,
    branches: Literal["hoist", "inline"] | None = None,
    keep_prepacked: bool = False,
) -> Any:
    """Copy a saved graph to ``target`` with the source model's metadata.

    Return that metadata as ORT will show it, and whether the external data was rewritten.
    ``expected`` is the hash that the source's metadata must still have.

    ``data`` is the current and the final path of the graph's external data file. If it is given,
    the graph is repaired and its data is rearranged. ``pool`` is the folder of the shared tensors.
    If it is given too, each large tensor gets a file of its own. With ``tune``, the graph is also
    rewritten to load faster. ``branches`` says where the weights of branches go, so that none is
    external.
    """
    model = _read_graph(graph)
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
            naming = (
                splitting.Naming(artifacts.tensor_name, Path(pool), keep_prepacked)
                if pool
                else None
            )
            inline = []
            if branches == "hoist":
                inline = branch_weights.unmovable(model)
            elif branches == "inline":
                inline = branch_weights.of_branches(model)
            rewritten = datafile.arrange(model, Path(data[0]), Path(data[1]), files, naming, inline)
        if tune:
            branch_matmul.sink_matmuls(model.graph)
        if branches == "hoist":
            branch_weights.hoist(model)
    metadata.stamp(model, described)
    Path(target).write_bytes(model.SerializeToString())
    return {"metadata": metadata.shown(described), "data_changed": rewritten}


def _read_graph(graph: str) -> pb.ModelProto:
    return pb.ModelProto.FromString(host.retry_if_locked(Path(graph).read_bytes))


def count_copies(graph: str) -> int:
    """Count the nodes that copy a value between the host and a device."""
    nodes = (node for one in graphs(_read_graph(graph).graph) for node in one.node)
    return sum(node.op_type in ("MemcpyToHost", "MemcpyFromHost") for node in nodes)


def has_data_in_branches(graph: str) -> bool:
    return branch_weights.has_external(_read_graph(graph))


def pin_outputs(graph: str, names: list[str]) -> None:
    model = _read_graph(graph)
    repair.pin_outputs(model, names)
    write_atomically(Path(graph), model.SerializeToString(), durable=False)


def write_tiny(path: str) -> None:
    """Write the tiny model on which a toolchain is tested."""
    Path(path).write_bytes(tiny.model().SerializeToString())


def reset() -> None:
    """Do nothing. The reply shows that the worker is ready for another job."""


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


TASKS: dict[str, Callable[..., Any]] = {
    task.__name__: task
    for task in (
        indexing.read,
        snapshot,
        stamp,
        count_copies,
        has_data_in_branches,
        pin_outputs,
        write_tiny,
        host.gpus,
        reset,
        seal,
        check,
        quantize,
        transfers.pull,
        transfers.push,
        transfers.claim,
        transfers.renew_claim,
        transfers.release_claim,
    )
}


def _answer(job: dict[str, Any]) -> dict[str, Any]:
    """Run one job. Return its result, or its error with the kind of failure."""
    try:
        return {"result": msgspec.to_builtins(TASKS[job.pop("task")](**job))}
    except Unfinished as error:
        return {"error": str(error), "kind": "changed"}
    except ModelError as error:
        return {"error": str(error), "kind": "file"}
    except OrtcacheError as error:
        return {"error": str(error), "kind": getattr(error, "kind", "refused")}
    except DecodeError as error:  # ORT saved a truncated graph, as it does on a full disk
        return {"error": f"the saved graph is damaged: {error}", "kind": "file"}
    except Exception as error:
        failure = failure_of(error)
        return {"error": str(failure), "kind": failure.kind}


def main() -> None:
    host.allow_long_paths()
    # Keep standard output for the replies. Whatever a library prints goes to standard error.
    transfers.Progress.replies = replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with contextlib.suppress(BrokenPipeError):
        for line in sys.stdin:
            print(json.dumps(_answer(json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    main()
