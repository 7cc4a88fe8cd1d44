"""Reads the crash markers that apps keep during the load and the first run of an artifact.

A marker is an empty folder named ``<artifact key>.<token>.<number>``. The token is a byte of the
file of holds, which the app keeps locked for as long as it lives.
"""

import contextlib
import os
from typing import NamedTuple

from ortcache._bookkeeping import holds
from ortcache.store import artifacts
from ortcache.store.folders import Listing
from ortcache.store.paths import StorePaths


class Marker(NamedTuple):
    name: str
    key: str
    token: int

    @classmethod
    def parse(cls, name: str) -> "Marker | None":
        parts = holds.parse_marker(name)
        return cls(name, *parts) if parts else None


class CrashMarkers:
    def __init__(self, store: StorePaths) -> None:
        self._store, self._listing = store, Listing(str(store.marks))

    def abandoned(self) -> list[Marker]:
        """The markers whose app has ended. While there is no marker, this costs one stat."""
        found = []
        try:
            for name in self._listing.names():
                if (marker := Marker.parse(name)) and not self._is_alive(marker):
                    found.append(marker)
        except OSError:
            pass
        return found

    def remove(self, marker: Marker) -> bool:
        """Return whether this call removed it, so that each marker is judged only once."""
        with contextlib.suppress(OSError):
            os.rmdir(self._store.marks / marker.name)
            return True
        return False

    def _is_alive(self, marker: Marker) -> bool:
        return artifacts.is_locked(self._store, marker.token)
