"""Which files below a folder are models."""

import fnmatch
import os
import re
from collections.abc import Iterable, Iterator

from ortcache.config.settings import Watch

# .no_exist is where a Hugging Face cache notes absent files, as empty ones under their names.
SKIPPED_NAMES = frozenset(
    (
        ".git",
        ".hg",
        ".svn",
        ".venv",
        ".tox",
        "node_modules",
        "site-packages",
        "__pycache__",
        ".no_exist",
    )
)
# A folder that holds one of these is a Python environment, or the store of some ortcache.
MARKERS = frozenset(("pyvenv.cfg", "conda-meta", "artifacts-v1"))


class _Globs:
    """A glob with a slash matches the path below the root, and any other the name alone."""

    def __init__(self, globs: Iterable[str]) -> None:
        globs = [glob.removeprefix("./").rstrip("/") for glob in globs]
        self._name = _compiled(glob for glob in globs if "/" not in glob)
        whole = [glob.lstrip("/") for glob in globs if "/" in glob]
        self._path = _compiled([*whole, *(glob.replace("**/", "") for glob in whole)])

    def match(self, below: str, name: str) -> bool:
        return bool(self._name.match(name) or self._path.match(below + name))


def _compiled(globs: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)", re.IGNORECASE)


class Tree:
    def __init__(self, root: str, settings: Watch) -> None:
        self.root = root
        self.prefix = os.path.join(root, "")
        self._include = _Globs(settings.include)
        self._exclude = _Globs((*settings.exclude, "._*"))  # macOS's resource forks

    def models(self) -> Iterator[str]:
        """Follows links to folders, after the real ones, and visits no folder twice."""
        visited = set()
        folders, links = [""], list[str]()
        while folders or links:
            below = (folders or links).pop()
            try:
                found = os.stat(self.prefix + below)
                if (found.st_dev, found.st_ino) in visited:
                    continue
                visited.add((found.st_dev, found.st_ino))
                entries = list(os.scandir(self.prefix + below))
            except OSError:
                continue
            if below and any(entry.name in MARKERS for entry in entries):
                continue
            for entry in entries:
                if not _is_folder(entry):
                    if self._takes(below, entry.name):
                        yield self.prefix + below + entry.name
                elif self._enters(below, entry.name):
                    (links if entry.is_symlink() else folders).append(f"{below}{entry.name}/")

    def holds(self, path: str, *, folder: bool = False, on_disk: bool = True) -> bool:
        """Whether a scan would find it. Without ``on_disk``, only the names are judged."""
        if not path.startswith(self.prefix):
            return False
        *parents, name = path.removeprefix(self.prefix).split("/")
        below = ""
        for parent in [*parents, name] if folder else parents:
            if not self._enters(below, parent):
                return False
            below += parent + "/"
            if on_disk and any(os.path.exists(self.prefix + below + marker) for marker in MARKERS):
                return False
        return folder or self._takes(below, name)

    def _takes(self, below: str, name: str) -> bool:
        return self._include.match(below, name) and not self._exclude.match(below, name)

    def _enters(self, below: str, name: str) -> bool:
        return name not in SKIPPED_NAMES and not self._exclude.match(below, name)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that points at itself
        return False
