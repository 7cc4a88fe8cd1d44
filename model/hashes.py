"""Computes a model's three hashes: structure, weights and metadata.

``docs/reference/fingerprint.md`` is their specification, and any change to a digest needs a new
``HASH_VERSION``. The structure is worked out first, without the weights. That yields the list of
constants that the model uses, and only their bytes are then read.
"""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ortcache._common.signature import Signature, unchanged
from ortcache.model import metadata, wire
from ortcache.model.errors import ModelError, Unfinished, malformed
from ortcache.model.files import CHANGED, File, Files
from ortcache.model.graph_hash import HashedGraph, digest, read_attributes, text
from ortcache.model.proto import pb
from ortcache.model.ranges import Range, digest_ranges
from ortcache.model.repair import IR_WITH_CONSTANTS
from ortcache.model.scope import ONNX_DOMAINS, ModelContext, Scope
from ortcache.model.tensors import Constant, TensorReader

# The digests of ranges that were read before, by their file's signature, offset and length.
Memo = dict[tuple[Signature, int, int], bytes]


@dataclass(frozen=True)
class Fingerprint:
    """A model's three hashes, each as 32 hexadecimal digits."""

    structure: str
    weights: str
    metadata: str


@dataclass(frozen=True)
class Analysis:
    """Everything that one read of a model has found."""

    fingerprint: Fingerprint
    # A hash of the graph as it is written, names and order included.
    layout: str
    # Properties that affect how the model can be cached, such as "random" or "compiled".
    traits: set[str]
    # The model without its large payloads and its metadata.
    model: pb.ModelProto
    metadata: pb.ModelProto
    main: HashedGraph
    functions: list[tuple[str, HashedGraph]]
    digests: dict[Range, bytes]

    def graphs(self) -> Iterator[tuple[str, HashedGraph]]:
        """Yield each graph with its id: the main graph, then subgraphs and functions.

        The order is depth first, and the main graph's id is empty.
        """
        stack = [("", self.main), *self.functions][::-1]
        while stack:
            name, graph = stack.pop()
            yield name, graph
            prefix = f"{name}/" if name else ""
            stack += [(prefix + child, inner) for child, inner in graph.subgraphs()][::-1]


def fingerprint(path: str | os.PathLike[str]) -> Fingerprint:
    """Read and hash a model and its data files. Raises ModelError if it is not a model."""
    with Files(path) as files:
        return analyze(files).fingerprint


def analyze(files: Files, memo: Memo | None = None) -> Analysis:
    """Read and hash a model. Ranges whose digests are in ``memo`` are not read again."""
    try:
        with _collector_paused():
            analysis = _analyze(files, files.model(), memo or {})
    except OSError as error:
        raise ModelError(f"it cannot be read: {error.strerror}") from error
    if not unchanged(files.signatures):
        raise Unfinished(CHANGED)
    return analysis


def _input_traits(model: pb.ModelProto) -> Iterator[str]:
    """Yield the kinds of input with which some providers cannot save a compiled model."""
    constants = {tensor.name for tensor in model.graph.initializer}
    for value in model.graph.input:
        if value.name in constants:
            if model.ir_version >= IR_WITH_CONSTANTS:
                yield "overridable"
        elif value.type.tensor_type.HasField("shape") and not value.type.tensor_type.shape.dim:
            yield "scalar input"


def _analyze(files: Files, file: File, memo: Memo) -> Analysis:
    skeleton = wire.scan(file)
    files.bytes_read += file.size - sum(payload.length for payload in skeleton.payloads)
    model = skeleton.model
    _check_complete(model)
    model_metadata = metadata.take(model)
    written = model.SerializeToString()
    layout = digest("layout", written)
    model.DiscardUnknownFields()
    has_unknown_fields = model.ByteSize() != len(written)

    context = ModelContext(TensorReader(files, file, skeleton.payloads), model.ir_version)
    context.irregular = has_unknown_fields or bool(model.training_info or model.configuration)
    if metadata.compatibility(model_metadata):
        context.traits.add("compatibility")
    context.traits.update(_input_traits(model))
    main = HashedGraph(Scope(context, model.graph))
    structure: list[Any] = [model.ir_version, _opsets(model), main.structure]
    uses = list(main.uses)
    functions = []
    for function in sorted(model.functions, key=_function_id):
        graph = HashedGraph(Scope(context, function))
        defaults = read_attributes(graph.scope, function.attribute_proto)
        operator = (function.domain, function.name, function.overload)
        declared = (sorted(map(text, function.attribute)), defaults.records, _opsets(function))
        structure.append((operator, declared, graph.structure))
        for used in (graph, *(default for _, default in defaults.subgraphs)):
            uses += used.uses
            context.irregular |= used is not graph and bool(used.captures)
        functions.append((_function_id(function), graph))
    if context.irregular:
        # The canonical form could hide a difference that matters to ORT. So names, order and unused
        # constants count too, which at worst costs a needless build.
        structure.append((has_unknown_fields and layout, _as_written(model, context)))
        uses += [constant for scope in context.scopes for constant in scope.declared]
        uses += [
            Constant(name="", form=(), size=0, parts=[(file, payload.offset, payload.length)])
            for payload in skeleton.payloads
        ]

    digests = _digest_weights(files, uses, memo)
    hashes = Fingerprint(
        structure=digest("structure", structure).hex(),
        weights=digest("weights", [constant.digest(digests) for constant in uses]).hex(),
        metadata=metadata.metadata_hash(model_metadata),
    )
    return Analysis(
        fingerprint=hashes,
        layout=layout.hex(),
        traits=context.traits,
        model=model,
        metadata=model_metadata,
        main=main,
        functions=functions,
        digests=digests,
    )


def _check_complete(model: pb.ModelProto) -> None:
    """Detect a file that is cut off between two fields, which protobuf still parses.

    Writers put the opsets after the graph, so such a file lacks them.
    """
    if not model.HasField("ir_version"):
        raise malformed("it has no IR version")
    for part, present in (("graph", model.HasField("graph")), ("opset", bool(model.opset_import))):
        if not present:
            raise ModelError(f"it is cut off or incomplete: it has no {part}")


def _function_id(function: pb.FunctionProto) -> str:
    parts = (function.domain, function.name, function.overload)
    return "::".join(map(text, parts)).removesuffix("::")


def _opsets(owner: pb.ModelProto | pb.FunctionProto) -> list[tuple[str, int]]:
    # The sort is stable, so if a domain is listed twice, the same version stays last.
    opsets = [(opset.domain, opset.version) for opset in owner.opset_import]
    return sorted(opsets, key=lambda opset: "" if opset[0] in ONNX_DOMAINS else text(opset[0]))


def _as_written(model: pb.ModelProto, context: ModelContext) -> list[Any]:
    """List all names in file order, and the fields that use names or are not interpreted."""

    def raw(*groups: Any) -> list[list[bytes]]:
        return [[message.SerializeToString() for message in group] for group in groups]

    listing: list[Any] = raw(model.training_info, model.configuration)
    for scope in context.scopes:
        proto = scope.proto
        listing.append([(constant.name, constant.form) for constant in scope.declared])
        for node in proto.node:
            wiring = (node.op_type, node.input[:], node.output[:])
            listing.append((wiring, raw(node.device_configurations)))
        if isinstance(proto, pb.GraphProto):
            listing += raw(
                proto.value_info, proto.input, proto.output, proto.quantization_annotation
            )
        else:
            listing += [*raw(proto.value_info), proto.input[:], proto.output[:]]
    return listing


def _digest_weights(files: Files, uses: list[Constant], memo: Memo) -> dict[Range, bytes]:
    ranges = {part for constant in set(uses) for part in constant.parts if isinstance(part, tuple)}
    known = {}
    if memo:
        for file, offset, length in ranges:
            if file.trusted and (found := memo.get((file.signature, offset, length))):
                known[file, offset, length] = found
    unread = ranges - known.keys()
    files.bytes_read += sum(length for _, _, length in unread)
    return known | digest_ranges(unread)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause Python's cycle collector, which would scan the growing graph again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
