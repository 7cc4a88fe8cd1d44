"""The commands that report on the cache: `status`, which screen.py lays out, and `explain`."""

import itertools
import os
import re
import time
from typing import Annotated, Any

import typer

from ortcache import host
from ortcache._common.protocol import OrtcacheError
from ortcache._resolvers import connection
from ortcache.cli import arguments, control, screen
from ortcache.cli.arguments import Json
from ortcache.cli.output import badge, emit, label, say, short_path

# `explain` lists at most this many sets of options for one requester.
SETS_SHOWN = 3
# A number with its unit, or a remark on one, such as the share of a build that its trial took.
_FIGURES = re.compile(r" \([\d.][^()]*\)|[\d.]+ ?\w*")


def status(
    everything: Annotated[
        bool, typer.Option("--all", "-a", help="List every model, with its whole reason.")
    ] = False,
    live: Annotated[bool, typer.Option("--watch", "-w", help="Keep the view up to date.")] = False,
    zero: Annotated[bool, typer.Option("--zero", "-z", help="Reset the counters first.")] = False,
    as_json: Json = False,
) -> None:
    """Show the daemon, the store, the hits and misses, and the state of each model.

    It also works while the daemon is stopped.

    Example: ortcache status --watch
    """
    if zero:
        connection.call("zero")
    screen.show(everything=everything, as_json=as_json, live=live)


def explain(model: arguments.Model, as_json: Json = False) -> None:
    """Say why a model was last built, missed, failed or bypassed, and what to do about it.

    It shows who requested the model, what its artifact measured, and its last 20 events. The
    manual's docs/troubleshooting/misses.md lists the messages.

    Example: ortcache explain model.onnx
    """
    if os.path.isdir(path := arguments.model(model, loosely=True)):
        raise OrtcacheError(f"{model} is a folder", "name one of the models that `status` lists")
    found = control.explain(path)
    if found["state"] == "unknown" and os.path.exists(found["path"]):
        from ortcache.model import ModelError, fingerprint

        try:
            fingerprint(found["path"])
        except ModelError as error:
            found |= {"state": "invalid", "reason": str(error), "next": None}
    if as_json:
        emit(found)
        return
    say(
        badge(found["state"], 10),
        short_path(found["path"]),
        ("  pinned" if found.get("pinned") else "", "dim"),
    )
    if found["reason"] and all(recipe["reason"] != found["reason"] for recipe in found["recipes"]):
        say(label(""), found["reason"])
    _say_requests(found["recipes"])
    _say_history(found["history"])
    if found["next"]:
        # The name as it was typed is shorter, so the command is less likely to be wrapped.
        say(label("next"), found["next"].replace(host.quoted(path), host.quoted(model)))


def _say_requests(recipes: list[dict[str, Any]]) -> None:
    """List who requested the model. Requests that differ only in their options share a line."""
    alike: dict[tuple[Any, ...], list[str]] = {}
    figures: dict[tuple[Any, ...], str] = {}
    for recipe in recipes:
        who = "a watched folder" if recipe["watched"] else recipe["python"] or "the command line"
        what = f"{recipe['recipe']} under {recipe['onnxruntime']}, " if recipe["recipe"] else ""
        by = f"by {short_path(who)}" if what or recipe["python"] else "by an app or a command"
        key = (recipe["state"], what, by, recipe["reason"], recipe.get("trial"))
        # The reason for not keeping an artifact has the figures already.
        if recipe.get("measured") and recipe["state"] != "bypassed":
            figures[key] = recipe["measured"]["text"]
        alike.setdefault(key, []).append(recipe.get("options") or "")
    for i, (request, options) in enumerate(alike.items()):
        state, what, by, *remarks = (*request, figures.get(request))
        say(label("" if i else "requests"), badge(state), what, (by, "dim"))
        sets = [one or "the defaults" for one in dict.fromkeys(options)]
        if len(sets) > 1:
            more = "; ..." if len(sets) > SETS_SHOWN else ""
            remarks.insert(
                0, f"with {len(sets)} sets of options: {'; '.join(sets[:SETS_SHOWN])}{more}"
            )
        elif any(options):
            remarks.insert(0, f"with {sets[0]}")
        for remark in filter(None, remarks):
            say(label(""), badge(""), remark)


def _say_history(events: list[dict[str, Any]]) -> None:
    """List the events. Consecutive ones that differ only in their numbers share a line."""
    runs = itertools.groupby(events, lambda e: (e["kind"], _FIGURES.sub("", e["text"])))
    for i, (_, run) in enumerate(runs):
        *earlier, event = run
        at = time.strftime("%b %d %H:%M:%S", time.localtime(event["at"]))
        times = f"  (and {len(earlier)} more like it)" if earlier else ""
        first = label("" if i else "history")
        say(first, (at + "  ", "dim"), badge(event["kind"], 11), event["text"], (times, "dim"))
