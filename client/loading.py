"""``lookup`` and ``session``: ask the daemon, then load the artifact or else the source."""

from __future__ import annotations

import os
import time
import weakref

from ortcache import connection, options, paths, request
from ortcache.protocol import OrtcacheError, let_through, one_line
from ortcache.result import Lookup

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from onnxruntime import InferenceSession, SessionOptions

    Model = str | bytes | os.PathLike[str]
    Providers = Sequence[str | tuple[str, dict[Any, Any]]] | None
    ProviderOptions = Sequence[dict[Any, Any]] | None
    Reply = dict[str, Any]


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
    wanted = Wanted(path_or_bytes, sess_options, providers, provider_options, kwargs, recipe)
    return _result(wanted.ask(wait, hold=False))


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

    made = InferenceSession.__new__(InferenceSession)
    wanted = Wanted(path_or_bytes, sess_options, providers, provider_options, kwargs, recipe)
    wanted.initialize(made, wait)
    return made


class Wanted:
    """The arguments of one ``InferenceSession``, and the ways to satisfy them."""

    def __init__(
        self,
        model: Model,
        sess_options: SessionOptions | None,
        providers: Providers,
        provider_options: ProviderOptions,
        kwargs: dict[str, Any],
        recipe: str | None = None,
    ) -> None:
        self.model = model
        self.sess_options = sess_options
        self.providers = providers
        self.provider_options = provider_options
        self.kwargs = kwargs
        self.recipe = recipe

    def ask(self, wait: bool | float | None, hold: bool, method: str = "lookup") -> Reply:
        if wait is not None and not (isinstance(wait, (int, float)) and wait >= 0):
            raise ValueError(f"wait must be True, False or a number of seconds, not {wait!r}")
        try:
            path = self._path()
            ask = request.describe(
                self.sess_options, self.providers, self.provider_options, self.kwargs
            )
            if self.recipe:
                ask["recipe"] = self.recipe
            params = {"path": path, "ask": ask, "wait": wait, "hold": hold}
            reply: Reply = connection.call(method, params)
        except Exception as error:  # nothing of ours may stop an app from loading its model
            let_through(error)
            return _bypassed(one_line(error))
        return reply

    def _path(self) -> str:
        if os.environ.get("ORTCACHE_DISABLE", "").lower() not in ("", "0", "false", "no"):
            raise OrtcacheError("ORTCACHE_DISABLE is set")
        if not isinstance(self.model, (str, os.PathLike)):
            raise OrtcacheError("the model was passed as bytes, not as a file")
        path = paths.absolute(self.model)
        if not os.path.exists(self.model) and os.path.exists(path):
            raise OrtcacheError("the path does not lead to the file as it is written")
        if path.lower().endswith(".ort"):
            raise OrtcacheError("a .ort file is already optimized")
        return path

    def initialize(self, made: InferenceSession, wait: bool | float | None) -> None:
        reply = self.ask(wait, hold=True)
        if reply["state"] == "hit":
            report = {"path": paths.absolute(os.fsdecode(self.model)), "key": reply["key"]}
            started = time.perf_counter()
            try:
                served = self._load_artifact(made, reply)
            except Exception as error:
                let_through(error)
                problem = one_line(error)
                connection.notify("loaded", {**report, "error": problem})
                reason = f"the artifact did not load: {problem}"
                reply = {**reply, **_bypassed(reason)}
            else:
                if served.state == "hit" and reply["plain_seconds"]:
                    report["saved"] = reply["plain_seconds"] - (time.perf_counter() - started)
                    connection.notify("loaded", report)
                made.ortcache = served
                return
        source_options = reply.get("source_options")
        if self.recipe and not source_options:
            request.warn(f"the recipe {self.recipe!r} is not applied: {reply['reason']}", depth=3)
        self._load(made, self.model, source_options, self.kwargs)
        if not source_options:
            options.inherit(made._sess_options, self.sess_options)
        made.ortcache = _result(reply)

    def _load_artifact(self, made: InferenceSession, reply: Reply) -> Lookup:
        folder = reply["folder"]
        hold = _holds.get(folder) or _holds.setdefault(folder, _Hold(folder))
        load_options = reply["load_options"]
        self._load(made, reply["artifact"], load_options, {**self.kwargs, "enable_fallback": 0})
        if missing := set(load_options["providers"]) - set(made.get_providers()):
            raise OrtcacheError(f"{missing.pop()} did not start")
        if before := reply["confirm"]:
            # Here ORT read the source itself, which may have changed since the answer.
            after = self.ask(False, True, "peek").get("confirm")
            if not after or after["source"] != before["source"]:
                raise OrtcacheError("the model or the provider's folder changed meanwhile")
            if after != before:
                reply = _bypassed("the provider compiled the model again despite its cache")
        # What ORT reads back, and starts again from in set_providers() and after an EP fails.
        shown = reply.get("source_options") if self.recipe else None
        made._sess_options = (
            options.from_load_options(shown, self.sess_options)
            if shown
            else options.copy(self.sess_options)
        )
        made._sess_options_initial = made._sess_options if shown else self.sess_options
        made._model_path = os.fspath(_openable(self.model))
        made._enable_fallback = int(self.kwargs.get("enable_fallback", 1)) == 1
        made._ortcache_hold = hold
        return _result(reply)

    def _load(
        self,
        made: InferenceSession,
        model: Model,
        load_options: dict[str, Any] | None,
        kwargs: dict[str, Any],
    ) -> None:
        from onnxruntime import InferenceSession

        init = getattr(InferenceSession.__init__, "unpatched", InferenceSession.__init__)
        given = (self.sess_options, self.providers, self.provider_options)
        if load_options:
            sess_options = options.from_load_options(load_options, self.sess_options)
            # Unavailable providers stay in the list, so that ORT warns of them as ever.
            named = request.named_providers(self.providers, self.provider_options)
            named.update(
                zip(load_options["providers"], load_options["provider_options"], strict=True)
            )
            on_devices = hasattr(sess_options, "has_providers") and sess_options.has_providers()
            given = (sess_options, None if on_devices else list(named.items()), None)
        init(made, _openable(model), *given, **kwargs)


class _Hold:
    """A shared lock on an artifact's folder, which keeps gc away while any session lives."""

    fd = -1

    def __init__(self, folder: str) -> None:
        import fcntl

        self.fd = os.open(folder, os.O_RDONLY)
        fcntl.flock(self.fd, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def __del__(self, close: Any = os.close) -> None:
        if self.fd >= 0:
            close(self.fd)


_holds: weakref.WeakValueDictionary[str, _Hold] = weakref.WeakValueDictionary()


class _BytesPath:
    def __init__(self, name: str) -> None:
        self.name = name

    def __fspath__(self) -> bytes:
        return os.fsencode(self.name)


def _openable(model: Any) -> Any:
    """ORT takes a file name that is not UTF-8 only as a path object that yields bytes."""
    if isinstance(model, (str, os.PathLike)):
        name = os.fsdecode(model)
        if not name.isascii() and any("\udc80" <= c <= "\udcff" for c in name):
            return _BytesPath(name)
    return model


def _bypassed(reason: str) -> Reply:
    return {"state": "bypassed", "artifact": None, "load_options": None, "reason": reason}


def _result(reply: Reply) -> Lookup:
    return Lookup(reply["state"], reply["artifact"], reply["load_options"], reply["reason"])
