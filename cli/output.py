"""Writing to the terminal.

Names and messages may come from a model's author or from a server, and could hold escape sequences.
So commands print only through this module, which passes all text through ``printable``.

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

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any, TextIO

# A piece of a line: plain text, or text with a style, which is a colour, "bold" or "dim".
Part = str | tuple[str, str]

COLOURS = {
    **dict.fromkeys(("ready", "hit", "ok", "built", "downloaded", "restamped", "checked"), "green"),
    **dict.fromkeys(
        ("pending", "building", "warning", "bypassed", "evicted", "remote", "mended"), "yellow"
    ),
    **dict.fromkeys(("failed", "invalid", "error", "damaged", "unloadable", "crashed"), "red"),
}
# Without a terminal, long work prints a line of progress this often.
PLAIN_PROGRESS_SECONDS = 10.0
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


def say(*parts: Part) -> None:
    """Print a line on standard output."""
    print(line(*parts), flush=True)


def remark(*parts: Part) -> None:
    """Print a note on standard error, with our name, since it may appear among an app's output."""
    print("ortcache:", "".join(_styled(part, sys.stderr) for part in parts), file=sys.stderr)


def complain(message: str, hint: str | None = None) -> None:
    """Print an error, and what to do about it."""
    for label, style, text in (("error", "red", message), ("hint", "cyan", hint)):
        if text:
            print(f"{_styled((label + ':', style), sys.stderr)} {printable(text)}", file=sys.stderr)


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
    text = ", ".join(dict.fromkeys(root["recipes"]))
    if root.get("include"):
        text += f"; only {' '.join(root['include'])}"
    if root.get("exclude"):
        text += f"; without {' '.join(root['exclude'])}"
    return text


def served_for(entry: dict[str, Any]) -> str:
    """Describe the requests that a bundle's entry serves."""
    request = dict(entry["request"])
    text = request.pop("providers").removesuffix(", CPU")
    if entry["recipe"]:
        text += f" ({entry['recipe']['name']})"
    text += f" under {entry['toolchain']['toolchain.onnxruntime']}"
    default_level = ("session.graph_optimization_level", "99")
    options = [
        f"{name.partition('.')[2] or name}={value}"
        for name, value in request.items()
        if (name, value) != default_level and not name.startswith("devices.")
    ]
    return f"{text} with {', '.join(options)}" if options else text


def short_path(path: str) -> str:
    """Show a file in a Hugging Face cache as ``repository/file``, and the home folder as ``~``."""
    if hub := re.fullmatch(_HUB_PATH, path.replace(os.sep, "/")):
        return f"{hub[1].replace('--', '/', 1)}/{hub[2]}"
    home = os.path.expanduser("~")
    return "~" + path[len(home) :] if (path + os.sep).startswith(home + os.sep) else path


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
