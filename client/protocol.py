"""What both ends of the socket agree on: JSON-RPC 2.0, one message a line.

The standard library's JSON is used at both ends because it carries the lone surrogates that
stand for non-UTF-8 bytes in file names.
"""

from __future__ import annotations

import json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VERSION = "0.3.0"
# Earlier daemons serve artifacts that they have only loaded, some of which crash the app.
OLDEST_SAFE_DAEMON = "0.2.0"
PROTOCOL = 1
HELLO = {"protocol": PROTOCOL, "version": VERSION}

# A request holds paths and options only; anything larger is a mistake.
MAX_REQUEST_BYTES = 1 << 20
HEARTBEAT_SECONDS = 0.25
# Eight missed heartbeats: short for a person, long for a busy machine.
SILENCE_SECONDS = 2.0

CPU_PROVIDERS = ("CPUExecutionProvider", "AzureExecutionProvider")
LEVEL = "graph_optimization_level"
# ORT adds metadata under this prefix to a model that it compiles, and checks it on load.
COMPATIBILITY = "ep_compatibility_info."
DEFAULT_MIN_SAVING = 0.05
# The share of a plain load that an artifact is expected to save.
_SAVED_SHARE = 0.7

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
REFUSED = 1
PROTOCOL_MISMATCH = 2

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class OrtcacheError(Exception):
    """An expected failure: one sentence for a person, and perhaps what to do about it."""

    def __init__(self, message: str, hint: str | None = None, code: int = REFUSED) -> None:
        super().__init__(message)
        self.hint = hint
        self.code = code


class Unreachable(OrtcacheError):
    """No daemon gave an answer."""


class NotRunning(Unreachable):
    """Nothing listens on the socket."""


def miss(reason: str, state: str = "bypassed") -> dict[str, Any]:
    return {"state": state, "artifact": None, "load_options": None, "reason": reason}


def pays(plain_seconds: float, min_saving: float) -> bool:
    return plain_seconds * _SAVED_SHARE >= min_saving


def too_quick(plain_seconds: float, min_saving: float) -> str:
    return (
        f"it loads in {plain_seconds * 1000:.{0 if plain_seconds > 0.01 else 1}f} ms, so an "
        f"artifact would save less than build.min_saving ({min_saving:g} s)"
    )


def release(version: str) -> list[int]:
    return [int(part) for part in version.split(".") if part.isdigit()]


def frame(**members: object) -> bytes:
    """One message, ready to send."""
    return (_encode({"jsonrpc": "2.0", **members}) + "\n").encode()


def one_line(text: object, limit: int = 600) -> str:
    """Somebody else's message, fit to be part of a reason. ORT's end with their cause."""
    first, *coloured = str(text).split("\x1b[")
    line = " ".join("".join([first, *(one.partition("m")[2] for one in coloured)]).split())
    return line if len(line) <= limit else f"{line[: limit // 3]} ... {line[5 - limit * 2 // 3 :]}"


def printable(text: str) -> str:
    """Escape whatever a terminal or a log could take for a command or a new line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
