"""Puts this environment's onnxruntime sessions through ortcache.

`ortcache enable` copies this file into an environment, with a .pth file that imports it, and
`ortcache disable` removes both. Every start of Python runs it, so it only adds an import hook.

The copy is never upgraded. So it does no more than find the installed ortcache when the app imports
onnxruntime, and leaves the rest to that. If ortcache has been uninstalled, it does nothing.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

# `enable` fills these in: the paths of ortcache's "package", "python" and "command", and
# ORTCACHE_DIR and ORTCACHE_CONFIG if they were set when it ran.
INSTALLATION: "dict[str, str]" = {}
USERS_VARIABLES: "dict[str, str]" = {}

# The client uses these values for the variables that are not set.
defaults: "dict[str, str]" = {}


class _Hook:
    def __init__(self) -> None:
        self._finder: Any = None

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in ("onnxruntime", "ortcache"):
            return None
        self._finder = self._finder or _load_finder()
        return self._finder and self._finder.find_spec(name, path, target)


def _installations() -> "Iterator[tuple[str, str]]":
    """Yield each place where the package may be, with its interpreter.

    An upgrade may change the version of Python, or the target of the command's symlink.
    """
    yield INSTALLATION["package"], INSTALLATION["python"]
    for program in (INSTALLATION["python"], os.path.realpath(INSTALLATION["command"])):
        prefix = os.path.dirname(os.path.dirname(program))
        for version in os.listdir(f"{prefix}/lib") if os.path.isdir(f"{prefix}/lib") else ():
            yield f"{prefix}/lib/{version}/site-packages/ortcache", f"{prefix}/bin/python"


def _load_finder() -> "Any":
    try:
        import importlib.util

        for package, python in _installations():
            file = os.path.join(package, "bootstrap", "sitecustomize.py")
            if os.path.exists(file) and os.path.exists(python):
                spec: Any = importlib.util.spec_from_file_location("_ortcache_bootstrap", file)
                spec.loader.exec_module(bootstrap := importlib.util.module_from_spec(spec))
                # A cache is one user's, so the saved variables apply only to this file's owner.
                is_same_user = (
                    not hasattr(os, "geteuid") or os.geteuid() == os.stat(__file__).st_uid
                )
                defaults.update(USERS_VARIABLES if is_same_user else {})
                return bootstrap.make_finder(python, defaults)
    except Exception:  # the app then runs without ortcache
        pass
    return None


if INSTALLATION:
    sys.meta_path.insert(0, _Hook())
    # An earlier .pth file may have imported onnxruntime.
    if "onnxruntime" in sys.modules and (_finder := _load_finder()):
        _finder.install()
