"""Calls into Linux's C library, for functions that Python may not offer.

Python leaves a function out of ``os`` if the machine that built it lacked that function, as conda's
builders do. So such functions are called by name or number here. A call may still be missing or
denied, and a Python may have no ctypes at all. Each of these raises OSError.
"""

from __future__ import annotations

import errno
import functools
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def call(name: str, *arguments: int | bytes | None) -> int:
    """Call a function that returns a negative number and sets errno when it fails."""
    try:
        import ctypes

        function = getattr(_library(), name)
    except (ImportError, AttributeError) as error:
        raise OSError(errno.ENOSYS, f"{name} is not available: {error}") from None
    result: int = function(*arguments)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


@functools.cache
def _library() -> Any:
    import ctypes

    return ctypes.CDLL(None, use_errno=True)
