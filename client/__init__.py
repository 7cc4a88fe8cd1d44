"""ccache for ONNX Runtime: ``ortcache.session(path)`` is ``InferenceSession(path)``, sooner.

Apps import this package, so it needs only the standard library, patches nothing by itself and
imports onnxruntime no sooner than it must. It keeps clear of ``typing`` and ``dataclasses`` at
run time, which would double the cost of importing it.
"""

from __future__ import annotations

from ortcache.loading import lookup, session
from ortcache.options import recording_class as _recording_class
from ortcache.patch import install
from ortcache.protocol import VERSION as __version__
from ortcache.result import Lookup

TYPE_CHECKING = False
if TYPE_CHECKING:
    from onnxruntime import SessionOptions

__all__ = ["Lookup", "SessionOptions", "__version__", "install", "lookup", "session"]


def __getattr__(name: str) -> type:
    if name == "SessionOptions":
        return _recording_class()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
