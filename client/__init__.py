"""ccache for ONNX Runtime: ``ortcache.session(path)`` is ``InferenceSession(path)``, sooner.

Apps import this package, so it needs only the standard library, patches nothing by itself, and
imports onnxruntime no sooner than it must. The names in ``__all__`` are its whole public API.

Every app pays for this import, at about 0.1 ms for each module. So the client does not import
``typing``, ``dataclasses`` or ``json`` at run time, and what a hit from the daemon does not need is
imported when it is first used. ``docs/architecture.md`` describes the private packages.
"""

from __future__ import annotations

import sys as _sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from onnxruntime import SessionOptions

    from ortcache._api import Lookup, install, lookup, session
    from ortcache._common import VERSION as __version__

__all__ = ["Lookup", "SessionOptions", "__version__", "install", "lookup", "session"]


def _import_api() -> None:
    from time import thread_time

    started = thread_time()
    from ortcache import _api, _call, _common

    _call.import_seconds = thread_time() - started
    globals().update(lookup=_api.lookup, session=_api.session, install=_api.install)
    globals().update(Lookup=_api.Lookup, __version__=_common.VERSION)


def __getattr__(name: str) -> object:
    if name == "SessionOptions":
        from ortcache._ort.options import recording_class

        return recording_class()
    if name in __all__:
        _import_api()
        return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _is_our_command() -> bool:
    words = getattr(_sys, "argv", None)
    names = ("/ortcache", "\\ortcache", "\\ortcache.exe")
    return bool(words) and type(words) is list and str(words[0]).endswith(names)


# An app gets the API now, before it can patch the file system or drop its rights. The command line
# needs little of it, and `ortcache run` has no time for the rest.
if not _is_our_command():
    _import_api()
