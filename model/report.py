"""The report that `ortcache inspect` shows.

These dataclasses are public, and their field names are the keys of the command's JSON output.
"""

import os
from dataclasses import dataclass
from typing import Any

from ortcache.model import metadata
from ortcache.model.files import Files
from ortcache.model.graph_hash import text
from ortcache.model.hashes import Analysis, analyze
from ortcache.model.outline import interface, opsets, tensor_type
from ortcache.model.tensors import Constant

LARGEST_TENSORS = 10


@dataclass(frozen=True)
class Subgraph:
    """A subgraph or function. Its hashes cover the outer constants that it reads."""

    id: str
    name: str
    nodes: int
    structure: str
    weights: str


@dataclass(frozen=True)
class Tensor:
    name: str
    type: str
    bytes: int


@dataclass(frozen=True)
class Duplicates:
    """Tensors with equal content that are stored separately."""

    names: list[str]
    type: str
    wasted_bytes: int


@dataclass(frozen=True)
class Report:
    path: str
    structure: str
    weights: str
    metadata: str
    ir_version: int
    opsets: dict[str, int]
    modelmeta: dict[str, Any]
    inputs: dict[str, str]
    overridable_initializers: dict[str, str]
    outputs: dict[str, str]
    nodes: int
    weight_bytes: int
    data_files: dict[str, int]
    subgraphs: list[Subgraph]
    largest_tensors: list[Tensor]
    duplicates: list[Duplicates]
    wasted_bytes: int


def inspect(path: str | os.PathLike[str]) -> Report:
    """Read a model and describe it. Raises ModelError if it is not a model."""
    with Files(path) as files:
        analysis = analyze(files)
    graphs = list(analysis.graphs())
    used = dict.fromkeys(use for _, graph in graphs for use in graph.uses)
    constants = sorted(used, key=lambda constant: -constant.size)
    duplicates = _duplicates(analysis, constants)
    values = interface(analysis)
    return Report(
        path=files.path,
        structure=analysis.fingerprint.structure,
        weights=analysis.fingerprint.weights,
        metadata=analysis.fingerprint.metadata,
        ir_version=analysis.model.ir_version,
        opsets=opsets(analysis.model),
        modelmeta=metadata.shown(analysis.metadata),
        inputs=values["input"],
        overridable_initializers=values["overridable initializer"],
        outputs=values["output"],
        nodes=sum(len(graph.scope.proto.node) for _, graph in graphs),
        weight_bytes=sum(constant.size for constant in constants),
        data_files={file.path: file.size for file in files.opened[1:]},
        subgraphs=[
            Subgraph(
                id=name,
                name=text(graph.scope.proto.name),
                nodes=len(graph.scope.proto.node),
                structure=graph.structure.hex(),
                weights=graph.weights(analysis.digests).hex(),
            )
            for name, graph in graphs[1:]
        ],
        largest_tensors=[
            Tensor(text(c.name), tensor_type(c), c.size) for c in constants[:LARGEST_TENSORS]
        ],
        duplicates=duplicates,
        wasted_bytes=sum(group.wasted_bytes for group in duplicates),
    )


def _duplicates(analysis: Analysis, constants: list[Constant]) -> list[Duplicates]:
    equal: dict[Any, list[Constant]] = {}
    for constant in constants:
        equal.setdefault((constant.form, constant.digest(analysis.digests)), []).append(constant)
    groups = []
    for copies in equal.values():
        # Tensors that point at one range of a data file waste nothing.
        stored = {copy.parts[0] if isinstance(copy.parts[0], tuple) else copy for copy in copies}
        if wasted := (len(stored) - 1) * copies[0].size:
            groups.append(
                Duplicates([text(t.name) for t in copies], tensor_type(copies[0]), wasted)
            )
    return sorted(groups, key=lambda group: -group.wasted_bytes)
