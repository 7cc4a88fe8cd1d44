"""Paths on Windows, and the standard folders.

Paths are compared as text, so each file gets one spelling: with backslashes, with long names in the
case that they have on disk, and without the extended-length prefix.
"""

from __future__ import annotations

import ctypes
import os

from ortcache._host.windows.api import kernel

# The working directory of the daemon and its workers, so that they keep no folder busy.
NOWHERE = os.environ.get("SYSTEMROOT") or "\\"
PROGRAM_SUFFIX = ".exe"
# The extended-length prefixes, for a drive and for a network share.
_LITERAL, _LITERAL_SHARE = "\\\\?\\", "\\\\?\\UNC\\"
# Longer paths get the prefix. This is MAX_PATH, less room for a tensor's file beside a graph.
_LONGEST_PLAIN = 210
# In WIN32_FIND_DATAW: the directory attribute, the offset of the name, and the size.
_IS_FOLDER, _NAME_AT, _FOUND_BYTES = 0x10, 44, 592
_MAX_FOLDERS = 1024
# A cache from a folder's path as it was given to its spelling on disk.
_folders: dict[str, str] = {}


def absolute(name: str) -> str:
    plain = _without_prefix(name)
    full = os.path.abspath(plain)
    # Keep the prefix where it matters: without it, Windows drops a trailing dot from a name.
    if plain != name and full != plain.rstrip("\\") and full != plain:
        return name
    return _in_own_case(full)


def real_path(path: str) -> str:
    """Resolve as much of the path as possible. Some virtual drives cannot name an open file."""
    try:
        return os.path.realpath(path)
    except OSError:
        folder, name = os.path.split(os.path.abspath(path))
        return os.path.join(real_path(folder), name) if name else folder


def beside(folder: str, location: str) -> str:
    steps = location.replace("/", "\\").split("\\")
    path = os.path.join(folder, "\\".join(steps))
    return path if ".." in steps else absolute(path)


def openable(path: str) -> str:
    if "\0" in path:
        raise ValueError("embedded null character")
    if len(path) <= _LONGEST_PLAIN or path.startswith(_LITERAL):
        return path
    full = os.path.abspath(path)
    return _LITERAL_SHARE + full[2:] if full.startswith("\\\\") else _LITERAL + full


def for_providers(path: str) -> str:
    """Use the short names of non-ASCII folders, since some providers use the legacy code page."""
    if path.isascii():
        return path
    folder, name = os.path.split(path)
    if not (own := os.path.basename(folder)):
        return path
    short = ctypes.create_unicode_buffer(len(folder) + _LONGEST_PLAIN)
    if not own.isascii() and kernel.GetShortPathNameW(openable(folder), short, len(short)) > 0:
        own = os.path.basename(short.value) or own
    return os.path.join(os.path.dirname(for_providers(folder)), own, name)


def cache_home() -> str:
    return os.environ.get("LOCALAPPDATA") or "~/AppData/Local"


def config_home() -> str:
    return os.environ.get("APPDATA") or os.path.expanduser("~\\AppData\\Roaming")


def machine_name() -> str:
    return os.environ.get("COMPUTERNAME", "")


def _without_prefix(name: str) -> str:
    if name[:8].upper() == _LITERAL_SHARE:
        return "\\\\" + name[8:]
    return name[4:] if name.startswith(_LITERAL) and name[5:7] == ":\\" else name


def _in_own_case(path: str) -> str:
    """Spell a path as it is on disk, and expand short names such as RUNNER~1.

    Links are not resolved, and parts that do not exist stay as they are.
    """
    if path in _folders:
        return _folders[path]
    # FindFirstFileW would treat the last five of these characters as wildcards.
    if path.startswith((_LITERAL, "\\\\.\\")) or set(path) & set('\0*?<>"'):
        return path
    folder, name = os.path.split(path)
    if not name:
        drive = os.path.splitdrive(path)[0]
        return (drive.upper() if len(drive) == 2 else drive.lower()) + "\\"
    folder, found = _in_own_case(folder), ctypes.create_string_buffer(_FOUND_BYTES)
    if (search := kernel.FindFirstFileW(openable(os.path.join(folder, name)), found)) == -1:
        return os.path.join(folder, name)
    kernel.FindClose(search)
    spelled = os.path.join(folder, ctypes.wstring_at(ctypes.addressof(found) + _NAME_AT))
    # Short names are not cached, because Windows can give the same one to another folder later.
    if found.raw[0] & _IS_FOLDER and "~" not in path and len(_folders) < _MAX_FOLDERS:
        _folders[path] = spelled
    return spelled
