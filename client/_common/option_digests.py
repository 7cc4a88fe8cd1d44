"""The digests of the files that a request's options name, which stand for them in its facts."""

from __future__ import annotations

import os
from _blake2 import blake2b  # hashlib would load OpenSSL

from ortcache._common import protocol, toolchain_facts
from ortcache._common.signature import SIZE, signature

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

# A larger file is read again only when its signature has changed.
_BLOCK_BYTES = 1 << 20

_known: dict[str, tuple[object, str]] = {}


def of_ask(ask: Mapping[str, Any]) -> dict[str, str]:
    """By path, for each regular file. A provider's own libraries are facts of the toolchain."""
    files = filter(os.path.isfile, protocol.option_files(ask))
    custom_ops = ask.get("custom_ops", ())
    return {
        path: of_file(path)
        for path in files
        if path in custom_ops or not toolchain_facts.is_library(path)
    }


def of_file(path: str) -> str:
    """Raises OSError."""
    seen, (known_at, digest) = signature(path), _known.get(path, (None, ""))
    if seen and seen == known_at:
        return digest
    hashed = blake2b(digest_size=16)
    with open(path, "rb", buffering=0) as file:
        while block := file.read(_BLOCK_BYTES):
            hashed.update(block)
    digest = f"content {hashed.hexdigest()}"
    if seen and seen[SIZE] > _BLOCK_BYTES and seen == signature(path):
        _known[path] = (seen, digest)
    return digest
