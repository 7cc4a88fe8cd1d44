"""What the client shares with the daemon and the command line.

Like the rest of the client, it needs only the standard library of Python 3.10.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    T = TypeVar("T")

VERSION = "0.3.0"


def cached(function: Callable[..., T]) -> Callable[..., T]:
    """As ``functools.cache``, whose module takes half as long to import as the whole client."""
    results: dict[tuple[Any, ...], T] = {}

    def remembering(*args: Any) -> T:
        if args not in results:
            results.setdefault(args, function(*args))
        return results[args]

    return remembering
