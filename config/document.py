"""Turning the settings file into a dictionary, in a short time whatever the file holds.

The daemon reads the file while it serves apps, so no content may stall it or raise an unexpected
error. tomllib guarantees neither: it recurses once for each level of nesting, and its time and
memory grow with the square of the number of parts in a dotted key. So the file's size and depth
are checked before tomllib sees it. ``reading.py`` then checks the meaning of each setting.
"""

import codecs
import math
import re
import tomllib
from typing import Any

from ortcache._common import paths
from ortcache.config.names import quoted
from ortcache.config.units import MAX_NUMBER, format_size

# The limit on nested brackets, and on the parts of a dotted key. No setting needs half as many.
MAX_DEPTH = 16

# Comments and strings match as a whole, so that the punctuation within them is not counted. Their
# closing quotes are optional and nothing backtracks, which keeps the scan linear.
_TOKEN = re.compile(
    r"""
      \#[^\n]*+
    | "{3} (?: [^"\\] | \\. | "(?!"") )*+ "{0,5}
    | '{3} (?: [^'] | '(?!'') )*+ '{0,5}
    | " (?: [^"\\\n] | \\. )*+ "?
    | ' [^'\n]*+ '?
    | [][{}.,=\n]
    """,
    re.VERBOSE | re.DOTALL,
)
_DOS_END_OF_FILE = "\x1a"


def read(file: str) -> dict[str, Any]:
    """Return the file's tables, or none if it does not exist. Raises ValueError or OSError."""
    try:
        raw = paths.read_settings(file)
    except FileNotFoundError:
        return {}
    if len(raw) > paths.MAX_SETTINGS_BYTES:
        limit = format_size(paths.MAX_SETTINGS_BYTES)
        raise ValueError(f"it is larger than {limit}, the limit for a settings file")
    text = re.sub(r"\r+\n?", "\n", _decode(raw)).rstrip(_DOS_END_OF_FILE)
    _check_depth(text)
    try:
        tables = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{error}{_likely_causes(text, str(error))}") from error
    except ValueError as error:  # Python's own limit on the digits of an integer
        raise ValueError("it has a number that is too large") from error
    _check_values(tables, keys=())
    return tables


def _decode(raw: bytes) -> str:
    """Windows PowerShell writes UTF-16, and some editors start UTF-8 with a byte order mark."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        codec, name = "utf-16", "UTF-16"
    else:
        codec, name = "utf-8-sig", "UTF-8"
    try:
        return raw.decode(codec)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not {name}; save the file as UTF-8") from error


def _check_depth(text: str) -> None:
    depth, key_parts = 0, 1
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token in ("[", "{"):
            depth += 1
        elif token in ("]", "}"):
            depth -= 1
        elif token == ".":
            key_parts += 1
        elif token in (",", "=", "\n"):
            key_parts = 1
        if max(depth, key_parts) > MAX_DEPTH:
            line = text.count("\n", 0, match.start()) + 1
            raise ValueError(
                f"line {line} is nested too deeply; brackets and dotted keys may have at most "
                f"{MAX_DEPTH} levels"
            )


def _likely_causes(text: str, error: str) -> str:
    """Name the common mistakes that tomllib's message does not explain."""
    causes = ""
    if "\xa0" in text:
        causes += "; it has a no-break space, as text from a web page may"
    if "\0" in text:
        causes += "; it has NUL bytes, so save the file as UTF-8"
    if re.search(r"\w\\", text) and re.search("(?i)hex|escape", error):
        causes += "; put a path with backslashes in 'single quotes'"
    if re.search(r"= ?(True|TRUE|False|FALSE)\b", text):
        causes += "; TOML writes true and false in lower case"
    return causes


def _check_values(value: object, keys: tuple[str, ...]) -> None:
    """Refuse the values that tomllib accepts, but that neither ORT nor the system can take."""
    problem = None
    if isinstance(value, dict):
        for key, item in value.items():
            _check_values(key, keys)
            _check_values(item, (*keys, key))
    elif isinstance(value, list):
        for item in value:
            _check_values(item, keys)
    elif isinstance(value, int) and abs(value) > MAX_NUMBER:
        problem = "the number is too large"
    elif isinstance(value, float) and not math.isfinite(value):
        problem = f"expected a finite number, not {value}"
    elif isinstance(value, str) and "\0" in value:
        problem = f"{quoted(value)} has a NUL character"
    if problem:
        raise ValueError(f"{'.'.join(keys)}: {problem}" if keys else problem)
