"""What `ortcache inspect` shows."""

import os
from dataclasses import dataclass
from typing import Any

from ortcache.model import metadata
from ortcache.model.files import Files
from ortcache.model.hashes import Analysis, analyze
from ortcache.model.outline import interface, opsets, tensor_type
from ortcache.model.tensors import Constant
from ortcache.model.walk import text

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
    """Tensors that are equal, and yet are each stored."""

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
    """Read a model afresh and describe it. Raises ModelError if it is not one."""
    with Files(path) as files:
        found = analyze(files)
    bodies = list(found.bodies())
    used = dict.fromkeys(use for _, body in bodies for use in body.uses)
    constants = sorted(used, key=lambda constant: -constant.size)
    duplicates = _duplicates(found, constants)
    values = interface(found)
    return Report(
        files.path,
        found.fingerprint.structure,
        found.fingerprint.weights,
        found.fingerprint.metadata,
        found.model.ir_version,
        opsets(found.model),
        metadata.shown(found.metadata),
        values["input"],
        values["overridable initializer"],
        values["output"],
        nodes=sum(len(body.scope.proto.node) for _, body in bodies),
        weight_bytes=sum(constant.size for constant in constants),
        data_files={file.path: file.size for file in files.opened[1:]},
        subgraphs=[
            Subgraph(
                name,
                text(body.scope.proto.name),
                len(body.scope.proto.node),
                body.structure.hex(),
                body.weights(found.digests).hex(),
            )
            for name, body in bodies[1:]
        ],
        largest_tensors=[
            Tensor(text(c.name), tensor_type(c), c.size) for c in constants[:LARGEST_TENSORS]
        ],
        duplicates=duplicates,
        wasted_bytes=sum(group.wasted_bytes for group in duplicates),
    )


def _duplicates(found: Analysis, constants: list[Constant]) -> list[Duplicates]:
    equal: dict[Any, list[Constant]] = {}
    for constant in constants:
        equal.setdefault((constant.form, constant.digest(found.digests)), []).append(constant)
    groups = []
    for twins in equal.values():
        # Tensors that point at one range of a data file waste nothing.
        places = {twin.parts[0] if isinstance(twin.parts[0], tuple) else twin for twin in twins}
        if wasted := (len(places) - 1) * twins[0].size:
            groups.append(Duplicates([text(t.name) for t in twins], tensor_type(twins[0]), wasted))
    return sorted(groups, key=lambda group: -group.wasted_bytes)
