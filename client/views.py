"""Asking about a model, and checking that the daemon means the same files.

A path may lead to another file, or to none, in a container. So a request says what its paths lead
to here, and a hit says what its paths lead to there.
"""

from __future__ import annotations

import os

from ortcache import connection
from ortcache.protocol import miss
from ortcache.signature import signature

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# A file that is being replaced also looks different to two processes, but not again and again.
_TRIES = 3
OTHER_FILES = "elsewhere"
HINT = "give each container its own ORTCACHE_DIR, or mount the same files at the same paths"


def named_in(path: str, ask: dict[str, Any]) -> list[str]:
    """The files that a request names."""
    runtime = ask.get("runtime") or {}
    folder = runtime.get("folder")
    numpy = ask.get("numpy_site")
    libraries = (provider.get("library") for provider in ask.get("providers", ()))
    named = (
        path,
        ask.get("python"),
        runtime.get("library") or ask.get("library"),
        folder and f"{folder}/capi",
        numpy and f"{numpy}/numpy",
        *libraries,
    )
    return [name for name in named if name and os.path.isabs(name)]


def mismatch(path: str) -> str:
    return f"the daemon does not see the same file as the app at {path}"


def call(
    method: str, params: dict[str, Any], progress: connection.Progress | None = None, **how: Any
) -> dict[str, Any]:
    """For the methods that answer as ``lookup`` does."""
    named = named_in(params["path"], params["ask"])
    before = None
    for _ in range(_TRIES):
        sees = {name: signature(name) for name in named}
        reply: dict[str, Any] = connection.call(
            method, {**params, "sees": sees}, progress=progress, **how
        )
        if odd := differing(reply.get("files", ())):
            reply = miss(mismatch(odd)) | {"hint": HINT, "miss": OTHER_FILES}
        if reply.get("miss") != OTHER_FILES:
            break
        now = {name: signature(name) for name in (*named, odd) if name}
        if now == (before if odd else sees):
            break
        # The daemon has counted it once.
        before, method = now, "peek" if method == "lookup" else method
    return reply


def differing(files: Any) -> str | None:
    """The first of these paths that does not have its signature here."""
    for name, theirs in files:
        if signature(name) != (theirs and tuple(theirs)):
            return str(name)
    return None
