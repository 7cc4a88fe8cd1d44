"""``install()``: onnxruntime's own classes go through the cache.

The classes are changed in place and not replaced, so ``isinstance``, subclasses and names that
were imported earlier all keep working. A stand-in for onnxruntime is left alone.
"""

from __future__ import annotations

import functools
import sys

from ortcache import asking, binding, guest, loading, options, request

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any


def install() -> None:
    """From now on, ``InferenceSession`` and ``SessionOptions`` do what ortcache's do."""
    if not _patch() and _AfterImport not in sys.meta_path:
        sys.meta_path.insert(0, _AfterImport)


class _AfterImport:
    """Patches onnxruntime once the app imports it, so that other programs pay nothing."""

    # Other import hooks ask every finder in their turn too.
    searching = False

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "onnxruntime" or cls.searching:
            return None
        cls.searching = True
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            cls.searching = False
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands for the real loader, which others may share, until the module runs."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)

    def exec_module(self, module: Any) -> None:
        for owner, name in ((module, "__loader__"), (module.__spec__, "loader")):
            if getattr(owner, name, None) is self:
                setattr(owner, name, self._real)
        self._real.exec_module(module)
        _patch()


def _patch() -> bool:
    """Return whether onnxruntime is there."""
    if not (session_class := binding.session_class()):
        return False
    try:
        if guest.is_disabled():
            session_class.ortcache = loading.unserved(asking.DISABLED)
        else:
            _patch_constructor(session_class)
            _patch_set_seed(native := binding.native())
            for name, method in options.recording_methods(native.SessionOptions):
                setattr(native.SessionOptions, name, method)
    except Exception as error:  # its sessions then say that this release is unknown
        guest.let_through(error)
    return True


def _patch_constructor(session_class: Any) -> None:
    inner, is_finalizing = session_class.__init__, sys.is_finalizing
    if hasattr(inner, "ortcache"):
        return

    @functools.wraps(inner)
    def init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        wait, recipe = kwargs.pop("wait", None), kwargs.pop("recipe", None)
        if is_finalizing() or loading.is_intercepted(self):
            inner(self, *args, **kwargs)
        else:
            call = loading.SessionCall(kwargs, wait, recipe)
            call.construct(self, lambda: inner(self, *args, **kwargs))

    init.ortcache = True  # type: ignore[attr-defined]
    session_class.__init__ = init


def _patch_set_seed(native: Any) -> None:
    package: Any = sys.modules["onnxruntime"]
    inner = getattr(package, "set_seed", native.set_seed)
    if hasattr(inner, "ortcache"):
        return

    @functools.wraps(inner)
    def set_seed(*args: Any, **kwargs: Any) -> Any:
        request.seeded = True
        return inner(*args, **kwargs)

    set_seed.ortcache = True  # type: ignore[attr-defined]
    package.set_seed = set_seed
