"""The files of the ready records: one for each model, with an entry for each configuration.

The client reads them when it finds no daemon. A record names the signature of every file that its
hit depends on, so one that is out of date is never wrong. It just no longer matches.
"""

import contextlib
import json
from collections.abc import Collection
from typing import Any

import msgspec

from ortcache import protocol, ready
from ortcache.compiler import options, toolchain
from ortcache.daemon.answers import Hit
from ortcache.signature import signature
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
        file = self._store.ready / ready.record_name(hit.model.path)
        record = _as_json(
            {
                "path": hit.model.path,
                "version": protocol.VERSION,
                "cpu": toolchain.cpu(),
                "store": (signature(self._store.root) or ())[:2],
                "model": hit.model.files,
            }
        )
        entry, others = _as_json(self._entry(hit, plain_seconds)), []
        if not all(seen for _, seen in entry["files"]):
            return False  # the artifact's checksums have yet to be compared
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            before = json.loads(file.read_bytes())
            if all(before[name] == value for name, value in record.items()):
                if entry in before["entries"]:
                    return False
                others = [one for one in before["entries"] if one["shape"] != entry["shape"]]
        self._store.ready.mkdir(mode=0o700, exist_ok=True)
        record["entries"] = [*others, entry][-MAX_ENTRIES:]
        write_atomically(file, json.dumps(record).encode(), durable=False)
        return True

    def delete(self, path: str) -> None:
        with contextlib.suppress(OSError):
            artifacts.delete([self._store.ready / ready.record_name(path)])

    def retain(self, paths: list[str]) -> list[str]:
        """Delete the records of all other models, and return those of these that have one."""
        return retain_files(self._store.ready, paths, name_of=ready.record_name)

    def find_lost(self, paths: Collection[str]) -> list[str]:
        """Return those that have no record. This costs one stat while the folder is unchanged."""
        if not paths or (listed := self._listing.names()) is self._audited:
            return []
        self._audited, names = listed, set(listed)
        return [path for path in list(paths) if ready.record_name(path) not in names]

    def _entry(self, hit: Hit, plain_seconds: float) -> dict[str, Any]:
        plan, model, artifact, _ = hit
        free = options.free_for_cpu(plan.runtime)
        shape = ready.shape(msgspec.to_builtins(plan.ask), free)
        shaping = {name: shape.get(name, {}) for name in ("session_options", "config_entries")}
        folder = self._disk.folder(artifact)
        names = [*artifact.needed(model.metadata), *artifact.tensors()]
        return {
            "free": free,
            "shape": shape,
            "files": self._disk.seen(artifact, names),
            "reply": {
                "artifact": self._store.place(artifact.folder, graph_file(model.metadata)),
                "load_options": plan.kinds[0].for_loading(
                    _as_json(plan.source_options() | shaping), folder
                ),
                "key": artifact.key,
                "folder": folder,
                "plain_seconds": plain_seconds,
                "holds": str(self._store.holds),
                "marks": str(self._store.marks),
            },
        }


def _as_json(value: dict[str, Any]) -> Any:
    """The value as it reads back from a file, so that the two can be compared."""
    return json.loads(json.dumps(value))
