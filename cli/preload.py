"""Chooses the path of the library that `run` and `env` put in LD_PRELOAD.

Normally that is the installed file. It will not do in two cases:

- The loader splits LD_PRELOAD at spaces and colons, and expands "$" in it.
- Root's command may switch to a user who cannot read the installation, as with one under /root.
  The loader would then print an error in every process.

In those cases the libraries are copied. Whoever can replace a copy can run code in all of the
user's programs, so it goes only below folders that no other user can change. /tmp is not used:
once it has been cleaned, anyone could create the path that a shell or a unit still names.
"""

from __future__ import annotations

import os
import stat

from ortcache import host
from ortcache._common import paths

NAME = "libortcache_preload.so"
# The preloaded library looks for the other one beside itself.
_FILES = ("libortcache.so", NAME)
_ROOTS_FOLDERS = ("/var/lib", "/run")
_CHECKSUM_PRIME = 2**64 - 59
_SPECIAL_TO_THE_LOADER = frozenset(" :$")


class Unavailable(Exception):
    """Native apps cannot be served here. The message is the reason."""


def library() -> str:
    """Return the path for LD_PRELOAD, after copying the libraries if necessary."""
    if problem := host.cannot_preload():
        raise Unavailable(problem)
    if not all(os.path.exists(f"{paths.NATIVE}/{name}") for name in _FILES):
        raise Unavailable("ortcache was installed without a C compiler")
    installed = f"{paths.NATIVE}/{NAME}"
    if not (problem := _problem_with(installed)):
        return installed
    parents = _ROOTS_FOLDERS if _is_root() else _users_folders()
    for parent in parents:
        try:
            return _copy_below(os.path.realpath(parent))
        except OSError:
            continue
    tried = " or ".join(parents) or "a home folder"
    raise Unavailable(f"{problem}, and no safe copy of it can be made in {tried}")


def _problem_with(path: str) -> str | None:
    if _SPECIAL_TO_THE_LOADER.intersection(path):
        return f"LD_PRELOAD cannot name {path}"
    if _is_root() and not (_is_public(path) and _is_public(os.path.realpath(path))):
        return f"other users cannot read {path}"
    return None


def _is_root() -> bool:
    return str(host.user_id()) == "0"


def _is_public(file: str) -> bool:
    can_enter = all(os.stat(folder).st_mode & stat.S_IXOTH for folder in _folders_above(file))
    return can_enter and bool(os.stat(file).st_mode & stat.S_IROTH)


def _folders_above(path: str) -> list[str]:
    """From the root folder down."""
    parent = os.path.dirname(path)
    return [] if parent == path else [*_folders_above(parent), parent]


def _users_folders() -> tuple[str, ...]:
    data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return tuple(filter(os.path.isabs, (data, os.environ.get("XDG_RUNTIME_DIR", ""))))


def _copy_below(parent: str) -> str:
    """Return the path of the copy. Raises OSError if this folder will not do."""
    contents = {name: _read(f"{paths.NATIVE}/{name}") for name in _FILES}
    # Each build has its own folder, so that installations do not replace each other's files. The
    # content is compared below, so a checksum will do, and `run` is spared importing hashlib.
    checksum = int.from_bytes(b"".join(contents.values())) % _CHECKSUM_PRIME
    folder = f"{parent}/ortcache/native-{checksum:016x}"
    copy = f"{folder}/{NAME}"
    if _SPECIAL_TO_THE_LOADER.intersection(copy):
        raise PermissionError(copy)
    for step in _folders_above(copy):
        _make_safe_folder(step, may_be_sticky=len(step) <= len(parent))
    for name, content in contents.items():
        if not os.path.exists(path := f"{folder}/{name}") or _read(path) != content:
            _write(path, content)
    # The test for execution fails on a file system that is mounted with noexec.
    if _problem_with(copy) or not os.access(copy, os.X_OK):
        raise PermissionError(copy)
    return copy


def _make_safe_folder(path: str, *, may_be_sticky: bool) -> None:
    """Create it if necessary. Raises PermissionError if another user could replace its entries."""
    if not os.path.lexists(path):
        os.makedirs(path, 0o700, exist_ok=True)
        if _is_root():
            os.chmod(path, 0o755)  # whatever the umask is
    mode = os.lstat(path).st_mode
    is_shared = mode & (stat.S_IWGRP | stat.S_IWOTH) and not (may_be_sticky and mode & stat.S_ISVTX)
    if is_shared or not stat.S_ISDIR(mode) or host.owner(path) not in (0, host.user_id()):
        raise PermissionError(path)


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _write(path: str, content: bytes) -> None:
    """Replace the file in one step, since other processes may be loading it."""
    partial = f"{path}.{os.urandom(8).hex()}"
    try:
        with open(partial, "xb", opener=host.open_file) as file:
            file.write(content)
        os.chmod(partial, 0o755)
        os.replace(partial, path)
    finally:
        if os.path.exists(partial):
            os.unlink(partial)
