"""Starting the daemon from an app."""

from __future__ import annotations

import os
import sys
from time import monotonic, sleep

from ortcache import host, paths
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
_HERE = os.path.dirname(__file__)
BOOTSTRAP = os.path.join(_HERE, "bootstrap")

# Variables with which an app tunes or traces itself. They would hold for every later build.
_THE_APPS_OWN = (
    *("OMP_", "GOMP_", "KMP_", "MALLOC_", "LD_PRELOAD", "DYLD_INSERT_", "COVERAGE_", "TMPDIR"),
    *("PYTHONWARNINGS", "PYTHONOPTIMIZE", "PYTHONINSPECT", "PYTHONDEVMODE", "PYTHONMALLOC"),
    *("PYTHONTRACEMALLOC", "PYTHONVERBOSE", "PYTHONPROFILEIMPORTTIME"),
)

_failed: dict[str, tuple[float, str]] = {}
_replaced: set[str] = set()


def has_own_daemon() -> bool:
    """Whether this interpreter has the whole of ortcache, and not the client alone."""
    return DAEMON_PYTHON not in os.environ and os.path.isdir(os.path.join(_HERE, "daemon"))


def start_daemon(root: str, listens: Callable[[], bool]) -> None:
    """Return once a daemon listens. Of many apps that call at once, one starts it."""
    retry_at, reason = _failed.get(root, (0.0, ""))
    if (started := monotonic()) >= retry_at:
        try:
            _start_in_turn(root, listens)
            return
        except OSError as error:
            let_through(error)
            reason = f"the daemon could not be started: {one_line(error)}"
        _failed[root] = (started + RETRY_FACTOR * (monotonic() - started), reason)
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
    os.makedirs(root, mode=0o700, exist_ok=True)
    turn = Descriptor(os.open(root, os.O_RDONLY))
    try:
        # Counted and not timed, since an app's tests may have stopped the clock.
        for _ in range(round(START_SECONDS / _POLL_SECONDS)):
            if listens():
                return
            if not host.flock(turn.fd):
                sleep(_POLL_SECONDS)
            else:
                if not listens():
                    problem = _spawn(root, ["ortcache.daemon"], ["daemon", "run", "--detach"])
                    if not listens():
                        raise ChildProcessError(problem or "it ended while starting")
                return
        raise TimeoutError(f"it did not answer within {START_SECONDS:g} s")
    finally:
        # Closing is not enough if another thread has forked meanwhile.
        host.funlock(turn.fd)
        turn.close()


def _spawn(root: str, module: list[str], words: list[str]) -> str | None:
    """Run one of our modules, or else the `ortcache` on PATH with these words. As ``_run``."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(_THE_APPS_OWN)}
    env |= {"ORTCACHE_DIR": root, "ORTCACHE_CONFIG": paths.config_file()}
    python = sys.executable if has_own_daemon() else env.get(DAEMON_PYTHON)
    if python != sys.executable or DAEMON_PYTHON in env:
        for name in ("PYTHONPATH", "PYTHONHOME", DAEMON_PYTHON):
            env.pop(name, None)
    if python:
        command = [python, "-P", "-m", *module]
    elif program := next(
        filter(_is_program, (f"{at}/ortcache" for at in os.get_exec_path())), None
    ):
        command = [os.path.abspath(program), *words]
    else:
        raise FileNotFoundError("there is no `ortcache` on PATH")
    problem = _run(command, env)
    if problem and "No module named" in problem and has_own_daemon():
        # The app found us through a sys.path of its own making, as under pex or Bazel.
        search = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if entry)
        problem = _run(command, env | {"PYTHONPATH": search})
    return problem


def _is_program(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def _run(command: list[str], env: dict[str, str]) -> str | None:
    """Return its last complaint, if it has one."""
    try:
        said = host.run_briefly(command, env, START_SECONDS)
    except TimeoutError as error:
        let_through(error)
        raise TimeoutError(f"it did not answer within {START_SECONDS:g} s") from None
    return said.decode(errors="replace").strip().rpartition("\n")[2] or None
