"""Making system calls that ortcache can do without."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType

# How Python reports a function or a module that it was built without, and a limit that it may
# not set.
_UNAVAILABLE = (AttributeError, ImportError, ValueError)


class optional:
    """Skips the rest of a ``with`` block if a call in it is missing from this Python, or fails.

    ``contextlib.suppress`` would do, but apps would pay for importing it.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> bool:
        # A sandbox can deny a call with any errno. An OSError with none comes from the app, as
        # when its signal handler raises TimeoutError.
        is_from_system = isinstance(error, OSError) and error.errno is not None
        return is_from_system or isinstance(error, _UNAVAILABLE)
