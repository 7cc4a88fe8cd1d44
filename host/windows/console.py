"""Writing to the Windows console, and quoting for its shells."""

from __future__ import annotations

import msvcrt
import os
from ctypes import byref

from ortcache._host.windows import api
from ortcache._host.windows.api import kernel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TextIO

# Git for Windows sets this.
SHELL = "sh" if "MSYSTEM" in os.environ else "powershell"
SHELL_EXPANDS_GLOBS = False

_ESCAPE_SEQUENCES = 4


def is_terminal(stream: TextIO) -> bool:
    """Check for a real console, since NUL passes ``isatty``, and turn on its escape sequences."""
    if not stream.isatty():
        return False
    handle, mode = msvcrt.get_osfhandle(stream.fileno()), api.DWORD()
    if not kernel.GetConsoleMode(handle, byref(mode)):
        return False
    return bool(
        mode.value & _ESCAPE_SEQUENCES
        or kernel.SetConsoleMode(handle, mode.value | _ESCAPE_SEQUENCES)
    )


def for_pipe(text: str, stream: TextIO) -> bytes:
    """Use UTF-8 if the code page lacks a character, since an escape would name another file."""
    try:
        return text.encode(stream.encoding)
    except UnicodeEncodeError:
        return os.fsencode(text)


def quoted(word: str) -> str:
    is_plain = all(one.isalnum() or one in "-_./\\:~" for one in word)
    return word if is_plain else f'"{word}"'
