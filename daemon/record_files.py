"""The files of the ready records: one for each model, with an entry for each configuration.

The client reads them when it finds no daemon. A record names the signature of every file that its
hit depends on, so one that is out of date is never wrong. It just no longer matches.
"""

import contextlib
import json
from collections.abc import Collection
from typing import Any

from ortcache._common import VERSION, paths
from ortcache._common.messages import Record, RecordEntry
from ortcache.daemon.answers import Hit
from ortcache.store import artifacts
from ortcache.store.disk import Disk
from ortcache.store.folders import Listing, retain_files
from ortcache.store.paths import write_atomically
from ortcache.store.records import graph_file

MAX_ENTRIES = 8


class RecordFiles:
    def __init__(self, disk: Disk) -> None:
        self._disk, self._store = disk, disk.paths
        self._listing = Listing(str(disk.paths.ready))
        self._audited: list[str] | None = None

    def write(self, hit: Hit, plain_seconds: float) -> bool:
        """Add the hit's entry to its model's record. Return False if that changed nothing."""
        file = self._store.ready / paths.record_name(hit.model.path)
        header: Record = {
            "version": VERSION,
            "store": paths.store_identity(str(self._store.root)),
            "path": hit.model.path,
            "model": hit.model.files,
            "entries": [],
        }
        record, entry, others = _as_json(header), _as_json(self._entry(hit, plain_seconds)), []
        if not all(seen for _, seen in entry["files"]):
            return False  # the artifact's checksums have yet to be compared
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            before = json.loads(file.read_bytes())
            if before | {"entries": []} == record:
                if entry in before["entries"]:
                    return False
                others = [one for one in before["entries"] if _facts(one) != _facts(entry)]
        self._store.ready.mkdir(mode=0o700, exist_ok=True)
        record["entries"] = [*others, entry][-MAX_ENTRIES:]
        write_atomically(file, json.dumps(record).encode(), durable=False)
        return True

    def delete(self, path: str) -> None:
        with contextlib.suppress(OSError):
            artifacts.delete([self._store.ready / paths.record_name(path)])

    def retain(self, models: list[str]) -> list[str]:
        """Delete the records of all other models, and return those of these that have one."""
        return retain_files(self._store.ready, models, name_of=paths.record_name)

    def find_lost(self, models: Collection[str]) -> list[str]:
        """Return those that have no record. This costs one stat while the folder is unchanged."""
        if not models or (listed := self._listing.names()) is self._audited:
            return []
        self._audited, names = listed, set(listed)
        return [path for path in list(models) if paths.record_name(path) not in names]

    def _entry(self, hit: Hit, plain_seconds: float) -> RecordEntry:
        plan, model, artifact, _ = hit
        names = [*artifact.needed(model.metadata), *artifact.tensors()]
        return {
            **plan.conditions(plan.kinds[0], model),
            "files": self._disk.seen(artifact, names),
            "reply": {
                "artifact": self._store.place(artifact.folder, graph_file(model.metadata)),
                "key": artifact.key,
                "folder": self._disk.folder(artifact),
                "plain_seconds": plain_seconds,
                "release_memory": plan.releases_memory,
                "holds": str(self._store.holds),
                "marks": str(self._store.marks),
            },
        }


def _facts(entry: RecordEntry) -> dict[str, str]:
    return entry["request"] | entry["toolchain"]


def _as_json(value: object) -> Any:
    """The value as it reads back from a file, so that the two can be compared."""
    return json.loads(json.dumps(value))
