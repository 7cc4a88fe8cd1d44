"""Puts ``ortcache.install()`` in force once a Python that ``ortcache run`` started has onnxruntime.

Then it steps aside for the app's own ``sitecustomize``. Every interpreter below the command reads
this file, so it keeps to what Python 2.7 accepts. Until onnxruntime is imported it imports nothing,
which would cost time, and hide a module of the app's that has the same name.

In an enabled environment, ``hook.py`` loads this file under another name and calls ``make_finder``.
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
# An app's own client is used if it has one of these, and otherwise ours. Under `run`, any but
# release 0.1.0's will do. With no variables, it must know of hooks, or have its own daemon.
USABLE_UNDER_RUN = ("/guest.py",)
USABLE_WHEN_ENABLED = ("/_api.py", "/daemon")


class _Finder:
    def __init__(self, marks_of_a_usable_client):
        # type: (tuple[str, ...]) -> None
        self.marks = marks_of_a_usable_client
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
            folder = os.path.dirname(spec.origin) if spec and spec.origin else None
            is_usable = folder and any(os.path.exists(folder + mark) for mark in self.marks)
            return spec if is_usable else _our_client()
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self.install)
        return spec

    def install(self):
        # type: () -> None
        try:
            if _is_disabled():
                return
            for name in NEEDED:
                if not _is_standard(name):
                    raise ImportError("the app has its own module named " + name)
            __import__("ortcache").install()
        except Exception as error:  # the app then runs without us
            _log("the client could not be installed: " + repr(error))


class _Loader:
    """Stands for the real loader, which others may share, until the module runs."""

    def __init__(self, real, install):
        # type: (Any, Any) -> None
        self._real, self._install = real, install

    def __getattr__(self, name):
        # type: (str) -> Any
        return getattr(object.__getattribute__(self, "_real"), name)

    def exec_module(self, module):
        # type: (Any) -> None
        for owner, name in ((module, "__loader__"), (module.__spec__, "loader")):
            if getattr(owner, name, None) is self:
                setattr(owner, name, self._real)
        self._real.exec_module(module)
        self._install()


def make_finder(python, defaults):
    # type: (str, dict[str, str]) -> Any
    """Return the finder for an enabled environment, and add what `run` would have set.

    Hooks of earlier releases call this too, so its parameters must not change.
    """
    defaults.update(ORTCACHE_DAEMON_PYTHON=python, ORTCACHE_BYTES="1")
    return _Finder(USABLE_WHEN_ENABLED)


def _is_disabled():
    # type: () -> bool
    return os.environ.get("ORTCACHE_DISABLE", "").strip(SPACES).lower() not in NO


def _log(text):
    # type: (str) -> None
    """Write to ORTCACHE_LOG without the client, for when the client cannot be imported."""
    try:
        if os.environ.get("ORTCACHE_LOG"):
            import importlib.util

            file = os.path.join(os.path.dirname(HERE), "_common", "log.py")
            spec = importlib.util.spec_from_file_location("_ortcache_log", file)  # type: Any
            log = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(log)
            log.write(text)
    except Exception:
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
    if sys.version_info >= OLDEST_PYTHON and not _is_disabled():
        _finder = _Finder(USABLE_UNDER_RUN)
        sys.meta_path.insert(0, _finder)
        # A .pth file may have imported it already.
        if "onnxruntime" in sys.modules:
            _finder.install()
    _run_the_apps_own()
