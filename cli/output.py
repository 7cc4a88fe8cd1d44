"""Writing to the terminal.

Names and messages may come from a model's author or from a server, and could hold escape sequences.
So commands print only through this module, which passes all text through ``printable``.
On a terminal it also fits each line to the width. In a pipe, a line stays whole.

`run --summary` imports this before it starts the app, so it does without ``json`` and ``typing``.
"""

from __future__ import annotations

import os
import re
import sys
import time
from contextlib import contextmanager

from ortcache import host
from ortcache._common.protocol import printable
from ortcache.cli.layout import Name, Part, fitted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any, TextIO

COLOURS = {
    **dict.fromkeys(("ready", "hit", "ok", "built", "downloaded", "restamped", "checked"), "green"),
    **dict.fromkeys(
        (
            "pending",
            "building",
            "warning",
            "bypassed",
            "evicted",
            "remote",
            "mended",
            "download",
            "lost",
        ),
        "yellow",
    ),
    **dict.fromkeys(("failed", "invalid", "error", "damaged", "unloadable", "crashed"), "red"),
}
# Without a terminal, long work prints a line of progress this often.
PLAIN_PROGRESS_SECONDS = 10.0
USUAL_COLUMNS = 80
_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
_HUB_PATH = r".*/models--([^/]+)/snapshots/[^/]+/(.+)"


def _styled(part: Part, stream: TextIO) -> str:
    text, style = (part, "") if isinstance(part, str) else part
    plain = (
        not host.is_terminal(stream)
        or os.environ.get("NO_COLOR")
        or os.environ.get("TERM") == "dumb"
    )
    if plain or not style:
        return printable(text)
    return f"\x1b[{_CODES[style]}m{printable(text)}\x1b[0m"


def line(*parts: Part) -> str:
    return "".join(_styled(part, sys.stdout) for part in parts)


def width_of(stream: TextIO) -> int | None:
    """The number of columns, or None if the stream is no terminal."""
    try:
        columns = os.get_terminal_size(stream.fileno()).columns
    except (OSError, ValueError):
        return None
    chosen = os.environ.get("COLUMNS", "")
    return (int(chosen) if chosen.isdecimal() else 0) or columns or USUAL_COLUMNS


def _print(parts: list[Part], stream: TextIO) -> None:
    for row in fitted(parts, width_of(stream)):
        print("".join(_styled(part, stream) for part in row), file=stream, flush=True)


def say(*parts: Part) -> None:
    """Print a line on standard output."""
    _print(list(parts), sys.stdout)


def say_whole(text: str) -> None:
    """Print a line that is meant to be copied or compared, and so must not be broken."""
    print(line(text), flush=True)


def remark(*parts: Part) -> None:
    """Print a note on standard error, with our name, since it may appear among an app's output."""
    _print(["ortcache: ", *parts], sys.stderr)


def complain(message: str, hint: str | None = None) -> None:
    """Print an error, and what to do about it."""
    for label, style, text in (("error", "red", message), ("hint", "cyan", hint)):
        if text:
            _print([(f"{label}: ", style), text], sys.stderr)


def emit(value: object) -> None:
    """Print one line of JSON, which is all ASCII."""
    import json

    print(json.dumps(value), flush=True)


def badge(state: str, width: int = 9) -> Part:
    """Return a state in its colour, padded to a column."""
    return f"{state:<{width}}", COLOURS.get(state, "")


def label(name: str) -> Part:
    return f"{name:<10}", "bold"


def watched_as(root: dict[str, Any]) -> str:
    """Describe the recipes for which a watched folder is built, and its own globs."""
    recipes: dict[str, set[str]] = {}
    for recipe, _, python in (one.partition(" under ") for one in root["recipes"]):
        recipes.setdefault(recipe, set()).add(python)
    text = ", ".join(recipe + _under(pythons) for recipe, pythons in recipes.items())
    if root.get("include"):
        text += f"; only {' '.join(root['include'])}"
    if root.get("exclude"):
        text += f"; without {' '.join(root['exclude'])}"
    return text


def _under(pythons: set[str]) -> str:
    """Say which interpreters build a watched folder. The daemon's own is "", and is not named."""
    if len(pythons) > 1:
        return f" in {len(pythons)} environments"
    return "".join(f" under {short_path(python)}" for python in pythons if python)


def served_for(entry: dict[str, Any]) -> str:
    """Describe the requests that a bundle's entry serves."""
    request = dict(entry["request"])
    text = request.pop("providers").removesuffix(", CPU")
    if entry["recipe"]:
        text += f" ({entry['recipe']['name']})"
    text += f" under {entry['toolchain']['toolchain.onnxruntime']}"
    if entry.get("portable"):
        text = f"any {text}"
    default_level = ("session.graph_optimization_level", "99")
    options = [
        f"{name if name.startswith('custom_ops.') else name.partition('.')[2] or name}={value}"
        for name, value in request.items()
        if (name, value) != default_level and not name.startswith("devices.")
    ]
    return f"{text} with {', '.join(options)}" if options else text


def short_path(path: str) -> Name:
    """Show a file in a Hugging Face cache as ``repository/file``, and the home folder as ``~``."""
    if hub := re.fullmatch(_HUB_PATH, path.replace(os.sep, "/")):
        return Name(f"{hub[1].replace('--', '/', 1)}/{hub[2]}")
    home = os.path.expanduser("~")
    return Name("~" + path[len(home) :] if (path + os.sep).startswith(home + os.sep) else path)


@contextmanager
def progress(title: str) -> Iterator[Callable[[str], None]]:
    """Yield a function that shows the current step: by a spinner, or by an occasional line."""
    started = printed = time.monotonic()

    def text(doing: str) -> str:
        return printable(f"{title}: {doing} ({time.monotonic() - started:.0f} s)")

    if host.is_terminal(sys.stderr):
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status(Text(printable(title))) as spinner:
            yield lambda doing: spinner.update(Text(text(doing)))
        return

    def print_occasionally(doing: str) -> None:
        nonlocal printed
        if time.monotonic() - printed > PLAIN_PROGRESS_SECONDS:
            printed = time.monotonic()
            print(text(doing), file=sys.stderr, flush=True)

    yield print_occasionally
