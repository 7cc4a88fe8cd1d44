"""The replies of `status`, `explain` and `ls`. The commands also build them with no daemon."""

import contextlib
import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ortcache import host
from ortcache._common import remedies
from ortcache._common.signature import unchanged
from ortcache.compiler import gain
from ortcache.daemon import benefit, policy
from ortcache.daemon.view import MISS_COUNTER, StateView
from ortcache.store.eviction import Space
from ortcache.store.paths import StorePaths
from ortcache.store.records import TRIED, UNTRIED, Artifact, Measurement, Model, Subscription

COUNTERS = (
    *("hits", "misses", "builds", "build_failures", "hashed_bytes"),
    *("restamps", "downloads", "uploads", "evictions"),
)
# In the order in which `status` lists them.
STATES = ("failed", "invalid", "pending", "ready", "evicted", "bypassed")
_ADVICE = {
    "unknown": "run `ortcache build {path}`, or `ortcache watch` on its folder",
    "invalid": "put the real model in its place; nothing else is needed",
    "failed": "remove the cause, then run `ortcache build {path}` with the same options",
    "bypassed": "apps work with a plain session; `ortcache doctor` checks the set-up",
    "evicted": "`ortcache build {path}` brings it back; `ortcache pin` or a larger store keeps it",
    "pending": "`ortcache status` shows the builds, and `ortcache build {path}` waits for this one",
}
_WITHHELD = "default sessions load the model itself, which is faster than its artifact"
_DEFAULT_LEVEL = ("session.graph_optimization_level", "99")

Verdict = tuple[str, str | None]
_UNREAD: Verdict = (policy.READ.shown, policy.READ.reason)


def model_state(view: StateView, path: str) -> Verdict:
    """The one state that sums up all of a model's configurations, with its reason."""
    model = view.models.get(path)
    found: dict[str, str | None] = {}
    for ask_id, subscription in sorted(
        view.subscriptions(path).items(), key=lambda item: -item[1].asked
    ):
        step = view.next_step(model, ask_id, subscription, view.artifact(subscription.keys))
        # A failed experiment stops mattering once a later request has succeeded.
        if subscription.watched or step.shown != "failed" or "ready" not in found:
            is_withheld = benefit.is_withheld(view.measurement(subscription.keys))
            found.setdefault(step.shown, step.reason or (_WITHHELD if is_withheld else None))
    if skip := view.memory.skipped.get(path):
        found.setdefault("bypassed", skip.reason)
    for state in ("invalid", "pending", "failed", "ready", "evicted", "bypassed"):
        if state in found:
            return state, found[state]
    return _UNREAD


def status(
    view: StateView,
    max_bytes: int,
    limit: int | None = None,
    unread: Collection[str] = (),
    obstacles: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Lists at most ``limit`` models, those with problems first. The totals count them all."""
    index = view.index
    verdicts = {
        path: model_state(view, path) for path in {*index.models.rows, *view.memory.skipped}
    }
    verdicts |= dict.fromkeys(unread, _UNREAD)
    verdicts |= {path: ("pending", reason) for path, reason in (obstacles or {}).items()}
    bypassed = (path for path, (state, _) in verdicts.items() if state == "bypassed")
    skipped = {path for path in bypassed if _is_skipped(view, path)}
    models = []
    order = sorted(verdicts, key=lambda p: (STATES.index(verdicts[p][0]), p in skipped, p))
    for path in order[:limit]:
        model = None if path in unread else index.models.get(path)
        hashes = model.content if model and not model.problem else (None, None)
        fields = ("path", "state", "reason", "structure", "weights")
        row: dict[str, Any] = dict(zip(fields, (path, *verdicts[path], *hashes), strict=True))
        models.append(row | ({"skipped": True} if path in skipped else {}))
    totals = Counter(state for state, _ in verdicts.values())
    counts = {counter.name: counter.value for counter in index.counters}
    return {
        "models": models,
        "totals": {state: totals[state] for state in STATES if totals[state]},
        "skipped_models": len(skipped),
        "counters": {name: int(counts.get(name, 0)) for name in COUNTERS},
        "miss_reasons": {
            name.removeprefix(MISS_COUNTER): int(count)
            for name, count in counts.items()
            if count and name.startswith(MISS_COUNTER)
        },
        "seconds_saved": round(max(0, counts.get("seconds_saved", 0)), 3),
        "unshared_bytes": sum(artifact.size for artifact in index.artifacts),
        "store": {
            "artifacts": len(index.artifacts.rows),
            "bytes": Space(index.artifacts).bytes,
            "max_bytes": int(max_bytes),
        },
    }


def _is_skipped(view: StateView, path: str) -> bool:
    """Whether a model is bypassed by design: it loads quickly, or its artifact gains nothing."""
    if (skip := view.memory.skipped.get(path)) and skip.is_too_quick:
        return True
    declined = map(view.declined, view.subscriptions(path).values())
    return any(one and one.verdict != "misplaced" for one in declined)


def explain(view: StateView, store: StorePaths, path: str) -> dict[str, Any]:
    index = view.index
    known = view.known_paths()
    if path not in known and not os.path.isdir(path):
        path = min(matching_paths(path, known), default=path)
    model, exists = index.models.get(path), os.path.exists(path)
    state, reason = model_state(view, path)
    if not exists:
        state, reason = "unknown", "the file does not exist"
    elif model is None and not (view.subscriptions(path) or path in view.memory.skipped):
        state, reason = "unknown", "nothing has asked for it, and no watched folder holds it"
    elif model and not unchanged(model.files):
        state, reason = "pending", "it has changed since it was last read"
    recipes = []
    if model and not model.problem:
        recipes = [
            _configuration(view, store, model, *one) for one in view.subscriptions(path).items()
        ]
    if exists and (skip := view.memory.skipped.get(path)) and recipes:
        recipes.append(
            dict.fromkeys(recipes[0])
            | {"options": "", "watched": False, "state": "bypassed", "reason": skip.reason}
        )
    troubles = [str(recipe["state"]) for recipe in recipes if recipe["state"] != "ready"]
    python = next((one["python"] for one in recipes[::-1] if one["state"] != "ready"), None)
    named = host.quoted(path) + (f" --python {host.quoted(str(python))}" if python else "")
    trouble = troubles[-1] if troubles else state
    if trouble == "failed" and state == "ready":  # a later request has succeeded
        trouble = state
    why = next((one["reason"] for one in recipes[::-1] if one["state"] != "ready"), reason)
    remedy = remedies.for_reason(why) if trouble in ("failed", "bypassed") else None
    advice = exists and (remedy.replace("MODEL`", "{path}`") if remedy else _ADVICE.get(trouble))
    return {
        "path": path,
        "state": state,
        "reason": reason,
        "pinned": path in view.memory.pins,
        "recipes": recipes,
        "history": [{"at": e.at, "kind": e.kind, "text": e.text} for e in index.history(path)],
        "next": advice.format(path=named) if advice else None,
    }


def _configuration(
    view: StateView, store: StorePaths, model: Model, ask_id: str, subscription: Subscription
) -> dict[str, Any]:
    ask, plan = view.index.asks.get(ask_id), view.index.plans.get(subscription.plan)
    artifact = view.artifact(subscription.keys)
    step = view.next_step(model, ask_id, subscription, artifact)
    return {
        "recipe": plan and plan.body.get("label"),
        "onnxruntime": plan and plan.body.get("toolchain.onnxruntime"),
        "python": ask and (ask.body.get("library") or ask.body.get("python")),
        "options": _options(plan.body) if plan else "",
        "watched": subscription.watched,
        "state": step.shown,
        "reason": step.reason,
        "cause": None if subscription.refusal else subscription.cause.text,
        "trial": artifact and _trial(store, artifact),
        "measured": _measurement(view.measurement(subscription.keys)),
    }


def _measurement(found: Measurement | None) -> dict[str, Any] | None:
    if not (found and found.has_costs):
        return None
    text = f"measured: {gain.figures(found)}"
    costs = {name: getattr(found, name)._asdict() for name in ("plain", "source", "artifact")}
    return {"verdict": found.verdict, "text": text, **costs}


def listing(view: StateView) -> list[dict[str, Any]]:
    """A row for each model and each of its artifacts, and one for each artifact that has none."""
    stored, space = view.artifacts, Space(view.artifacts)
    # By path and key: the artifact, whether that model exists, and the id of its plan.
    found: dict[tuple[str, str], tuple[Artifact, bool, str]] = {}
    loans = view.loans()
    for demand in view.index.demands:
        for subscription in demand.wants.values():
            lent = (one for one in loans if one.needed_as in subscription.keys)
            for artifact in filter(None, (view.artifact(subscription.keys), *lent)):
                exists = bool(view.models.get(demand.path))
                found[demand.path, artifact.key] = (artifact, exists, subscription.plan)
    # Of the deleted models that share an artifact, one is listed, and only if no other needs it.
    needed = {key for (_, key), (_, exists, _) in found.items() if exists}
    last_path = {key: path for path, key in found}
    for (path, key), (_, exists, _) in list(found.items()):
        if not exists and (key in needed or path != last_path[key]):
            del found[path, key]
    wanted = {key for _, key in found}
    for artifact in (one for one in stored if one.key not in wanted):
        found[view.use(artifact).path, artifact.key] = (artifact, False, "")
    rows, pinned = [], view.pinned_keys()
    for (path, key), (artifact, is_current, plan_id) in found.items():
        facts = plan.body if (plan := view.index.plans.get(plan_id)) else {}
        rows.append(
            {
                "path": path or None,
                "key": key,
                "recipe": artifact.label,
                "options": _options(facts),
                "onnxruntime": facts.get("toolchain.onnxruntime"),
                "current": is_current,
                "hits": view.use(artifact).hits,
                "last_used": artifact.used,
                "pinned": artifact.needed_as in pinned,
                "lent": artifact.is_loan,
                **measured(view, artifact, space),
            }
        )
    return sorted(rows, key=lambda row: (row["path"] or "", not row["current"], -row["last_used"]))


def measured(view: StateView, artifact: Artifact, space: Space | None = None) -> dict[str, Any]:
    use = view.use(artifact)
    return {
        "bytes": artifact.size,
        "own_bytes": (space or Space(view.artifacts)).own(artifact),
        "plain_seconds": use.plain,
        "load_seconds": use.load or None,
        "withheld": benefit.is_withheld(view.measurement([artifact.key])),
    }


def matching_paths(path: str, known: Iterable[str]) -> list[str]:
    """The known paths below this folder, or those that lead to this file through any symlinks."""
    name, real, below = os.path.basename(path), host.real_path(path), os.path.join(path, "")
    return [
        other
        for other in known
        if other.startswith(below) or (other.endswith(name) and host.real_path(other) == real)
    ]


def _options(facts: dict[str, Any]) -> str:
    """The options in which a plan differs from the default one."""
    usual = ("toolchain.", "recipe version", "providers", "label", "hit")
    return " ".join(
        f"{name}={value}"
        for name, value in facts.items()
        if not name.startswith(usual) and (name, value) != _DEFAULT_LEVEL
    )


def _trial(store: StorePaths, artifact: Artifact) -> str:
    for name in artifact.files.keys() & {TRIED, UNTRIED}:
        with contextlib.suppress(OSError):
            text = (store.artifacts / artifact.folder / name).read_text("utf-8", "replace")
            return f"{name.partition('.')[0]}: {text}"
    return "unchecked: an earlier release stored it, and it is tried before it is served"
