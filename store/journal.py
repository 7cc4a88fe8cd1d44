"""Reading what apps have noted for a daemon that they had no connection to.

``client/_resolvers/daemon.py`` writes it: a notification of the protocol on each line.
"""

import contextlib
import json
from typing import Any

from ortcache import host
from ortcache.store.paths import StorePaths

Message = tuple[str, dict[str, Any]]


def read(store: StorePaths, remove: bool = False) -> list[Message]:
    try:
        # A request names an interpreter to run.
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
