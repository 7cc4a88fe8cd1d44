"""Puts ``ortcache.install()`` in force in any Python that ``ortcache run`` starts.

Then it steps aside for the app's own ``sitecustomize``. Every interpreter below the command reads
this file, so it keeps to syntax that old ones accept.
"""

import importlib.util
import os
import sys

HERE = os.path.dirname(os.path.abspath(__file__))
OLDEST_PYTHON = (3, 10)


def _install() -> None:
    spec = importlib.util.find_spec("ortcache")
    if spec is None or spec.origin is None:
        # The client's folder alone: the rest of our site-packages must not leak into the app.
        client = os.path.join(os.path.dirname(HERE), "__init__.py")
        spec = importlib.util.spec_from_file_location("ortcache", client)
        assert spec and spec.loader
        sys.modules["ortcache"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    importlib.import_module("ortcache").install()


def _run_the_apps_own() -> None:
    ours = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    else:
        sys.modules["sitecustomize"] = ours


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != HERE]
    try:
        if sys.version_info >= OLDEST_PYTHON:
            _install()
    finally:
        _run_the_apps_own()
