"""What `status` and `explain` say, with or without a daemon."""

import contextlib
import os
import shlex
from collections import Counter
from collections.abc import Collection
from typing import Any

from ortcache.daemon import policy
from ortcache.daemon.situation import Situation
from ortcache.signature import unchanged
from ortcache.store.paths import StorePaths
from ortcache.store.records import TRIED, UNTRIED, Artifact

COUNTERS = (
    *("hits", "misses", "builds", "build_failures", "hashed_bytes"),
    *("restamps", "downloads", "uploads", "evictions"),
)
MISS = "miss."
STATES = ("failed", "invalid", "pending", "ready")
_ADVICE = {
    "unknown": "run `ortcache build {path}`, or `ortcache watch` on its folder",
    "invalid": "put the real model in its place; nothing else is needed",
    "failed": "remove the cause, then run `ortcache build {path}` with the same options",
    "bypassed": "apps get a plain session; avoid what the reason names to get a cached one",
    "evicted": "raise store.max_size if this happens often",
    "pending": "`ortcache status` shows the builds, and `ortcache build {path}` waits for this one",
}

Verdict = tuple[str, str | None]
_UNREAD: Verdict = (policy.READ.shown, policy.READ.reason)


def model_state(now: Situation, path: str) -> Verdict:
    model = now.index.models.get(path)
    found: dict[str, str | None] = {}
    for name, want in sorted(now.wants(path).items(), key=lambda item: -item[1].asked):
        step = now.next_step(model, name, want, now.artifact(want))
        # A failed experiment stops mattering once a later request has succeeded.
        if want.watched or step.shown != "failed" or "ready" not in found:
            found.setdefault(step.shown, step.reason)
    for state in ("invalid", "pending", "failed", "ready"):
        if state in found:
            return state, found[state]
    if "bypassed" in found:
        return "failed", f"bypassed: {found['bypassed']}"
    return ("pending", found["evicted"]) if found else _UNREAD


def status(
    now: Situation, max_bytes: int, limit: int | None = None, unread: Collection[str] = ()
) -> dict[str, Any]:
    """The ``limit`` keeps that many models, problems first; the totals count them all."""
    index = now.index
    verdicts = {path: model_state(now, path) for path in list(index.models.rows)}
    verdicts |= dict.fromkeys(unread, _UNREAD)
    models = []
    for path in sorted(verdicts, key=lambda p: (STATES.index(verdicts[p][0]), p))[:limit]:
        model = None if path in unread else index.models.get(path)
        hashes = model.content if model and not model.problem else (None, None)
        fields = ("path", "state", "reason", "structure", "weights")
        models.append(dict(zip(fields, (path, *verdicts[path], *hashes), strict=True)))
    totals = Counter(state for state, _ in verdicts.values())
    counts = {counter.name: counter.value for counter in index.counters}
    return {
        "models": models,
        "totals": {state: totals[state] for state in STATES if totals[state]},
        "counters": {name: int(counts.get(name, 0)) for name in COUNTERS},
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


def explain(now: Situation, store: StorePaths, path: str) -> dict[str, Any]:
    index = now.index
    if not index.models.get(path):
        # An app may have reached the same file through other symlinks.
        name, real = os.path.basename(path), os.path.realpath(path)
        alike = (model.path for model in index.models if model.path.endswith(name))
        path = next((other for other in alike if os.path.realpath(other) == real), path)
    model, exists = index.models.get(path), os.path.exists(path)
    state, reason = model_state(now, path)
    if not exists:
        state, reason = "unknown", "the file does not exist"
    elif model is None:
        state, reason = "unknown", "nothing has asked for it, and no watched folder holds it"
    elif not unchanged(model.files):
        state, reason = "pending", "it has changed since it was last read"
    recipes = []
    for name, want in now.wants(path).items() if model and not model.problem else ():
        ask, plan, artifact = index.asks.get(name), index.plans.get(want.plan), now.artifact(want)
        step = now.next_step(model, name, want, artifact)
        recipes.append(
            {
                "recipe": plan and plan.body.get("label"),
                "onnxruntime": plan and plan.body.get("toolchain.onnxruntime"),
                "python": ask and ask.body.get("python"),
                "watched": want.watched,
                "state": step.shown,
                "reason": step.reason,
                "cause": None if want.refusal else want.cause[1],
                "trial": artifact and _trial(store, artifact),
            }
        )
    troubles = [str(recipe["state"]) for recipe in recipes if recipe["state"] != "ready"]
    advice = exists and _ADVICE.get(troubles[-1] if troubles else state)
    return {
        "path": path,
        "state": state,
        "reason": reason,
        "recipes": recipes,
        "history": [{"at": e.at, "kind": e.kind, "text": e.text} for e in index.history(path)],
        "next": advice.format(path=shlex.quote(path)) if advice else None,
    }


def _trial(store: StorePaths, artifact: Artifact) -> str:
    for name in artifact.files.keys() & {TRIED, UNTRIED}:
        with contextlib.suppress(OSError):
            text = (store.artifacts / artifact.folder / name).read_text(errors="replace")
            return f"{name.partition('.')[0]}: {text}"
    return "unchecked: an earlier release stored it, and it is tried before it is served"
