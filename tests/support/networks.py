"""Generates seeded networks with many weights of odd sizes, to test how artifacts store them.

The weights are large enough for ORT to prepack and map them, and the odd sizes expose missing
alignment. The layers include the operators that prepack, also in subgraphs and functions.
"""

import itertools
import random

import numpy as np
import onnx
from onnx import TensorProto as T
from onnx import helper
from onnx.helper import make_node as node

from tests.support.graphs import model, tensor, value

MS = "com.microsoft"


class Network:
    """Builds a network node by node.

    Each layer method takes the name ``x`` of a float[batch, n] value, and returns the name of a
    float[batch, m] value.
    """

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.values = np.random.default_rng(seed)
        self.numbers = itertools.count()
        self.functions = []
        self.nodes, self.weights = [], []
        self.in_function = False

    def op(self, kind, *inputs, outputs=1, **attributes):
        """Add a node, and return the name of its last output."""
        names = [f"v{next(self.numbers)}" for _ in range(outputs)]
        self.nodes.append(node(kind, inputs, names, **attributes))
        return names[-1]

    def constant(self, array):
        """Add a constant as an initializer or a Constant node. A function has only nodes."""
        if self.in_function or self.rng.random() < 0.2:
            return self.op("Constant", value=tensor("", array))
        self.weights.append(tensor(f"w{next(self.numbers)}", array))
        return self.weights[-1].name

    def floats(self, *shape):
        return self.constant(np.float32(self.values.standard_normal(shape) / 8))

    def integers(self, dtype, *shape):
        return self.constant(self.values.integers(0, 100, shape).astype(dtype))

    def reshaped(self, x, *shape):
        return self.op("Reshape", x, self.constant(np.int64(shape)))

    def matmul(self, x, n, m):
        return self.op("MatMul", self.op("Add", x, self.floats(n)), self.floats(n, m))

    def gemm(self, x, n, m):
        return self.op("Gemm", x, self.floats(m, n), self.floats(m), transB=1)

    def folded(self, x, n, m):
        return self.op("MatMul", x, self.op("Transpose", self.floats(m, n)))

    def half(self, x, n, m):
        w = self.constant(np.float16(self.values.standard_normal((n, m)) / 8))
        return self.op("MatMul", x, self.op("Cast", w, to=T.FLOAT))

    def convolution(self, x, n, m):
        image = self.op(
            "Conv", self.reshaped(x, -1, n, 1, 1), self.floats(m, n, 1, 1), self.floats(m)
        )
        grown = self.op("ConvTranspose", self.op("Relu", image), self.floats(m, m, 1, 1))
        return self.reshaped(grown, -1, m)

    def dynamic_int8(self, x, n, m):
        self.op("DynamicQuantizeLinear", x, outputs=3)
        q, scale, zero = self.nodes[-1].output
        w = self.integers(self.rng.choice((np.int8, np.uint8)), n, m)
        product = self.op("Cast", self.op("MatMulInteger", q, w, zero), to=T.FLOAT)
        return self.op("Mul", product, self.op("Mul", scale, self.constant(np.float32(0.002))))

    def _quantized(self, x):
        parameters = self.constant(np.float32(0.05)), self.constant(np.uint8(128))
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, *parameters), *parameters)

    def _dequantized(self, *shape):
        parameters = self.constant(np.float32(0.001)), self.constant(np.int8(0))
        return self.op("DequantizeLinear", self.integers(np.int8, *shape), *parameters)

    def qdq_matmul(self, x, n, m):
        return self._quantized(self.op("MatMul", self._quantized(x), self._dequantized(n, m)))

    def qdq_convolution(self, x, n, m):
        image = self._quantized(self.reshaped(x, -1, n, 1, 1))
        result = self._quantized(self.op("Conv", image, self._dequantized(m, n, 1, 1)))
        return self.reshaped(result, -1, m)

    def four_bits(self, x, n, m):
        blocks = -(-n // 32)
        packed, scales = self.integers(np.uint8, m, blocks, 16), self.floats(m * blocks)
        parameters = {
            "K": n,
            "N": m,
            "bits": 4,
            "block_size": 32,
            "accuracy_level": self.rng.choice((0, 4)),
        }
        return self.op("MatMulNBits", x, packed, scales, domain=MS, **parameters)

    def recurrent(self, x, n, m):
        kind, gates = self.rng.choice((("LSTM", 4), ("GRU", 3), ("RNN", 1)))
        weights = (self.floats(1, gates * m, size) for size in (n, m))
        steps, bias = self.reshaped(x, -1, 1, n), self.floats(1, 2 * gates * m)
        return self.reshaped(self.op(kind, steps, *weights, bias, hidden_size=m), -1, m)

    def normalization(self, x, n, m):
        normal = self.op("LayerNormalization", x, self.floats(n), self.floats(n))
        return self.op("MatMul", normal, self.floats(n, m))

    def branches(self, x, n, m):
        shared = self.floats(m, n)

        def branch():
            folded = self.op("MatMul", x, self.op("Transpose", shared))
            return self.op("Add", folded, self.layers(x, n, m, nest=1))

        subgraphs = {f"{name}_branch": self.graph(branch, m) for name in ("then", "else")}
        return self.op("If", "c", **subgraphs)

    def loop(self, x, n, m):
        names = [f"v{next(self.numbers)}" for _ in range(4)]
        body = self.graph(lambda: self.layers(names[2], n, n, nest=1), n)
        body.input.extend(
            [value(names[0], (), T.INT64), value(names[1], (), T.BOOL), value(names[2], (None, n))]
        )
        body.node.append(node("Identity", [names[1]], [names[3]]))
        body.output.insert(0, value(names[3], (), T.BOOL))
        return self.gemm(self.op("Loop", self.constant(np.int64(2)), "", x, body=body), n, m)

    def function(self, x, n, m):
        self.in_function = True
        body = self.graph(lambda: self.layers("a", n, m, nest=0), m)
        self.in_function = False
        name, results = f"F{next(self.numbers)}", [body.output[0].name]
        self.functions.append(
            helper.make_function("local", name, ["a"], results, body.node, OPSETS)
        )
        return self.op(name, x, domain="local")

    def graph(self, make, width):
        """Return a subgraph with the nodes and weights that ``make`` adds."""
        outer, self.nodes, self.weights = (self.nodes, self.weights), [], []
        result = make()
        made = helper.make_graph(
            self.nodes, "sub", [], [value(result, (None, width))], self.weights
        )
        self.nodes, self.weights = outer
        return made

    def layers(self, x, n, m, nest, count=1):
        """Add ``count`` random layers. ``nest`` is how many levels of subgraphs they may add."""
        kinds = [
            *(self.matmul, self.gemm, self.folded, self.half, self.convolution, self.dynamic_int8),
            *(self.qdq_matmul, self.qdq_convolution, self.four_bits, self.recurrent),
            self.normalization,
        ]
        if nest > 0:
            kinds.append(self.function)
        # Control flow is twice as likely as other layers at the top, and rare inside a subgraph.
        if nest > 1:
            kinds += [self.branches, self.loop, self.branches, self.loop]
        elif self.rng.random() < 0.3 and nest == 1:
            kinds += [self.branches, self.loop]
        for left in reversed(range(count)):
            width = self.rng.randrange(17, 400, 2) if left else m
            x, n = self.op("Tanh", self.rng.choice(kinds)(x, n, width)), width
        return x


OPSETS = [helper.make_opsetid(*opset) for opset in (("", 17), (MS, 1), ("local", 1))]


def network(seed, folder):
    """Return a model and feeds for it. For every third seed, its data is saved in ``folder``."""
    maker = Network(seed)
    result = maker.layers("x", 301, 33, nest=2, count=6)
    inputs = [value("x", ("batch", 301)), value("c", (), T.BOOL)]
    made = model(maker.nodes, maker.weights, inputs, [value(result, ("batch", 33))])
    del made.opset_import[:]
    made.opset_import.extend(OPSETS)
    made.functions.extend(maker.functions)
    if seed % 3 == 2:
        # The data file has the name that artifacts use, which must not cause a mix-up.
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(made, folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    feeds = [
        {"x": np.float32(maker.values.standard_normal((batch, 301))), "c": np.array(flag)}
        for batch in (1, 5)
        for flag in (True, False)
    ]
    return made, feeds
