"""The list of the environments that `ortcache enable` has turned on, as one small file for each.

The hook in an environment works without this list, which only serves `status`, `doctor` and
`watch`. `status` imports this module, so it needs only the standard library.
"""

import contextlib
import json
import os
from typing import NamedTuple

from ortcache._common import paths

FOLDER = "enabled-v1"


class Environment(NamedTuple):
    prefix: str
    python: str
    # Its site-packages.
    site: str

    @property
    def pth_file(self) -> str:
        return os.path.join(self.site, f"{paths.HOOK}.pth")

    @property
    def hook_file(self) -> str:
        return os.path.join(self.site, f"{paths.HOOK}.py")

    def has_hook(self) -> bool:
        """False once the environment has been deleted, or made anew."""
        return os.path.exists(self.pth_file)


def file_for(root: str, prefix: str) -> str:
    return os.path.join(root, FOLDER, paths.name_for(os.path.normcase(os.path.realpath(prefix))))


def read(root: str) -> list[Environment]:
    """Return the environments listed in this cache folder. A damaged entry is left out."""
    found = []
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(os.path.join(root, FOLDER))):
            with contextlib.suppress(OSError, ValueError, TypeError), open(entry, "rb") as file:
                found.append(Environment(*map(os.fspath, json.load(file))))
    return sorted(found)
