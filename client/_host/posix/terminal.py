"""The terminal, and the shell."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TextIO

SHELL = "sh"
SHELL_EXPANDS_GLOBS = True


def is_terminal(stream: TextIO) -> bool:
    """One that understands escape sequences."""
    return stream.isatty()


def for_pipe(text: str, stream: TextIO) -> bytes:
    """Paths, as the program that reads them will need them."""
    return os.fsencode(text)


def quoted(word: str) -> str:
    """For a command that a person is to copy."""
    import shlex

    return shlex.quote(word)
