"""Describing the arguments of ``InferenceSession`` as the protocol's ``ask``.

The client only reports what it finds. The daemon judges what can be cached.
"""

from __future__ import annotations

import os
import sys

from ortcache import _host, _ort
from ortcache._common import cached, environment, paths
from ortcache._common.protocol import CPU_PROVIDERS, OrtcacheError, with_absolute_files
from ortcache._ort import options

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from ortcache._common.messages import Ask, Provider, Runtime

    Providers = Sequence[str | tuple[str, dict[Any, Any]]] | None
    ProviderOptions = Sequence[dict[Any, Any]] | None

# Any other keyword that is set has an effect that we cannot describe.
_KNOWN_ARGUMENTS = (
    "path_or_bytes",
    "sess_options",
    "providers",
    "provider_options",
    "enable_fallback",
)

LIBRARY_CHANGED = "%s has changed since this process loaded it"

# Set once the app has called ``onnxruntime.set_seed``.
is_seeded = False


def describe(
    sess_options: Any,
    providers: Providers,
    provider_options: ProviderOptions,
    kwargs: dict[str, Any],
) -> Ask:
    if "onnxruntime" not in sys.modules:
        import onnxruntime  # noqa: F401 - a lookup may come before the app's own import
    if not (native := _ort.native()):
        raise OrtcacheError("what was imported as onnxruntime is a stand-in")
    runtime = _runtime().copy()
    runtime["providers"] = native.get_available_providers()  # a plugin may have been added
    ask: Ask = {"python": _python(sys.executable), "env": environment.current(), "runtime": runtime}
    numpy = getattr(sys.modules.get("numpy"), "__file__", None)
    if numpy and (site := _numpy_site(numpy)):
        ask["numpy_site"] = site
    if sess_options is not None:
        _add_session_options(ask, sess_options)
    if named := named_providers(providers, provider_options):
        if "providers" in ask:
            raise OrtcacheError("providers are given both as an argument and in SessionOptions")
        ask["providers"] = [_provider(name, given) for name, given in named.items()]
    for name, value in kwargs.items():
        if name == "disabled_optimizers" and value:
            ask["disabled_optimizers"] = sorted(value)
        elif name not in _KNOWN_ARGUMENTS and value:
            ask.setdefault("opaque", []).append(name)
    if is_seeded:
        ask["seeded"] = True
    return ask


def named_providers(providers: Any, provider_options: Any) -> dict[str, dict[str, str]]:
    """The options of each provider, from either of the two ways in which ORT takes them.

    Raises OrtcacheError for anything else, which is left to ORT to take or refuse.
    """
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


def _provider(name: str, given: dict[str, str]) -> Provider:
    if name == CPU_PROVIDERS[0]:
        return {"name": name, "options": given}
    from ortcache._ort import plugins

    return {
        "name": name,
        "options": with_absolute_files(given),
        **plugins.by_name(_ort.native(), name),
    }


@cached
def _python(executable: str) -> str:
    """The interpreter to build with. It is cached by ``executable``, which an app may change."""
    return paths.lasting_python(_runtime()["folder"])


@cached
def _numpy_site(file: str) -> str | None:
    """The folder that holds numpy, unless onnxruntime lies there too."""
    site = os.path.dirname(os.path.dirname(os.path.abspath(file)))
    return None if site == os.path.dirname(_runtime()["folder"]) else site


@cached
def _runtime() -> Runtime:
    import onnxruntime

    runtime: Runtime = {
        "version": onnxruntime.__version__,
        "package": getattr(onnxruntime, "package_name", ""),
        "build": _ort.native().get_build_info(),
        "folder": os.path.dirname(os.path.dirname(os.path.abspath(_ort.native().__file__))),
        "providers": [],
    }
    if machine := _host.process_architecture():
        runtime["machine"] = machine
    return runtime


def _add_session_options(ask: Ask, sess_options: Any) -> None:
    calls = options.history(sess_options)
    if calls is None:
        ask["unrecorded"] = True
        return
    ask["session_options"] = options.attributes(sess_options)
    for name, args, kwargs in calls:
        if kwargs:
            ask.setdefault("opaque", []).append(name)
        elif name == "add_session_config_entry":
            ask.setdefault("config_entries", {})[args[0]] = args[1]
        elif name == "add_free_dimension_override_by_name":
            _add_size(ask, ask.setdefault("dimensions", {}), name, *args)
        elif name == "add_free_dimension_override_by_denotation":
            _add_size(ask, ask.setdefault("denotations", {}), name, *args)
        elif name == options.REGISTER and args[0] in options.registered:
            if _host.signature(args[0]) != options.registered[args[0]]:
                raise OrtcacheError(LIBRARY_CHANGED % args[0])
            ask.setdefault("custom_ops", []).append(args[0])
        elif name == options.REGISTER:
            ask.setdefault("opaque", []).append(f"{name} with a bare name")
        elif name == "add_provider_for_devices":
            from ortcache._ort import plugins

            devices, given = args
            provider: Provider = {"name": devices[0].ep_name, "options": with_absolute_files(given)}
            provider.update(plugins.by_devices(_ort.native(), devices))  # type: ignore[typeddict-item]
            ask.setdefault("providers", []).append(provider)
        else:
            ask.setdefault("opaque", []).append(name)


def _add_size(ask: Ask, sizes: dict[str, int], method: str, dimension: str, size: Any) -> None:
    if sizes.setdefault(dimension, int(size)) != size:
        ask.setdefault("opaque", []).append(f"{method} with two sizes for {dimension}")
