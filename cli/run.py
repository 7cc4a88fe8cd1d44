"""The commands that put unmodified apps through the cache: `enable`, `run` and `env`."""

import json
import os
import sys
from typing import Annotated

import typer

from ortcache import host
from ortcache._common import paths
from ortcache._common.protocol import OrtcacheError
from ortcache.cli import arguments, elf_check, handover, shells, supervision
from ortcache.cli.arguments import Json, checked
from ortcache.cli.output import emit, remark, say, short_path
from ortcache.config.names import choice

Environment = Annotated[
    str | None,
    typer.Argument(
        metavar="ENV", help="A virtual or conda environment. The default is the active one."
    ),
]


def enable(environment: Environment = None, as_json: Json = False) -> None:
    """Turn the cache on for all Python apps of an environment, however they are started.

    It writes two small files into site-packages. The environment needs Python 3.10 or later, and
    does not need ortcache. It exits with 1 if ENV is no such environment, or cannot be written.

    Example: ortcache enable .venv
    """
    from ortcache.cli import environments

    found = environments.find(_named_or_active(environment, "enable"))
    variables = environments.enable(found)
    try:
        environments.add_to_list(found)
    except (OrtcacheError, OSError) as error:  # its apps may use a bundle, or be another user's
        remark(("warning ", "yellow"), f"`status` and `watch` will not know of it: {error}")
    if as_json:
        emit({"path": found.prefix, "enabled": True, "python": found.python})
        return
    say(("enabled ", "green"), short_path(found.prefix))
    for name, value in variables.items():
        say((f"unless {name} is set, its apps use {short_path(value)}", "dim"))
    say(("start an app in it, and `ortcache status` shows its models", "dim"))


def disable(environment: Environment = None, as_json: Json = False) -> None:
    """Undo `enable`. What has been built stays in the cache.

    Example: ortcache disable .venv
    """
    from ortcache.cli import environments

    prefix, was_enabled = environments.disable(_named_or_active(environment, "disable"))
    if as_json:
        emit({"path": prefix, "enabled": False})
    elif was_enabled:
        say(("disabled ", "green"), short_path(prefix))
    else:
        say(f"{short_path(prefix)} was not enabled")


def _named_or_active(written: str | None, command: str) -> str:
    from ortcache.cli import environments

    if written is None and not (written := environments.active()):
        hint = f"activate one, or name its folder, as in `ortcache {command} .venv`"
        raise OrtcacheError("no virtual or conda environment is active", hint)
    return arguments.path(written)


def run(
    command: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="The app and its arguments.")
    ],
    summary: Annotated[
        bool,
        typer.Option(
            "--summary", help="Afterwards, say on standard error how each session was served."
        ),
    ] = False,
    wait: Annotated[
        bool, typer.Option("--wait", help="Return only when the app's builds have ended.")
    ] = False,
    require_hit: Annotated[
        bool, typer.Option("--require-hit", help="Exit with 1 if a session missed the cache.")
    ] = False,
    python_only: Annotated[
        bool, typer.Option("--python-only", help="Serve only Python apps, and preload no library.")
    ] = False,
) -> None:
    """Run an unmodified app, and all that it starts, through the cache.

    It exits as the command does, or with 127 if that is missing and 126 if it cannot be executed.

    With --require-hit it exits with 1 if a session missed or waited for its build, or if there was
    no session. Models that gain nothing from caching do not count as misses, unless a bundle in
    ORTCACHE_BUNDLE lacks them. A hit from the store counts even if a bundle did not serve.

    Example: ortcache run --summary -- python app.py
    """
    supervision.run(
        command, summary=summary, wait=wait, require_hit=require_hit, python_only=python_only
    )


def env(
    cflags: Annotated[
        bool, typer.Option("--cflags", help="Print the compiler's flags for embedding instead.")
    ] = False,
    native_dir: Annotated[
        bool,
        typer.Option(
            "--native-dir",
            help="Print the folder of the C library, for CMake, pkg-config or an image, instead.",
        ),
    ] = False,
    shell: Annotated[
        str, typer.Option("--shell", metavar="NAME", help="sh, powershell, cmd or fish.")
    ] = host.SHELL,
    unset: Annotated[
        bool, typer.Option("--unset", help="Print the commands that undo it.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Print the variables that `run` sets, so that all of a shell's commands go through the cache.

    It exits with 1 if the shell cannot hold a value, as may happen with cmd.

    Example: eval "$(ortcache env)", or in fish: ortcache env --shell fish | source
    """
    shell = checked(lambda written: choice(written, shells.SETTERS), shell, "--shell")
    if cflags + native_dir + unset > 1:
        raise typer.BadParameter("--cflags, --native-dir and --unset cannot be combined")
    if native_dir:
        print(json.dumps(_native_folder()) if as_json else _native_folder())
        return
    if cflags:
        folder = _native_folder()
        flags = [f"-I{folder}", f"-L{folder}", f"-Wl,-rpath,{folder}", "-lortcache"]
        print(json.dumps(flags) if as_json else " ".join(map(shells.sh_word, flags)))
        return
    variables = handover.restored_variables() if unset else handover.variables()
    if as_json:
        emit(variables)
        return
    script = "".join(shells.command(shell, name, value) + "\n" for name, value in variables.items())
    sys.stdout.buffer.write(host.for_pipe(script, sys.stdout))


def _native_folder() -> str:
    if not host.HAS_NATIVE_LIBRARY:
        raise OrtcacheError("the C library is for Linux only", elf_check.PROTOCOL)
    if not os.path.exists(f"{paths.NATIVE}/libortcache.so"):
        raise OrtcacheError("the C library was not built", "install again with a C compiler")
    return paths.NATIVE
