"""The commands that list, remove and pin artifacts: `ls`, `rm`, `pin`, `unpin` and `clear`.

Only the daemon changes the store, so all but `ls` send it a request and print the result.
"""

import os
import sys
import time
from typing import Annotated, Any

import typer

from ortcache._common import paths
from ortcache._common.protocol import OrtcacheError
from ortcache._resolvers import connection
from ortcache.cli import arguments, control
from ortcache.cli.arguments import Json
from ortcache.cli.output import emit, remark, say, short_path
from ortcache.config.units import format_duration, format_size, plural

Models = Annotated[
    list[str], typer.Argument(metavar="MODEL", help="Models, or folders that hold them.")
]


def ls(as_json: Json = False) -> None:
    """List the artifacts in the store, with their sizes, their hits and what each hit saves.

    An artifact has a line for each model file that uses it. The column `own` is the part of its
    size that no other artifact shares.

    Example: ortcache ls
    """
    rows = control.listing()
    if not rows and (unusable := control.foreign_store()):
        raise OrtcacheError(unusable, paths.NO_STORE_HINT)
    has_several_releases = len({row["onnxruntime"] for row in rows} - {None}) > 1
    if as_json:
        for row in rows:
            emit(row)
        return
    if not rows:
        say("nothing is stored; `ortcache build MODEL` or an app's next session changes that")
        return
    say((f"{'size':>7}  {'own':>7}  {'saves':>7}  {'hits':>5}  {'used':>8}  model", "bold"))
    for row in rows:
        size, own_size = format_size(row["bytes"]), format_size(row["own_bytes"])
        notes = _notes(row, show_release=has_several_releases)
        say(
            f"{size:>7}  {own_size:>7}  {_saving(row):>7}  ",
            f"{row['hits']:>5,}  {_ago(row['last_used']):>8}  ",
            short_path(row["path"]) if row["path"] else row["key"],
            ("".join(f"  {note}" for note in notes if note), "dim"),
        )


def rm(models: Models, as_json: Json = False) -> None:
    """Remove these models' artifacts, requests and pins. The model files are not touched.

    It also deletes the stored copy of a model that was passed as bytes. An artifact that another
    model needs stays. A watched model is built again when it changes or is requested. It exits with
    1 if a model is not in the store.

    Example: ortcache rm old.onnx
    """
    found = connection.call("rm", _paths(models))
    if warning := found.get("warning"):
        remark(("warning ", "yellow"), warning)
    if not as_json:
        for path in found["paths"]:
            say(("forgot ", "green"), short_path(path))
    _report_removal(found, as_json=as_json)


def pin(models: Models, as_json: Json = False) -> None:
    """Keep gc from evicting these models' artifacts, also those that are built later.

    It exits with 1 if a model is unknown.

    Example: ortcache pin model.onnx
    """
    found = connection.call("pin", _paths(models, loosely=True))
    _report_pins("pinned", found, as_json=as_json)


def unpin(models: Models, as_json: Json = False) -> None:
    """Let gc evict these models' artifacts again.

    Example: ortcache unpin model.onnx
    """
    found = connection.call("unpin", _paths(models, loosely=True))
    _report_pins("unpinned", found, as_json=as_json)


def clear(
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    as_json: Json = False,
) -> None:
    """Remove every artifact, request and pin.

    The watched folders, the counters and the settings stay. It exits with 1 if you do not confirm.

    Example: ortcache clear --yes
    """
    if not yes:
        store = control.status(limit=0)["store"]
        what = f"{plural(store['artifacts'], 'artifact')} ({format_size(store['bytes'])})"
        if not sys.stdin or not sys.stdin.isatty():
            raise OrtcacheError(f"this would remove {what}", "add --yes if you mean that")
        if store["artifacts"]:
            print(f"Remove {what}? [y/N] ", end="", file=sys.stderr, flush=True)
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                raise OrtcacheError("nothing was removed")
    _report_removal(connection.call("clear"), as_json=as_json)


def _saving(row: dict[str, Any]) -> str:
    """Return the time that one hit saves, or a dash if it saves none or was never measured."""
    if row["load_seconds"] and row["plain_seconds"] > row["load_seconds"]:
        return format_duration(row["plain_seconds"] - row["load_seconds"])
    return "-"


def _notes(row: dict[str, Any], *, show_release: bool) -> list[str]:
    """Return the remarks that follow the model's name. Some may be empty."""
    notes = [row["options"]] if row["recipe"] == "CPU" else [row["recipe"], row["options"]]
    if show_release:
        notes.append(row["onnxruntime"])
    if row.get("lent"):
        notes.append("a lent folder")
    if row["pinned"]:
        notes.append("pinned")
    if not row["current"]:
        notes.append("superseded" if not row["path"] or os.path.exists(row["path"]) else "deleted")
    return notes


def _paths(models: list[str], *, loosely: bool = False) -> dict[str, list[str]]:
    """Return the parameters that name these models to the daemon. See ``arguments.named``."""
    found = []
    for written in arguments.expanded(models):
        found += arguments.named(written, loosely=loosely)
    return {"paths": found}


def _ago(moment: float) -> str:
    seconds = time.time() - moment
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f}{unit} ago"
    return "just now"


def _report_removal(found: dict[str, Any], *, as_json: bool) -> None:
    if as_json:
        emit(found)
        return
    removed = f"{plural(len(found['removed']), 'artifact')} ({format_size(found['freed_bytes'])})"
    say(f"removed {removed}, leaving {format_size(found['bytes'])}")


def _report_pins(verb: str, found: dict[str, Any], *, as_json: bool) -> None:
    if as_json:
        emit(found)
        return
    for path in found["paths"]:
        say((f"{verb} ", "green"), short_path(path))
