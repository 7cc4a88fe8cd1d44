"""What `explain` says about one model: its state in each way it is wanted, and its history."""

import contextlib
import os
import shlex
from typing import Any

from ortcache.store.index import Index
from ortcache.store.layout import Layout
from ortcache.store.records import TRIED, UNTRIED, Want
from ortcache.store.signature import unchanged
from ortcache.store.summary import model_state, want_state

_ADVICE = {
    "unknown": "run `ortcache build {path}`, or `ortcache watch` on its folder",
    "invalid": "put the real model in its place; nothing else is needed",
    "failed": "remove the cause, then run `ortcache build {path}` with the same options",
    "bypassed": "apps get a plain session; avoid what the reason names to get a cached one",
    "evicted": "raise store.max_size if this happens often",
    "pending": "`ortcache status` shows the builds, and `ortcache build {path}` waits for this one",
}


def explain(index: Index, path: str) -> dict[str, Any]:
    path = _known_as(index, path)
    model, demand = index.models.get(path), index.demands.get(path)
    state, reason = model_state(index, path)
    if not os.path.exists(path):
        state, reason = "unknown", "the file does not exist"
    elif model is None:
        state, reason = "unknown", "nothing has asked for it, and no watched folder holds it"
    elif not unchanged(model.files):
        state, reason = "pending", "it has changed since it was last read"
    recipes = []
    for name, want in demand.wants.items() if demand and model and not model.problem else ():
        assert model
        ask, plan = index.asks.get(name), index.plans.get(want.plan)
        verdict = want_state(index, model, want)
        recipes.append(
            {
                "recipe": plan.body["label"] if plan else None,
                "onnxruntime": plan.body["toolchain.onnxruntime"] if plan else None,
                "python": ask.body.get("python") if ask else None,
                "watched": want.watched,
                "state": verdict[0],
                "reason": verdict[1],
                "cause": None if want.refusal else want.cause[1],
                "trial": _trial(index, want),
            }
        )
    troubles = [str(recipe["state"]) for recipe in recipes if recipe["state"] != "ready"]
    advice = _ADVICE.get(troubles[-1] if troubles else state) if os.path.exists(path) else None
    return {
        "path": path,
        "state": state,
        "reason": reason,
        "recipes": recipes,
        "history": [{"at": e.at, "kind": e.kind, "text": e.text} for e in index.history(path)],
        "next": advice and advice.format(path=shlex.quote(path)),
    }


def _trial(index: Index, want: Want) -> str | None:
    for artifact in filter(None, map(index.artifacts.get, want.keys)):
        folder = Layout(str(index.file.parent)).artifacts / artifact.folder
        for name in artifact.files.keys() & {TRIED, UNTRIED}:
            with contextlib.suppress(OSError):
                return f"{name.partition('.')[0]}: {(folder / name).read_text(errors='replace')}"
        return "unchecked: an earlier release stored it, and it is tried before it is served"
    return None


def _known_as(index: Index, path: str) -> str:
    """An app may have reached the same file through other symlinks."""
    if index.models.get(path):
        return path
    name, real = os.path.basename(path), os.path.realpath(path)
    alike = (model.path for model in index.models if model.path.endswith(name))
    return next((other for other in alike if os.path.realpath(other) == real), path)
