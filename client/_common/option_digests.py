"""Hashes the files that session options name, such as custom-operator libraries.

The cache key has these digests in place of the paths, so that a changed file causes a new build.
"""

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
    """Return the digest of each file that an option names, except a provider's libraries."""
    files = filter(os.path.isfile, protocol.option_files(ask))
    custom_ops = ask.get("custom_ops", ())
    return {
        path: of_file(path)
        for path in files
        if path in custom_ops or not toolchain_facts.is_library(path)
    }


def of_file(path: str) -> str:
    """Return the digest of the file's content. Raises OSError if it cannot be read."""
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
