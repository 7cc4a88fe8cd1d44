"""Starting the daemon from an app."""

from __future__ import annotations

import os
import sys
import time

from ortcache import paths
from ortcache.guest import Descriptor, let_through
from ortcache.protocol import Unreachable, one_line

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# A start takes a fraction of a second; this allows for a cold disk and a crowd of apps.
START_SECONDS = 15.0
# After a start that failed, an app waits this many times as long before it tries again.
RETRY_FACTOR = 20
_POLL_SECONDS = 0.02

# `ortcache run` names its own interpreter here, for apps that have no ortcache installed.
DAEMON_PYTHON = "ORTCACHE_DAEMON_PYTHON"
BOOTSTRAP = os.path.join(os.path.dirname(__file__), "bootstrap")

_failed: dict[str, tuple[float, str]] = {}
_replaced: set[str] = set()


def has_own_daemon() -> bool:
    """Whether this interpreter has the whole of ortcache, and not the client alone."""
    import importlib.util

    return DAEMON_PYTHON not in os.environ and bool(importlib.util.find_spec("ortcache.daemon"))


def start_daemon(root: str, listens: Callable[[], bool]) -> None:
    """Return once a daemon listens. Of many apps that call at once, one starts it."""
    retry_at, reason = _failed.get(root, (0.0, ""))
    if (started := time.monotonic()) >= retry_at:
        try:
            _start_in_turn(root, listens)
            return
        except OSError as error:
            let_through(error)
            reason = f"the daemon could not be started: {one_line(error)}"
        _failed[root] = (started + RETRY_FACTOR * (time.monotonic() - started), reason)
    raise Unreachable(reason, "run `ortcache doctor`")


def replace_daemon(root: str) -> bool:
    """Have the command line replace an older daemon, if it is newer itself. Tried once."""
    if root in _replaced:
        return False
    _replaced.add(root)
    try:
        _spawn(root, ["ortcache.cli", "daemon", "start"], ["daemon", "start"])
    except OSError as error:
        let_through(error)
        return False
    return True


def _start_in_turn(root: str, listens: Callable[[], bool]) -> None:
    import fcntl

    os.makedirs(root, mode=0o700, exist_ok=True)
    turn = Descriptor(os.open(root, os.O_RDONLY))
    try:
        # Counted and not timed, since an app's tests may have stopped the clock.
        for _ in range(round(START_SECONDS / _POLL_SECONDS)):
            if listens():
                return
            try:
                fcntl.flock(turn.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(_POLL_SECONDS)
            else:
                if not listens():
                    _spawn(root, ["ortcache.daemon"], ["daemon", "run", "--detach"])
                return
        raise TimeoutError(f"it did not answer within {START_SECONDS:g} s")
    finally:
        # Closing is not enough if another thread has forked meanwhile.
        fcntl.flock(turn.fd, fcntl.LOCK_UN)
        turn.close()


def _spawn(root: str, module: list[str], words: list[str]) -> None:
    """Run one of our modules, or else the `ortcache` on PATH with these words."""
    import shutil

    env = {**os.environ, "ORTCACHE_DIR": root, "ORTCACHE_CONFIG": paths.config_file()}
    python = sys.executable if has_own_daemon() else env.get(DAEMON_PYTHON)
    if python != sys.executable or DAEMON_PYTHON in env:
        for name in ("PYTHONPATH", "PYTHONHOME", DAEMON_PYTHON):
            env.pop(name, None)
    if python:
        command = [python, "-P", "-m", *module]
    elif program := shutil.which("ortcache"):
        command = [os.path.abspath(program), *words]
    else:
        raise FileNotFoundError("there is no `ortcache` on PATH")
    problem = _run(command, env)
    if problem and "No module named" in problem and has_own_daemon():
        # The app found us through a sys.path of its own making, as under pex or Bazel.
        search = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if entry)
        problem = _run(command, env | {"PYTHONPATH": search})
    if problem:
        raise ChildProcessError(problem)


def _run(command: list[str], env: dict[str, str]) -> str | None:
    import subprocess

    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            cwd="/",
            env=env,
            start_new_session=True,
            timeout=START_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"it did not answer within {START_SECONDS:g} s") from None
    lines = done.stderr.decode(errors="replace").strip().splitlines()
    return (lines[-1] if lines else f"exit status {done.returncode}") if done.returncode else None
