"""What both ends of the socket agree on: JSON-RPC 2.0, one message a line.

The standard library's JSON is used at both ends because it carries the lone surrogates that
stand for non-UTF-8 bytes in file names. ``messages`` has the types of the messages.
"""

from __future__ import annotations

import os

from ortcache._common import VERSION

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

    from ortcache._common.messages import LookupReply, MissKind, State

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
SAVED_SHARE = 0.7
# The kind of miss after which the app is to report how long its plain load took.
UNMEASURED = "unmeasured"
# The kinds of miss for a model that is skipped by design: it loads quickly, or gains nothing.
SMALL: MissKind = "small"
NO_GAIN: MissKind = "no gain"
SKIPPED = (SMALL, NO_GAIN)
# The kinds of miss in the state "building" for which no build is queued yet.
UNQUEUED = ("reading", "changing")
# The kind of miss for a `push` that does not wait for another machine.
CLAIMED: MissKind = "claimed"
# The kind of miss in which a path leads to different files for the app and the daemon.
OTHER_FILES: MissKind = "elsewhere"
OTHER_FILES_HINT = (
    "give each container its own ORTCACHE_DIR, or mount the same files at the same paths"
)

FILE_ENDINGS = ("file", "path", "config", "xclbin")
# An option with one of these in its name is a library, or a place to which the provider writes.
OUTPUT_WORDS = ("backend", "cache", "context", "dump", "log", "out", "profil", "save", "trace")

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
REFUSED = 1
PROTOCOL_MISMATCH = 2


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


def miss(reason: str, state: State = "bypassed") -> LookupReply:
    return {"state": state, "artifact": None, "load_options": None, "reason": reason}


def files_named_in(path: str, ask: Mapping[str, Any]) -> list[str]:
    """The files that the daemon opens for a request."""
    runtime, named = ask.get("runtime") or {}, [path]
    # These may be bare names, which the system searches for.
    programs = [ask.get("python"), runtime.get("library") or ask.get("library")]
    for provider in ask.get("providers", ()):
        programs.append(provider.get("library"))
    for name in (*programs, *option_files(ask)):
        if name and os.path.isabs(name):
            named.append(name)
    if folder := runtime.get("folder"):
        named.append(f"{folder}/capi")
    if numpy_site := ask.get("numpy_site"):
        named.append(f"{numpy_site}/numpy")
    return named


def option_files(ask: Mapping[str, Any]) -> list[str]:
    """The custom-operator libraries, and the paths in provider options that name an input file."""
    found = list(ask.get("custom_ops", ()))
    for provider in ask.get("providers", ()):
        for name, value in provider.get("options", {}).items():
            if names_input_file(name) and os.path.isabs(value):
                found.append(value)
    return found


def names_input_file(option: str) -> bool:
    """Whether a provider option, by its name, gives a file that the provider reads."""
    name = option.lower()
    return name.endswith(FILE_ENDINGS) and not any(word in name for word in OUTPUT_WORDS)


def with_absolute_files(options: Mapping[str, str]) -> dict[str, str]:
    """Make the file paths in provider options absolute, as the daemon runs in another folder."""
    found = dict(options)
    for name, value in options.items():
        # The system searches for a library elsewhere than in the working folder.
        is_library = ".so." in f"{value}." or value.lower().endswith((".dll", ".dylib"))
        if names_input_file(name) and not is_library and os.path.isfile(value):
            found[name] = os.path.join(os.getcwd(), value)
    return found


def other_file(path: str) -> str:
    """The reason for a miss of the kind OTHER_FILES."""
    return f"the daemon does not see the same file as the app at {path}"


def pays(plain_seconds: float, min_saving: float) -> bool:
    """Whether a model that takes this long to load plainly is worth building unasked."""
    return plain_seconds * SAVED_SHARE >= min_saving


def outlook(*, has_shared_cache: bool) -> str:
    """What is done about a model that has no artifact, worded to follow "it is being"."""
    return "downloaded from the shared cache or built" if has_shared_cache else "built"


def slow_to_load(being: str = "built") -> str:
    return f"it is being {being}, since it is slow to load"


def too_quick(plain_seconds: float, min_saving: float) -> str:
    """The reason for not building a model that does not pay."""
    digits = 0 if plain_seconds > 0.01 else 1
    return (
        f"it loads in {plain_seconds * 1000:.{digits}f} ms, so an "
        f"artifact would save less than build.min_saving ({min_saving:g} s)"
    )


def release(version: str) -> list[int]:
    """A version in a form that can be compared."""
    return [int(part) for part in version.split(".") if part.isdigit()]


def frame(**members: object) -> bytes:
    """One message, ready to send."""
    return encode_line({"jsonrpc": "2.0", **members})


def encode_line(value: object) -> bytes:
    return ("".join(_encode(value, 0)) + "\n").encode()


def decode(text: str) -> Any:
    """As ``json.loads``."""
    try:
        value, end = _scan(text, 0)
        if end == len(text):
            return value
    except (StopIteration, SystemError):  # how the scanner alone reports that it found no JSON
        pass
    import json

    return json.loads(text)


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


class _ScannerOptions:
    strict, object_hook, object_pairs_hook = True, None, None
    parse_float, parse_int, parse_constant = float, int, float


def _refuse(value: object) -> None:
    raise TypeError(f"a {type(value).__name__} cannot be sent")


def _json_functions() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The C functions behind ``json``, whose Python part would add a third to our import time."""
    try:
        c: Any = __import__("_json")
        quote, separators = c.encode_basestring_ascii, (":", ",")
        encoder = c.make_encoder(None, _refuse, quote, None, *separators, False, False, True)
        return encoder, c.make_scanner(_ScannerOptions)
    except (ImportError, AttributeError, TypeError):  # they are private, and may change
        import json

        return json.JSONEncoder(separators=(",", ":")).iterencode, json.JSONDecoder().raw_decode


_encode, _scan = _json_functions()
