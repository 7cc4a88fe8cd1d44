"""The arguments that several commands share, and what they mean.

The options become a request, which the protocol calls an ask. A model may be named by its path, by
a folder to search, or by the short name that `status` prints.
"""

import os
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer

from ortcache import host
from ortcache._common import environment, paths
from ortcache._common.protocol import OrtcacheError, printable, with_absolute_files
from ortcache.cli import elf_check
from ortcache.cli.output import short_path
from ortcache.config.names import provider_name

T = TypeVar("T")

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="An .onnx file, or its name in `status`.")
]
Paths = Annotated[
    list[str], typer.Argument(metavar="PATH", help="Models, or folders to search for them.")
]
Folders = Annotated[list[str], typer.Argument(metavar="DIR", help="Folders.")]
Providers = Annotated[
    list[str] | None,
    typer.Option(
        "--provider",
        "-p",
        metavar="EP",
        help="A provider, such as cpu, cuda or openvino. Repeat it in order of preference.",
    ),
]
Options = Annotated[
    list[str] | None,
    typer.Option(
        "--option",
        "-o",
        metavar="K=V",
        help="An option of the first provider, or a session config entry if K starts with "
        "session., optimization., mlas. or ep. For the optimization level, use a recipe.",
    ),
]
Recipe = Annotated[
    str | None, typer.Option("--recipe", "-r", metavar="NAME", help="A recipe from the settings.")
]
Python = Annotated[
    str | None,
    typer.Option(
        "--python",
        metavar="EXE",
        help="Build with this interpreter, environment or libonnxruntime. The default is "
        "ortcache's own, unless the only path that you name is a virtual environment.",
    ),
]

# An --option with one of these prefixes is a session config entry, and not a provider's option.
_CONFIG_ENTRIES = ("session.", "optimization.", "mlas.", "ep.")
_REMOTE_VARIABLES = ("ORTCACHE_REMOTE", *environment.CLOUDS)


def checked(parse: Callable[[str], T], written: str, flag: str) -> T:
    """Parse an option's value, and turn a ValueError into a usage error."""
    try:
        return parse(written)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None


def ask(
    providers: list[str] | None, options: list[str] | None, recipe: str | None, python: str | None
) -> dict[str, Any]:
    """Return the request that these options describe."""
    pairs = dict(checked(_pair, option, "--option") for option in options or ())
    names = (name for written in providers or () for name in written.split(","))
    is_native = os.path.basename(python or "").startswith("libonnxruntime")
    is_native = is_native or elf_check.is_onnxruntime(python or "")
    parts: dict[str, Any] = {
        "strict": True,
        "env": environment.current(),
        "providers": [{"name": checked(provider_name, name, "--provider")} for name in names],
        "options": with_absolute_files(
            {k: v for k, v in pairs.items() if not k.startswith(_CONFIG_ENTRIES)}
        ),
        "config_entries": {k: v for k, v in pairs.items() if k.startswith(_CONFIG_ENTRIES)},
        "recipe": recipe,
    }
    if python and is_native:
        parts["library"] = host.real_path(path(python))
    elif python:
        parts["python"] = interpreter(python)
    return {name: value for name, value in parts.items() if value}


def way(
    written: list[str], provider: Providers, option: Options, recipe: Recipe, python: Python
) -> dict[str, Any]:
    """Return the request for building these paths.

    If the only path is a virtual environment, its own interpreter is the default for --python.
    """
    if not python and not recipe:
        python = _own_interpreter(written)
    return ask(provider, option, recipe, python)


def remote_env() -> dict[str, str]:
    """Return the variables with which the daemon reaches the shared cache for this command."""
    return {name: value for name, value in os.environ.items() if name.startswith(_REMOTE_VARIABLES)}


def path(written: str) -> str:
    """Return the absolute form of a path from the command line."""
    if not written:  # an unset shell variable must not come to mean the current folder
        raise typer.BadParameter("a name is empty")
    return paths.absolute(os.path.expanduser(host.as_typed(written)))


def named(written: str, loosely: bool = False) -> list[str]:
    """Return the path if it exists, or else the models that `status` or `ls` prints by this name.

    Several revisions of a Hugging Face model may share a name. With ``loosely``, the end of a path
    is enough, which is for commands in which a wrong guess does no harm.
    """
    if os.path.lexists(given := path(written)) or os.path.isabs(written):
        return [given]
    from ortcache.cli import control

    rows = [*control.status()["models"], *control.listing()]
    names = {row["path"]: printable(short_path(row["path"])) for row in rows if row["path"]}
    found = [full for full, short in names.items() if printable(written) == short]
    # `status` replaces the start of a long path with an ellipsis.
    end = next((written[len(dots) :] for dots in ("…", "...") if written.startswith(dots)), None)
    if not end and loosely:
        end = os.sep + os.path.normpath(written)
    if end and not found:
        end = os.path.normcase(end)
        found = [full for full, short in names.items() if os.path.normcase(short).endswith(end)]
    # A deleted model is meant only if no other matches.
    found = list(filter(os.path.exists, found)) or found
    if len({names[full] for full in found}) > 1 and not os.path.exists(found[0]):
        raise OrtcacheError(f"each model named {written} has been deleted", "give its whole path")
    if len(shown := sorted({names[full] for full in found})) > 1:
        raise OrtcacheError(f"{written} may be {shown[0]} or {shown[1]}", "give more of its path")
    return found or [given]


def globs(written: list[str] | None, folders: list[str]) -> list[str]:
    """Make each glob that starts with one of the folders relative to that folder."""
    found = []
    for glob in map(_slashed, written or ()):
        if "/" in glob and not glob.startswith("*"):
            full = path(glob)
            below = (full[len(one) + 1 :] for one in folders if full.startswith(one + os.sep))
            glob = _slashed(next(below, glob))
        found.append(glob)
    return found


def _slashed(written: str) -> str:
    return written.replace(os.sep, "/")


def expanded(written: list[str]) -> list[str]:
    """Expand * and ?, on systems whose shell leaves that to the program."""
    if host.SHELL_EXPANDS_GLOBS:
        return written
    from glob import glob

    def matches(one: str) -> list[str]:
        is_glob = "*" in one or "?" in one[3:]  # a long Windows path starts with \\?\ itself
        return sorted(glob(os.path.expanduser(one).replace("[", "[[]"))) if is_glob else []

    return [name for one in written for name in matches(one) or [one]]


def model(written: str, loosely: bool = False) -> str:
    """Return the path of the model with this name. Of several revisions, take the newest."""
    return max(
        named(written, loosely), key=lambda one: os.path.lexists(one) and os.lstat(one).st_mtime
    )


def file(written: str) -> str:
    """Like ``model``, but keep a relative path as it was given, for commands that print it."""
    found = model(written)
    return os.path.expanduser(written) if found == path(written) else found


def _own_interpreter(written: list[str]) -> str | None:
    """Return the only path given, if it is a Python environment that has onnxruntime."""
    from glob import escape, glob

    from ortcache.cli.environments import python_of

    if len(written) != 1 or not python_of(home := path(written[0])):
        return None
    return written[0] if glob(f"{escape(home)}/{host.SITE_PACKAGES}/onnxruntime") else None


def models(written: list[str]) -> list[str]:
    """Return the models that were named, and those in the folders that were named."""
    found: list[str] = []
    for name in map(model, expanded(written)):
        if not os.path.isdir(name):
            found.append(name)
            continue
        from ortcache.config import reading
        from ortcache.daemon.watch.tree import Tree

        found += sorted(Tree(name, reading.load().watch).models())
    if not found:
        raise OrtcacheError(
            f"there is no model in {', '.join(written)}",
            "models are the files that match watch.include, by default *.onnx",
        )
    return list(dict.fromkeys(found))


def _pair(written: str) -> tuple[str, str]:
    key, equals, value = written.partition("=")
    if not key or not equals:
        raise ValueError(f"expected K=V, not {written!r}")
    return key, value


def interpreter(written: str) -> str:
    """Return the interpreter's absolute path. Resolving links would leave its environment."""
    import shutil

    from ortcache.cli.environments import python_of

    name = os.path.expanduser(written)
    found = python_of(name) if os.path.isdir(name) else shutil.which(name)
    found = found or shutil.which(name + host.PROGRAM_SUFFIX)
    if not found:
        raise OrtcacheError(
            f"there is no interpreter {written}",
            "--python takes a Python program, a virtual environment, or a libonnxruntime",
        )
    return paths.absolute(found)
