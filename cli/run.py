"""The commands `run` and `env`, which put unmodified apps through the cache."""

import json
import os
import sys
from typing import Annotated

import typer

from ortcache import host
from ortcache._common import paths
from ortcache._common.protocol import OrtcacheError
from ortcache.cli import elf_check, handover, shells, supervision
from ortcache.cli.arguments import Json, checked
from ortcache.cli.output import emit
from ortcache.config.names import choice


def run(
    command: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="The app and its arguments.")
    ],
    summary: Annotated[
        bool, typer.Option("--summary", help="Afterwards, say how each session was served.")
    ] = False,
    wait: Annotated[
        bool, typer.Option("--wait", help="Return only when the app's builds have ended.")
    ] = False,
    require_hit: Annotated[
        bool, typer.Option("--require-hit", help="Exit with 1 unless every session was a hit.")
    ] = False,
    python_only: Annotated[
        bool, typer.Option("--python-only", help="Leave native code alone.")
    ] = False,
) -> None:
    """Run an unmodified app, and all that it starts, through the cache.

    Example: ortcache run --summary -- python app.py
    """
    supervision.run(
        command, summary=summary, wait=wait, require_hit=require_hit, python_only=python_only
    )


def env(
    cflags: Annotated[
        bool, typer.Option("--cflags", help="Print the compiler's flags for embedding instead.")
    ] = False,
    shell: Annotated[
        str, typer.Option("--shell", metavar="NAME", help="sh, powershell or cmd.")
    ] = host.SHELL,
    as_json: Json = False,
) -> None:
    """Print the variables that `run` sets, so that all of a shell's commands go through the cache.

    Example: eval "$(ortcache env)", or in PowerShell: ortcache env | Invoke-Expression
    """
    shell = checked(lambda written: choice(written, shells.SETTERS), shell, "--shell")
    if cflags:
        if not host.HAS_NATIVE_LIBRARY:
            raise OrtcacheError("the C library is for Linux only", elf_check.PROTOCOL)
        if not os.path.exists(f"{paths.NATIVE}/libortcache.so"):
            raise OrtcacheError("the C library was not built", "install again with a C compiler")
        flags = [
            f"-I{paths.NATIVE}",
            f"-L{paths.NATIVE}",
            f"-Wl,-rpath,{paths.NATIVE}",
            "-lortcache",
        ]
        print(json.dumps(flags) if as_json else " ".join(map(shells.sh_word, flags)))
        return
    variables = handover.variables()
    if as_json:
        emit(variables)
        return
    script = "".join(shells.SETTERS[shell](name, value) + "\n" for name, value in variables.items())
    sys.stdout.buffer.write(host.for_pipe(script, sys.stdout))
