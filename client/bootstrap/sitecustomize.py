"""Puts ``ortcache.install()`` in force in any Python that ``ortcache run`` starts.

Then it steps aside for the app's own ``sitecustomize``. Every interpreter below the command reads
this file, so it keeps to what Python 2.7 accepts.
"""

import os
import sys

OLDEST_PYTHON = (3, 10)


def _install(here):
    # type: (str) -> None
    import importlib.util

    spec = importlib.util.find_spec("ortcache")
    if spec is None or spec.origin is None:
        # The client's folder alone: the rest of our site-packages must not leak into the app.
        client = os.path.join(os.path.dirname(here), "__init__.py")
        spec = importlib.util.spec_from_file_location("ortcache", client)
        assert spec and spec.loader
        sys.modules["ortcache"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    importlib.import_module("ortcache").install()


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


def _main():
    # type: () -> None
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if os.path.normpath(entry) != here]
    disabled = os.environ.get("ORTCACHE_DISABLE", "").lower() not in ("", "0", "false", "no")
    if sys.version_info >= OLDEST_PYTHON and not disabled:
        try:
            _install(here)
        except Exception:  # the app then runs without us
            sys.modules.pop("ortcache", None)
    _run_the_apps_own()


if __name__ == "sitecustomize":
    _main()
