"""Copying a model with its external data, so that a build reads exactly what was hashed.

A build reads its source for minutes. No check afterwards could tell that a symlink or a folder was
swapped and swapped back in that time, so the build reads a private copy instead.

Where a data location such as ``link/../w.data`` leads depends on the symlinks along it. So the copy
mirrors the real folders from the root down, with the links between them. Windows resolves ".." as
text and does not let every user create links, so there the copy consists of plain files.
"""

import os
from pathlib import Path
from typing import Any

from ortcache import host
from ortcache.model.errors import Unfinished
from ortcache.model.files import CHANGED, Files


def snapshot(files: list[Any], into: str) -> str:
    """Copy a model into the folder ``into``, and return the path of the copy.

    ``files`` holds the path and the signature of the model, and then of each data file. Raises
    ``Unfinished`` if any file no longer has its signature.
    """
    if not host.HAS_LINKS:
        return _plain_snapshot(files, into)
    model = files[0][0]
    folder = os.path.dirname(model)
    base = host.real_path(folder)
    copied: dict[str, tuple[int, ...]] = {}
    staged: list[str] = []
    for path, seen in files:
        *folders, name = path.removeprefix(folder).split("/")
        real = _mirror_folders(base, folders, into)
        copy = f"{into}{real}/{name}"
        # If the model is a symlink, ORT also accepts data beside the link's target.
        if path == model and (target := host.real_path(path)) != os.path.join(real, name):
            os.symlink(into + target, copy)
            os.makedirs(into + os.path.dirname(target), exist_ok=True)
        if (copy := host.real_path(copy)) not in copied:
            _copy(path, tuple(seen), copy)
            copied[copy] = tuple(seen)
        staged.append(into + base + "/" + path.removeprefix(folder).lstrip("/"))
    # Check that each location leads to the same file in the copy as in the original.
    for path, (_, seen) in zip(staged, files, strict=True):
        if copied.get(host.real_path(path)) != tuple(seen):
            raise Unfinished(CHANGED)
    return staged[0]


def _plain_snapshot(files: list[Any], into: str) -> str:
    """Copy the files without any links, for systems that resolve ".." as text."""
    folder = Path(files[0][0]).parent
    locations = [path.removeprefix(str(folder)).lstrip(os.sep) for path, _ in files]
    # A location such as "../models/w.data" leaves the folder and returns by name. So the copy keeps
    # the names of as many enclosing folders as any location can climb.
    depth = max(location.split(os.sep).count("..") for location in locations)
    enclosing = folder.parts[1:][-depth:] if depth else ()
    padding = ["_"] * depth  # keeps a location that climbs past the root inside ``into``
    base = Path(into, *padding, *enclosing)
    copied: dict[Path, tuple[int, ...]] = {}
    for location, (path, seen) in zip(locations, files, strict=True):
        if (copy := Path(os.path.normpath(base / location))) not in copied:
            copy.parent.mkdir(parents=True, exist_ok=True)
            _copy(path, tuple(seen), str(copy))
        if copied.setdefault(copy, tuple(seen)) != tuple(seen):
            raise Unfinished(CHANGED)
    return str(base / locations[0])


def _mirror_folders(real: str, steps: list[str], into: str) -> str:
    """Follow path components from a real folder, and recreate the route below ``into``.

    Return the real folder in which the route ends.
    """
    os.makedirs(into + real, exist_ok=True)
    for step in steps:
        written = os.path.normpath(os.path.join(real, step))
        real = host.real_path(written)
        os.makedirs(into + real, exist_ok=True)
        if not os.path.lexists(into + written):
            os.symlink(into + real, into + written)
    return real


def _copy(path: str, seen: tuple[int, ...], copy: str) -> None:
    """Copy one file, and check that it has the signature ``seen`` before and after."""
    with Files(path, leave_to_writers=True) as opened, open(copy, "xb") as out:
        file = opened.model()
        if file.signature != seen:
            raise Unfinished(CHANGED)
        host.copy_contents(file.fd, out.fileno())
        if not file.is_as_opened() or os.fstat(out.fileno()).st_size != file.size:
            raise Unfinished(CHANGED)
