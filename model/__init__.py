"""Know an ONNX model by its content, without loading its weights or importing onnx.

``docs/fingerprint.md`` specifies the hashes.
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


# Imported on first use, so that ``version`` can be had without protobuf.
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
