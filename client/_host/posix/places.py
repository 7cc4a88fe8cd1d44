"""Paths, where things are, and whose they are."""

from __future__ import annotations

import os

# Where the daemon and its workers stand, so that they keep no folder or mount busy.
NOWHERE = "/"
PROGRAM_SUFFIX = ""
# Below a Python environment.
ENVIRONMENT_PYTHONS = ("bin/python",)
SITE_PACKAGES = "lib/*/site-packages"
# Whether any user can make symbolic links, and ".." leads to the parent of a link's target.
HAS_LINKS = True


def absolute(name: str) -> str:
    """An absolute path that keeps its symlinks, since a model's data lies beside it as given."""
    if name[:1] == "/" and "/." not in name and "//" not in name and name[-1] != "/":
        return name
    if ".." in name and ".." in name.split(os.sep):
        # Collapsing "link/.." as text would name another file.
        folder, base = os.path.split(name)
        name = os.path.join(os.path.realpath(folder), base)
    return os.path.abspath(name)


def real_path(path: str) -> str:
    return os.path.realpath(path)


def for_providers(path: str) -> str:
    """The same place, in a spelling that they can open."""
    return path


def as_typed(written: str) -> str:
    """A path, without what a shell has made of it."""
    return written


def is_absolute(name: str) -> bool:
    return name.startswith("/")


def beside(folder: str, location: str) -> str:
    """The path of a model's data file, spelled as events name it."""
    return os.path.join(folder, location)


def openable(path: str) -> str:
    """In the form that another's code can open, however long it is."""
    return path


def path_of_url(rest: str) -> str:
    """From what follows "file://"."""
    return rest


def allow_long_paths() -> None:
    """For a process of our own."""


def config_home() -> str:
    found = os.path.expanduser(os.environ.get("XDG_CONFIG_HOME") or "~/.config")
    return "/.config" if found.startswith("~/") else found  # there is no home folder


def library_variables() -> dict[str, str]:
    """What a worker needs to find this process's libraries, beyond the usual variables."""
    return {}


def runtime_facts(folder: str) -> dict[str, str]:
    """What sets the onnxruntime in this folder apart, beyond its version and build."""
    return {}


def machine_name() -> str:
    return os.uname().nodename


def user_id() -> int:
    return os.geteuid()


def owner(path: str) -> int:
    return os.stat(path).st_uid


def is_private(path: str, *, may_be_read: bool = False) -> bool:
    """Whether this user owns the path, and nobody else has any right to it."""
    found = os.lstat(path)
    return found.st_uid == user_id() and not found.st_mode & (0o022 if may_be_read else 0o077)


def make_folder(path: str) -> None:
    """A private one, unless it is there."""
    os.makedirs(path, mode=0o700, exist_ok=True)


def make_private(folder: str) -> None:
    os.chmod(folder, 0o700)


def how_to_make_private(path: str) -> str:
    return f"chmod go= {path}"


def may_write(path: str) -> bool:
    # Asking for the effective ids takes faccessat2, which older container runtimes deny.
    is_set_id = os.geteuid() != os.getuid() or os.getegid() != os.getgid()
    return os.access(path, os.W_OK, effective_ids=is_set_id)


def store_warnings(root: str) -> list[tuple[str, str]]:
    """What is amiss with this place for a store, each with its remedy."""
    return []
