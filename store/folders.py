"""Helpers for the store's flat folders of small files."""

import os
import time
from collections.abc import Callable
from pathlib import Path

from ortcache._common.signature import COARSE_TICK_SECONDS, signature
from ortcache.store import deferred_deletes


class Listing:
    """Lists a folder, and can tell with one stat that the last listing is still valid."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        # The folder's signature before the last listing, and the names in that listing.
        self._last: tuple[object, list[str]] = (False, [])

    def names(self) -> list[str]:
        """The same list object for as long as nothing changes. A missing folder is created."""
        seen, (listed_at, names) = signature(self._folder), self._last
        if seen == listed_at:
            return names
        if not seen:
            os.mkdir(self._folder, 0o700)
        # A folder that changed within the last tick of the clock may change again unnoticed.
        is_settled = seen and time.time() - seen[-1] / 1e9 > COARSE_TICK_SECONDS
        names = os.listdir(self._folder)
        self._last = (seen if is_settled else False, names)
        return names


def retain_files(folder: Path, models: list[str], name_of: Callable[[str], str]) -> list[str]:
    """Delete the files that belong to none of these models, and return the models that have one."""
    folder.mkdir(mode=0o700, exist_ok=True)
    if not (names := set(os.listdir(folder))):
        return []
    by_name = {name_of(model): model for model in models}
    for name in names - by_name.keys():
        deferred_deletes.try_to_delete(folder / name)
    return [model for name, model in by_name.items() if name in names]
