"""The file worker's tasks that use the shared cache. Each gets the table [remote] as ``remote``."""

import atexit
import contextlib
import json
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from ortcache._common.protocol import OrtcacheError
from ortcache.config.settings import Remote
from ortcache.store import remote_extra

if TYPE_CHECKING:
    from ortcache.store.remote import SharedCache

PROGRESS_SECONDS = 0.1
# The worker that takes a claim stays to renew it.
_holders: list["SharedCache"] = []


def pull(remote: Any, keys: list[str], folder: str, pool: str, room: int) -> Any:
    return _shared_cache(remote).pull(keys, Path(folder), Path(pool), room, Progress())


def push(remote: Any, keys: list[str], folder: str, places: dict[str, str], force: bool) -> int:
    return _shared_cache(remote).push(keys, Path(folder), places, force, Progress())


def claim(remote: Any, keys: list[str], seconds: float) -> str:
    _holders.append(cache := _shared_cache(remote))
    atexit.register(release_claim)  # for when the daemon dies
    return cache.claim(keys, seconds, Progress())


def renew_claim() -> None:
    for cache in _holders:
        cache.renew_claim()


def release_claim() -> None:
    for cache in _holders:
        with contextlib.suppress(OrtcacheError, OSError):  # the others then take it over
            cache.release_claim()


def _shared_cache(remote: dict[str, Any]) -> "SharedCache":
    with remote_extra.required():
        from ortcache.store.remote import SharedCache
    return SharedCache(Remote(**remote))


class Progress:
    """Reports a task's progress to the daemon, at most once in ``PROGRESS_SECONDS``."""

    replies: TextIO

    def __init__(self) -> None:
        self.last = 0.0

    def __call__(self, done: int, total: int) -> None:
        if time.monotonic() - self.last > PROGRESS_SECONDS:
            self.last = time.monotonic()
            print(json.dumps({"progress": [done, total]}), file=self.replies, flush=True)
