"""Prepares the environment for the command of `ortcache run`, and executes the command.

Apart from the variables that enable the cache, the command must get what `env` would give it.
Every app waits for this module, so it imports next to nothing.
"""

from __future__ import annotations

import os
import sys

from ortcache import host
from ortcache._common import VERSION, paths
from ortcache._common.environment import is_disabled
from ortcache.cli import preload

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

# What release 0.2.0 named in LD_AUDIT.
_AUDIT_MODULE = "libortcache_audit.so"
# Python sets LC_CTYPE to one of these if it starts in the C locale (PEP 538).
_COERCED_LOCALES = ("C.UTF-8", "C.utf8", "UTF-8")


def variables(native: bool = True) -> dict[str, str]:
    """The variables that put an app through the cache. An empty one is to be cleared."""
    if is_disabled():
        return {}
    found = {"PYTHONPATH": _python_path()}
    found[paths.DAEMON_PYTHON] = paths.lasting_python(paths.PACKAGE)
    found[paths.BYTES] = os.environ.get(paths.BYTES) or "1"
    found |= _others_libraries()
    if native:
        try:
            libraries = (found.get("LD_PRELOAD"), preload.library())
        except preload.Unavailable:
            return found
        found["LD_PRELOAD"] = ":".join(filter(None, libraries))
    return found


def restored_variables() -> dict[str, str | None]:
    """The changes that undo ``variables``, of any installation. None unsets a variable."""
    found = _others_libraries()
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    ours = (paths.BOOTSTRAP, os.path.join(os.sep, "ortcache", "bootstrap"))
    found["PYTHONPATH"] = os.pathsep.join(one for one in entries if not one.endswith(ours))
    if paths.DAEMON_PYTHON in os.environ:
        found[paths.DAEMON_PYTHON] = ""
        if os.environ.get(paths.BYTES) == "1":  # any other value is the user's own
            found[paths.BYTES] = ""
    changed = (name for name in found if found[name] != os.environ.get(name, ""))
    return {name: found[name] or None for name in changed}


def _others_libraries() -> dict[str, str]:
    """LD_PRELOAD and LD_AUDIT, without the libraries that any `env` or `run` has added."""
    ours = {"LD_AUDIT": _AUDIT_MODULE, "LD_PRELOAD": preload.NAME}
    return {name: _without(os.environ[name], ours[name]) for name in ours if name in os.environ}


def native_problem() -> str | None:
    """Why `run` cannot serve native apps here, or None if it can."""
    try:
        preload.library()
    except preload.Unavailable as problem:
        return str(problem)
    return None


def environment(native: bool = True) -> dict[str, str]:
    """The whole environment for the command."""
    if changes := variables(native):
        _replace_first_release()
    cleared = {name for name, value in changes.items() if not value}
    env = _inherited_environment() | changes
    return {name: value for name, value in env.items() if name not in cleared}


def _inherited_environment() -> dict[str, str]:
    """This process's environment, without the locale that Python has given itself."""
    env = dict(os.environ)
    if env.get("LC_CTYPE") not in _COERCED_LOCALES:
        return env
    try:
        with open("/proc/self/environ", "rb") as file:
            at_start = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0")]
    except OSError:
        return env
    del env["LC_CTYPE"]
    return env | {name: value for name, _, value in at_start if name == "LC_CTYPE"}


def _python_path() -> str:
    others = os.environ.get("PYTHONPATH", "")
    # PYTHONPATH cannot name a folder with the separator in it. Its parts would name other folders.
    if os.pathsep in paths.BOOTSTRAP or others.partition(os.pathsep)[0] == paths.BOOTSTRAP:
        return others
    return os.pathsep.join(filter(None, (paths.BOOTSTRAP, others)))


def _without(libraries: str, name: str) -> str:
    """A list for the loader, without the libraries that have this file name."""
    if name not in libraries:
        return libraries
    # Spaces separate the entries of LD_PRELOAD only.
    entries = (libraries.replace(" ", ":") if name == preload.NAME else libraries).split(":")
    return ":".join(entry for entry in entries if entry and os.path.basename(entry) != name)


def become(command: list[str], env: dict[str, str]) -> NoReturn:
    """Replace this process with the command."""
    try:
        host.become(command, env)
    except (OSError, ValueError) as error:
        _refuse(command, error)


def supervise(command: list[str], env: dict[str, str]) -> int:
    """Run the command as a child, and return its exit code."""
    return host.supervise(command, env, lambda error: _refuse(command, error))


def _refuse(command: list[str], error: Exception) -> NoReturn:
    """Exit as `env` does: with 127 if the command was not found, and otherwise with 126."""
    from ortcache.cli.output import complain

    try:
        if sys.stderr:
            complain(f"{command[0]} cannot be run: {getattr(error, 'strerror', None) or error}")
    finally:
        os._exit(127 if isinstance(error, (FileNotFoundError, ValueError)) else 126)


def _replace_first_release() -> None:
    """Replace a daemon of release 0.1.0, which an app with that release's client would use."""
    try:
        root = paths.cache_dir()
        if os.path.exists(f"{root}/daemon.lock") and not os.path.exists(f"{root}/{paths.READY}"):
            from ortcache._common import protocol
            from ortcache._resolvers import connection

            theirs = connection.call("hello", protocol.HELLO, start=False)["version"]
            if protocol.release(theirs) < protocol.release(VERSION):
                connection.call("hello", protocol.HELLO)
    except Exception:  # the app runs all the same
        return
