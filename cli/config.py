"""The commands that show the set-up: `config`, and `doctor`, whose checks are in findings.py."""

import json
import os
import shutil
from typing import Annotated

import typer

from ortcache._common import paths
from ortcache.cli.arguments import Json
from ortcache.cli.output import badge, emit, say
from ortcache.config import units

# One long recipe name must not widen every line.
_MAX_NAME_WIDTH = 60


def doctor(
    program: Annotated[
        str | None, typer.Argument(metavar="PROGRAM", help="A native app that `run` is to serve.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check the set-up, with a remedy for each finding. Exits with 1 on an error.

    Example: ortcache doctor
    """
    from ortcache.cli.findings import examine

    if program is not None and not (shutil.which(program) or os.path.isfile(program)):
        raise typer.BadParameter(f"there is no program {program}")
    findings = []
    for finding in examine(program):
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

    from ortcache.config import reading

    if example:
        print(files("ortcache.config").joinpath("example.toml").read_text("utf-8"), end="")
        return
    file = paths.config_file()
    locations = {
        "ORTCACHE_CONFIG": ("settings file", file),
        "ORTCACHE_DIR": ("cache folder", paths.cache_dir()),
    }
    rows = [
        (name, value, variable if os.environ.get(variable) else "default")
        for variable, (name, value) in locations.items()
    ]
    settings = {}
    for name, value, origin in reading.origins(file):
        plain, text = _json_value_and_text(value)
        settings[name] = {"value": plain, "origin": origin}
        rows.append((name, text, origin))
    if as_json:
        emit({"file": file, "cache_dir": paths.cache_dir(), "settings": settings})
        return
    width = min(max(len(name) for name, _, _ in rows), _MAX_NAME_WIDTH)
    for name, text, origin in rows:
        absent = ", absent" if text == file and not os.path.exists(file) else ""
        say(
            (f"{name:<{width}}  ", "bold"),
            text,
            (f"  ({origin}{absent})", "dim" if origin == "default" else "cyan"),
        )


def _json_value_and_text(value: object) -> tuple[object, str]:
    import msgspec

    if isinstance(value, units.Size):
        return int(value), units.format_size(value)
    if isinstance(value, units.Duration):
        return float(value), units.format_duration(value)
    plain = msgspec.to_builtins(value)
    return plain, json.dumps(plain, ensure_ascii=False)
