"""The canonical form of a graph: its nodes, numbered by one ordered walk from the outputs.

Two simpler ways fail. Sorting the nodes loses the wiring. A Merkle hash cannot tell two random
draws from one draw that is used twice.

A subgraph is walked on its own. It numbers the outer values that it reads in the order of their
first use, and those become further inputs of the node that holds it. So its hash does not depend
on where it stands. Constants have no number: each use carries the constant's type and shape.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
from xxhash import xxh3_128_digest

from ortcache.model.errors import ModelError
from ortcache.model.proto import pb
from ortcache.model.ranges import Range, digest_ranges
from ortcache.model.scope import Node, Reading, Scope
from ortcache.model.tensors import Constant
from ortcache.model.version import HASH_VERSION

_A = pb.AttributeProto
_PLAIN = frozenset(
    (_A.FLOAT, _A.INT, _A.STRING, _A.FLOATS, _A.INTS, _A.STRINGS, _A.TYPE_PROTO, _A.TYPE_PROTOS)
)
_RANDOM = frozenset(
    (
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
        "Multinomial",
        "Bernoulli",
        "Dropout",
        "BiasDropout",
        "BitmaskDropout",
        "BitmaskBiasDropout",
        "Sampling",
    )
)
_encode = msgspec.msgpack.Encoder().encode


def digest(label: str, value: object) -> bytes:
    return xxh3_128_digest(_encode((label, HASH_VERSION, value)))


@dataclass(slots=True)
class Attributes:
    records: list[Any] = field(default_factory=list)
    subgraphs: list[tuple[str, "Body"]] = field(default_factory=list)


class Body:
    """One graph, subgraph or function in canonical form."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.attributes = {
            node: read_attributes(scope, node.proto.attribute, node.outputs) for node in scope.nodes
        }
        self.order: list[Node] = []
        # Each use of a constant, in canonical order, those of subgraphs included.
        self.uses: list[Constant] = []
        self.captures: list[str] = []
        self._numbers: dict[str, int] = {entry[0]: i for i, entry in enumerate(scope.inputs)}
        self._count = len(scope.inputs)
        self._done: dict[Node, bool] = {}
        self.structure = digest("graph", self._records())

    def _records(self) -> list[Any]:
        scope = self.scope
        is_main = scope.parent is None and isinstance(scope.proto, pb.GraphProto)
        inputs = [
            (
                name if is_main else "",
                kind,
                scope.types.get(name, kind),
                default and self._use(default),
            )
            for name, kind, default in scope.inputs
        ]
        names = [name for name, _ in scope.outputs]
        roots = [scope.producers[name] for name in names if name in scope.producers]
        live = [self._record(node) for node in self._after_their_inputs(roots, self._done)]
        outputs = [
            (name if is_main else "", kind, self._reference(name), name in scope.names)
            for name, kind in scope.outputs
        ]
        dead = [self._record(n) for n in self._after_their_inputs(self._dead_ends(), self._done)]
        captures = [
            scope.types.get(name) if scope.parent else ("undefined", name) for name in self.captures
        ]
        # What ORT may refuse must not equal what it accepts.
        oddities = (scope.repeats_node_names, len(set(names)) != len(names))
        return [inputs, live, outputs, dead, captures, oddities]

    def _needs(self, node: Node) -> list[str]:
        subgraphs = self.attributes[node].subgraphs
        if not subgraphs:
            return node.inputs
        return node.inputs + [name for _, body in subgraphs for name in body.captures]

    def _after_their_inputs(self, roots: Iterable[Node], done: dict[Node, bool]) -> Iterator[Node]:
        """Depth first, with a stack of its own: one chain may be as long as the graph."""
        producer = self.scope.producers.get
        for root in roots:
            if root in done:
                continue
            done[root] = False
            stack = [(root, iter(self._needs(root)))]
            while stack:
                node, needs = stack[-1]
                for name in needs:
                    if (earlier := producer(name)) is None or (state := done.get(earlier)):
                        continue
                    if state is False:
                        raise ModelError(f"its graph has a cycle through the value {name!r}")
                    done[earlier] = False
                    stack.append((earlier, iter(self._needs(earlier))))
                    break
                else:
                    stack.pop()
                    done[node] = True
                    yield node

    def _record(self, node: Node) -> tuple[Any, ...]:
        proto, attributes, numbers = node.proto, self.attributes[node], self._numbers
        references = [
            numbers[name] if name in numbers else self._reference(name)
            for name in self._needs(node)
        ]
        for _, body in attributes.subgraphs:
            self.uses += body.uses
        if node.op in _RANDOM:
            self._note_randomness(node)
        elif node.op == "EPContext":
            self._note_context(proto)
        if proto.device_configurations:
            self.scope.reading.irregular = True
        results: list[bytes | None] = []
        for name in node.outputs:
            results.append(self.scope.types.get(name, b"") if name else None)
            if name:
                numbers[name] = self._count
            self._count += 1
        self.order.append(node)
        operator = (proto.domain, node.op, proto.overload)
        return operator, attributes.records, len(node.inputs), references, results

    def _reference(self, name: str) -> Any:
        if name in self._numbers:
            return self._numbers[name]
        if not name:
            return None
        if constant := self.scope.constant(name):
            return self._use(constant)
        self.captures.append(name)
        self._numbers[name] = -len(self.captures)
        return self._numbers[name]

    def _use(self, constant: Constant) -> tuple[Any, ...]:
        self.uses.append(constant)
        return constant.form

    def _note_randomness(self, node: Node) -> None:
        if node.op != "Dropout" or len(node.inputs) > 2:  # only in training mode
            self.scope.reading.traits.add("random")

    def _note_context(self, node: pb.NodeProto) -> None:
        self.scope.reading.traits.add("compiled")
        given = {attribute.name: attribute for attribute in node.attribute}
        mode, context = given.get("embed_mode"), given.get("ep_cache_context")
        if mode is not None and mode.i == 0 and context is not None and context.s:
            self.uses.append(self.scope.reading.tensors.whole_file(context.s))

    def _dead_ends(self) -> list[Node]:
        """The nodes that feed nothing, in an order that depends on what they compute."""
        if len(self._done) == len(self.scope.nodes):
            return []
        dead = [node for node in self.scope.nodes if node not in self._done]
        colours: dict[Node, bytes] = {}
        read: set[str] = set()
        for node in self._after_their_inputs(dead, dict(self._done)):
            sources: list[Any] = []
            for name in self._needs(node):
                read.add(name)
                if (earlier := self.scope.producers.get(name)) and earlier in colours:
                    sources.append((colours[earlier], earlier.outputs.index(name)))
                else:
                    constant = self.scope.constant(name)
                    sources.append(constant.form if constant else self._numbers.get(name))
            types = [self.scope.types.get(name) for name in node.outputs]
            colours[node] = digest("dead", (node.op, self.attributes[node].records, sources, types))
        read.discard("")
        return sorted(dead, key=lambda node: (not read.isdisjoint(node.outputs), colours[node]))

    def subgraphs(self) -> Iterator[tuple[str, "Body"]]:
        """Each direct subgraph with its id, such as ``If[0].then_branch``."""
        seen: dict[str, int] = {}
        for node in self.order:
            if held := self.attributes[node].subgraphs:
                seen[node.op] = number = seen.get(node.op, -1) + 1
                for name, body in held:
                    yield f"{text(node.op)}[{number}].{name}", body

    def weights(self, read: dict[Range, bytes]) -> bytes:
        return digest("weights", [constant.digest(read) for constant in self.uses])


_NO_ATTRIBUTES = Attributes()


def read_attributes(scope: Scope, attributes: Any, owner_outputs: Iterable[str] = ()) -> Attributes:
    if not attributes:
        return _NO_ATTRIBUTES
    found = Attributes()
    named = [(text(attribute.name), attribute) for attribute in attributes]
    named.sort(key=lambda entry: entry[0])
    for name, attribute in named:
        if attribute.doc_string:
            attribute.ClearField("doc_string")
        if attribute.type in _PLAIN:
            found.records.append(attribute.SerializeToString())
            continue
        record: list[Any] = []
        for described, value in attribute.ListFields():
            values = list(value) if hasattr(value, "extend") else [value]
            for i, item in enumerate(values):
                if isinstance(item, pb.GraphProto):
                    body = Body(Scope(scope.reading, item, scope, owner_outputs))
                    found.subgraphs.append((name if len(values) == 1 else f"{name}[{i}]", body))
                    item = body.structure
                record.append((described.number, _attribute_value(scope.reading, item)))
        found.records.append(record)
    return found


def _attribute_value(reading: Reading, item: Any) -> Any:
    """A tensor in an attribute sets an operator up, so its value is structure."""
    if isinstance(item, pb.TensorProto):
        constant = reading.tensors.dense(item, "")
    elif isinstance(item, pb.SparseTensorProto):
        constant = reading.tensors.sparse(item, "")
    else:
        return item.SerializeToString() if isinstance(item, pb.TypeProto) else item
    ranges = [part for part in constant.parts if not isinstance(part, bytes)]
    reading.tensors.files.bytes_read += sum(length for _, _, length in ranges)
    return constant.form, constant.digest(digest_ranges(ranges))


def text(name: str | bytes) -> str:
    """protobuf hands over bytes where a string is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")
