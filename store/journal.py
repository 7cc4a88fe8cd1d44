"""Reads the journal, in which apps leave their reports while they cannot reach a daemon.

Each line is one notification of the protocol. A line that was cut short is skipped.
"""

import contextlib
import json
from typing import Any

from ortcache import host
from ortcache.store.paths import StorePaths

Message = tuple[str, dict[str, Any]]


def read(store: StorePaths, remove: bool = False) -> list[Message]:
    try:
        # A report names an interpreter to run, so no other user may have written it.
        is_ours = host.is_private(str(store.journal))
        with open(store.journal, "rb", opener=host.open_file) as file:
            if remove:
                store.journal.unlink()
            lines = file.read().splitlines() if is_ours else []
    except OSError:
        return []
    found = []
    for line in lines:
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
            message = json.loads(line)
            found.append((str(message["method"]), dict(message["params"])))
    return found
