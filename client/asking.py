"""Finding out how a request is served: by a bundle, by the daemon, or by a record that it left."""

from __future__ import annotations

import os

from ortcache import (
    bundle,
    connection,
    copies,
    defects,
    guest,
    notices,
    outcome,
    paths,
    ready,
    request,
    streak,
    views,
)
from ortcache.guest import let_through
from ortcache.protocol import NotRunning, OrtcacheError, miss, one_line, pays, too_quick
from ortcache.signature import unchanged

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    from onnxruntime import SessionOptions

    from ortcache.signature import Seen

    Providers = Sequence[str | tuple[str, dict[Any, Any]]] | None
    ProviderOptions = Sequence[dict[Any, Any]] | None
    Reply = dict[str, Any]

DISABLED = "ORTCACHE_DISABLE is set"
CHANGED = "the model or the provider's folder changed meanwhile"
_STARTING = "no daemon was running; one is being started, and builds it if need be"
_BYTES = f"the model was passed as bytes, which are stored only with {paths.BYTES}=1"
_UNCOPIED = "the model was passed as bytes, which are not stored yet"


class Question:
    def __init__(self, kwargs: dict[str, Any], wait: Any, recipe: str | None) -> None:
        self.kwargs = kwargs
        self.wait = wait
        self.recipe = recipe
        self.described: Reply | None = None
        self.search: bundle.Search | None = None
        # For a model that was passed as bytes: its copy, or else the bytes if one may yet be made.
        self._copy: Seen | None = None
        self._uncopied: bytes | None = None

    def ask(
        self,
        model: Any,
        sess_options: SessionOptions | None,
        providers: Providers,
        provider_options: ProviderOptions,
        hold: bool,
        method: str = "lookup",
    ) -> Reply:
        path = None
        try:
            check_wait(self.wait)
            _check_model(model)
            if not isinstance(model, bytes):
                _check_path(model, path := paths.absolute(model))
            self.described = ask = request.describe(
                sess_options, providers, provider_options, self.kwargs
            )
            if self.recipe:
                ask["recipe"] = self.recipe
            if path and not self.search and (bundles := bundle.folders()):
                self.search = bundle.Search(bundles, path, ask)
            if self.search and (found := self.search.next(ahead=hold)):
                return {**found, "path": path}
            request.check_interpreter()
            if not (path := path or self._copy_of(model, ask, hold)):
                return bypass(_UNCOPIED) | {"path": None}
            wait = self.wait if method == "lookup" else False
            params = {"path": path, "ask": ask, "wait": wait, "hold": hold}
            if hold and wait is None:
                params["measures"] = True
            if hold and method == "lookup" and not ready.is_for_cpu(ask):
                params["borrows"] = True
            waiting = notices.Waiting(path, ask)
            if hold:
                reply = self._call(method, params, waiting)
            else:
                reply = views.call(method, params, waiting, wait=wait)
            if self._copy and not unchanged([self._copy]):
                raise OrtcacheError(CHANGED)
        except Exception as error:  # nothing of ours may stop an app from loading its model
            let_through(error)
            reply = bypass(one_line(error) or repr(error))
        return {**reply, "path": path}

    def _copy_of(self, model: bytes, ask: Reply, hold: bool) -> str | None:
        """A default session on the CPU first shows whether its load is slow."""
        self._copy = self._copy or copies.find(paths.cache_dir(), model)
        if not self._copy and hold and self.wait is None and ready.is_for_cpu(ask):
            self._uncopied = model
            return None
        self._copy = self._copy or _keep(model, ask, None, self.wait)
        return self._copy[0]

    def missed(self, reply: Reply, seconds: float | None) -> Reply:
        """After a plain load, which took this long unless the app insists. Return the last word."""
        if self._uncopied and seconds is not None:
            reply = self._copy_if_slow(self._uncopied, seconds)
        return outcome.of_miss(reply, self.described, seconds)

    def _copy_if_slow(self, model: bytes, seconds: float) -> Reply:
        assert self.described
        try:
            path = _keep(model, self.described, seconds, self.wait)[0]
        except Exception as error:
            let_through(error)
            return bypass(one_line(error)) | {"path": None}
        return miss("", "building") | {"path": path, "miss": outcome.UNMEASURED, "min_saving": 0}

    def with_bundles_reason(self, reply: Reply) -> Reply:
        if "bundle" in reply or not (self.search and (problem := self.search.problem)):
            return reply
        reason = reply["reason"] and f"{problem}; {reply['reason']}"
        return reply | {"reason": reason, "unbundled": problem}

    def _call(self, method: str, params: Reply, progress: Callable[[str], None]) -> Reply:
        """A CPU session is not worth waiting for a daemon to start, nor one that is lost anyway."""
        path, ask = params["path"], params["ask"]
        is_for_cpu, defect = ready.is_for_cpu(ask), None
        if self.wait is None and not is_for_cpu:
            names = [one["name"] for one in ask.get("providers", ())]
            defect = defects.suspected(ask["runtime"]["folder"], names)
        if is_for_cpu or defect:
            if self.wait is None and (known := streak.answer(path, ask)):
                return known
            try:
                return views.call(method, params, progress, only_replace=True, wait=self.wait)
            except NotRunning:
                if defect:
                    return miss(defect, "failed") | {"miss": outcome.NO_DAEMON, "warning": defect}
            try:
                if found := ready.find(paths.cache_dir(), path, ask):
                    return found
                if not self.wait:
                    return miss(_STARTING, "building") | {"miss": outcome.NO_DAEMON}
            except (ready.Unsure, OSError) as error:
                let_through(error)
        return views.call(method, params, progress, wait=self.wait)


def bypass(reason: str) -> Reply:
    return miss(reason) | ({} if guest.is_disabled() else {"miss": outcome.OURS})


def check_wait(wait: Any) -> None:
    if wait is not None and not (isinstance(wait, (int, float)) and wait >= 0):
        raise ValueError(f"wait must be True, False or a number of seconds, not {wait!r}")


def _check_model(model: Any) -> None:
    if guest.is_disabled():
        raise OrtcacheError(DISABLED)
    if isinstance(model, (str, os.PathLike)):
        return
    if not (isinstance(model, bytes) and copies.is_allowed()):
        raise OrtcacheError(_BYTES)
    if len(model) < 8 or model[4:8] == b"ORTM":
        raise OrtcacheError("a .ort model is already optimized")


def _keep(model: bytes, ask: Reply, seconds: float | None, wait: float | None) -> Seen:
    """If the daemon agrees. It is started only for what is likely to be worth it."""
    least = outcome.likely_min_saving()
    if seconds is not None and not pays(seconds, least):
        raise OrtcacheError(too_quick(seconds, least))
    params = {"ask": ask, "size": len(model), "seconds": seconds}
    if refusal := connection.call("keep", params, wait=wait)["reason"]:
        raise OrtcacheError(refusal)
    return copies.keep(paths.cache_dir(), model)


def _check_path(model: Any, path: str) -> None:
    if path != os.fspath(model) and not os.path.exists(model) and os.path.exists(path):
        raise OrtcacheError("the path does not lead to the file as it is written")
    if path.lower().endswith(".ort"):
        raise OrtcacheError("a .ort file is already optimized")
