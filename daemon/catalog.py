"""What each model file holds now: from the index if stat agrees, else read by a worker."""

import contextlib
import os
import threading
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from ortcache import host
from ortcache.daemon.flights import Flight, Flights
from ortcache.daemon.resources import Resources
from ortcache.store import artifacts
from ortcache.store.layout import HASH_VERSION
from ortcache.store.records import Model
from ortcache.store.signature import Signature, signature, unchanged
from ortcache.workers.process import WorkerError

READ_TRIES = 3


class Catalog:
    def __init__(self, resources: Resources, on_change: Callable[[Model], None]) -> None:
        self._resources = resources
        self._models = resources.index.models
        self._on_change = on_change
        self._flights = Flights[Model]()
        # Enough that one huge file holds up no small one, and no more than the cores can serve.
        self._readers = threading.Semaphore(max(3, min(host.usable_cores(), 8)))
        self._users: dict[str, set[str]] = {}
        self._by_signature: dict[Signature | None, str] = {}
        for model in self._models:
            if model.version == HASH_VERSION:
                self._link(model)
            else:
                self._models.drop(model.path)

    def current(self, path: str) -> Model | None:
        model = self._models.get(path)
        fresh = model and model.trusted and model.version == HASH_VERSION and unchanged(model.files)
        return model if fresh else None

    def read(self, path: str, urgent: bool) -> Flight[Model]:
        """A result that is not trusted holds only for requests made before the flight started."""
        return self._flights.join(path, lambda: self.current(path) or self._read(path, urgent))

    def users_of(self, data_file: str) -> list[str]:
        return list(self._users.get(data_file, ()))

    def forget(self, path: str) -> None:
        if model := self._models.get(path):
            self._unlink(model)
            self._models.drop(path)
            with contextlib.suppress(OSError):
                self._resources.layout.outline(path).unlink()

    def sweep(self) -> None:
        """Delete the outlines of models that a lost index knew."""
        layout = self._resources.layout
        known = {layout.outline_name(model.path) for model in self._models}
        strays = set(os.listdir(layout.outlines)) - known
        artifacts.delete(layout.outlines / name for name in strays)

    def _read(self, path: str, urgent: bool) -> Model:
        seen = signature(path)
        twin = self.current(self._by_signature.get(seen, ""))
        if twin and twin.files == ((twin.path, seen),) and not twin.problem:
            # Another name for a file that is known, as in the snapshots of a Hugging Face cache.
            return self._keep(replace(twin, path=path, files=((path, seen),)), [])
        note = str(self._resources.layout.outline(path))
        for _ in range(READ_TRIES):
            try:
                with self._readers:
                    crew = self._resources.crew(urgent)
                    reply = crew.chore("read", path=path, note=note, background=not urgent)
            except WorkerError as error:
                problem = f"it could not be read: {error}"
                if error.kind not in ("crashed", "killed"):
                    break
            else:
                self._resources.index.count("hashed_bytes", reply["bytes_read"])
                return self._keep(msgspec.convert(reply["model"], Model), reply["changes"])
        return self._keep(Model(path, ((path, seen),), trusted=False, problem=problem), [])

    def _keep(self, model: Model, changes: list[str]) -> Model:
        before = self._models.get(model.path)
        if before:
            self._unlink(before)
        self._models.put(model)
        self._link(model)
        self._resources.attention.set()
        if changes:
            self._resources.record(model.path, "changed", "; ".join(changes))
        elif model.problem and model.trusted and model.problem != (before and before.problem):
            self._resources.record(model.path, "invalid", model.problem)
        if model.trusted and not model.problem:
            self._on_change(model)
        return model

    def _link(self, model: Model) -> None:
        for _, seen in model.files[:1]:
            self._by_signature[seen] = model.path
        for data_file, _ in model.files[1:]:
            self._users.setdefault(data_file, set()).add(model.path)

    def _unlink(self, model: Model) -> None:
        for _, seen in model.files[:1]:
            if self._by_signature.get(seen) == model.path:
                self._by_signature.pop(seen, None)
        for data_file, _ in model.files[1:]:
            users = self._users.get(data_file, set())
            users.discard(model.path)
            if not users:
                self._users.pop(data_file, None)
