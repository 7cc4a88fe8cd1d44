"""onnxruntime's own classes, whatever an app has put under their public names."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def native() -> Any:
    """The extension module, or None if what was imported as onnxruntime is a stand-in."""
    return _real("onnxruntime.capi.onnxruntime_pybind11_state")


def python_layer() -> Any:
    """The module with the Python classes around it, or None likewise."""
    return _real("onnxruntime.capi.onnxruntime_inference_collection")


def is_own(thing: Any) -> bool:
    """Whether a class or function is onnxruntime's, and no wrapper that took over its name."""
    if isinstance(thing, type):
        return thing.__module__.startswith("onnxruntime.capi.")
    return getattr(thing, "__globals__", None) is vars(python_layer())


def _real(name: str) -> Any:
    module = sys.modules.get(name)
    return module if type(module) is type(sys) and hasattr(module, "__file__") else None
