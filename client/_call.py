"""The one path from an app's arguments to a session.

1. Which model and which options? The model is a path, or the bytes that were passed.
2. Who has an answer? The first answer counts, from these in order. All but the first need a file,
   which for bytes is their copy in the store (``copies``).
   - a bundle, if ORTCACHE_BUNDLE names any (``bundles``);
   - the daemon, if it runs (``daemon``);
   - ready records, which let a CPU session hit without waiting for a daemon (``records``);
   - a daemon that is started for this request.
3. How is it loaded? ``SessionCall`` loads an offer. If that does not load, or is no longer valid
   after the load, its resolver names what to try next. The last resort is always the source.

A request leaves out the providers that did not start the last time (``fallbacks``).

Nothing of ours may stop an app from loading its model, so each of our errors becomes a miss.
Only ``daemon`` is imported with the client, and the others when a request gets to them.
``bundles`` is imported at once if ORTCACHE_BUNDLE is set.
"""

from __future__ import annotations

import os
from time import monotonic, thread_time

from ortcache import _host
from ortcache._bookkeeping import holds
from ortcache._common import environment, paths
from ortcache._common.embedding import reraise_app_exception
from ortcache._common.protocol import OrtcacheError, one_line
from ortcache._ort import describing
from ortcache._ort.loader import Interrupted
from ortcache._resolvers import Miss, Offer, daemon

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ortcache._ort.describing import ProviderOptions, Providers
    from ortcache._ort.loader import Loader
    from ortcache._resolvers import Request

BYTES_NOT_ALLOWED = f"the model was passed as bytes, which are stored only with {paths.BYTES}=1"
PATH_LEADS_NOWHERE = "the path does not lead to the file as it is written"
ORT_FILE = "a .ort file is already optimized"
ORT_BYTES = "a .ort model is already optimized"
FEW_MAPPINGS = "the process is near its limit of memory mappings, of which an artifact takes many"
# A CPU session maps each of an artifact's tensors. Beyond this share of the limit, the rest is left
# to the app, which would fail at its next allocation or thread.
MAX_MAPPINGS_SHARE = 0.75
# Counting takes longer the more there are, so a count is reused for this many times as long as it
# took. No load adds mappings fast enough to use up the rest meanwhile.
MAPPINGS_PAUSE_FACTOR = 10

# Whether mappings were scarce at the last count, and the time until which that stands.
_mappings = (False, 0.0)
# The CPU time that importing the client took. That is subtracted from what the first hit saves.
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
        _set_model(request, model)
        request.ask = describing.describe(sess_options, providers, provider_options, kwargs)
        if request.recipe:
            request.ask["recipe"] = request.recipe
        _log_request(request)
        if (miss := _expect_fallback(request)) and request.is_session:
            return miss
    except Exception as error:
        reraise_app_exception(error)
        return bypass(request, one_line(error) or repr(error))
    return _ask_resolvers(request)


def _log_request(request: Request) -> None:
    if log := environment.log():
        ask, providers = request.ask, request.ask.get("providers", ())
        for table in (ask.get("config_entries", {}), *(one["options"] for one in providers)):
            log.options.update(table.items())
        names = ", ".join(one["name"] for one in providers) or "the default provider"
        model = request.path or "a model passed as bytes"
        log.write(f"request for {model} under onnxruntime {ask['runtime']['version']} with {names}")


def _expect_fallback(request: Request) -> Miss | None:
    """Take the providers that do not start out of the request. Return a miss if one will raise."""
    request.fallback = request.bundle_search = None
    if request.recipe or request.is_for_cpu():
        return None
    from ortcache._resolvers import fallbacks

    request.fallback = fallback = fallbacks.Fallback(request.ask)
    request.ask = fallback.reduced_ask()
    if fallback.unstarted and (log := environment.log()):
        log.write(f"left out, since they did not start before: {', '.join(fallback.unstarted)}")
    return daemon.Bypass(request, fallbacks.RAISED_BEFORE) if fallback.raises else None


def _set_model(request: Request, model: object) -> None:
    """Give the request its path or its bytes. Raises OrtcacheError if they cannot be cached."""
    if isinstance(model, (str, os.PathLike)):
        given = os.fspath(model)
        request.path = path = paths.absolute(given)
        if path != given and not os.path.exists(model) and os.path.exists(path):
            raise OrtcacheError(PATH_LEADS_NOWHERE)
        if path.lower().endswith(".ort"):
            raise OrtcacheError(ORT_FILE)
    elif not isinstance(model, bytes):
        raise OrtcacheError(BYTES_NOT_ALLOWED)
    elif len(model) < 8 or model[4:8] == b"ORTM":
        raise OrtcacheError(ORT_BYTES)
    else:
        request.model_bytes = model


def _ask_resolvers(request: Request) -> Offer | Miss:
    try:
        for name, resolver in (
            ("a bundle", _from_bundles),
            ("a stored copy of its bytes", _find_copy),
            ("a running daemon", daemon.from_running_daemon),
            ("the ready records", _from_records),
        ):
            answer = resolver(request)
            if log := environment.log():
                log.write(f"from {name}: {answer.state if answer else 'no answer'}")
            if answer:
                return answer
        return daemon.from_started_daemon(request)
    except Exception as error:
        reraise_app_exception(error)
        return bypass(request, one_line(error) or repr(error))


def bypass(request: Request, reason: str) -> Miss:
    """A miss that the client has decided by itself."""
    return Miss(reason) if environment.is_disabled() else daemon.Bypass(request, reason)


def _find_copy(request: Request) -> Miss | None:
    if request.path:
        return None
    if not environment.may_copy_bytes():
        raise OrtcacheError(BYTES_NOT_ALLOWED)
    from ortcache._resolvers import copies

    return copies.set_path(request)


def _from_bundles(request: Request) -> Offer | None:
    if not os.environ.get(paths.BUNDLE):
        return None
    from ortcache._resolvers import bundles

    return bundles.resolve(request, instead=_ask_resolvers)


def _from_records(request: Request) -> Offer | Miss | None:
    from ortcache._resolvers import records

    return records.resolve(request)


class SessionCall:
    """Creates one native session, from an offer or from the source."""

    def __init__(self, request: Request, kwargs: dict[str, Any]) -> None:
        self._request, self._kwargs = request, kwargs
        # The latest answer. It stays None if the constructor never gets to ``create``.
        self.answer: Offer | Miss | None = None

    def create(self, loader: Loader) -> None:
        # This thread's CPU time, since a busy machine or a cold disk inflates the elapsed time.
        started = thread_time()
        arguments = (loader.model, loader.sess_options, loader.providers, loader.provider_options)
        try:
            answer = resolve(self._request, *arguments, self._kwargs | loader.kwargs)
        except (ValueError, RuntimeError) as error:
            # ``resolve`` lets only errors of the app's signal handlers through. ORT's constructor
            # would catch these two types, and retry with another provider.
            raise Interrupted(error) from None
        try:
            self._load(loader, answer, started)
        except RuntimeError as error:
            if _is_provider_error(error) and self._request.fallback:
                self._request.fallback.note_error()
            raise

    def _load(self, loader: Loader, answer: Offer | Miss, started: float) -> None:
        if isinstance(answer, Offer) and self._request.is_for_cpu() and _are_mappings_scarce():
            answer = Miss(FEW_MAPPINGS)
        while isinstance(answer, Offer):
            if (instead := self._load_offer(loader, answer)) is None:
                self._finish(loader, answer, answer.accept(_seconds_since(started)))
                return
            answer = instead
        seconds = self._load_source(loader, answer)
        if not self._has_other_providers(loader):
            self._finish(loader, answer, answer.conclude(seconds))
        elif self._request.wait:
            loader.discard()
            self._load(loader, _ask_resolvers(self._request), started)
        else:
            self._finish(loader, answer, daemon.judge_load(self._request, seconds))

    def _has_other_providers(self, loader: Loader) -> bool:
        """Whether the session's providers differ from the request's, which is then corrected."""
        request, fallback = self._request, self._request.fallback
        if not (fallback and fallback.note_started(loader.native_session.get_providers())):
            return False
        # ORT is given only those that work from here on, so nothing more can be learned.
        request.ask, request.fallback, request.bundle_search = fallback.reduced_ask(), None, None
        request.forgets_failures = not fallback.unstarted
        loader.leave_out(fallback.unstarted)
        return True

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
            fallback = self._request.fallback
            if _is_provider_error(error) and fallback and fallback.unstarted:
                return offer.reject(None)  # the provider that did not start now raises
            self.answer = offer.reject(one_line(error))
            if offer.fails_as_source:
                raise
            return self.answer
        if self._has_other_providers(loader):
            loader.discard()
            return _ask_resolvers(self._request)
        if offer.still_valid():
            return None
        loader.discard()
        return offer.reject(None)

    def _load_source(self, loader: Loader, miss: Miss) -> float:
        """Return the CPU time that it took."""
        self.answer = miss
        holds.hold(miss.holds, self)
        before = thread_time()
        if recipe_options := miss.source_options:
            loader.load_source(self._request.path, recipe_options, reported=recipe_options)
        elif miss.faster_options and not self._request.model_bytes:
            loader.load_source(self._request.path, miss.faster_options, reported=None)
        else:
            loader.load_plainly()
        return max(0, thread_time() - before)

    def _finish(self, loader: Loader, loaded: Offer | Miss, final: Offer | Miss) -> None:
        self.answer = final
        # From now on the holds last as long as the session does.
        holds.hold(loaded.holds, loader.native_session)
        holds.close_if_scarce()


def _are_mappings_scarce() -> bool:
    global _mappings
    if monotonic() >= _mappings[1]:
        before, is_scarce = thread_time(), _host.share_of_mappings() > MAX_MAPPINGS_SHARE
        _mappings = (is_scarce, monotonic() + (thread_time() - before) * MAPPINGS_PAUSE_FACTOR)
    return _mappings[0]


def _is_provider_error(error: BaseException) -> bool:
    """ORT has its own classes for a model's errors, so a plain RuntimeError is a provider's."""
    return type(error) is RuntimeError


def _seconds_since(started: float) -> float:
    global import_seconds
    seconds, import_seconds = thread_time() - started + import_seconds, 0.0
    return seconds


# Import these now, since an app with a bundle may drop its privileges later.
if os.environ.get(paths.BUNDLE):
    for _name in (
        "ortcache._resolvers.bundles",
        "ortcache._resolvers.fallbacks",
        "ortcache._ort.plugins",
        "glob",
        "hashlib",
    ):
        __import__(_name)
# The same goes for the log.
environment.log()
