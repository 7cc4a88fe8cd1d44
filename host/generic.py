"""Fallbacks for macOS and Windows, for features that only Linux has. See ``linux``."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class Root:
    """Every client shares our root, because a container here cannot reach the daemon."""

    def __init__(self, pid: int) -> None:
        pass

    def is_ours(self) -> bool:
        return True

    def close(self) -> None:
        pass


def identity_as(pid: int, path: str) -> tuple[int, int] | None:
    raise OSError("there is no other root to look through")


def use_one_heap() -> None:
    """Do nothing. Only glibc needs this."""


def fill_new_memory(byte: int | None) -> None:
    """Do nothing. Only glibc offers this."""


def any_event(folder: str) -> Callable[[], bool]:
    """Return a function that always reports a possible change."""
    return lambda: True


def watch_limit() -> int | None:
    return None


def folder_events() -> Any:
    return None


def nameless_file() -> tuple[int, str] | None:
    """An empty file on no disk, and the path by which this user's other processes can open it."""
    return None


def cannot_preload() -> str | None:
    """Why the library for native apps cannot be preloaded on this system."""
    return "native apps are reached only on Linux with glibc"
