"""Starting the daemon from an app."""

from __future__ import annotations

import os
import sys
import time

from ortcache import paths
from ortcache.protocol import Unreachable, let_through, one_line

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# A start takes a fraction of a second; this allows for a cold disk and a crowd of apps.
START_SECONDS = 15.0
# After a start that failed, an app waits this many times as long before it tries again.
RETRY_FACTOR = 20

# `ortcache run` names its own interpreter here, for apps that have no ortcache installed.
DAEMON_PYTHON = "ORTCACHE_DAEMON_PYTHON"
BOOTSTRAP = os.path.join(os.path.dirname(__file__), "bootstrap")

_failed: dict[str, tuple[float, str]] = {}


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


def _start_in_turn(root: str, listens: Callable[[], bool]) -> None:
    import fcntl

    os.makedirs(root, mode=0o700, exist_ok=True)
    deadline = time.monotonic() + START_SECONDS
    turn = os.open(root, os.O_RDONLY)
    try:
        while not listens():
            if time.monotonic() > deadline:
                raise TimeoutError(f"it did not answer within {START_SECONDS:g} s")
            try:
                fcntl.flock(turn, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.02)
            else:
                if not listens():
                    _spawn(root, deadline - time.monotonic())
                return
    finally:
        # Closing is not enough if another thread has forked meanwhile.
        fcntl.flock(turn, fcntl.LOCK_UN)
        os.close(turn)


def _spawn(root: str, seconds: float) -> None:
    import shutil
    import subprocess

    env = {**os.environ, "ORTCACHE_DIR": root, "ORTCACHE_CONFIG": paths.config_file()}
    python = sys.executable if has_own_daemon() else env.get(DAEMON_PYTHON)
    if python != sys.executable or DAEMON_PYTHON in env:
        for name in ("PYTHONPATH", "PYTHONHOME", DAEMON_PYTHON):
            env.pop(name, None)
    if python:
        command = [python, "-P", "-m", "ortcache.daemon"]
    elif program := shutil.which("ortcache"):
        command = [os.path.abspath(program), "daemon", "run", "--detach"]
    else:
        raise FileNotFoundError("there is no `ortcache` on PATH")
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            cwd="/",
            env=env,
            start_new_session=True,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"it did not answer within {START_SECONDS:g} s") from None
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        raise ChildProcessError(lines[-1] if lines else f"exit status {done.returncode}")
