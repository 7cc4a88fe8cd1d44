"""Hashes a graph's structure in a form that does not depend on node order or internal names.

One depth-first walk from the outputs numbers the values, and each node is recorded with the numbers
of its inputs. Two simpler designs fail. Sorting the nodes loses the wiring, and a Merkle hash
cannot tell two random draws from one draw that is used twice.

A subgraph is walked on its own. The outer values that it reads, its captures, are numbered in the
order of their first use and become extra inputs of the node that holds it. So its hash does not
depend on where it is. Constants have no number: each use records the constant's type and shape.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
from xxhash import xxh3_128_digest

from ortcache.model.errors import ModelError
from ortcache.model.proto import pb
from ortcache.model.ranges import Range, digest_ranges
from ortcache.model.scope import ModelContext, Node, Scope
from ortcache.model.tensors import Constant
from ortcache.model.version import HASH_VERSION

_Attribute = pb.AttributeProto
_PLAIN_ATTRIBUTE_TYPES = frozenset(
    (
        _Attribute.FLOAT,
        _Attribute.INT,
        _Attribute.STRING,
        _Attribute.FLOATS,
        _Attribute.INTS,
        _Attribute.STRINGS,
        _Attribute.TYPE_PROTO,
        _Attribute.TYPE_PROTOS,
    )
)
_RANDOM_OPS = frozenset(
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
    """Hash a value. The label keeps digests of different kinds from ever being equal."""
    return xxh3_128_digest(_encode((label, HASH_VERSION, value)))


@dataclass(slots=True)
class Attributes:
    """A node's attributes in canonical form, and the subgraphs among them."""

    records: list[Any] = field(default_factory=list)
    subgraphs: list[tuple[str, "HashedGraph"]] = field(default_factory=list)


class HashedGraph:
    """One graph, subgraph or function in canonical order, with its structure hash."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.attributes = {
            node: read_attributes(scope, node.proto.attribute, node.outputs) for node in scope.nodes
        }
        self.order: list[Node] = []
        # Each use of a constant in canonical order, including the uses in subgraphs.
        self.uses: list[Constant] = []
        self.captures: list[str] = []
        # Inputs and node outputs are numbered from zero up, and captures from -1 down.
        self._numbers: dict[str, int] = {entry[0]: i for i, entry in enumerate(scope.inputs)}
        self._count = len(scope.inputs)
        # A node maps to False while its inputs are being visited, and to True afterwards.
        self._done: dict[Node, bool] = {}
        self.structure = digest("graph", self._records())

    def _records(self) -> list[Any]:
        scope = self.scope
        is_main = scope.parent is None and isinstance(scope.proto, pb.GraphProto)
        # Only the main graph's input and output names are visible to an app.
        inputs = [
            (
                name if is_main else "",
                kind,
                scope.types.get(name, kind),
                self._use(default) if default else None,
            )
            for name, kind, default in scope.inputs
        ]
        names = [name for name, _ in scope.outputs]
        roots = [scope.producers[name] for name in names if name in scope.producers]
        live = [self._record(node) for node in self._post_order(roots, self._done)]
        outputs = [
            (name if is_main else "", kind, self._reference(name), name in scope.names)
            for name, kind in scope.outputs
        ]
        dead = [self._record(n) for n in self._post_order(self._dead_nodes(), self._done)]
        captures = [
            scope.types.get(name) if scope.parent else ("undefined", name) for name in self.captures
        ]
        # ORT may refuse duplicate names, so such a graph must not hash like one that it accepts.
        duplicates = (scope.repeats_node_names, len(set(names)) != len(names))
        return [inputs, live, outputs, dead, captures, duplicates]

    def _dependencies(self, node: Node) -> list[str]:
        subgraphs = self.attributes[node].subgraphs
        if not subgraphs:
            return node.inputs
        return node.inputs + [name for _, subgraph in subgraphs for name in subgraph.captures]

    def _post_order(self, roots: Iterable[Node], done: dict[Node, bool]) -> Iterator[Node]:
        """Yield each node that is not yet done, after the nodes that it depends on.

        This uses an explicit stack, because one chain of nodes can be as long as the graph.
        """
        producer = self.scope.producers.get
        for root in roots:
            if root in done:
                continue
            done[root] = False
            stack = [(root, iter(self._dependencies(root)))]
            while stack:
                node, dependencies = stack[-1]
                for name in dependencies:
                    if (source := producer(name)) is None or (state := done.get(source)):
                        continue
                    if state is False:
                        raise ModelError(f"its graph has a cycle through the value {name!r}")
                    done[source] = False
                    stack.append((source, iter(self._dependencies(source))))
                    break
                else:
                    stack.pop()
                    done[node] = True
                    yield node

    def _record(self, node: Node) -> tuple[Any, ...]:
        proto, attributes, numbers = node.proto, self.attributes[node], self._numbers
        references = [
            numbers[name] if name in numbers else self._reference(name)
            for name in self._dependencies(node)
        ]
        for _, subgraph in attributes.subgraphs:
            self.uses += subgraph.uses
        if node.op in _RANDOM_OPS:
            self._note_randomness(node)
        elif node.op == "EPContext":
            self._note_ep_context(proto)
        if proto.device_configurations:
            self.scope.context.irregular = True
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
        """Return how a record refers to a value. An unknown name becomes a capture."""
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
        # Dropout is random only in training mode, which its third input turns on.
        if node.op != "Dropout" or len(node.inputs) > 2:
            self.scope.context.traits.add("random")

    def _note_ep_context(self, node: pb.NodeProto) -> None:
        """Mark the model as compiled, and hash the node's external blob, if any."""
        self.scope.context.traits.add("compiled")
        given = {attribute.name: attribute for attribute in node.attribute}
        mode, context = given.get("embed_mode"), given.get("ep_cache_context")
        if mode is not None and mode.i == 0 and context is not None and context.s:
            self.uses.append(self.scope.context.tensors.whole_file(context.s))

    def _dead_nodes(self) -> list[Node]:
        """Return the nodes that feed no output, ordered by what they compute.

        Those whose outputs nothing reads come first, so that the walk starts from them.
        """
        if len(self._done) == len(self.scope.nodes):
            return []
        dead = [node for node in self.scope.nodes if node not in self._done]
        hashes: dict[Node, bytes] = {}
        read: set[str] = set()
        for node in self._post_order(dead, dict(self._done)):
            sources: list[Any] = []
            for name in self._dependencies(node):
                read.add(name)
                if (source := self.scope.producers.get(name)) and source in hashes:
                    sources.append((hashes[source], source.outputs.index(name)))
                else:
                    constant = self.scope.constant(name)
                    sources.append(constant.form if constant else self._numbers.get(name))
            types = [self.scope.types.get(name) for name in node.outputs]
            hashes[node] = digest("dead", (node.op, self.attributes[node].records, sources, types))
        read.discard("")
        return sorted(dead, key=lambda node: (not read.isdisjoint(node.outputs), hashes[node]))

    def subgraphs(self) -> Iterator[tuple[str, "HashedGraph"]]:
        """Yield each direct subgraph with its id, such as ``If[0].then_branch``."""
        seen: dict[str, int] = {}
        for node in self.order:
            if held := self.attributes[node].subgraphs:
                seen[node.op] = number = seen.get(node.op, -1) + 1
                for name, subgraph in held:
                    yield f"{text(node.op)}[{number}].{name}", subgraph

    def weights(self, read: dict[Range, bytes]) -> bytes:
        return digest("weights", [constant.digest(read) for constant in self.uses])


_NO_ATTRIBUTES = Attributes()


def read_attributes(scope: Scope, attributes: Any, owner_outputs: Iterable[str] = ()) -> Attributes:
    """Put attributes in canonical form, and hash the subgraphs among them."""
    if not attributes:
        return _NO_ATTRIBUTES
    found = Attributes()
    named = [(text(attribute.name), attribute) for attribute in attributes]
    named.sort(key=lambda entry: entry[0])
    for name, attribute in named:
        if attribute.doc_string:
            attribute.ClearField("doc_string")
        if attribute.type in _PLAIN_ATTRIBUTE_TYPES:
            found.records.append(attribute.SerializeToString())
            continue
        record: list[Any] = []
        for descriptor, value in attribute.ListFields():
            values = list(value) if hasattr(value, "extend") else [value]
            for i, item in enumerate(values):
                if isinstance(item, pb.GraphProto):
                    subgraph = HashedGraph(Scope(scope.context, item, scope, owner_outputs))
                    found.subgraphs.append((name if len(values) == 1 else f"{name}[{i}]", subgraph))
                    item = subgraph.structure
                record.append((descriptor.number, _attribute_value(scope.context, item)))
        found.records.append(record)
    return found


def _attribute_value(context: ModelContext, item: Any) -> Any:
    """A tensor in an attribute configures the operator, so its value counts as structure."""
    if isinstance(item, pb.TensorProto):
        constant = context.tensors.dense(item, "")
    elif isinstance(item, pb.SparseTensorProto):
        constant = context.tensors.sparse(item, "")
    else:
        return item.SerializeToString() if isinstance(item, pb.TypeProto) else item
    ranges = [part for part in constant.parts if not isinstance(part, bytes)]
    context.tensors.files.bytes_read += sum(length for _, _, length in ranges)
    return constant.form, constant.digest(digest_ranges(ranges))


def text(name: str | bytes) -> str:
    """Return a protobuf string as text. protobuf returns bytes if it is not valid UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")
