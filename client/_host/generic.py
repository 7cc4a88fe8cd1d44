"""What macOS and Windows do where they cannot tell what Linux can."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class Root:
    def __init__(self, pid: int) -> None:
        pass

    def is_ours(self) -> bool:
        return True  # a container there cannot reach the socket

    def close(self) -> None:
        pass


def identity_as(pid: int, path: str) -> tuple[int, int] | None:
    raise OSError("there is no other root to look through")


def release_memory() -> None:
    pass


def any_event(folder: str) -> Callable[[], bool]:
    return lambda: True


def usable_cores() -> int:
    return os.cpu_count() or 1


def watch_limit() -> int | None:
    return None


def folder_events() -> Any:
    return None
