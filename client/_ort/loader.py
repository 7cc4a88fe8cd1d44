"""Creating the native session inside an ``InferenceSession``, from any file with any options.

We replace ``_create_inference_session``, the private method that the constructor calls. So whoever
subclasses or wraps the constructor, before us or after, sees the app's own path and options, and we
see the final ones.

That method reads the model and the options from attributes of the session. So those are swapped for
the length of the call, and then put back: ``set_providers()`` and ORT's fallback to another
provider start from them again, and must find the app's own.

This module also marks the first run of a session that was loaded from an artifact. Runs are seen in
the extension's own class, below whatever apps wrap. Its methods are put back once every such
session has run, so later runs cost nothing.
"""

from __future__ import annotations

import atexit
import os
import sys
from _weakref import ref

from ortcache import _host, _ort
from ortcache._bookkeeping import holds
from ortcache._common import paths
from ortcache._common.protocol import OrtcacheError
from ortcache._ort import describing, options

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ortcache._bookkeeping.holds import CrashMarker
    from ortcache._common.messages import LoadOptions

# The endings of a session's attributes that keep its native session alive.
_BOUND = ("_meta", "_overridable_initializers", "_meminfos", "_epdevices", "_start_time_ns")
_RUNS = ("run", "run_with_ort_values", "run_with_ortvaluevector", "run_with_iobinding", "run_async")

# By the id of each native session that has yet to run: a weak reference to it, and its marker.
_yet_to_run: dict[int, tuple[Any, CrashMarker]] = {}
atexit.register(_yet_to_run.clear)
# The ids of the sessions whose constructor is running under ``intercept``.
intercepted: set[int] = set()


class Interrupted(BaseException):
    """Carries the app's own exception past the constructor, which would blame a provider."""


def intercept(
    session: Any, constructor: Callable[[], None], create: Callable[[Loader], None]
) -> str:
    """Run the constructor, replacing its call of ``_ort.CREATE`` with ``create``.

    If a provider raises an error, the constructor makes a second call with other providers.
    Always return a reason for a bypass, which applies only if ``create`` was never called.
    """
    attributes = getattr(session, "__dict__", {})
    unknown = _ort.unknown_part(_ort.session_class())

    def create_hook(providers: Any, provider_options: Any, disabled_optimizers: Any = None) -> None:
        nonlocal unknown
        # Naming this function here would make a cycle, which keeps the session alive.
        hook = attributes.pop(_ort.CREATE)
        ort_create = getattr(session, _ort.CREATE)
        unknown = next((name for name in _ort.INPUTS if name not in attributes), None)
        if unknown or _ort.is_wrapped(ort_create):
            ort_create(providers, provider_options, disabled_optimizers)
            return
        try:
            create(Loader(session, providers, provider_options, disabled_optimizers))
        except Exception:
            attributes[_ort.CREATE] = hook
            raise

    if not unknown:
        attributes[_ort.CREATE] = create_hook
    intercepted.add(id(session))
    try:
        constructor()
    except Interrupted as carrier:
        raise carrier.args[0] from None
    finally:
        intercepted.discard(id(session))
        attributes.pop(_ort.CREATE, None)
    return f"this onnxruntime has changed {unknown}; upgrade ortcache" if unknown else _ort.REPLACED


class Loader:
    """For one session. It has the final arguments, after whatever has wrapped the constructor."""

    def __init__(
        self, session: Any, providers: Any, provider_options: Any, disabled_optimizers: Any
    ) -> None:
        self._session, self._create = session, getattr(session, _ort.CREATE)
        self._path, self._bytes = session._model_path, session._model_bytes
        self._disabled_optimizers = set(disabled_optimizers or ())  # it may be an iterator
        self.model = os.fsdecode(self._path) if self._path else self._bytes
        self.sess_options = session._sess_options
        self.providers, self.provider_options = providers, provider_options
        self.kwargs = {
            "disabled_optimizers": self._disabled_optimizers,
            "read_config_from_model": session._read_config_from_model,
        }

    @property
    def native_session(self) -> Any:
        return self._session._sess

    def leave_out(self, names: list[str]) -> None:
        """Give later loads none of these providers, of which ORT has warned already."""
        named = describing.named_providers(self.providers, self.provider_options)
        self.providers = [(name, given) for name, given in named.items() if name not in names]
        self.provider_options = None

    def load_plainly(self) -> None:
        self._set(_model_path=_openable(self._path))
        self._create(self.providers, self.provider_options, self._disabled_optimizers)
        options.inherit(self._session._sess_options, self.sess_options)

    def load_source(
        self, copy: str, load_options: LoadOptions, reported: LoadOptions | None
    ) -> None:
        """Load the app's own file, or this ``copy`` of its bytes, with other options."""
        self._load(self._path or copy, load_options, reported)

    def load_artifact(
        self,
        path: str,
        load_options: LoadOptions,
        *,
        reported: LoadOptions | None,
        added_metadata: str | None,
        marker: CrashMarker | None,
    ) -> None:
        marker_path = marker.create() if marker else None
        try:
            self._load(_host.openable(_host.for_providers(path)), load_options, reported)
        finally:
            holds.remove_marker(marker_path)
        if missing := set(load_options["providers"]) - set(self.native_session.get_providers()):
            raise OrtcacheError(f"{missing.pop()} did not start")
        if added_metadata:
            meta = self._session._model_meta
            entries = meta.custom_metadata_map.items()
            meta.custom_metadata_map = {
                k: v for k, v in entries if not k.startswith(added_metadata)
            }
        if marker:
            _mark_first_run(self.native_session, marker)

    def discard(self) -> None:
        """Drop the native session, so that a device has room for the next."""
        bound = [name for name in vars(self._session) if name.endswith(_BOUND)]
        self._set(**dict.fromkeys([*bound, "_sess"]))
        self._set(_sess_options=self.sess_options, _sess_options_initial=self.sess_options)

    def _load(self, path: Any, load_options: LoadOptions, reported: LoadOptions | None) -> None:
        """``reported`` are a recipe's options, which the session reports in place of the app's."""
        # Unavailable providers stay in the list, so that ORT warns of them as ever.
        named = describing.named_providers(self.providers, self.provider_options)
        named.update(zip(load_options["providers"], load_options["provider_options"], strict=True))
        chosen = options.from_load_options(load_options, self.sess_options)
        has_devices = hasattr(chosen, "has_providers") and chosen.has_providers()
        self._set(_model_path=_openable(path), _model_bytes=None, _sess_options=chosen)
        try:
            providers = None if has_devices else list(named.items())
            self._create(providers, None, self._disabled_optimizers)
        finally:
            self._set(_model_path=_openable(self._path), _model_bytes=self._bytes)
            self._set(_sess_options=self.sess_options)
        if reported:
            recipe_options = options.from_load_options(reported, self.sess_options)
            self._set(_sess_options=recipe_options, _sess_options_initial=recipe_options)
        else:
            self._set(_sess_options=options.copy(self.sess_options))

    def _set(self, **attributes: Any) -> None:
        """Set attributes directly, since a subclass may have its own ``__setattr__``."""
        vars(self._session).update(attributes)


def _openable(path: Any) -> Any:
    """ORT takes a file name that is not UTF-8 only as bytes."""
    return os.fsencode(path) if isinstance(path, str) and not paths.is_utf8(path) else path


def _mark_first_run(native_session: Any, marker: CrashMarker) -> None:
    number, forget = id(native_session), _yet_to_run.pop
    _yet_to_run[number] = (ref(native_session, lambda _: forget(number, None)), marker)
    owner = type(native_session)
    for name in _RUNS:
        if name in vars(owner) and not hasattr(getattr(owner, name), "ortcache_original"):
            setattr(owner, name, _wrap_run(owner, name))


def _wrap_run(owner: type, name: str) -> Callable[..., Any]:
    """A run method that keeps a crash marker during a session's first run."""
    # Bound now, since a module's globals are gone while the interpreter ends.
    plain, yet_to_run, is_finalizing = getattr(owner, name), _yet_to_run, sys.is_finalizing

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        found = yet_to_run.get(id(self))
        marker_path = found[1].create() if found else None
        has_callback = name == "run_async" and len(args) > 2
        if marker_path and has_callback:
            args = (*args[:2], _removing(marker_path, args[2]), *args[3:])
        try:
            result = plain(self, *args, **kwargs)
            if has_callback:
                marker_path = None  # the run goes on, and its callback removes the marker
        finally:
            if found:
                holds.remove_marker(marker_path)
        # Only a run that went through counts as the first.
        yet_to_run.pop(id(self), None)
        if not (yet_to_run or is_finalizing()):
            _restore_run_methods(owner)
        return result

    vars(run).update(ortcache_original=vars(owner)[name], ortcache_wrapper=run)
    return run


def _removing(marker_path: str, callback: Callable[..., Any]) -> Callable[..., Any]:
    def done(*results: Any) -> Any:
        holds.remove_marker(marker_path)
        return callback(*results)

    return done


def _restore_run_methods(owner: type) -> None:
    for name in _RUNS:
        method: Any = vars(owner).get(name)
        # A wrapper that somebody has put around ours has copied its attributes, and must stay.
        if getattr(method, "ortcache_wrapper", False) is method:
            setattr(owner, name, vars(method)["ortcache_original"])
