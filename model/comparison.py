"""Saying in a few lines how two models differ."""

import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from ortcache.model.errors import ModelError
from ortcache.model.files import Files
from ortcache.model.hashes import analyze
from ortcache.model.outline import NodeLine, Outline, TensorLine, outline

# Of each kind of change; the rest are counted.
LINES_SHOWN = 5
_VALUE_CHARACTERS = 60

Line = TypeVar("Line", NodeLine, TensorLine)


@dataclass(frozen=True)
class Difference:
    """Which of the hashes differ, and the changes in words."""

    structure: bool
    weights: bool
    metadata: bool
    changes: list[str]

    @property
    def equivalent(self) -> bool:
        """Whether one artifact serves both models."""
        return not (self.structure or self.weights)


def diff(a: str | os.PathLike[str], b: str | os.PathLike[str]) -> Difference:
    """Compare two models. Raises ModelError, which names the file, if one is no model."""
    return compare(_read(a), _read(b))


def _read(path: str | os.PathLike[str]) -> Outline:
    try:
        with Files(path) as files:
            return outline(analyze(files))
    except ModelError as error:
        raise type(error)(f"{os.fsdecode(path)}: {error}") from error


def compare(a: Outline, b: Outline) -> Difference:
    structure, weights = a.structure != b.structure, a.weights != b.weights
    changes = []
    if structure:
        changes += _few(_facts(a.facts, b.facts), "changes to the interface")
        changes += _few(_nodes(a.nodes, b.nodes), "nodes")
        changes += _few(_tensors(a.tensors, b.tensors), "tensors")
        changes = changes or ["the same nodes are wired or declared differently"]
    elif weights:
        # With one structure, uses correspond one to one, whatever their names.
        pairs = zip(a.tensors, b.tensors, strict=False)
        changed = dict.fromkeys(new for old, new in pairs if old.digest != new.digest)
        lines = (f"tensor {t.name!r} ({t.type}) has other values" for t in changed)
        changes += _few(lines, "tensors") or ["a tensor that no node reads has other values"]
    labels = _few(_facts(a.metadata, b.metadata), "changes to the metadata")
    return Difference(structure, weights, bool(labels), changes + labels)


def _few(lines: Iterator[str], noun: str) -> list[str]:
    found = list(lines)
    if len(found) <= LINES_SHOWN + 1:
        return found
    return [*found[:LINES_SHOWN], f"and {len(found) - LINES_SHOWN:,} more {noun}"]


def _facts(a: dict[str, str], b: dict[str, str]) -> Iterator[str]:
    def brief(value: str) -> str:
        cut = len(value) > _VALUE_CHARACTERS
        return value[: _VALUE_CHARACTERS - 3] + "..." if cut else value or "(empty)"

    for name in a | b:
        old, new = a.get(name), b.get(name)
        if old is None or new is None:
            yield f"{name} was {'removed' if new is None else 'added'}: {brief(old or new or '')}"
        elif old != new and (not name.startswith("order of") or sorted(old) == sorted(new)):
            yield f"{name}: {brief(old)} -> {brief(new)}"


def _unmatched(
    a: list[Line], b: list[Line], likeness: Callable[[Line], Hashable]
) -> Iterator[tuple[Line | None, Line | None]]:
    """Cancel what is alike in both, first under one name; then pair the rest by name."""
    for key in (lambda line: (line.name, likeness(line)), likeness):
        a, b = _without(a, b, key), _without(b, a, key)
    olds: dict[str, list[Line]] = {}
    for line in a:
        olds.setdefault(line.name, []).append(line)
    for line in b:
        yield olds[line.name].pop() if olds.get(line.name) else None, line
    yield from ((line, None) for lines in olds.values() for line in lines)


def _without(lines: list[Line], others: list[Line], key: Callable[[Line], Hashable]) -> list[Line]:
    left = Counter(map(key, others))
    kept = []
    for line in lines:
        left[key(line)] -= 1
        if left[key(line)] < 0:
            kept.append(line)
    return kept


def _nodes(a: list[NodeLine], b: list[NodeLine]) -> Iterator[str]:
    rewired = []
    for old, new in _unmatched(a, b, lambda node: (node.op, node.attributes, node.sources)):
        if not (old and new):
            node = old or new
            assert node
            yield f"node {node.name!r} ({node.op}) was {'added' if new else 'removed'}"
        elif old.op != new.op:
            yield f"node {new.name!r}: {old.op} -> {new.op}"
        elif old.attributes != new.attributes:
            changed = "; ".join(_facts(dict(old.attributes), dict(new.attributes)))
            yield f"node {new.name!r} ({new.op}): {changed}"
        else:
            reads = f"{', '.join(old.sources)} -> {', '.join(new.sources)}"
            rewired.append(f"node {new.name!r} ({new.op}) reads from: {reads}")
    yield from rewired  # last, as most only follow from the changes above


def _tensors(a: list[TensorLine], b: list[TensorLine]) -> Iterator[str]:
    olds, news = list(dict.fromkeys(a)), list(dict.fromkeys(b))
    for old, new in _unmatched(olds, news, lambda tensor: (tensor.type, tensor.digest)):
        if not (old and new):
            tensor = old or new
            assert tensor
            yield f"tensor {tensor.name!r} ({tensor.type}) was {'added' if new else 'removed'}"
        elif old.type != new.type:
            yield f"tensor {new.name!r}: {old.type} -> {new.type}"
        else:
            yield f"tensor {new.name!r} ({new.type}) has other values"
