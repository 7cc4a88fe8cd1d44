"""What `status` and `explain` say about the index, with or without a daemon. No I/O."""

import time
from collections import Counter
from collections.abc import Collection
from typing import Any

from ortcache.store.index import Index
from ortcache.store.records import Model, Want, crash_key

COUNTERS = ("hits", "misses", "builds", "build_failures", "hashed_bytes")
MORE_COUNTERS = ("restamps", "downloads", "uploads", "evictions")
MISS = "miss."
EVICTED = "its artifact was evicted, and is built again when an app asks for it"

Verdict = tuple[str, str | None]
STATES = ("failed", "invalid", "pending", "ready")
UNREAD: Verdict = ("pending", "waiting to be read")


def want_state(index: Index, model: Model, want: Want) -> Verdict:
    if want.refusal:
        return want.refusal
    for key in want.keys:
        if (crash := index.failures.get(crash_key(key))) and crash.stands(time.time(), ""):
            return crash.state, crash.reason
        if (artifact := index.artifacts.get(key)) and artifact.serves(model.metadata):
            return "ready", None
    if want.keys and (failure := index.failures.get(want.keys[0])):
        return failure.state, failure.reason
    return ("evicted", EVICTED) if want.evicted else ("pending", "waiting to be built")


def model_state(index: Index, path: str) -> Verdict:
    model, demand = index.models.get(path), index.demands.get(path)
    if model is None or demand is None:
        return UNREAD
    if "writing" in model.traits:
        return "pending", "it is still open for writing"
    if model.problem:
        return "pending" if "unfinished" in model.traits else "invalid", model.problem
    found: dict[str, str | None] = {}
    for want in sorted(demand.wants.values(), key=lambda want: -want.asked):
        state, reason = want_state(index, model, want)
        # A failed experiment stops mattering once a later request has succeeded.
        if want.watched or state != "failed" or "ready" not in found:
            found.setdefault(state, reason)
    for state in ("pending", "failed", "ready"):
        if state in found:
            return state, found[state]
    if "bypassed" in found:
        return "failed", f"bypassed: {found['bypassed']}"
    return "pending", found.get("evicted")


def summarize(
    index: Index, max_bytes: int, limit: int | None = None, unread: Collection[str] = ()
) -> dict[str, Any]:
    """The ``limit`` keeps that many models, problems first; the totals count them all."""
    verdicts = {path: model_state(index, path) for path in list(index.models.rows)}
    verdicts |= dict.fromkeys(unread, UNREAD)
    models = []
    for path in sorted(verdicts, key=lambda p: (STATES.index(verdicts[p][0]), p))[:limit]:
        state, reason = verdicts[path]
        model = None if path in unread else index.models.get(path)
        structure, weights = model.content if model and not model.problem else (None, None)
        models.append(
            {
                "path": path,
                "state": state,
                "reason": reason,
                "structure": structure,
                "weights": weights,
            }
        )
    totals = Counter(state for state, _ in verdicts.values())
    counts = {counter.name: counter.value for counter in index.counters}
    return {
        "models": models,
        "totals": {state: totals[state] for state in STATES if totals[state]},
        "counters": {name: int(counts.get(name, 0)) for name in COUNTERS + MORE_COUNTERS},
        "miss_reasons": {
            name.removeprefix(MISS): int(n) for name, n in counts.items() if name.startswith(MISS)
        },
        "seconds_saved": round(counts.get("seconds_saved", 0), 3),
        "store": {
            "artifacts": len(index.artifacts.rows),
            "bytes": sum(artifact.size for artifact in index.artifacts),
            "max_bytes": int(max_bytes),
        },
    }
