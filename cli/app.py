"""The table of commands, and the errors for wrong usage.

Each command imports its heavy dependencies inside its function, so that all start quickly.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperGroup, TyperOption

from ortcache._common import VERSION
from ortcache._common.protocol import printable
from ortcache.cli import (
    build,
    config,
    daemon,
    export,
    gc,
    inspect,
    keygen,
    run,
    status,
    stored,
    verify,
)
from ortcache.cli.output import complain

# Newer typers show Python's types in the help, such as <bool>, and have no setting for it.
for _kind, _shown in (
    (TyperOption, lambda self, ctx: self.metavar),
    (TyperArgument, lambda self, ctx: None),
):
    setattr(_kind, "display_type_rich", _shown)  # noqa: B010 - the older ones lack it


class _Commands(TyperGroup):
    """Escapes every usage error. typer prints those itself, and they repeat the arguments."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _printable_usage_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _printable_usage_errors():
            return super().invoke(ctx)


@contextmanager
def _printable_usage_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # typer does not export the base class of its usage errors. One of them holds the help.
        if hasattr(error, "message") and type(error).__name__ != "NoArgsIsHelpError":
            error.message = printable(str(error.message))
        raise


def _unwrapped(docstring: str) -> str:
    """Put each paragraph on one line. typer would keep the line breaks, and add its own."""
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in docstring.split("\n\n"))


app = typer.Typer(
    name="ortcache",
    cls=_Commands,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit codes: 0 success, 1 failure or a negative answer, 2 wrong usage, 130 interrupted.",
)

_PANELS: dict[str, tuple[Callable[..., None], ...]] = {
    "Turn it on": (run.enable, run.disable, run.run, run.env),
    "Build ahead": (build.watch, build.unwatch, build.build, build.lookup),
    "See how it works": (status.status, status.explain, config.doctor, config.config),
    "Read models": (inspect.hash_models, inspect.inspect, inspect.diff),
    "Manage the store": (
        stored.ls,
        stored.rm,
        stored.pin,
        stored.unpin,
        stored.clear,
        gc.gc,
        verify.verify,
    ),
    "Bundles and the shared cache": (export.export, build.push, build.pull, keygen.keygen),
}
for _panel, _commands in _PANELS.items():
    for _command in _commands:
        app.command(
            _command.__name__.partition("_")[0],
            help=_unwrapped(_command.__doc__ or ""),
            rich_help_panel=_panel,
            # Whatever follows the command that `run` starts belongs to that command.
            context_settings={"allow_interspersed_args": _command is not run.run},
        )(_command)
app.add_typer(daemon.app, name="daemon", rich_help_panel="Daemon")


# Commands that people know from other tools, and what to suggest for each.
_MEANT = {
    **{name: f"daemon {name}" for name in ("start", "stop", "restart", "logs")},
    **{name: f"daemon {name}" for name in ("install", "uninstall")},
    "list": "ls",
    "remove": "rm",
    "clean": "clear",
    "prune": "gc",
    "stats": "status",
    "help": "--help",
    "version": "--version",
}


def refuse_near_miss(words: list[str]) -> None:
    """Exit with a suggestion if the command is one that other tools have."""
    if words and (meant := _MEANT.get(words[0])):
        complain(f"there is no command {words[0]!r}", f"did you mean `ortcache {meant}`?")
        raise SystemExit(2)


def _show_version(is_given: bool) -> None:
    if is_given:
        print(f"ortcache {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", "-V", callback=_show_version, is_eager=True, help="Show the version."
        ),
    ] = False,
) -> None:
    """ccache for ONNX Runtime: compile each model once, by its content.

    The optimized or compiled model is called an artifact. Later sessions load it from the store.

    Example: ortcache enable .venv, or: ortcache run -- python app.py
    """
