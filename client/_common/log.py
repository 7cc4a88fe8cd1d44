"""The log that ORTCACHE_LOG names: each decision of the client, and each error that it ignores.

A hit imports it only if that variable is set. ``bootstrap/`` loads it by its path, so it imports
nothing of ortcache's. ``native/log.c`` writes the same lines for native apps.

No option's value and no variable is logged. Somebody else's error message may quote one, so the
values that look like secrets are taken out of each line.
"""

from __future__ import annotations

import os
import re
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

SECRET_WORDS = (
    *("key", "token", "secret", "passw", "credential", "auth", "licence", "license", "signature"),
)
# The user, the password and the query of a URL.
_SECRET_IN_URL = r"(?<=://)[^/\s]+(?=@)|(?<=[?&])[\w-]+=[^&\s]+"
# A shorter value would also match ordinary words and numbers.
_SHORTEST_SECRET = 6
_HIDDEN = "***"

# The names and values of the options in this process's requests.
options: set[tuple[str, str]] = set()


def is_secret(name: str) -> bool:
    return any(word in name.lower() for word in SECRET_WORDS)


def without_secrets(text: str, values: Iterable[tuple[str, str]]) -> str:
    for name, value in values:
        if len(value) >= _SHORTEST_SECRET and is_secret(name) and not os.path.isdir(value):
            text = text.replace(value, _HIDDEN)
    return re.sub(_SECRET_IN_URL, _HIDDEN, text)


def write(text: str) -> None:
    """Append a line with a single write, so processes need no lock. Write errors are ignored."""
    text = without_secrets(text, [*options, *os.environ.items()])
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    now, file = time.time(), os.environ.get("ORTCACHE_LOG", "-")
    at = f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(now))}.{int(now % 1 * 1000):03}Z"
    line = f"{at} ortcache[{os.getpid()}] {text}\n".encode()
    try:
        if file == "-":
            os.write(2, line)
        else:
            with open(file, "ab", buffering=0, opener=_open) as log:
                log.write(line)
    except (OSError, ValueError):
        return


def ignored(error: BaseException) -> None:
    trace, place = error.__traceback__, ""
    while trace:
        if (module := trace.tb_frame.f_globals.get("__name__", "")).startswith("ortcache"):
            place = f" in {module}:{trace.tb_lineno}"
        trace = trace.tb_next
    write(f"ignored{place}: {type(error).__name__}: {error}")


def _open(path: str, flags: int) -> int:
    """A pipe that nobody reads must not block the app."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0), 0o600)
