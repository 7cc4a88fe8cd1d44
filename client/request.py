"""Describing what an app asks for. The client only reports; the daemon judges."""

from __future__ import annotations

import functools
import os
import sys
import warnings

from ortcache import environment, options
from ortcache.protocol import OrtcacheError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_TABLES = {
    "add_session_config_entry": "config_entries",
    "add_free_dimension_override_by_name": "dimensions",
    "add_free_dimension_override_by_denotation": "denotations",
}
_UNKNOWN_HISTORY = (
    "ortcache cannot tell what was set on this SessionOptions, so the cache is bypassed; "
    "create it with ortcache.SessionOptions() instead"
)

seeded = False  # set by the patched `set_seed`
_warned = False


def warn(message: str, depth: int) -> None:
    """Where warnings are errors, ours must not stop an app that would run without us."""
    try:
        warnings.warn(message, stacklevel=depth + 1)
    except UserWarning:
        print(f"ortcache: {message}", file=sys.stderr)


def describe(
    sess_options: Any, providers: Any, provider_options: Any, kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The protocol's ``ask`` for these ``InferenceSession`` arguments."""
    is_python = os.path.basename(sys.executable or "").lower().startswith("py")
    if getattr(sys, "frozen", False) or "__compiled__" in globals() or not is_python:
        raise OrtcacheError("a frozen or embedded app has no interpreter that could build for it")
    import onnxruntime

    ask: dict[str, Any] = {
        "python": sys.executable,
        "env": environment.current(),
        "runtime": {**_runtime(), "providers": onnxruntime.get_available_providers()},
    }
    if sess_options is not None:
        ask.update(_session_options(sess_options))
    if named := named_providers(providers, provider_options):
        if "providers" in ask:
            raise OrtcacheError("providers are given both as an argument and in SessionOptions")
        ask["providers"] = [
            {"name": name, "options": given, "library": _plugin_library(name)}
            for name, given in named.items()
        ]
    for name, value in kwargs.items():
        if name == "disabled_optimizers":
            ask[name] = sorted(value or ())
        elif name != "enable_fallback" and value:
            ask.setdefault("opaque", []).append(name)
    if seeded:
        ask["seeded"] = True
    return ask


def named_providers(providers: Any, provider_options: Any) -> dict[str, dict[str, str]]:
    """ORT's two ways to pass providers, as one. Whatever else it takes or refuses is left to it."""
    if providers is None:
        return {}
    try:
        if not isinstance(providers, (list, tuple)):
            raise TypeError
        if provider_options is not None:
            providers = list(zip(providers, provider_options, strict=True))
        named: dict[str, dict[str, str]] = {}
        for entry in providers:
            name, given = entry if isinstance(entry, tuple) else (entry, {})
            if not isinstance(name, str):
                raise TypeError
            named.setdefault(name, {str(key): str(value) for key, value in given.items()})
    except (TypeError, ValueError, AttributeError):
        raise OrtcacheError("the providers are not a list of names with their options") from None
    return named


@functools.cache
def _runtime() -> dict[str, str]:
    import onnxruntime

    return {
        "version": onnxruntime.__version__,
        "package": getattr(onnxruntime, "package_name", ""),
        "build": onnxruntime.get_build_info(),
        "folder": os.path.dirname(os.path.abspath(onnxruntime.__file__)),
    }


def _session_options(sess_options: Any) -> dict[str, Any]:
    global _warned
    calls = options.history(sess_options)
    if calls is None:
        if not _warned:
            _warned = True
            warn(_UNKNOWN_HISTORY, depth=6)
        return {"unrecorded": True}
    told: dict[str, Any] = {"session_options": options.attributes(sess_options)}
    for name, args, kwargs in calls:
        table = _TABLES.get(name)
        if table and not kwargs:
            key, value = args
            entries = told.setdefault(table, {})
            if table == "config_entries":
                entries[key] = value
            elif entries.setdefault(key, int(value)) != value:
                told.setdefault("opaque", []).append(f"{name} with two sizes for {key}")
        elif name == "add_provider_for_devices" and not kwargs:
            devices, given = args
            provider = {
                "name": devices[0].ep_name,
                "options": given,
                "library": devices[0].ep_metadata.get("library_path"),
                "devices": [[d.device.vendor_id, d.device.device_id] for d in devices],
            }
            told.setdefault("providers", []).append(provider)
        else:
            told.setdefault("opaque", []).append(name)
    return told


def _plugin_library(name: str) -> str | None:
    import onnxruntime

    if name == "CPUExecutionProvider" or not hasattr(onnxruntime, "get_ep_devices"):
        return None
    devices = (device for device in onnxruntime.get_ep_devices() if device.ep_name == name)
    return next((device.ep_metadata.get("library_path") for device in devices), None)
