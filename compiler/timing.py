"""Times a plain session against a hit, to report how much time a hit saves.

The time that a build measures is too high, because the build also saves and hashes the weights, and
shares the cores with other workers. So a model that loads quickly enough is timed again once no
build is running.
"""

from typing import Any

from ortcache._common.signature import unchanged
from ortcache.compiler.ask import interpreter
from ortcache.compiler.plan import Plan
from ortcache.compiler.sessions import Sessions
from ortcache.store.records import Artifact, Model
from ortcache.workers.process import WorkerError, WorkerGroup

# A model is timed again if its load took between these times. Below, the error does not matter, and
# above, another load would cost too much.
QUICKEST_SECONDS, SLOWEST_SECONDS = 0.1, 10.0
# The load is repeated up to this many times, while the total is below this many seconds.
_MAX_LOADS, _REPEAT_SECONDS = 3, 0.75
_TIMEOUT_SECONDS = 120.0


def is_due(plan: Plan, artifact: Artifact) -> bool:
    """Whether this artifact's model should be timed again."""
    is_quick = QUICKEST_SECONDS <= artifact.plain_seconds <= SLOWEST_SECONDS
    return is_quick and not (plan.description.accelerated or plan.quantize)


def load_seconds(opened: dict[str, Any]) -> float:
    """Return a load's wall time or its CPU time, whichever is less.

    The wall time is too high if the worker had to wait for a core, and the CPU time if it used
    several.
    """
    return float(max(0, min(opened["ended"] - opened["started"], opened["cpu_seconds"])))


def measure(plan: Plan, model: Model, graph: str, workers: WorkerGroup) -> tuple[float, float]:
    """Return the seconds to load the model and to load the artifact, from the median attempt."""
    plan = plan.for_worker()
    sessions = Sessions(plan, workers, _TIMEOUT_SECONDS)
    pairs: list[tuple[float, float]] = []
    while len(pairs) < _MAX_LOADS and sum(plain for plain, _ in pairs) < _REPEAT_SECONDS:
        # Each attempt has a new process, as an app does. A later load in one process is faster,
        # because its memory is already allocated.
        with workers.session_worker(interpreter(plan.ask)) as worker:
            plain = load_seconds(sessions.open(worker, model.path, plan.source_options()))
            hit = load_seconds(sessions.open(worker, graph, plan.load_options(plan.kinds[0], "")))
        if not unchanged(model.files):
            raise WorkerError("the model changed meanwhile", "changed")
        pairs.append((plain, hit))
    return sorted(pairs)[(len(pairs) - 1) // 2]
