"""Who wants which model built how, and why there is no artifact for it yet."""

import os
import threading
import time
from collections.abc import Callable, Collection, Container

from msgspec.structs import replace

from ortcache.compiler import toolchain
from ortcache.compiler.options import Bypass
from ortcache.compiler.plan import Plan
from ortcache.daemon.planner import Planned
from ortcache.daemon.resources import Resources
from ortcache.protocol import one_line
from ortcache.store.records import Demand, Document, Model, Want

# A hit writes the time of asking only when the one on record is older than this.
ASKED_RESOLUTION_SECONDS = 60.0
# A file that is gone may be on its way back, but most were temporary.
MISSING_SECONDS = 86400.0
# Beyond this, the ways that were asked for longest ago are forgotten.
MAX_WANTS = 16
FACTS_SHOWN = 3


class Demands:
    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._index = resources.index
        self._lock = threading.Lock()

    def wants(self, path: str) -> dict[str, Want]:
        demand = self._index.demands.get(path)
        return demand.wants if demand else {}

    def note(
        self, model: Model, planned: Planned, *, asked: bool, watched: bool | None = None
    ) -> Want:
        """Record that the model, as it is now, is wanted this way."""
        plan, refusal, now = planned.plan, planned.refusal, time.time()
        keys: tuple[str, ...] = ()
        if plan and not model.problem:
            try:
                plan.check(model)
                keys = plan.keys(model)
            except Bypass as error:
                refusal = ("bypassed", str(error))
        old = self.wants(model.path).get(planned.ask.id)
        same = old and (old.keys, old.refusal) == (keys, refusal) and watched in (None, old.watched)
        if old and same and (not asked or now - old.asked < ASKED_RESOLUTION_SECONDS):
            return old
        with self._lock:
            wants = self.wants(model.path)
            old = wants.get(planned.ask.id, Want())
            if plan and not self._index.plans.get(plan.id):
                self._index.plans.put(Document(plan.id, {**plan.facts, "label": plan.label}))
            if not self._index.asks.get(planned.ask.id):
                self._index.asks.put(planned.ask)
            want = Want(
                plan.id if plan else old.plan,  # kept, to explain the miss after an upgrade
                keys,
                now if asked else old.asked,
                old.watched if watched is None else watched,
                refusal,
                self._cause(old, wants, plan.id, keys) if plan and keys != old.keys else old.cause,
            )
            newest = sorted((wants | {planned.ask.id: want}).items(), key=_importance)
            self._index.demands.put(Demand(model.path, dict(newest[-MAX_WANTS:])))
        if refusal and refusal != old.refusal:
            self._resources.record(model.path, *refusal)
        return want

    def _cause(
        self, old: Want, wants: dict[str, Want], plan: str, keys: tuple[str, ...]
    ) -> tuple[str, str]:
        others = [want for want in wants.values() if want.plan]
        if not others:
            return old.cause
        like = max(
            others, key=lambda want: (want.keys == keys, want.plan == plan, want is old, want.asked)
        )
        if like.keys == keys:
            return like.cause
        if like.plan == plan:
            return "changed", "the model changed"
        before, after = (self._index.plans.get(name) for name in (like.plan, plan))
        return describe_change(before.body if before else {}, after.body if after else {})

    def note_hit(self, plan: Plan | None) -> None:
        """So that `doctor` can name the recipes that are built for nobody."""
        row = self._index.plans.get(plan.id) if plan else None
        if row and "hit" not in row.body:
            self._index.plans.put(Document(row.id, {**row.body, "hit": True}))

    def wanting(self, key: str) -> list[str]:
        return [d.path for d in self._index.demands if any(key in w.keys for w in d.wants.values())]

    def blame(self, keys: Container[str], cause: tuple[str, str]) -> list[str]:
        """Note why these artifacts are gone, and return the models that want them."""
        paths = []
        with self._lock:
            for demand in self._index.demands:
                wants = demand.wants
                if hit := [n for n, want in wants.items() if any(k in keys for k in want.keys)]:
                    marked = {name: replace(wants[name], cause=cause) for name in hit}
                    self._index.demands.put(Demand(demand.path, wants | marked))
                    paths.append(demand.path)
        return paths

    def retain(self, path: str, keep: Callable[[str, Want], Want | None]) -> bool:
        """Rewrite a model's wants, and return whether any is left."""
        with self._lock:
            wants = self.wants(path)
            kept = {name: new for name, want in wants.items() if (new := keep(name, want))}
            if not kept:
                self._index.demands.drop(path)
            elif kept != wants:
                self._index.demands.put(Demand(path, kept))
            return bool(kept)

    def prune(self, path: str, watching: Collection[str]) -> bool:
        """Drop what no watched folder wants and nobody has asked for lately."""
        remember: float = self._resources.settings.build.remember
        if not os.path.exists(path):
            remember = min(remember, MISSING_SECONDS)

        def keep(name: str, want: Want) -> Want | None:
            if name in watching:
                return want
            ask = self._index.asks.get(name)
            if not ask or time.time() - want.asked > remember:
                return None
            has_interpreter = os.path.exists(ask.body.get("python") or "/")
            return replace(want, watched=False) if has_interpreter else None

        return self.retain(path, keep)

    def wanted(self) -> dict[str, Want]:
        """By key: what the models that exist want now. Any other artifact is superseded."""
        return {
            key: want
            for demand in self._index.demands
            if self._index.models.get(demand.path)
            for want in demand.wants.values()
            for key in want.keys
        }

    def sweep(self) -> None:
        """Drop the rows that no want refers to any more."""
        index, oldest = self._index, time.time() - self._resources.settings.build.remember
        with self._lock:
            wants = [item for demand in index.demands for item in demand.wants.items()]
            for name in index.asks.rows.keys() - {name for name, _ in wants}:
                index.asks.drop(name)
            for name in index.plans.rows.keys() - {want.plan for _, want in wants}:
                index.plans.drop(name)
        wanted = self.wanted()
        for failure in index.failures:
            if failure.at < oldest and failure.key not in wanted:
                index.failures.drop(failure.key)
        for probe in index.probes:
            if not os.path.exists(probe.body["python"]):
                index.probes.drop(probe.id)


def _importance(item: tuple[str, Want]) -> tuple[bool, float]:
    return item[1].watched, item[1].asked


def describe_change(before: dict[str, str], after: dict[str, str]) -> tuple[str, str]:
    """Why what was built under the first facts does not serve the second."""
    names = [
        name
        for name in after | before
        if before.get(name) != after.get(name) and name not in ("label", "hit")
    ]
    of_options = [name for name in names if not name.startswith(toolchain.PREFIX)]
    if (version := toolchain.PREFIX + "onnxruntime") in names:
        names = [version, *of_options]  # the rest of the toolchain goes with it
    elif "providers" in names:
        names = ["providers"]
    shown = [
        f"{name.removeprefix(toolchain.PREFIX)} is {one_line(after.get(name, 'not set'), 80)}, "
        f"and was {one_line(before.get(name, 'not set'), 80)}"
        for name in names[:FACTS_SHOWN]
    ]
    kind = "options" if of_options else "toolchain"
    return kind, f"the {kind} {'differ' if of_options else 'differs'}: {'; '.join(shown)}"
