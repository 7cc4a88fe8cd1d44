"""The commands that look after the store and the set-up."""

import json
import os
from typing import Annotated

import typer

from ortcache import connection, paths
from ortcache.cli.arguments import Json, checked
from ortcache.cli.output import badge, emit, progress, say
from ortcache.config import units
from ortcache.config.units import format_size, plural


def gc(
    max_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Shrink to this size, such as 5G, in place of the cap."),
    ] = None,
    older_than: Annotated[
        str | None,
        typer.Option(
            metavar="AGE", help="Also remove what has not been used for this long, such as 30d."
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", "-n", help="Only say what would go.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Free space: superseded artifacts go first, then the least recently used.

    Example: ortcache gc --max-size 5G --older-than 30d
    """
    params = {
        "max_size": None if max_size is None else checked(units.parse_size, max_size, "--max-size"),
        "older_than": None
        if older_than is None
        else checked(units.parse_duration, older_than, "--older-than"),
        "dry_run": dry_run,
    }
    found = connection.call("gc", params)
    if as_json:
        emit(found)
        return
    removed = f"{plural(len(found['removed']), 'artifact')} ({format_size(found['freed_bytes'])})"
    verb = "would remove" if dry_run else "removed"
    say(f"{verb} {removed}, leaving {format_size(found['bytes'])}")
    if found["spared"]:
        say((f"spared {plural(found['spared'], 'artifact')} in use or just handed out", "dim"))


def verify(as_json: Json = False) -> None:
    """Check every artifact's checksums, and the index against the disk. Exits with 1 on damage.

    Damaged artifacts are removed and built again. Example: ortcache verify
    """
    with progress("verifying") as report:
        found = connection.call("verify", progress=report)
    lost = len(found["damaged"]) + found["missing"]
    if as_json:
        emit(found)
    else:
        say(
            f"checked {plural(found['checked'], 'artifact')}: ",
            (f"{lost:,} damaged or missing, and removed", "red")
            if lost
            else ("all intact", "green"),
        )
        if found["adopted"] or found["strays"]:
            say(f"indexed {found['adopted']:,} more, removed {plural(found['strays'], 'stray')}")
    raise typer.Exit(bool(lost))


def doctor(as_json: Json = False) -> None:
    """Check the set-up, with a remedy for each finding. Exits with 1 on an error.

    Example: ortcache doctor
    """
    from ortcache.daemon.doctor import examine

    findings = []
    for finding in examine():
        findings.append(finding)
        if not as_json:
            say(badge(finding.level), (f"{finding.check:<13}", "bold"), finding.text)
            if finding.remedy:
                say(" " * 22, (finding.remedy, "cyan"))
    if as_json:
        emit({"findings": [vars(finding) for finding in findings]})
    raise typer.Exit(any(finding.level == "error" for finding in findings))


def config(
    example: Annotated[
        bool, typer.Option("--example", help="Print an annotated settings file.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show each setting in force, and where it comes from.

    Example: ortcache config --example
    """
    from importlib.resources import files

    import msgspec

    from ortcache.config import reading

    if example:
        print(files("ortcache.config").joinpath("example.toml").read_text(), end="")
        return
    file = paths.config_file()
    places = {
        "ORTCACHE_CONFIG": ("settings file", file),
        "ORTCACHE_DIR": ("cache folder", paths.cache_dir()),
    }
    rows = [
        (name, value, variable if os.environ.get(variable) else "default")
        for variable, (name, value) in places.items()
    ]
    formats = {units.Size: format_size, units.Duration: units.format_duration}
    settings = {}
    for name, value, origin in reading.origins(file):
        readable = formats.get(type(value))
        plain = type(value).__mro__[1](value) if readable else msgspec.to_builtins(value)
        settings[name] = {"value": plain, "origin": origin}
        rows.append(
            (name, readable(plain) if readable else json.dumps(plain, ensure_ascii=False), origin)
        )
    if as_json:
        emit({"file": file, "cache_dir": paths.cache_dir(), "settings": settings})
        return
    width = max(len(name) for name, _, _ in rows) + 2
    for name, text, origin in rows:
        absent = ", absent" if text == file and not os.path.exists(file) else ""
        say(
            (f"{name:<{width}}", "bold"),
            text,
            (f"  ({origin}{absent})", "dim" if origin == "default" else "cyan"),
        )
