"""Identifies an ONNX model by its content, without loading its weights or importing onnx.

``docs/reference/fingerprint.md`` specifies the hashes. To compute them, ``files`` opens the model,
``wire`` parses it without its weights, ``scope`` resolves its names, ``graph_hash`` puts each graph
in a canonical order, ``ranges`` hashes the weights in the files, and ``hashes`` combines the
results.

A second group of modules rewrites the graphs that ORT saves during a build: ``repair``,
``datafile``, ``splitting``, ``branch_matmul`` and ``reproducible``. They are private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ortcache.model.errors import ModelError
from ortcache.model.version import HASH_VERSION

if TYPE_CHECKING:
    from ortcache.model.comparison import Difference, diff
    from ortcache.model.hashes import Fingerprint, fingerprint
    from ortcache.model.report import Report, inspect

__all__ = [
    "HASH_VERSION",
    "Difference",
    "Fingerprint",
    "ModelError",
    "Report",
    "diff",
    "fingerprint",
    "inspect",
]


# The public names are imported on first use, so that the daemon can import ``version`` without
# loading protobuf.
_MODULES = {
    **dict.fromkeys(("Difference", "diff"), "comparison"),
    **dict.fromkeys(("Fingerprint", "fingerprint"), "hashes"),
    **dict.fromkeys(("Report", "inspect"), "report"),
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
