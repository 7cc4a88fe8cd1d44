"""The `verify` command. The daemon checks the store, and this process checks a bundle."""

import os
import sys
from typing import Annotated, Any

import typer

from ortcache._common import bundle_format, content
from ortcache._common.protocol import OrtcacheError
from ortcache._resolvers import connection
from ortcache.cli import arguments
from ortcache.cli.arguments import Json
from ortcache.cli.output import badge, emit, progress, say, served_for
from ortcache.config.units import plural

_INTACT = ("all intact", "green")


def verify(
    folder: Annotated[
        str | None, typer.Argument(metavar="DIR", help="A bundle to check, and not the store.")
    ] = None,
    python: Annotated[
        str | None,
        typer.Option(
            "--python",
            metavar="EXE",
            help="The app's interpreter or libonnxruntime; by default ortcache's.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Check all checksums of the store or a bundle. Exits with 1 on damage.

    In the store, damaged artifacts are removed and built again, and the index is compared with the
    disk. For a bundle, it also says which entries would hit on this machine.

    Example: ortcache verify /bundle --python app/.venv
    """
    if folder is not None:
        request = arguments.ask(providers=None, options=None, recipe=None, python=python)
        _verify_bundle(arguments.path(folder), request, as_json)
    elif python:
        raise typer.BadParameter("it is for a bundle, and none is named", param_hint="--python")
    else:
        _verify_store(as_json)


def _verify_store(as_json: bool) -> None:
    with progress("verifying") as report:
        found = connection.call("verify", progress=report)
    lost = len(found["damaged"]) + found["missing"]
    if as_json:
        emit(found)
    else:
        verdict = (f"{lost:,} damaged or missing, and removed", "red") if lost else _INTACT
        say(f"checked {plural(found['checked'], 'artifact')}: ", verdict)
        if found["adopted"] or found["strays"]:
            say(f"indexed {found['adopted']:,} more, removed {plural(found['strays'], 'stray')}")
    raise typer.Exit(bool(lost))


def _verify_bundle(folder: str, request: dict[str, Any], as_json: bool) -> None:
    try:
        if not (names := bundle_format.entry_names(folder)):
            raise bundle_format.Unfit("it has no entry")
    except bundle_format.Unfit as error:
        raise OrtcacheError(f"{folder}: {error}", "`ortcache export` writes a bundle") from error
    rows = _examine_entries(folder, names, request)
    rows.sort(key=lambda row: (row["name"], row["serves"]))
    damaged = sum(row["state"] == "damaged" for row in rows)
    if as_json:
        emit({"bundle": folder, "checked": len(rows), "damaged": damaged, "entries": rows})
        raise typer.Exit(bool(damaged))
    for row in rows:
        notes = "; ".join(filter(None, (row["serves"], row["reason"])))
        say(badge(row["state"]), row["name"], (f"  {notes}", "dim"))
    hits = sum(row["state"] == "hit" for row in rows)
    say(
        f"checked {len(rows):,} {'entry' if len(rows) == 1 else 'entries'}: ",
        (f"{damaged:,} damaged, which `ortcache export` repairs", "red") if damaged else _INTACT,
        f"; {_user_of(request)} would hit {hits:,} here",
    )
    raise typer.Exit(bool(damaged))


def _user_of(request: dict[str, Any]) -> str:
    return str(request.get("library") or request.get("python") or sys.executable)


def _examine_entries(
    folder: str, names: list[str], request: dict[str, Any]
) -> list[dict[str, Any]]:
    """Say of each entry whether it is damaged, or else whether the request would hit or miss it."""
    from ortcache.compiler.portable import Machine
    from ortcache.store import bundles

    try:
        machine = Machine(request)
    except OrtcacheError as error:
        hint = "name the app's own interpreter or libonnxruntime with --python"
        raise OrtcacheError(
            f"{_user_of(request)} has no working onnxruntime: {error}", hint
        ) from error
    rows, digests = [], content.Digests()
    with progress("verifying") as report:
        for number, name in enumerate(names, 1):
            report(f"entry {number:,} of {len(names):,}")
            row: dict[str, Any] = {"name": name, "serves": "", "artifact": None, "state": "damaged"}
            try:
                entry = bundle_format.read_entry(folder, name)
                row |= {"name": entry["name"], "serves": served_for(entry)}
                row["artifact"] = os.path.normpath(f"{folder}/{entry['graph']}")
                if not (reason := bundles.damage(folder, entry, digests)):
                    row["state"] = "miss"
                    reason = machine.mismatch(entry)
                    if not reason and entry.get("slower"):
                        reason = bundle_format.SLOWER
            except bundle_format.Later as error:
                row["state"], reason = "miss", str(error)
            except OrtcacheError as error:
                reason = str(error)
            if not reason:
                row["state"] = "hit"
            rows.append(row | {"reason": reason})
    return rows
