"""A tiny model for testing what a toolchain can save and load, before a real compile.

Nearly every provider supports all of its nodes, and compiles it in a moment.
"""

from array import array

from ortcache.model.proto import pb

_WIDTH = 16


def model() -> pb.ModelProto:
    made = pb.ModelProto(ir_version=8, opset_import=[pb.OperatorSetIdProto(version=13)])
    graph, values = made.graph, array("f", (i % 7 / 8 for i in range(_WIDTH**2)))
    graph.name = "tiny"
    graph.node.add(op_type="MatMul", input=["x", "w"], output=["h"])
    graph.node.add(op_type="Relu", input=["h"], output=["y"])
    graph.initializer.add(
        name="w", data_type=pb.TensorProto.FLOAT, dims=[_WIDTH] * 2, raw_data=values.tobytes()
    )
    for value in (graph.input.add(name="x"), graph.output.add(name="y")):
        value.type.tensor_type.elem_type = pb.TensorProto.FLOAT
        for size in (1, _WIDTH):
            value.type.tensor_type.shape.dim.add(dim_value=size)
    return made
