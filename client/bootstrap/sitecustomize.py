"""Puts ``ortcache.install()`` in force once a Python that ``ortcache run`` started has onnxruntime.

Then it steps aside for the app's own ``sitecustomize``. Every interpreter below the command reads
this file, so it keeps to what Python 2.7 accepts. Until onnxruntime is imported it imports nothing,
which would cost time, and hide a module of the app's that has the same name.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any  # noqa: F401 - for the type comments

OLDEST_PYTHON = (3, 10)
HERE = os.path.dirname(__file__)
# What the client imports, beyond what onnxruntime has.
NEEDED = ("_json", "ctypes") if os.name == "nt" else ("_json", "_socket", "fcntl")
# As in the client's ``environment``.
NO = ("", "0", "false", "no", "off")
SPACES = " \t\n\r\f\v"


class _Finder:
    def __init__(self):
        # type: () -> None
        # Other import hooks ask every finder in their turn too.
        self.searching = set()  # type: set[str]

    def find_spec(self, name, path=None, target=None):
        # type: (str, Any, Any) -> Any
        if name not in ("onnxruntime", "ortcache") or name in self.searching:
            return None
        self.searching.add(name)
        try:
            spec = _find(name)
        finally:
            self.searching.discard(name)
        if name == "ortcache":
            # The app's own client will do, unless it is release 0.1.0's.
            folder = os.path.dirname(spec.origin) if spec and spec.origin else None
            return spec if folder and os.path.exists(folder + "/guest.py") else _our_client()
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)
        return spec


class _Loader:
    """Stands for the real loader, which others may share, until the module runs."""

    def __init__(self, real):
        # type: (Any) -> None
        self._real = real

    def __getattr__(self, name):
        # type: (str) -> Any
        return getattr(object.__getattribute__(self, "_real"), name)

    def exec_module(self, module):
        # type: (Any) -> None
        for owner, name in ((module, "__loader__"), (module.__spec__, "loader")):
            if getattr(owner, name, None) is self:
                setattr(owner, name, self._real)
        self._real.exec_module(module)
        try:
            if all(map(_is_standard, NEEDED)):
                __import__("ortcache").install()
        except Exception:  # the app then runs without us
            pass


def _find(name):
    # type: (str) -> Any
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    return next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)


def _is_standard(name):
    # type: (str) -> bool
    origin = _find(name).origin
    library = os.path.normcase(os.path.dirname(os.__file__))
    return origin in ("built-in", "frozen") or os.path.normcase(origin).startswith(library)


def _our_client():
    # type: () -> Any
    """Its folder alone: the rest of our site-packages must not leak into the app."""
    import importlib.util

    file = os.path.join(os.path.dirname(HERE), "__init__.py")
    return importlib.util.spec_from_file_location("ortcache", file)


def _run_the_apps_own():
    # type: () -> None
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if not str(error).rstrip("'").endswith("sitecustomize"):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)
        # Python 2 would clear a module that nothing refers to, while it still runs.
        globals()["_ours"] = ours


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.normpath(entry) != HERE]
    _disabled = os.environ.get("ORTCACHE_DISABLE", "").strip(SPACES).lower() not in NO
    if sys.version_info >= OLDEST_PYTHON and not _disabled:
        sys.meta_path.insert(0, _Finder())
        # A .pth file may have imported it already.
        if "onnxruntime" in sys.modules:
            __import__("ortcache").install()
    _run_the_apps_own()
