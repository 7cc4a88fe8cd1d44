"""The answer to a lookup."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pathlib import Path
    from typing import Any, Literal

    State = Literal["hit", "building", "failed", "bypassed"]


class Lookup:
    """How the cache can serve a model.

    On a hit, ``artifact`` is the file to load and ``load_options`` says how.
    Otherwise both are None, and ``reason`` is one sentence for a person.
    """

    __slots__ = ("_artifact", "load_options", "reason", "state")

    def __init__(
        self,
        state: State,
        artifact: str | Path | None = None,
        load_options: dict[str, Any] | None = None,
        reason: str | None = None,
    ) -> None:
        self.state = state
        self._artifact = artifact
        self.load_options = load_options
        self.reason = reason

    @property
    def artifact(self) -> Path | None:
        from pathlib import Path

        return None if self._artifact is None else Path(self._artifact)

    def __repr__(self) -> str:
        detail = f"artifact={self._artifact!r}" if self._artifact else f"reason={self.reason!r}"
        return f"Lookup(state={self.state!r}, {detail})"
