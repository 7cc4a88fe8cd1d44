"""Know an ONNX model by its content, without loading its weights or importing onnx.

``docs/fingerprint.md`` specifies the hashes.
"""

from ortcache.model.comparison import Difference, diff
from ortcache.model.errors import ModelError
from ortcache.model.hashes import Fingerprint, fingerprint
from ortcache.model.report import Report, inspect
from ortcache.store.layout import HASH_VERSION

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
