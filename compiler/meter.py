"""Loads a staged artifact and its source in a worker, for the verdict of ``gain.py``."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ortcache.compiler import gain
from ortcache.compiler.kinds import BUILT_GRAPH, Kind
from ortcache.compiler.sessions import Sessions, cost_of
from ortcache.store.records import Cost, Measurement
from ortcache.workers.process import Worker, WorkerError


@dataclass(frozen=True)
class Meter:
    sessions: Sessions
    worker: Worker
    kind: Kind
    # The artifact's graph file.
    graph: Path

    def measure(self, key: str, source: str, scratch: Path) -> Measurement:
        plan, kind = self.sessions.plan, self.kind
        if plan.description.accelerated and self._is_misplaced(scratch / "saved-again"):
            return Measurement(key, "misplaced")
        loads = {
            "plain": (source, plan.source_options()),
            "source": (source, kind.for_speed(plan.source_options())),
            "artifact": (str(self.graph), plan.load_options(kind, str(self.graph.parent))),
        }

        def load(name: str) -> Cost:
            return cost_of(self.sessions.open(self.worker, *loads[name], measure=True))

        try:
            return gain.measure(key, load)
        except WorkerError as error:
            if error.kind == "cancelled":
                raise
            return Measurement(key)  # it has passed its trial, and is not lost for want of figures

    def _is_misplaced(self, folder: Path) -> bool:
        """A saved graph does not say which provider has each node, so ORT decides that again.

        The graph has the copies between host and device that the plain session needed. If ORT moves
        a node, it adds more, and saving the graph once more into ``folder`` shows those.
        """
        folder.mkdir()
        options = self.sessions.plan.load_options(self.kind, str(self.graph.parent))
        saving = next(self.kind.save_options(options, str(folder), pack=False))
        self.sessions.open(self.worker, str(self.graph), saving)
        count = partial(self.sessions.workers.run_file_job, "count_copies")
        return bool(count(graph=str(folder / BUILT_GRAPH)) > count(graph=str(self.graph)))
