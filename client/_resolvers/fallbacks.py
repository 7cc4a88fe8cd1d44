"""Remembering which of a request's providers do not start, so that ORT's fallback is cached.

onnxruntime-gpu always lists TensorRT and CUDA. If one cannot start, ORT either warns and goes on
without it, or raises an error, after which its constructor tries again with other providers. Only
the app's own process can tell, since it may have loaded libraries that no worker has.

So a session notes what happened in a small file. Later lookups omit those providers, but ORT still
receives them. So it prints its usual warnings, and a provider that works again is noticed at once.
"""

from __future__ import annotations

import os
import sys

from ortcache import _host
from ortcache._common import paths
from ortcache._common.embedding import reraise_app_exception
from ortcache._common.protocol import CPU_PROVIDERS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

    from ortcache._common.messages import Ask

# The whole content of a note if ORT raised an error.
_RAISES = "raises"
RAISED_BEFORE = "its provider raised an error at the last start, so no lookup was made"


class Fallback:
    def __init__(self, ask: Ask) -> None:
        self._ask, runtime = ask, ask["runtime"]
        # Importing torch loads the CUDA libraries, so an app that does so has its own note.
        situation = (runtime["folder"], ask["providers"], ask["env"], "torch" in sys.modules)
        self._name = paths.name_for(repr(situation))
        self._noted: list[str] = []
        try:
            file = f"{paths.cache_dir()}/{paths.FALLBACKS}/{self._name}"
            if os.path.exists(file):
                with open(file, "rb", opener=_host.open_file) as note:
                    self._noted = note.read().decode().split()
        except Exception as error:
            reraise_app_exception(error)

    @property
    def raises(self) -> bool:
        return _RAISES in self._noted

    @property
    def unstarted(self) -> list[str]:
        return [one["name"] for one in self._ask["providers"] if one["name"] in self._noted]

    def reduced_ask(self) -> Ask:
        """The request for the session that ORT is expected to make."""
        providers = [one for one in self._ask["providers"] if one["name"] not in self._noted]
        return {**self._ask, "providers": providers}

    def note_error(self) -> None:
        self._note([_RAISES])

    def note_started(self, started: Collection[str]) -> bool:
        """Return whether the set of providers that did not start has changed."""
        before, listed = self.unstarted, self._ask["runtime"]["providers"]
        names = (one["name"] for one in self._ask["providers"] if one["name"] not in CPU_PROVIDERS)
        self._note([name for name in names if name in listed and name not in started])
        return self.unstarted != before

    def _note(self, words: list[str]) -> None:
        if words == self._noted:
            return
        self._noted = words
        try:
            if not paths.is_ours_to_write(root := paths.cache_dir()):
                return
            _host.make_folder(folder := f"{root}/{paths.FALLBACKS}")
            # A note that is half written or lost costs one plain load.
            with open(f"{folder}/{self._name}", "wb", opener=_host.open_file) as note:
                note.write(" ".join(words).encode())
        except Exception as error:
            reraise_app_exception(error)
