"""`status` and `explain`."""

import os
import time
from typing import Annotated

import typer

from ortcache.cli import arguments, control, screen
from ortcache.cli.arguments import Json
from ortcache.cli.output import badge, emit, label, say, short_path


def status(
    everything: Annotated[
        bool, typer.Option("--all", "-a", help="List every model, with its whole reason.")
    ] = False,
    live: Annotated[bool, typer.Option("--watch", "-w", help="Keep the view up to date.")] = False,
    as_json: Json = False,
) -> None:
    """Show the daemon, the models, the builds under way, and how well the cache does.

    Example: ortcache status --watch
    """
    screen.show(everything, as_json, live)


def explain(model: arguments.Model, as_json: Json = False) -> None:
    """Say why a model was last built, missed, failed or bypassed, and what to do about it.

    Example: ortcache explain model.onnx
    """
    found = control.explain(arguments.path(model))
    if found["state"] == "unknown" and os.path.exists(found["path"]):
        from ortcache.model import ModelError, fingerprint

        try:
            fingerprint(found["path"])
        except ModelError as error:
            found |= {"state": "invalid", "reason": str(error), "next": None}
    if as_json:
        emit(found)
        return
    say(badge(found["state"], 10), short_path(found["path"]))
    if found["reason"] and all(recipe["reason"] != found["reason"] for recipe in found["recipes"]):
        say(label(""), found["reason"])
    for i, recipe in enumerate(found["recipes"]):
        who = "a watched folder" if recipe["watched"] else recipe["python"] or "the command line"
        what = f"{recipe['recipe']} under {recipe['onnxruntime']}, " if recipe["recipe"] else ""
        say(
            label("" if i else "wanted"),
            badge(recipe["state"]),
            what,
            (f"by {short_path(who)}", "dim"),
        )
        for remark in filter(None, (recipe["reason"], recipe.get("trial"))):
            say(label(""), badge(""), remark)
    for i, event in enumerate(found["history"]):
        at = time.strftime("%b %d %H:%M:%S", time.localtime(event["at"]))
        say(
            label("" if i else "history"),
            (at + "  ", "dim"),
            badge(event["kind"], 11),
            event["text"],
        )
    if found["next"]:
        say(label("next"), found["next"])
