"""Decides which files below a watched folder are models, both for scans and for single events."""

import fnmatch
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from ortcache._common import bundle_format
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
# A folder that holds one of these is a Python environment, a store or a bundle.
EXCLUDED_FOLDER_MARKERS = frozenset(
    ("pyvenv.cfg", "conda-meta", "artifacts-v1", bundle_format.MARKER)
)
# macOS's resource forks, and the sample models in an environment that is itself the root.
_NEVER = ("._*", "**/site-packages/onnx/backend", "**/site-packages/onnxruntime")


def is_environment(folder: str) -> bool:
    return any(os.path.exists(f"{folder}/{name}") for name in ("pyvenv.cfg", "conda-meta"))


class _Globs:
    """A glob with a slash matches the path below the root, and any other the name alone."""

    def __init__(self, globs: Iterable[str]) -> None:
        globs = [glob.replace(os.sep, "/").removeprefix("./").rstrip("/") for glob in globs]
        self._name = _compiled(glob for glob in globs if "/" not in glob)
        whole = [glob.lstrip("/") for glob in globs if "/" in glob]
        self._path = _compiled([*whole, *(glob.replace("**/", "") for glob in whole)])

    def match(self, below: str, name: str) -> bool:
        return bool(self._name.match(name) or self._path.match(below.replace(os.sep, "/") + name))


def _compiled(globs: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)", re.IGNORECASE)


class Tree:
    def __init__(
        self, root: str, settings: Watch, include: Sequence[str] = (), exclude: Sequence[str] = ()
    ) -> None:
        """A folder's own ``include`` replaces that of the settings, and its ``exclude`` adds."""
        self.root, self.settings, self.globs = root, settings, (list(include), list(exclude))
        self.prefix = os.path.join(root, "")
        self._include = _Globs(include or settings.include)
        self._exclude = _Globs((*settings.exclude, *exclude, *_NEVER))

    def models(
        self, within: Iterable[str] = ("",), enter: Callable[[str], bool] = bool
    ) -> Iterator[str]:
        """Yield every model. Linked folders come after real ones, and none is visited twice.

        ``enter`` is called for each folder before it is listed, and returns False to skip it.
        """
        visited = set()
        folders, links = list(within), list[str]()
        while folders or links:
            below = (folders or links).pop()
            try:
                found = os.stat(self.prefix + below)
                # Some network shares give every folder the inode 0.
                if found.st_ino and (found.st_dev, found.st_ino) in visited:
                    continue
                visited.add((found.st_dev, found.st_ino))
                if (below and self._has_marker(below)) or not enter(self.prefix + below):
                    continue
                entries = list(os.scandir(self.prefix + below))
            except OSError:
                continue
            for entry in entries:
                if not _is_folder(entry):
                    if self._is_model(below, entry.name):
                        yield self.prefix + below + entry.name
                elif self._may_enter(below, entry.name):
                    pending = links if entry.is_symlink() else folders
                    pending.append(below + entry.name + os.sep)

    def includes(self, path: str, *, folder: bool = False) -> bool:
        """Whether a scan would find it. This runs for each event, so the cheap tests come first."""
        if not path.startswith(self.prefix):
            return False
        parents = path.removeprefix(self.prefix).split(os.sep)
        name = "" if folder else parents.pop()
        ancestors = list(itertools.accumulate((parent + os.sep for parent in parents), initial=""))
        return (
            (folder or self._is_model(ancestors[-1], name))
            and all(map(self._may_enter, ancestors, parents))
            and not any(map(self._has_marker, ancestors[1:]))
        )

    def _has_marker(self, below: str) -> bool:
        return any(
            os.access(self.prefix + below + name, os.F_OK) for name in EXCLUDED_FOLDER_MARKERS
        )

    def _is_model(self, below: str, name: str) -> bool:
        return self._include.match(below, name) and not self._exclude.match(below, name)

    def _may_enter(self, below: str, name: str) -> bool:
        is_skipped = name in SKIPPED_NAMES and not (
            name == "site-packages" and is_environment(self.root)
        )
        return not is_skipped and not self._exclude.match(below, name)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that points at itself
        return False
