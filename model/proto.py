"""Loads onnx's generated protobuf classes without running ``import onnx``.

Importing the whole package takes several times as long, and every file worker would pay for it.
"""

import importlib.util
import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING


def _generated_module() -> ModuleType:
    if loaded := sys.modules.get("onnx.onnx_ml_pb2"):
        return loaded
    package = importlib.util.find_spec("onnx")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("No module named 'onnx'", name="onnx")
    file = os.path.join(os.path.dirname(package.origin), "onnx_ml_pb2.py")
    spec = importlib.util.spec_from_file_location("onnx.onnx_ml_pb2", file)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as pb
else:
    pb = _generated_module()

__all__ = ["pb"]
