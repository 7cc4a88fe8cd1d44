"""Paths. Each file has one spelling: with backslashes, in its own case, and with no prefix."""

from __future__ import annotations

import ctypes
import os
import sys

from ortcache._host.windows import api
from ortcache._host.windows.api import kernel

NOWHERE = os.environ.get("SYSTEMROOT") or "\\"
PROGRAM_SUFFIX = ".exe"
ENVIRONMENT_PYTHONS = ("Scripts\\python.exe", "python.exe")
SITE_PACKAGES = "Lib/site-packages"
HAS_LINKS = False

_LITERAL, _LITERAL_SHARE = "\\\\?\\", "\\\\?\\UNC\\"
# MAX_PATH, less room for the name of a tensor's file beside a graph.
_LONGEST_PLAIN = 210
_DRIVE_REMOTE = 4
# In WIN32_FIND_DATAW.
_IS_FOLDER, _NAME_AT, _FOUND_BYTES = 0x10, 44, 592
# In the process environment block.
_FLAGS_AT, _LONG_PATH_AWARE = 3, 0x80
_MAX_FOLDERS = 1024

# The folders that were found, by the way in which they were written.
_folders: dict[str, str] = {}


def absolute(name: str) -> str:
    plain = _without_prefix(name)
    full = os.path.abspath(plain)
    # With the prefix, a name that ends in a dot is another file than without.
    if plain != name and full != plain.rstrip("\\") and full != plain:
        return name
    return _in_own_case(full)


def real_path(path: str) -> str:
    """As far as it can be had: some virtual drives cannot name an open file."""
    try:
        return os.path.realpath(path)
    except OSError:
        folder, name = os.path.split(os.path.abspath(path))
        return os.path.join(real_path(folder), name) if name else folder


def is_absolute(name: str) -> bool:
    drive, rest = os.path.splitdrive(name)
    return len(drive) > 2 or (bool(drive) and rest[:1] in ("\\", "/"))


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
    """Some take a path in the legacy code page, so folders beyond ASCII get their short names."""
    if path.isascii():
        return path
    folder, name = os.path.split(path)
    if not (own := os.path.basename(folder)):
        return path
    short = ctypes.create_unicode_buffer(len(folder) + _LONGEST_PLAIN)
    if not own.isascii() and kernel.GetShortPathNameW(openable(folder), short, len(short)) > 0:
        own = os.path.basename(short.value) or own
    return os.path.join(os.path.dirname(for_providers(folder)), own, name)


def as_typed(written: str) -> str:
    """Windows PowerShell turns the last backslash of 'my models\\' into a quote."""
    return written.removesuffix('"') or written


def store_warnings(root: str) -> list[tuple[str, str]]:
    found = []
    if os.path.isdir(root) and not for_providers(os.path.join(root, "_")).isascii():
        text = f"{root} has no name in ASCII, and some providers can use no other"
        found.append((text, "set ORTCACHE_DIR to a path in ASCII"))
    if "\\windowsapps\\" in sys.base_prefix.lower() and "\\appdata\\" in root.lower():
        text = f"the Microsoft Store's Python hides what it writes to {root} from other Pythons"
        found.append((text, "use another Python, or set ORTCACHE_DIR to a folder outside AppData"))
    return found


def path_of_url(rest: str) -> str:
    if rest.lstrip("/")[1:2] == ":":
        return rest.lstrip("/")
    return rest if rest.startswith(("/", "\\", "~")) else f"//{rest}"


def allow_long_paths() -> None:
    """Set the flag that the machine's LongPathsEnabled would, as Go's runtime does."""
    flags = ctypes.c_ubyte.from_address(api.ntdll.RtlGetCurrentPeb() + _FLAGS_AT)
    flags.value |= _LONG_PATH_AWARE


def cache_home() -> str:
    return os.environ.get("LOCALAPPDATA") or "~/AppData/Local"


def config_home() -> str:
    return os.environ.get("APPDATA") or os.path.expanduser("~\\AppData\\Roaming")


def is_remote(path: str) -> bool:
    drive = os.path.splitdrive(real_path(path))[0]
    return drive.startswith("\\\\") or kernel.GetDriveTypeW(f"{drive}\\") == _DRIVE_REMOTE


def is_on_network(path: str) -> bool:
    return is_remote(path)


def machine_name() -> str:
    return os.environ.get("COMPUTERNAME", "")


def _without_prefix(name: str) -> str:
    if name[:8].upper() == _LITERAL_SHARE:
        return "\\\\" + name[8:]
    return name[4:] if name.startswith(_LITERAL) and name[5:7] == ":\\" else name


def _in_own_case(path: str) -> str:
    """Short names, such as RUNNER~1, become long. Links stay, and so does what is missing."""
    if path in _folders:
        return _folders[path]
    # The last five would be wildcards.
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
    # A short name may pass to another folder.
    if found.raw[0] & _IS_FOLDER and "~" not in path and len(_folders) < _MAX_FOLDERS:
        _folders[path] = spelled
    return spelled
