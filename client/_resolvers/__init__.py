"""The resolvers, each of which may have an answer to a request: an Offer or a Miss.

``bundles``, ``daemon`` and ``records`` are the resolvers, and ``_call`` asks them in that order.
Each subclasses the answers here, to do its own bookkeeping once the outcome is known. None of an
answer's methods raises an error of ours.
"""

from __future__ import annotations

import os
import sys

from ortcache._common import cached
from ortcache._common.protocol import CPU_PROVIDERS, OrtcacheError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from ortcache._bookkeeping.holds import CrashMarker, Hold
    from ortcache._common.messages import Ask, LoadOptions, State
    from ortcache._common.signature import Seen
    from ortcache._resolvers.bundles import Search
    from ortcache._resolvers.fallbacks import Fallback


class Request:
    """One call of ``session`` or ``lookup``. The steps on its way fill in the rest."""

    ask: Ask
    # The model's file. It is empty while a model that was passed as bytes has no copy.
    path = ""
    # For a model that was passed as bytes: those, and the copy as it was when it was compared.
    model_bytes: bytes | None = None
    copy: Seen | None = None
    # The entries of the bundles that are left to try, and why the nearest did not serve.
    bundle_search: Search | None = None
    bundle_problem: str | None = None
    # For a request with an accelerator: which of its providers do not start here.
    fallback: Fallback | None = None
    # Whether they have just begun to work, so that the daemon is to forget its failed builds.
    forgets_failures = False

    def __init__(self, *, wait: float | None, recipe: str | None, is_session: bool) -> None:
        self.wait, self.recipe, self.is_session = wait, recipe, is_session

    def is_for_cpu(self) -> bool:
        """Whether it has no recipe, and no provider that ORT would use but the CPU."""
        available = self.ask["runtime"]["providers"]
        for provider in self.ask.get("providers", ()):
            is_plugin = provider.get("library") or provider.get("devices")
            name = provider["name"]
            if is_plugin or (name in available and name not in CPU_PROVIDERS):
                return False
        return not self.recipe

    def check_interpreter(self) -> None:
        """The daemon builds under the app's own interpreter. Only a bundle needs none."""
        is_frozen = getattr(sys, "frozen", False) or "__compiled__" in globals()
        if is_frozen or not _is_named_like_python(sys.executable):
            raise OrtcacheError(
                "a frozen or embedded app has no interpreter that could build for it"
            )


@cached
def _is_named_like_python(program: str | None) -> bool:
    return os.path.basename(program or "").lower().startswith("py")


class Answer:
    state: State
    reason: str | None = None
    # The folders to hold against gc for as long as the session lives.
    holds: Sequence[Hold] = ()
    # Set if a recipe applies: the options with which the source itself is to be loaded.
    source_options: LoadOptions | None = None
    # Set if the source loads faster with these options than with the app's own.
    faster_options: LoadOptions | None = None
    # For `ortcache run --summary`. A hit has a kind of miss if it had to wait for a build.
    miss_kind: str | None = None
    waited: str | None = None
    seconds_saved: float | None = None
    is_too_quick = False
    bundle: str | None = None


class Miss(Answer):
    """The app is to load the source."""

    def __init__(self, reason: str, state: State = "bypassed") -> None:
        self.reason, self.state = reason, state

    def conclude(self, seconds: float | None) -> Miss:
        """Return the final answer, given the CPU time of the plain load, if there was one."""
        return self


class Offer(Answer):
    """A file that the app can load in the place of the source."""

    state = "hit"
    # Whether ``path`` is the source itself, to be loaded with a provider's cache folder.
    is_source = False
    # Whether an error in loading it is the model's own, so that the source would fail alike.
    fails_as_source = False
    # The prefix of the metadata that ORT has added to the artifact, which the app must not see.
    added_metadata: str | None = None
    crash_marker: CrashMarker | None = None

    def __init__(self, path: str, load_options: LoadOptions) -> None:
        self.path, self.load_options = path, load_options

    def take(self, *, is_held: bool) -> bool:
        """Return whether it may be loaded, given whether its ``holds`` were taken."""
        return True

    def still_valid(self) -> bool:
        """After the load: whether the session may be used."""
        return True

    def accept(self, seconds: float) -> Offer | Miss:
        """Return the final answer for a session that took this much CPU time in all."""
        return self

    def reject(self, error: str | None) -> Offer | Miss:
        """Return what to try instead. ``error`` is that of the load, if the load failed."""
        raise NotImplementedError
