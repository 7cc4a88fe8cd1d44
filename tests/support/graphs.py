"""Builds small ONNX models, and records everything that an app can see of a session.

Most tests assert ``observe(cached_session) == plain(path)``. By default a model has one input "x"
of type float[2, 32], and one output "y".
"""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto as T
from onnx import helper, numpy_helper
from onnx.helper import make_node as node


def rand(seed, *shape):
    """Return a seeded float32 array, which is 32 by 32 unless a shape is given."""
    return np.random.default_rng(seed).standard_normal(shape or (32, 32)).astype(np.float32)


def tensor(name, array):
    return numpy_helper.from_array(np.asarray(array), name)


def value(name, shape=(2, 32), dtype=T.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def model(nodes, weights=(), inputs=None, outputs=None, opset=17, **graph_fields):
    graph = helper.make_graph(
        nodes, "g", inputs or [value("x")], outputs or [value("y", None)], weights, **graph_fields
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def dense(w=None, x=None):
    """Return a model with one MatMul. ``w`` is its weight, and ``x`` declares its input."""
    w = rand(0) if w is None else w
    return model([node("MatMul", ["x", "w"], ["y"])], [tensor("w", w)], inputs=[x] if x else None)


def seeded(seed, width=32, **metadata):
    """Return a model whose file size is the same for every seed, but whose results differ."""
    made = dense(rand(seed, 32, width))
    helper.set_model_props(made, metadata)
    return made


def layers(*seeds, width=2048):
    """Return a model with a layer for each seed, to make fine-tunes that share some layers.

    Each layer has two weights of 256 kB, which is large enough for a shared tensor's own file.
    """
    nodes, weights = [], []
    for i, seed in enumerate(seeds):
        before = "x" if i == 0 else f"t{i}"
        after = "y" if i == len(seeds) - 1 else f"t{i + 1}"
        weights += [
            tensor(f"u{i}", rand([seed, 0], 32, width) / 8),
            tensor(f"b{i}", rand(seed, 32)),
        ]
        weights.append(tensor(f"d{i}", rand([seed, 1], width, 32) / 32))
        nodes += [node("MatMul", [before, f"u{i}"], [f"h{i}"]), node("Relu", [f"h{i}"], [f"r{i}"])]
        nodes.append(node("Gemm", [f"r{i}", f"d{i}", f"b{i}"], [after]))
    return model(nodes, weights)


def slow(seed, steps=8000):
    """Return a model whose constant folding takes long enough to be worth caching."""
    nodes = [node("Add", [f"c{i}", "one"], [f"c{i + 1}"]) for i in range(steps)]
    nodes += [node("MatMul", ["x", "w"], ["t"]), node("Add", ["t", f"c{steps}"], ["y"])]
    numbers = [tensor(name, np.float32(1)) for name in ("c0", "one")]
    return model(nodes, [tensor("w", rand(seed)), *numbers])


def biases(count, width=32):
    """Return a model of nothing but small weights, with one of 8 x ``width`` bytes for each."""
    names = ["x", *(f"t{i}" for i in range(1, count)), "y"]
    nodes = [node("Add", [names[i], f"b{i}"], [names[i + 1]]) for i in range(count)]
    weights = [tensor(f"b{i}", rand(i, 2, width)) for i in range(count)]
    return model(nodes, weights, inputs=[value("x", (2, width))])


def branch(op, weight, own=()):
    """Return a branch for an If. All use the same graph and value names, as exporters do."""
    return helper.make_graph([node(op, ["x", weight], ["t"])], "sub", [], [value("t", None)], own)


def if_model(then, otherwise, weights=(), condition=()):
    choose = node("If", ["c"], ["y"], then_branch=then, else_branch=otherwise)
    return model([choose], weights, [value("x"), value("c", condition, T.BOOL)])


def external(m, location="model.data", padding=0):
    """Move every initializer to a data file. Return the model and that file, for ``save``."""
    data = bytearray(padding)
    for t in m.graph.initializer:
        onnx.external_data_helper.set_external_data(t, location, len(data), len(t.raw_data))
        data += t.raw_data
        t.ClearField("raw_data")
    return m, {location: bytes(data)}


def outside(name, dims, location, dtype=T.FLOAT, **entries):
    """Return a tensor that refers to external data, without creating the data."""
    made = T(name=name, data_type=dtype, dims=dims, data_location=T.EXTERNAL)
    for key, text in {"location": location, **entries}.items():
        made.external_data.add(key=key, value=str(text))
    return made


def save(made, path):
    """Write a model, or a pair of a model and its data files, and return the path."""
    m, side_files = made if isinstance(made, tuple) else (made, {})
    for name, data in {**side_files, path.name: m.SerializeToString()}.items():
        (path.parent / name).parent.mkdir(parents=True, exist_ok=True)
        (path.parent / name).write_bytes(data)
    return path


def observe(session):
    """Return a session's interface, its metadata, and its results on fixed inputs."""
    groups = (session.get_inputs(), session.get_outputs(), session.get_overridable_initializers())
    meta = session.get_modelmeta()
    seen = [
        [[[v.name, v.type, v.shape] for v in group] for group in groups],
        [meta.producer_name, meta.graph_name, meta.description, meta.graph_description],
        [meta.version, meta.domain, meta.custom_metadata_map],
    ]
    for flag in (True, False):
        feed = {}
        for i, v in enumerate(session.get_inputs()):
            shape = [d if isinstance(d, int) else 2 for d in v.shape]
            is_flag = v.type == "tensor(bool)"
            feed[v.name] = np.full(shape, flag) if is_flag else rand(7 + i, *shape)
        seen.append([out.tolist() for out in session.run(None, feed)])
    return seen


def plain(source, *args, **kwargs):
    """Return what a plain InferenceSession shows for a path, bytes or a ModelProto."""
    data = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    return observe(ort.InferenceSession(data, *args, **kwargs))
