"""``install()``: onnxruntime's own classes go through the cache.

The classes are changed in place and not replaced, so ``isinstance``, subclasses and names that
were imported earlier all keep working.
"""

from __future__ import annotations

import functools
import sys

from ortcache import options, request
from ortcache.loading import Wanted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any


def install() -> None:
    """From now on, ``InferenceSession`` and ``SessionOptions`` do what ortcache's do."""
    if module := sys.modules.get("onnxruntime"):
        _patch(module)
    elif _AfterImport not in sys.meta_path:
        sys.meta_path.insert(0, _AfterImport)


class _AfterImport:
    """Patches onnxruntime once the app imports it, so that other programs pay nothing."""

    searching = False

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "onnxruntime" or cls.searching:
            return None
        import importlib.util

        cls.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            cls.searching = False
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                if module.__name__ == name:
                    _patch(module)

            loader.exec_module = execute_and_patch
        return spec


def _patch(onnxruntime: Any) -> None:
    plain_init = onnxruntime.InferenceSession.__init__
    if hasattr(plain_init, "unpatched"):
        return
    plain_set_seed = onnxruntime.set_seed

    @functools.wraps(plain_init)
    def init(
        self: Any,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **kwargs: Any,
    ) -> None:
        wait, recipe = kwargs.pop("wait", None), kwargs.pop("recipe", None)
        wanted = Wanted(path_or_bytes, sess_options, providers, provider_options, kwargs, recipe)
        wanted.initialize(self, wait)

    @functools.wraps(plain_set_seed)
    def set_seed(seed: int) -> None:
        plain_set_seed(seed)
        request.seeded = True

    init.unpatched = plain_init  # type: ignore[attr-defined]
    onnxruntime.InferenceSession.__init__ = init
    onnxruntime.set_seed = set_seed
    for name, method in options.recording_methods(onnxruntime.SessionOptions):
        setattr(onnxruntime.SessionOptions, name, method)
