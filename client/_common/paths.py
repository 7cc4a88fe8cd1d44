"""Where the store, the settings and the socket are, and whether this user can keep a store there.

``native/`` finds the same places, and one table of cases tests both.
"""

from __future__ import annotations

import os
import stat
import sys

from ortcache import _host

# What apps use below the cache folder while no daemon runs.
READY, JOURNAL, START_LOG, WARNED = "ready-v1", "journal-v1", "start.log", "warned-v1"
COPIES, FALLBACKS = "bytes-v1", "fallbacks-v1"
LOCK = "daemon.lock"
# In a default cache folder on a network file system: which machine has it. See ``cache_dir``.
MACHINE = "machine-v1"
# A folder with nothing but these is as good as empty.
BEFORE_A_DAEMON = ("lost+found", COPIES, FALLBACKS, JOURNAL, START_LOG, WARNED)

RECORD_FORMAT = 2

PACKAGE = os.path.dirname(os.path.dirname(__file__))
# What `ortcache run` puts on PYTHONPATH, and its variables: its own interpreter, for apps that have
# no ortcache installed, and the files in which to report each session.
BOOTSTRAP = os.path.join(PACKAGE, "bootstrap")
DAEMON_PYTHON = "ORTCACHE_DAEMON_PYTHON"
REPORT = "ORTCACHE_REPORT"
# The module that `ortcache enable` puts into an environment.
HOOK = "_ortcache_hook"
# The C libraries, which the client alone lacks.
NATIVE = os.path.join(PACKAGE, "native")
BUNDLE, BYTES, LOG = "ORTCACHE_BUNDLE", "ORTCACHE_BYTES", "ORTCACHE_LOG"
# Far more than any real settings file, and little enough to be parsed in a fraction of a second.
MAX_SETTINGS_BYTES = 256_000
NO_STORE_HINT = (
    "set ORTCACHE_DIR to a writable folder of this user's, "
    "or ORTCACHE_BUNDLE to a bundle from `ortcache export`"
)


def variable(name: str) -> str | None:
    """The value of one of our variables, or else its default in an enabled environment."""
    return os.environ.get(name) or getattr(sys.modules.get(HOOK), "defaults", {}).get(name)


def lasting_python(package: str) -> str:
    """This interpreter, or that of the virtual environment from which it has this package.

    `uv run --with` makes an empty environment for each run, which takes its packages from lasting
    ones and is deleted when the app ends.
    """
    python, folder = sys.executable, os.path.dirname(package)
    is_borrowed = folder.endswith("site-packages") and not package.startswith(sys.prefix + os.sep)
    # Whoever sets PYTHONPATH has chosen this interpreter for those packages.
    if not (python and is_borrowed) or folder in os.environ.get("PYTHONPATH", "").split(os.pathsep):
        return python
    # site-packages is two or three folders below the environment, depending on the system.
    for prefix in (
        os.path.dirname(os.path.dirname(one)) for one in (folder, os.path.dirname(folder))
    ):
        other = prefix + python.removeprefix(sys.prefix)
        if os.path.exists(f"{prefix}/pyvenv.cfg") and os.path.exists(other):
            return other
    return python


def absolute(path: str | os.PathLike[str]) -> str:
    """An absolute path that keeps its symlinks, since a model's data lies beside it as given."""
    return _host.absolute(path if type(path) is str else os.fsdecode(path))


def is_utf8(path: str) -> bool:
    """False if the name has other bytes, which Python decodes as lone surrogates."""
    return path.isascii() or not any("\udc80" <= character <= "\udcff" for character in path)


def stays_inside(name: str) -> bool:
    """Whether a stored name, with slashes, leads to something below its folder on every system."""
    return not ({"", ".", ".."} & set(name.split("/")) or set(name) & set("\0\\:"))


def cache_dir() -> str:
    """The folder of this machine's store.

    A daemon serves only its own machine. So where machines share a home, the first to start a
    daemon writes its name into the default folder, and each of the others uses a folder beside it.
    """
    root = chosen_dir()
    if not (os.access(file := root + os.sep + MACHINE, os.F_OK) and os.path.isfile(file)):
        return root
    with open(file, "rb", opener=_host.open_file) as claim:
        is_ours = claim.read() == machine_claim(root)
    return root if is_ours else f"{root}-{_host.machine_name()}"


def machine_claim(root: str) -> bytes:
    """The content of ``MACHINE``. The path tells apart containers that took their host's name."""
    return os.fsencode(f"{_host.machine_name()}\n{root}\n")


def is_default_dir(root: str) -> bool:
    return root == absolute(os.path.expanduser(_default_dir()))


def _default_dir() -> str:
    return os.path.join(_host.cache_home(), "ortcache")


def chosen_dir() -> str:
    """``ORTCACHE_DIR`` or the default, which is the same on all machines that share a home."""
    chosen = variable("ORTCACHE_DIR") or _default_dir()
    if (chosen := os.path.expanduser(chosen)).startswith(("~/", f"~{os.sep}")):
        raise _no_store("this user has no home folder for the cache")
    return absolute(chosen)


def config_file() -> str:
    chosen = variable("ORTCACHE_CONFIG") or f"{_host.config_home()}/ortcache/config.toml"
    return absolute(os.path.expanduser(chosen))


def read_settings(file: str) -> bytes:
    """Return the settings file's bytes, up to one more than the limit. Raises OSError.

    Only a regular file is opened, since a FIFO or a device could block forever. The null device
    counts as an empty file.
    """
    found = os.stat(file)
    if stat.S_ISREG(found.st_mode):
        with open(file, "rb") as settings:
            return settings.read(MAX_SETTINGS_BYTES + 1)
    if stat.S_ISCHR(found.st_mode) and os.path.samefile(file, os.devnull):
        return b""
    raise OSError("it is a folder" if stat.S_ISDIR(found.st_mode) else "it is not a regular file")


def record_name(model: str) -> str:
    """The name of the ready record for the model at this path."""
    return name_for(model) + ".json"


def store_identity(root: str) -> list[int]:
    """What ties a ready record to its store, since every signature changes when that is copied.

    The format is part of this, so that release 0.2.0's client asks the daemon when it meets a
    record that it cannot read.
    """
    return [*(_host.signature(root) or ())[:2], RECORD_FORMAT]


def name_for(text: str) -> str:
    """A file name that stands for this text."""
    from _blake2 import blake2b  # hashlib would load OpenSSL

    return blake2b(os.fsencode(text), digest_size=16).hexdigest()


def socket_path(root: str) -> str:
    return _host.socket_path(root)


def is_locked(folder: str) -> bool:
    """Whether any process has locked this folder, as an app does while it starts the daemon."""
    try:
        fd = _host.lock_folder(folder)
    except OSError:
        return False
    if fd is not None:
        os.close(fd)
    return fd is None


def unusable(root: str) -> str | None:
    """Why no daemon of this user's can keep its store there, if that is so."""
    nearest = root
    while not os.path.exists(nearest):
        if nearest == (above := os.path.dirname(nearest)):
            return f"the cache {root} cannot be made, since there is no {nearest}"
        nearest = above
    if nearest == root and (owner := _host.owner(root)) != _host.user_id():
        return f"the cache {root} belongs to user {owner}, and each user needs their own"
    if not os.path.isdir(nearest):
        return f"the cache {root} cannot be made, since {nearest} is no folder"
    if _host.may_write(nearest):
        return None
    if nearest == root:
        return f"the cache {root} is read-only"
    return f"the cache {root} cannot be made, since {nearest} is read-only to this user"


def check_usable(root: str) -> None:
    if problem := unusable(root):
        raise _no_store(problem)


def _no_store(problem: str) -> Exception:
    from ortcache._common.protocol import Unreachable  # only here, to keep `ortcache run` quick

    return Unreachable(f"{problem}; {NO_STORE_HINT}")


def is_ours_to_write(root: str) -> bool:
    """Whether it is a store, or may become one. Makes the folder if there is none."""
    if os.path.exists(f"{root}/{LOCK}"):
        return _host.is_private(f"{root}/")
    _host.make_folder(root)
    names = {*BEFORE_A_DAEMON, os.path.basename(config_file())}
    is_empty = names.issuperset(os.listdir(root)) and root != os.path.expanduser("~")
    return is_empty and _host.is_private(f"{root}/", may_be_read=True)
