"""Dynamic int8 quantization of a copy of a model.

This is the only module that imports ``onnx`` itself, which is slow, so it is imported on use.
"""

import os

import onnx
from onnxruntime.quantization import QuantType, quantize_dynamic

from ortcache.model import metadata

# A larger model is saved with external data. protobuf cannot hold more than 2 GB, and only some of
# the weights shrink.
EXTERNAL_ABOVE_BYTES = 1 << 30


def quantize(source: str, target: str) -> None:
    """Quantize a model. ``source`` must be a copy, because the quantizer writes beside it."""
    walked = os.walk(os.path.dirname(source))
    size = sum(os.path.getsize(f"{folder}/{name}") for folder, _, names in walked for name in names)
    described = metadata.take(onnx.load(source, format="protobuf", load_external_data=False))
    quantize_dynamic(
        source,
        target,
        weight_type=QuantType.QInt8,
        # ConvInteger is slower than the float kernel, and some builds lack it for int8.
        op_types_to_quantize=["MatMul", "Gather", "Transpose", "Attention", "LSTM"],
        use_external_data_format=size > EXTERNAL_ABOVE_BYTES,
        extra_options={"EnableSubgraph": True},
    )
    model = onnx.load(target, load_external_data=False)
    metadata.stamp(model, described)
    with open(target, "wb") as file:
        file.write(model.SerializeToString())
