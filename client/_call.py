"""The one path from an app's arguments to a session.

1. ``resolve`` describes the request, finds the model's file, and asks the resolvers in order.
2. ``SessionCall`` loads what they offer. If an offer does not load, or is no longer valid after
   the load, its resolver names what to try next. The last resort is always the source.

Nothing of ours may stop an app from loading its model, so each of our errors becomes a miss.
"""

from __future__ import annotations

from time import perf_counter, thread_time

from ortcache import _resolvers
from ortcache._bookkeeping import crash_markers, holds
from ortcache._common import environment
from ortcache._common.embedding import reraise_app_exception
from ortcache._common.protocol import OrtcacheError, one_line
from ortcache._ort import describing
from ortcache._ort.loader import Interrupted
from ortcache._resolvers.answers import Offer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ortcache._ort.describing import ProviderOptions, Providers
    from ortcache._ort.loader import Loader
    from ortcache._resolvers.answers import Miss, Request

# How long importing the client took. That is subtracted from what the first hit saves.
import_seconds = 0.0


def check_wait(wait: Any) -> None:
    if wait is not None and not (isinstance(wait, (int, float)) and wait >= 0):
        raise ValueError(f"wait must be True, False or a number of seconds, not {wait!r}")


def resolve(
    request: Request,
    model: Any,
    sess_options: Any,
    providers: Providers,
    provider_options: ProviderOptions,
    kwargs: dict[str, Any],
) -> Offer | Miss:
    """Fill in the request from these arguments of ``InferenceSession``, and answer it."""
    try:
        if environment.is_disabled():
            raise OrtcacheError(environment.DISABLED)
        check_wait(request.wait)
        _resolvers.set_model(request, model)
        request.ask = describing.describe(sess_options, providers, provider_options, kwargs)
        if request.recipe:
            request.ask["recipe"] = request.recipe
    except Exception as error:
        reraise_app_exception(error)
        return _resolvers.bypass(request, one_line(error) or repr(error))
    return _resolvers.resolve(request)


class SessionCall:
    """Creates one native session, from an offer or from the source."""

    def __init__(self, request: Request, kwargs: dict[str, Any]) -> None:
        self._request, self._kwargs = request, kwargs
        # The latest answer. It stays None if the constructor never gets to ``create``.
        self.answer: Offer | Miss | None = None

    def create(self, loader: Loader) -> None:
        started = perf_counter()
        arguments = (loader.model, loader.sess_options, loader.providers, loader.provider_options)
        try:
            answer = resolve(self._request, *arguments, self._kwargs | loader.kwargs)
        except (ValueError, RuntimeError) as error:
            # This is from the app's signal handler. ORT's constructor would catch these two types,
            # and retry with another provider.
            raise Interrupted(error) from None
        while isinstance(answer, Offer):
            if (instead := self._load_offer(loader, answer)) is None:
                self._finish(loader, answer, answer.accept(_seconds_since(started)))
                return
            answer = instead
        self._load_source(loader, answer)

    def _load_offer(self, loader: Loader, offer: Offer) -> Offer | Miss | None:
        """Return None if the session now exists, and otherwise what to try instead."""
        # Until there is a session, this call holds the folders against gc.
        if not offer.take(is_held=holds.hold(offer.holds, self)):
            return offer.reject(None)
        try:
            if offer.is_source:
                loader.load_source(offer.path, offer.load_options, reported=offer.source_options)
            else:
                loader.load_artifact(
                    offer.path,
                    offer.load_options,
                    reported=offer.source_options,
                    added_metadata=offer.added_metadata,
                    marker=offer.crash_marker,
                )
        except Exception as error:
            loader.discard()
            reraise_app_exception(error)
            self.answer = offer.reject(one_line(error))
            if offer.fails_as_source:
                raise
            return self.answer
        if offer.still_valid():
            return None
        loader.discard()
        return offer.reject(None)

    def _load_source(self, loader: Loader, miss: Miss) -> None:
        self.answer = miss
        holds.hold(miss.holds, self)
        # CPU time, since a busy machine or a cold disk would stretch the time on the clock.
        before = thread_time()
        if recipe_options := miss.source_options:
            loader.load_source(self._request.path, recipe_options, reported=recipe_options)
        else:
            loader.load_plainly()
        self._finish(loader, miss, miss.conclude(max(0, thread_time() - before)))

    def _finish(self, loader: Loader, loaded: Offer | Miss, final: Offer | Miss) -> None:
        self.answer = final
        # From now on the holds last as long as the session does.
        holds.hold(loaded.holds, loader.native_session)
        crash_markers.close_holds_if_scarce()


def _seconds_since(started: float) -> float:
    global import_seconds
    seconds, import_seconds = perf_counter() - started + import_seconds, 0.0
    return seconds
