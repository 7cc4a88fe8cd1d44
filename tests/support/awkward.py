"""Small models that some or all releases of onnxruntime fail to save and load again correctly.

Each one exercises a repair or a special case of the build. ``AWKWARD`` lists them for the tests
that compare hits with plain sessions.
"""

import numpy as np
import onnx
from onnx import TensorProto as T
from onnx import helper
from onnx.helper import make_node as node

from tests.support.graphs import branch, dense, external, if_model, model, rand, tensor, value


def parse(text, ir=9, opset=18, **weights):
    """Make a model from ONNX's text syntax, with ``weights`` as its initializers."""
    made = onnx.parser.parse_model(f'<ir_version: {ir}, opset_import: ["": {opset}]> {text}')
    made.graph.initializer.extend(tensor(name, array) for name, array in weights.items())
    return made


def odd_sized_weights(seed=0):
    """ORT 1.21 to 1.30 save the prepacked form of these weights unaligned."""
    text = "g(float[4,301] x) => (float[4,33] y) { t = Add(x, b) y = MatMul(t, w) }"
    return parse(text, b=rand(0, 301), w=rand(seed + 1, 301, 33))


def folded_in_a_branch(rows=1, **versions):
    """Constant folding turns an outer weight into an initializer of a branch."""
    text = f"""g(float[{rows},32] x, bool c) => (float[1,32] y) {{ y = If(c) <
        then_branch = a() => (float[1,32] p) {{ t = Transpose(w) p = MatMul(x, t) }},
        else_branch = b() => (float[1,32] q) {{ q = Neg(x) }}> }}"""
    return parse(text, w=rand(0), **versions)


def merged_decoder(other="w"):
    """Both branches end in a MatMul with one weight, which the build moves after the If."""
    text = f"""g(float[N,32] x, bool c) => (float[N,4097] y, float[N,32] z) {{ y, z = If(c) <
        then_branch = a() => (float[N,4097] p, float[N,32] r) {{
            h = Relu(x) t = Transpose(w) p = MatMul(h, t) r = Neg(x) }},
        else_branch = b() => (float[N,4097] q, float[N,32] s) {{
            k = Tanh(x) u = Transpose({other}) q = MatMul(k, u) s = Abs(x) }}> }}"""
    return parse(text, **{name: rand(ord(name), 4097, 32) for name in {"w", other}})


def sparse_in_a_branch():
    """ORT saves its indices as int8, which it then refuses in a branch."""
    made = parse("""g(float[1,32] x, bool c) => (float[1,32] y) { y = If(c) <
        then_branch = a() => (float[1,32] p) { p = MatMul(x, w) },
        else_branch = b() => (float[1,32] q) { q = Neg(x) }> }""")
    values, indices = tensor("w", np.ones(2, "f")), tensor("", np.array([0, 33]))
    sparse = helper.make_sparse_tensor(values, indices, [32, 32])
    made.graph.node[0].attribute[0].g.sparse_initializer.append(sparse)
    return made


def returned_by_a_nested_branch():
    """The weight is a branch's own output, and its name is that of a sibling's weight too."""
    text = """g(float[32,32] x, bool c) => (float[32,32] y) { y = If(c) <
        then_branch = a() => (float[32,32] p) { p = If(c) <
            then_branch = d() => (float[32,32] t) { t = Transpose(w) },
            else_branch = e() => (float[32,32] u) { u = Neg(x) }> },
        else_branch = b() => (float[32,32] q) { t = Neg(w) q = MatMul(x, t) }> }"""
    return parse(text, w=rand(0))


def shadowed_in_a_branch():
    """Since the else branch reads the outer weight, ORT gives it to the then branch too."""
    made = if_model(branch("MatMul", "w", [tensor("w", rand(1))]), branch("MatMul", "w"))
    made.graph.initializer.append(tensor("w", rand(0)))
    return made


def grouped_query_decoder(seed, layer_count=6):
    """Under ORT 1.20 and 1.22, its outputs hold garbage at the positions where the mask is 0."""
    inputs, outputs = ["int64[b,s] ids", "int64[b,t] mask"], [f"float[b,s,128] x{layer_count}"]
    steps = """n = ReduceSum(mask, one) m = Sub(n, one) last = Cast<to=6>(m) shape = Shape(mask)
        length = Gather(shape, second) total = Cast<to=6>(length) x0 = Gather(words, ids)"""
    weights = {"one": np.array([1]), "second": np.array(1), "words": rand(seed, 8, 128) * 8}
    for i in range(layer_count):
        inputs += [f"float[b,2,p,32] {name}{i}" for name in "kv"]
        outputs += [f"float[b,2,t,32] next_{name}{i}" for name in "kv"]
        weights[f"w{i}"] = rand([seed, i], 128, 256)
        steps += f""" q{i} = MatMul(x{i}, w{i}) x{i + 1}, next_k{i}, next_v{i} =
            com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>
            (q{i}, , , k{i}, v{i}, last, total)"""
    made = parse(f"g({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {steps} }}", **weights)
    made.opset_import.add(domain="com.microsoft", version=1)
    return made


def decoders_with_other_weights():
    """The branches' weights differ, so their MatMuls must not be merged."""
    return merged_decoder("v")


def folded_in_a_branch_of_ir_3():
    made = folded_in_a_branch(ir=3, opset=8)
    made.graph.input.append(value("w", (32, 32)))
    return made


def external_data_in_a_branch():
    """The source's data file also has the name that artifacts use."""
    made = folded_in_a_branch()
    subgraph = made.graph.node[0].attribute[1].g
    subgraph.node[0].op_type = "MatMul"
    subgraph.node[0].input.append("own")
    subgraph.initializer.append(tensor("own", rand(1)))
    holder, files = external(onnx.ModelProto(graph=subgraph), "weights.bin")
    subgraph.CopyFrom(holder.graph)
    return made, files


def stale_output_shape():
    """This and the next four declare shapes that contradict what ORT infers."""
    return parse("g(float[4,32] x) => (float[1,32] y) { y = MatMul(x, w) }", w=rand(0))


def stale_output_rank():
    return parse("g(float[2,4,32] x) => (float[4,32] y) { y = MatMul(x, w) }", w=rand(0))


def stale_shape_in_the_middle():
    text = (
        "g(float[4,32] x) => (float[N,32] y, float[1,32] z) { h = Relu(x) y = Sin(h) z = Cos(y) }"
    )
    made = parse(text)
    made.graph.value_info.append(value("h", (1, 32)))
    return made


def stale_shape_in_a_branch():
    return folded_in_a_branch(rows=4)


def stale_shape_in_an_old_opset():
    return parse("g(float[4,32] x) => (float[1,32] y) { y = Relu(x) }", ir=3, opset=7)


def strings():
    words = tensor("w", np.array([f"word {i}" for i in range(3000)], object))
    nodes = [node("ArgMax", ["x"], ["i"], axis=1), node("Gather", ["w", "i"], ["y"])]
    return model(nodes, [words], outputs=[value("y", None, T.STRING)])


def sparse():
    w = helper.make_sparse_tensor(
        tensor("w", rand(0, 512)), tensor("", np.arange(512) * 2), [32, 32]
    )
    return model([node("MatMul", ["x", "w"], ["y"])], sparse_initializer=[w])


def half_precision():
    nodes = [
        node("Cast", ["x"], ["h"], to=T.FLOAT16),
        node("MatMul", ["h", "w"], ["m"]),
        node("Sigmoid", ["m"], ["s"]),
        node("MatMul", ["s", "w"], ["n"]),
        node("Cast", ["n"], ["y"], to=T.FLOAT),
    ]
    return model(nodes, [tensor("w", rand(0).astype(np.float16))])


def overridable():
    made = dense()
    made.graph.input.append(value("w", (32, 32)))
    return made


def ir_3():
    nodes = [node("Transpose", ["w"], ["t"]), node("MatMul", ["x", "t"], ["y"])]
    made = model(nodes, [tensor("w", rand(0))], [value("x"), value("w", (32, 32))], opset=8)
    made.ir_version = 3
    return made


def large_shape_operand():
    """The operand is large enough for the data file, where inference cannot read it."""
    nodes = [
        node("Split", ["x", "sizes"], [f"p{i}" for i in range(9000)], axis=1),
        node("Sum", ["p0", "p8999"], ["y"]),
    ]
    return model(nodes, [tensor("sizes", np.ones(9000, np.int64))], [value("x", (2, 9000))])


def constant_output():
    return model(
        [node("Relu", ["x"], ["y"])],
        [tensor("w", rand(0))],
        outputs=[value("y"), value("w", (32, 32))],
    )


def convolution():
    stats = [tensor(name, abs(rand(i, 16))) for i, name in enumerate("sbmv")]
    nodes = [
        node("Conv", ["x", "w"], ["c"]),
        node("BatchNormalization", ["c", *"sbmv"], ["n"]),
        node("Relu", ["n"], ["y"]),
    ]
    return model(
        nodes, [tensor("w", rand(0, 16, 16, 3, 3)), *stats], [value("x", ("batch", 16, 8, 8))]
    )


def constant_in_a_nested_branch():
    nodes = [
        node("Constant", [], ["k"], value=tensor("", rand(0))),
        node("MatMul", ["x", "k"], ["t"]),
    ]
    inner = node(
        "If",
        ["c"],
        ["u"],
        then_branch=helper.make_graph(nodes, "i", [], [value("t")]),
        else_branch=branch("Add", "x"),
    )
    return if_model(helper.make_graph([inner], "m", [], [value("u")]), branch("Mul", "x"))


def same_named_weights():
    return if_model(*(branch("MatMul", "w", [tensor("w", rand(seed))]) for seed in (0, 1)))


AWKWARD = [
    *(strings, sparse, half_precision, overridable, ir_3, large_shape_operand, constant_output),
    *(convolution, constant_in_a_nested_branch, same_named_weights),
    *(odd_sized_weights, folded_in_a_branch, folded_in_a_branch_of_ir_3, external_data_in_a_branch),
    *(stale_output_shape, stale_output_rank, stale_shape_in_the_middle, stale_shape_in_a_branch),
    *(stale_shape_in_an_old_opset, merged_decoder, decoders_with_other_weights),
    *(sparse_in_a_branch, returned_by_a_nested_branch, shadowed_in_a_branch),
]


def feeds_for(made):
    """Return two feeds for a model, one for each value of its boolean inputs."""
    graph = (made[0] if isinstance(made, tuple) else made).graph
    constants = {weight.name for weight in graph.initializer}

    def fill(declared, flag):
        kind = declared.type.tensor_type
        shape = [d.dim_value or 2 for d in kind.shape.dim]
        return np.full(shape, flag) if kind.elem_type == T.BOOL else rand(7, *shape)

    inputs = [declared for declared in graph.input if declared.name not in constants]
    return [{declared.name: fill(declared, flag) for declared in inputs} for flag in (True, False)]
