"""The public API, which ``ortcache`` exports. ``_call`` has the steps behind these functions."""

from __future__ import annotations

from ortcache import _call, _ort
from ortcache._bookkeeping import reports
from ortcache._common import environment
from ortcache._ort import loader, options
from ortcache._resolvers import Miss, Offer, Request

TYPE_CHECKING = False
if TYPE_CHECKING:
    import os
    from collections.abc import Callable
    from pathlib import Path
    from typing import Any

    from onnxruntime import InferenceSession, SessionOptions

    from ortcache._common.messages import LoadOptions, State, SummaryLine
    from ortcache._ort.describing import ProviderOptions, Providers

    Model = str | bytes | os.PathLike[str]

_UNRECORDED_OPTIONS = (
    "ortcache cannot tell what was set on this SessionOptions, so the cache is bypassed; "
    "create it with ortcache.SessionOptions() instead"
)


class Lookup:
    """How the cache can serve a model.

    On a hit, ``artifact`` is the file to load and ``load_options`` says how.
    Otherwise both are None, ``reason`` is one sentence for a person, and ``hint`` says what to do.
    """

    __slots__ = ("_artifact", "load_options", "reason", "state")

    def __init__(
        self,
        state: State,
        artifact: str | Path | None = None,
        load_options: LoadOptions | None = None,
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

    @property
    def hint(self) -> str | None:
        from ortcache._common import remedies

        return remedies.for_miss(self.state, self.reason)

    def __repr__(self) -> str:
        detail = f"artifact={self._artifact!r}" if self._artifact else f"reason={self.reason!r}"
        return f"Lookup(state={self.state!r}, {detail})"


def lookup(
    path_or_bytes: Model,
    sess_options: SessionOptions | None = None,
    providers: Providers = None,
    provider_options: ProviderOptions = None,
    *,
    wait: bool | float = False,
    recipe: str | None = None,
    **kwargs: Any,
) -> Lookup:
    """Ask how this session would be served, and have it built if need be. Loads nothing.

    ``wait`` is how long to wait for a build: True, False, or seconds.
    """
    _call.check_wait(wait)
    request = Request(wait=wait, recipe=recipe, is_session=False)
    answer = _call.resolve(
        request, path_or_bytes, sess_options, providers, provider_options, kwargs
    )
    if isinstance(answer, Miss):
        answer = answer.conclude(None)
    _warn_if_unrecorded(sess_options)
    return _reported(request, answer)


def session(
    path_or_bytes: Model,
    sess_options: SessionOptions | None = None,
    providers: Providers = None,
    provider_options: ProviderOptions = None,
    *,
    wait: bool | float | None = None,
    recipe: str | None = None,
    **kwargs: Any,
) -> InferenceSession:
    """``onnxruntime.InferenceSession``, from the cache if it can be.

    The session's ``ortcache`` attribute is the Lookup that says how it was served. By default
    this waits for a compiling provider's build, which the app would only do a second time,
    and not for a CPU build.
    """
    from onnxruntime import InferenceSession

    _call.check_wait(wait)
    named = {
        "sess_options": sess_options,
        "providers": providers,
        "provider_options": provider_options,
    }
    given = {name: value for name, value in named.items() if value is not None} | kwargs
    if _ort.is_session_class(InferenceSession):
        created = InferenceSession.__new__(InferenceSession)
        _construct(created, lambda: created.__init__(path_or_bytes, **given), kwargs, wait, recipe)
    else:
        created = InferenceSession(path_or_bytes, **given)
        request = Request(wait=wait, recipe=recipe, is_session=True)
        _attach(created, request, None, _ort.REPLACED)
    _warn_if_unrecorded(sess_options)
    return created


def install() -> None:
    """From now on, ``InferenceSession`` and ``SessionOptions`` do what ortcache's do."""
    from ortcache._ort import patching

    patching.install(_construct, disabled=Lookup("bypassed", reason=environment.DISABLED))


def _construct(
    created: Any, constructor: Callable[[], None], kwargs: dict[str, Any], wait: Any, recipe: Any
) -> None:
    """Run the constructor of a new session, and create its native session through the cache."""
    request = Request(wait=wait, recipe=recipe, is_session=True)
    session_call = _call.SessionCall(request, kwargs)
    obstacle = loader.intercept(created, constructor, session_call.create)
    _attach(created, request, session_call.answer, obstacle)


def _attach(created: Any, request: Request, answer: Offer | Miss | None, obstacle: str) -> None:
    """Set the session's ``ortcache``. If there is no answer, ``obstacle`` says what kept us out."""
    attributes = getattr(created, "__dict__", {})
    if answer is None:
        # Under install(), a function in the place of the class may have led to a cached session.
        if "ortcache" in attributes:
            return
        answer = _call.bypass(request, obstacle).conclude(None)
    if request.recipe and not answer.source_options:
        reports.warn(f"the recipe {request.recipe!r} is not applied: {answer.reason}")
    attributes["ortcache"] = _reported(request, answer)


def _reported(request: Request, answer: Offer | Miss) -> Lookup:
    """Tell `ortcache run` of the final answer, and return it in its public form."""
    unbundled = None if answer.bundle else request.bundle_problem
    reason = answer.reason
    if reason and unbundled:
        reason = f"{unbundled}; {reason}"
    if log := environment.log():
        detail = reason or answer.waited or (isinstance(answer, Offer) and answer.path)
        log.write(f"{answer.state} {request.path or 'a model'}: {detail}")
    if files := reports.summary_files():
        # With the ask, `run --wait` can wait for the build, and `export` can repeat the request.
        is_unbuilt = answer.is_too_quick or answer.bundle or not request.path
        needs_ask = answer.state == "building" or is_unbuilt
        line: SummaryLine = {
            "session": request.is_session,
            "path": request.path or None,
            "size": len(request.model_bytes) if request.model_bytes else None,
            "ask": getattr(request, "ask", None) if needs_ask else None,
            "state": answer.state,
            "reason": reason,
            "saved": answer.seconds_saved,
            "miss": answer.miss_kind,
            "quick": answer.is_too_quick,
            "waited": answer.waited,
            "bundle": answer.bundle,
            "unbundled": unbundled,
        }
        reports.add_to_summary(files, line)
    if isinstance(answer, Offer):
        return Lookup("hit", answer.path, answer.load_options, reason)
    return Lookup(answer.state, reason=reason)


def _warn_if_unrecorded(sess_options: Any) -> None:
    if options.history(sess_options) is None and not environment.is_disabled():
        reports.warn_once(_UNRECORDED_OPTIONS)
