"""Fills in the parts of docs/reference that come from the code. `make docs` runs it.

Each part stands between the lines `<!-- generated: NAME -->` and `<!-- end -->`. With --check,
nothing is written, and the exit code is 1 if a part is out of date.
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer.main

import ortcache
from ortcache.cli.app import app

ROOT = Path(__file__).parents[1]
# The options that are listed once, for all commands that have them.
CONFIGURATION_FLAGS = ("--provider", "--option", "--recipe", "--python")


def commands() -> Iterator[str]:
    group: Any = typer.main.get_command(app)
    shared = [one for one in group.commands["build"].params if one.opts[0] in CONFIGURATION_FLAGS]
    yield "## The configuration"
    yield (
        "Commands that take a `CONFIGURATION` have these options. Unlike ORT, a command fails if "
        "none of its providers is available."
    )
    yield parameter_table(shared)
    heading = None
    for name, command in group.commands.items():
        if command.rich_help_panel != heading:
            heading = command.rich_help_panel
            yield f"## {heading}"
        if hasattr(command, "commands"):
            for word, one in command.commands.items():
                yield from describe(f"{name} {word}", one)
        else:
            yield from describe(name, command)


def describe(name: str, command: Any) -> Iterator[str]:
    listed = [one for one in command.params if not one.hidden]
    usage = ["ortcache", name]
    for shown, flags in (("[CONFIGURATION]", CONFIGURATION_FLAGS), ("[--json]", ("--json",))):
        if set(flags) <= {one.opts[0] for one in listed}:
            usage.append(shown)
            listed = [one for one in listed if one.opts[0] not in flags]
    if any(one.param_type_name == "option" for one in listed):
        usage.append("[OPTIONS]")
    usage += [usage_text(one) for one in listed if one.param_type_name == "argument"]

    text, _, example = command.help.partition("\n\nExample: ")
    yield f"### {name}"
    yield f"`{' '.join(usage)}`"
    yield text
    if listed:
        yield parameter_table(listed)
    if example:
        # In "A, or in fish: B", only the two commands are code.
        yield "Example: " + re.sub(r", or in (\w+): ", r"`, or in \1: `", f"`{example}`")


def parameter_table(parameters: list[Any]) -> str:
    rows = (f"| `{usage_text(one)}` | {one.help} |" for one in parameters)
    return "\n".join(["| Parameter | Meaning |", "|---|---|", *rows])


def usage_text(parameter: Any) -> str:
    if parameter.param_type_name == "option":
        flags = ", ".join([*parameter.opts, *parameter.secondary_opts])
        return f"{flags} {parameter.metavar or ''}".strip()
    name = parameter.metavar.strip("[]") + ("..." if parameter.nargs == -1 else "")
    return name if parameter.required else f"[{name}]"


def settings() -> Iterator[str]:
    yield f"```toml\n{(ROOT / 'config/example.toml').read_text('utf-8')}```"


def api() -> Iterator[str]:
    """Yield the public signatures. Their annotations have private aliases, so omit those."""
    lines = []
    for function in ast.parse((ROOT / "client/_api.py").read_bytes()).body:
        if isinstance(function, ast.FunctionDef) and function.name in ortcache.__all__:
            for node in ast.walk(function.args):
                if isinstance(node, ast.arg):
                    node.annotation = None
            lines.append(f"ortcache.{function.name}({ast.unparse(function.args)})")
    yield "\n".join(["```text", *lines, "```"])


def main() -> None:
    for generate in (commands, settings, api):
        page = ROOT / f"docs/reference/{generate.__name__}.md"
        old = page.read_text("utf-8")
        # Unpacking fails if a marker is missing or repeated.
        before, rest = old.split(start := f"<!-- generated: {generate.__name__} -->")
        _, after = rest.split(end := "<!-- end -->")
        new = before + "\n\n".join([start, *generate(), end]) + after
        if new != old and "--check" in sys.argv:
            sys.exit(f"{page.name} is out of date; run `make docs`")
        if new != old:
            page.write_text(new, "utf-8")


main()
