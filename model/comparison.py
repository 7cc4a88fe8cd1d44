"""Describes in a few lines how two models differ, for `ortcache diff` and `explain`.

It compares outlines and not models, because `explain` needs the answer after the old file has been
overwritten. Only the hashes decide whether two models are equivalent. The description is a best
effort for a person to read.
"""

import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from ortcache.model.errors import ModelError
from ortcache.model.files import Files
from ortcache.model.hashes import analyze
from ortcache.model.outline import NodeLine, Outline, TensorLine, outline

# This many changes of each kind are listed, and the rest are only counted.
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
    """Compare two models. Raises ModelError, which names the file, if one cannot be read."""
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
        changes += _truncated(_value_changes(a.facts, b.facts), "changes to the interface")
        changes += _truncated(_node_changes(a.nodes, b.nodes), "nodes")
        changes += _truncated(_tensor_changes(a.tensors, b.tensors), "tensors")
        changes = changes or ["the same nodes are wired or declared differently"]
    elif weights:
        # When the structures are equal, the uses of constants correspond one to one, whatever their
        # names are.
        pairs = zip(a.tensors, b.tensors, strict=False)
        changed = dict.fromkeys(new for old, new in pairs if old.digest != new.digest)
        lines = (f"tensor {t.name!r} ({t.type}) has other values" for t in changed)
        changes += _truncated(lines, "tensors") or ["a tensor that no node reads has other values"]
    metadata_changes = _truncated(_value_changes(a.metadata, b.metadata), "changes to the metadata")
    return Difference(
        structure=structure,
        weights=weights,
        metadata=bool(metadata_changes),
        changes=changes + metadata_changes,
    )


def _truncated(lines: Iterator[str], noun: str) -> list[str]:
    found = list(lines)
    if len(found) <= LINES_SHOWN + 1:
        return found
    return [*found[:LINES_SHOWN], f"and {len(found) - LINES_SHOWN:,} more {noun}"]


def _value_changes(a: dict[str, str], b: dict[str, str]) -> Iterator[str]:
    for name in a | b:
        if name not in a:
            yield f"{name} was added: {_abbreviated(b[name])}"
        elif name not in b:
            yield f"{name} was removed: {_abbreviated(a[name])}"
        elif a[name] != b[name]:
            # An added or removed input changes the order too, but it has its own line already.
            if name.startswith("order of") and set(a[name].split(", ")) != set(b[name].split(", ")):
                continue
            yield f"{name}: {_abbreviated(a[name])} -> {_abbreviated(b[name])}"


def _abbreviated(value: str) -> str:
    if len(value) > _VALUE_CHARACTERS:
        return value[: _VALUE_CHARACTERS - 3] + "..."
    return value or "(empty)"


def _unmatched(
    a: list[Line], b: list[Line], content: Callable[[Line], Hashable]
) -> Iterator[tuple[Line | None, Line | None]]:
    """Yield the lines that differ as pairs of old and new, with None for a missing side.

    Lines with equal content cancel each other out, first those that also have the same name and
    then those that were renamed. The remaining lines are paired by name.
    """
    for key in (lambda line: (line.name, content(line)), content):
        a, b = _without(a, b, key), _without(b, a, key)
    olds: dict[str, list[Line]] = {}
    for line in a:
        olds.setdefault(line.name, []).append(line)
    for line in b:
        yield olds[line.name].pop() if olds.get(line.name) else None, line
    yield from ((line, None) for lines in olds.values() for line in lines)


def _without(lines: list[Line], others: list[Line], key: Callable[[Line], Hashable]) -> list[Line]:
    """Subtract ``others`` from ``lines`` as multisets."""
    available = Counter(map(key, others))
    unmatched = []
    for line in lines:
        available[key(line)] -= 1
        if available[key(line)] < 0:
            unmatched.append(line)
    return unmatched


def _node_changes(a: list[NodeLine], b: list[NodeLine]) -> Iterator[str]:
    rewired = []
    for old, new in _unmatched(a, b, lambda node: (node.op, node.attributes, node.sources)):
        if not (old and new):
            node = old or new
            assert node
            yield f"node {node.name!r} ({node.op}) was {'added' if new else 'removed'}"
        elif old.op != new.op:
            yield f"node {new.name!r}: {old.op} -> {new.op}"
        elif old.attributes != new.attributes:
            changed = "; ".join(_value_changes(dict(old.attributes), dict(new.attributes)))
            yield f"node {new.name!r} ({new.op}): {changed}"
        else:
            reads = f"{', '.join(old.sources)} -> {', '.join(new.sources)}"
            rewired.append(f"node {new.name!r} ({new.op}) reads from: {reads}")
    # These come last, because most of them are only consequences of the changes above.
    yield from rewired


def _tensor_changes(a: list[TensorLine], b: list[TensorLine]) -> Iterator[str]:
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
