"""Turning ortcache on and off in a Python environment, and finding the active one.

`enable` writes two files into site-packages: ``bootstrap/hook.py`` with this installation's paths,
and a .pth file that imports it. Python reads .pth files however it is started, unless with -S.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from ortcache import host
from ortcache._common import paths
from ortcache._common.protocol import OrtcacheError, one_line
from ortcache.store import enabled
from ortcache.store.enabled import Environment
from ortcache.store.paths import StorePaths, write_atomically

OLDEST_PYTHON = [3, 10]
_HINT = "name the folder of a virtual or conda environment, such as .venv"
_PATH_VARIABLES = {"ORTCACHE_DIR": paths.chosen_dir, "ORTCACHE_CONFIG": paths.config_file}
_ANSWER_SECONDS = 120
# This runs under any Python, also one that is too old.
_DESCRIBE = """import json, os, sys, sysconfig
is_own = any(os.path.exists(os.path.join(sys.prefix, n)) for n in ("pyvenv.cfg", "conda-meta"))
print(json.dumps([sys.version_info[:2], is_own, sys.prefix, sysconfig.get_path("purelib")]))"""
# The app's user may be unable to write the .pyc, and would then compile the hook at every start.
_COMPILE = "import py_compile, sys; py_compile.compile(sys.argv[1], doraise=True)"


def active() -> str | None:
    """Return the folder of the shell's active environment. VIRTUAL_ENV wins if both are set."""
    prefix = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX") or None
    # `uv run --with` activates a temporary environment, which names the one that it extends.
    with contextlib.suppress(OSError):
        settings = Path(prefix or os.devnull, "pyvenv.cfg").read_text("utf-8", "replace")
        if extended := re.search(r"(?m)^extends-environment = (.+)$", settings):
            return extended[1]
    return prefix


def python_of(prefix: str) -> str | None:
    programs = (os.path.join(prefix, name) for name in host.ENVIRONMENT_PYTHONS)
    return next(filter(os.path.exists, programs), None)


def find(path: str) -> Environment:
    """Run the Python at this path, or in this folder, to find its prefix and site-packages."""
    if not (python := path if os.path.isfile(path) else python_of(path)):
        what = "has no Python" if os.path.exists(path) else "does not exist"
        raise OrtcacheError(f"{path} {what}", _HINT)
    try:
        said = _run(python, "-E", "-c", _DESCRIBE)
        version, is_environment, prefix, site = json.loads(said.splitlines()[-1])
    except (ValueError, IndexError, TypeError):
        raise OrtcacheError(f"{python} is not a Python interpreter", _HINT) from None
    if not is_environment:
        hint = f"{_HINT}, or start the app with `ortcache run`"
        raise OrtcacheError(f"{python} is in no virtual or conda environment", hint)
    if version < OLDEST_PYTHON:
        raise OrtcacheError(f"{prefix} has Python {version[0]}.{version[1]}, and 3.10 is needed")
    return Environment(prefix, python_of(prefix) or python, site)


def enable(environment: Environment) -> dict[str, str]:
    """Write the hook, and return the user's variables that now apply to its apps by default."""
    variables = {name: place() for name, place in _PATH_VARIABLES.items() if os.environ.get(name)}
    # Whoever can run the environment's Python must be able to read them, or it prints an error.
    mode = os.stat(environment.site).st_mode & 0o644
    try:
        _write(environment.hook_file, _hook(variables), mode)
        _run(environment.python, "-I", "-c", _COMPILE, environment.hook_file)
        _write(environment.pth_file, f"import {paths.HOOK}\n", mode)
    except (OSError, OrtcacheError) as error:
        with contextlib.suppress(OSError):
            _remove_hook(environment)
        raise _unwritable(environment, error) from error
    return variables


def add_to_list(environment: Environment) -> None:
    (store := StorePaths()).create()
    file = Path(enabled.file_for(str(store.root), environment.prefix))
    file.parent.mkdir(mode=0o700, exist_ok=True)
    write_atomically(file, json.dumps(environment).encode())


def disable(path: str) -> tuple[str, bool]:
    """Return the environment's folder, and whether it was enabled. It may be gone or broken."""
    root, real = paths.cache_dir(), os.path.realpath(path)
    listed = (one for one in enabled.read(root) if os.path.realpath(one.prefix) == real)
    environment = next(listed, None)
    if not (environment and (environment.has_hook() or not python_of(path))):
        environment = find(path)
    was_enabled = environment.has_hook()
    try:
        _remove_hook(environment)
    except OSError as error:
        raise _unwritable(environment, error) from error
    with contextlib.suppress(OSError):
        os.unlink(file := enabled.file_for(root, environment.prefix))
        os.rmdir(os.path.dirname(file))
    return environment.prefix, was_enabled


def _unwritable(environment: Environment, error: Exception) -> OrtcacheError:
    text = f"{environment.site} cannot be changed: {getattr(error, 'strerror', None) or error}"
    return OrtcacheError(text, "run this command as the environment's owner")


def _hook(variables: dict[str, str]) -> str:
    installation = {
        "package": paths.PACKAGE,
        "python": paths.lasting_python(paths.PACKAGE),
        "command": paths.absolute(sys.argv[0]),
    }
    text = Path(paths.BOOTSTRAP, "hook.py").read_text("utf-8")
    for name, value in (("INSTALLATION", installation), ("USERS_VARIABLES", variables)):
        text = text.replace(f'{name}: "dict[str, str]" = {{}}', f"{name} = {value!a}")
    return text


def _write(file: str, text: str, mode: int) -> None:
    """Replace the file atomically, since an app in the environment may be starting."""
    partial = Path(f"{file}.partial")
    try:
        partial.write_text(text, "ascii")
        partial.chmod(mode)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def _remove_hook(environment: Environment) -> None:
    bytecode = Path(environment.site, "__pycache__")
    compiled = list(bytecode.glob(f"{paths.HOOK}.*"))
    for file in (Path(environment.pth_file), Path(environment.hook_file), *compiled):
        file.unlink(missing_ok=True)
    if compiled and not any(bytecode.iterdir()):
        bytecode.rmdir()


def _run(python: str, *arguments: str) -> str:
    try:
        done = subprocess.run(
            [python, "-B", *arguments],
            capture_output=True,
            text=True,
            errors="replace",
            stdin=subprocess.DEVNULL,
            cwd=host.NOWHERE,
            timeout=_ANSWER_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = getattr(error, "strerror", None) or "it does not answer"
        raise OrtcacheError(f"{python} cannot be run: {cause}", _HINT) from error
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or host.describe_exit(done.returncode)
        raise OrtcacheError(f"{python} does not work: {one_line(cause)}", _HINT)
    return done.stdout
