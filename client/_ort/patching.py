"""Patching onnxruntime's classes for ``install()``.

The classes are changed in place and not replaced, so ``isinstance``, subclasses and names that
were imported earlier all keep working. A stand-in for onnxruntime is left alone.
"""

from __future__ import annotations

import functools
import sys

from ortcache import _ort
from ortcache._common import environment
from ortcache._common.embedding import reraise_app_exception
from ortcache._ort import describing, options
from ortcache._ort.loader import intercepted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any

    # Is given the new object, its constructor, and the app's keywords, ``wait`` and ``recipe``.
    Construct = Callable[[Any, Callable[[], None], dict[str, Any], Any, Any], None]


def install(construct: Construct, disabled: object) -> None:
    """Patch onnxruntime, now or when it is imported.

    If the cache is disabled, sessions only get ``disabled`` as their ``ortcache`` attribute.
    """
    patch = functools.partial(_patch, construct, disabled)
    if not patch() and not any(type(finder) is _ImportHook for finder in sys.meta_path):
        sys.meta_path.insert(0, _ImportHook(patch))


class _ImportHook:
    """Patches onnxruntime once the app imports it, so that other programs pay nothing."""

    def __init__(self, patch: Callable[[], object]) -> None:
        self._patch = patch
        # Other import hooks ask every finder in their turn too.
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "onnxruntime" or self._is_searching:
            return None
        self._is_searching = True
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._is_searching = False
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _ModuleLoader(spec.loader, self._patch)  # type: ignore[assignment]
        return spec


class _ModuleLoader:
    """Stands for the real loader, which others may share, until the module runs."""

    def __init__(self, real: Any, patch: Callable[[], object]) -> None:
        self._real, self._patch = real, patch

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)

    def exec_module(self, module: Any) -> None:
        for owner, name in ((module, "__loader__"), (module.__spec__, "loader")):
            if getattr(owner, name, None) is self:
                setattr(owner, name, self._real)
        self._real.exec_module(module)
        self._patch()


def _patch(construct: Construct, disabled: object) -> bool:
    """Return whether onnxruntime has been imported."""
    if not (session_class := _ort.session_class()):
        return False
    try:
        if environment.is_disabled():
            session_class.ortcache = disabled
        else:
            _patch_constructor(session_class, construct)
            _patch_set_seed(native := _ort.native())
            for name, method in options.recording_methods(native.SessionOptions):
                setattr(native.SessionOptions, name, method)
    except Exception as error:  # its sessions then say that this release is unknown
        reraise_app_exception(error)
    return True


def _patch_constructor(session_class: Any, construct: Construct) -> None:
    # These are bound now, since a module's globals are gone while the interpreter ends.
    inner, is_finalizing = session_class.__init__, sys.is_finalizing
    if hasattr(inner, "ortcache"):
        return

    @functools.wraps(inner)
    def init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        wait, recipe = kwargs.pop("wait", None), kwargs.pop("recipe", None)
        if is_finalizing() or id(self) in intercepted:
            inner(self, *args, **kwargs)
        else:
            construct(self, lambda: inner(self, *args, **kwargs), kwargs, wait, recipe)

    init.ortcache = True  # type: ignore[attr-defined]
    session_class.__init__ = init


def _patch_set_seed(native: Any) -> None:
    """ORT cannot tell afterwards whether it was called."""
    package: Any = sys.modules["onnxruntime"]
    inner = getattr(package, "set_seed", native.set_seed)
    if hasattr(inner, "ortcache"):
        return

    @functools.wraps(inner)
    def set_seed(*args: Any, **kwargs: Any) -> Any:
        describing.is_seeded = True
        return inner(*args, **kwargs)

    set_seed.ortcache = True  # type: ignore[attr-defined]
    package.set_seed = set_seed
