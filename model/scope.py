"""Resolves each name in one graph or function to an input, a constant or a node's output.

An initializer, a Constant node and an Identity of either all become the same kind of constant, so
the way that an exporter stores a weight does not affect the hashes.

Where names are ambiguous, ORT's behaviour can depend on them and on their order. Such a model is
marked as irregular, and its names and order are then hashed too.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ortcache.model.errors import ModelError
from ortcache.model.proto import pb
from ortcache.model.tensors import Constant, TensorReader
from ortcache.model.wire import MAX_NODES, TOO_MANY_NODES

ONNX_DOMAINS = ("", "ai.onnx")
# From this IR version on, an initializer that is also an input can be overridden.
OVERRIDABLE_IR = 4


@dataclass
class ModelContext:
    """The state that all scopes of one model share."""

    tensors: TensorReader
    ir_version: int
    scopes: list["Scope"] = field(default_factory=list)
    traits: set[str] = field(default_factory=set)
    nodes: int = 0
    # True if something is ambiguous or not interpreted, so that names and order must be hashed.
    irregular: bool = False


@dataclass(slots=True, eq=False)
class Node:
    """A node with its most used fields copied out, because reading protobuf fields is slow."""

    proto: pb.NodeProto
    op: str
    inputs: list[str]
    outputs: list[str]


class Scope:
    """The names that one graph or function defines.

    For a subgraph, ``owner_outputs`` are the outputs of the node that holds it.
    """

    def __init__(
        self,
        context: ModelContext,
        proto: pb.GraphProto | pb.FunctionProto,
        parent: "Scope | None" = None,
        owner_outputs: Iterable[str] = (),
    ) -> None:
        self.context, self.proto, self.parent = context, proto, parent
        self.owner_outputs = set(owner_outputs)
        # Every constant in file order, including unused ones and those whose name is reused.
        self.declared: list[Constant] = []
        self.constants: dict[str, Constant] = {}
        self.producers: dict[str, Node] = {}
        self.nodes: list[Node] = []
        # Each input's name, its serialized type, and its default value if it has one.
        self.inputs: list[tuple[str, bytes, Constant | None]] = []
        self.types: dict[str, bytes] = {}
        self.repeats_node_names = False
        context.scopes.append(self)
        context.nodes += len(proto.node)
        if context.nodes > MAX_NODES:
            raise ModelError(TOO_MANY_NODES)
        if isinstance(proto, pb.GraphProto):
            self._declare_graph(proto)
            self.outputs = [(v.name, v.type.SerializeToString()) for v in proto.output]
        else:
            self.inputs = [(name, b"", None) for name in proto.input]
            self.outputs = [(name, b"") for name in proto.output]
        identities = self._declare_nodes()
        self.names = {*self.constants, *self.producers, *(entry[0] for entry in self.inputs)}
        defaults = sum(entry[2] is not None for entry in self.inputs)
        results = sum(len(node.outputs) - node.outputs.count("") for node in self.nodes)
        # The counts differ if a name is defined twice.
        if len(self.names) != len(self.declared) + results + len(self.inputs) - defaults:
            context.irregular = True
        self._check_shadowing()
        self._fold_aliases(identities)
        self._declare_types()
        if (parent or isinstance(proto, pb.FunctionProto)) and not _is_sorted(proto.node):
            context.traits.add("unsorted")

    def constant(self, name: str) -> Constant | None:
        """Return the constant that this name refers to, here or in an enclosing scope."""
        scope: Scope | None = self
        while scope is not None and name not in scope.names:
            scope = scope.parent
        return scope.constants.get(name) if scope else None

    def _declare(self, constant: Constant) -> None:
        self.declared.append(constant)
        self.constants[constant.name] = constant
        if constant.irregular:
            self.context.irregular = True

    def _declare_graph(self, graph: pb.GraphProto) -> None:
        tensors = self.context.tensors
        for dense in graph.initializer:
            self._declare(tensors.dense(dense, dense.name))
        for sparse in graph.sparse_initializer:
            self._declare(tensors.sparse(sparse, sparse.values.name))
        for value in graph.input:
            if value.name in self.constants and self.context.ir_version < OVERRIDABLE_IR:
                self._check_type(self.constants[value.name], value.type)
            else:
                default = self.constants.pop(value.name, None)
                self.inputs.append((value.name, value.type.SerializeToString(), default))
        if graph.quantization_annotation or "" in self.constants:
            self.context.irregular = True

    def _declare_nodes(self) -> list[Node]:
        """Turn Constant nodes into constants, list the others, and return the Identities."""
        identities, names = [], []
        for proto in self.proto.node:
            op, inputs, outputs = proto.op_type, proto.input[:], proto.output[:]
            plain = op in ("Constant", "Identity") and _is_plain(proto, outputs)
            if plain and op == "Constant" and not inputs and len(proto.attribute) == 1:
                value = self.context.tensors.of_constant_node(proto.attribute[0], outputs[0])
                if value is not None:
                    self._declare(value)
                    continue
            node = Node(proto, op, inputs, outputs)
            self.nodes.append(node)
            names.append(proto.name)
            for name in outputs:
                self.producers[name] = node
            if plain and op == "Identity" and len(inputs) == 1 and not proto.attribute:
                identities.append(node)
        self.producers.pop("", None)
        # Node names mean nothing to ORT, except that it refuses two that are equal.
        self.repeats_node_names = len(set(names) - {""}) != len(names) - names.count("")
        return identities

    def _check_shadowing(self) -> None:
        inner, outer = self, self.parent
        while outer is not None:
            # The outputs of the node that holds a subgraph do not exist yet inside it.
            if (self.names & outer.names) - inner.owner_outputs:
                self.context.irregular = True
            inner, outer = outer, outer.parent

    def _fold_aliases(self, identities: list[Node]) -> None:
        """Replace each Identity of a constant, or chain of them, with a name for it."""
        readers: dict[str, list[Node]] = {}
        for node in identities:
            readers.setdefault(node.inputs[0], []).append(node)
        ready = [(name, value) for name in readers if (value := self.constant(name))]
        folded = set()
        while ready:
            name, value = ready.pop()
            for node in readers.pop(name, ()):
                folded.add(node)
                self.producers.pop(node.outputs[0], None)
                self.constants[node.outputs[0]] = value
                ready.append((node.outputs[0], value))
        if folded:
            self.nodes = [node for node in self.nodes if node not in folded]

    def _declare_types(self) -> None:
        for value in self.proto.value_info:
            name = value.name
            if name not in self.producers and (constant := self.constant(name)):
                self._check_type(constant, value.type)
                continue
            encoded = value.type.SerializeToString()
            if self.types.setdefault(name, encoded) != encoded:
                self.context.irregular = True

    def _check_type(self, constant: Constant, declared: pb.TypeProto) -> None:
        """A constant's declared type is ignored if it is right. If not, it may mislead ORT."""
        tensor = declared.tensor_type
        dims = tuple(d.dim_value if d.HasField("dim_value") else -1 for d in tensor.shape.dim)
        if (tensor.elem_type, dims) != constant.form[:2]:
            self.context.irregular = True


def _is_sorted(nodes: Sequence[pb.NodeProto]) -> bool:
    """ORT sorts the main graph itself, but refuses a subgraph whose nodes are out of order."""
    not_yet_produced = {name for node in nodes for name in node.output if name}
    for node in nodes:
        if not not_yet_produced.isdisjoint(_reads(node)):
            return False
        not_yet_produced.difference_update(node.output)
    return True


def _reads(node: pb.NodeProto) -> set[str]:
    """Return the names that a node reads, including the outer names that its subgraphs read."""
    names = set(node.input)
    for attribute in node.attribute:
        if attribute.type == pb.AttributeProto.GRAPH:
            inner = attribute.g.node
            own = {name for one in inner for name in one.output}
            names |= {name for one in inner for name in _reads(one)} - own
    return names


def _is_plain(node: pb.NodeProto, outputs: list[str]) -> bool:
    """Whether this is a standard ONNX node with one output and nothing else to hash."""
    special = node.overload or node.device_configurations
    return node.domain in ONNX_DOMAINS and len(outputs) == 1 and bool(outputs[0]) and not special
