"""Starting the daemon from an app or a command.

Many apps may find no daemon at once. They take turns by locking the cache folder, so that one
starts it and the others wait until it listens. The daemon itself holds a lock on ``daemon.lock``.
If a process that is not a daemon of this machine holds that, nothing is started or waited for.

Timeouts count sleeps, because an app's tests may freeze the clock. Only retry delays read it.
"""

from __future__ import annotations

import os
import sys
from time import monotonic, sleep

from ortcache import _host
from ortcache._common import paths
from ortcache._common.embedding import Descriptor, reraise_app_exception
from ortcache._common.paths import DAEMON_PYTHON
from ortcache._common.protocol import Unreachable, one_line

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# How long a caller waits for a start if it has not asked to wait. A start takes about a second.
START_SECONDS = 15.0
# The same for a command or `wait=True`. This allows for a far slower machine with a cold disk.
EXPLICIT_START_SECONDS = 300.0
# The same for a native app, which has no way to ask for a longer wait.
NATIVE_START_SECONDS = 90.0
# After a failed start, an app retries only after this multiple of the time that the start took.
RETRY_FACTOR = 20
# What ``lock_holder`` returns if the holder is not a daemon that this process can see.
UNIDENTIFIED = 0
_POLL_SECONDS = 0.02
_LOCK_READ_TRIES = 3
# After a start in the background that has failed, the next may come this much later.
_AGAIN_SECONDS = 5.0

# Variables with which an app tunes or traces itself. They would hold for every later build.
_UNINHERITED_PREFIXES = (
    *("OMP_", "GOMP_", "KMP_", "MALLOC_", "LD_PRELOAD", "LD_AUDIT", "DYLD_INSERT_"),
    *("COVERAGE_", "TMPDIR"),
    *("PYTHONWARNINGS", "PYTHONOPTIMIZE", "PYTHONINSPECT", "PYTHONDEVMODE", "PYTHONMALLOC"),
    *("PYTHONTRACEMALLOC", "PYTHONVERBOSE", "PYTHONPROFILEIMPORTTIME", paths.REPORT, paths.LOG),
)

# By cache folder and time limit: when a start may be tried again, and why the last one failed.
_failed: dict[tuple[str, float], tuple[float, str]] = {}
_replaced: set[str] = set()
_again_at: dict[str, float] = {}


class HeldElsewhere(Unreachable):
    """The store's lock is held, but not by a daemon that can be reached from here."""

    def __init__(self, root: str) -> None:
        super().__init__(
            f"the cache {root} is in use by a daemon on another machine or in another container; "
            "give each its own ORTCACHE_DIR"
        )


def has_own_daemon() -> bool:
    """Whether this interpreter has the whole of ortcache, and not the client alone."""
    return not paths.variable(DAEMON_PYTHON) and os.path.isdir(
        os.path.join(paths.PACKAGE, "daemon")
    )


def lock_holder(root: str) -> int | None:
    """The process id of this store's daemon, UNIDENTIFIED, or None if nothing holds its lock.

    The id in the file may have been written on another machine or in another container, where it
    names another process than it does here. So it is returned only if that process is the daemon.
    """
    lock = os.path.join(root, paths.LOCK)
    for tries_left in reversed(range(_LOCK_READ_TRIES)):
        try:
            with open(lock, "rb", opener=_host.open_file) as file:
                if _host.flock(file.fileno(), shared=True):
                    return None
                written = file.read(10).strip()
        except (FileNotFoundError, NotADirectoryError):
            return None
        if written.isdigit() and _host.is_daemon(int(written), lock):
            return int(written)
        if tries_left:
            sleep(_POLL_SECONDS)  # a daemon may have just ended, or have yet to write its id
    return UNIDENTIFIED


def start_daemon(root: str, listens: Callable[[], bool], wait: float | None) -> None:
    """Return once a daemon listens. ``wait`` is the caller's, as ``session`` takes it."""
    paths.check_usable(root)
    seconds = EXPLICIT_START_SECONDS
    if wait is not True:
        seconds = min(max(START_SECONDS, wait or 0), EXPLICIT_START_SECONDS)
    retry_at, reason = _failed.get((root, seconds), (0.0, ""))
    if (started := monotonic()) >= retry_at:
        try:
            _start_in_turn(root, listens, seconds)
            return
        except OSError as error:
            reraise_app_exception(error)
            reason = f"the daemon could not be started: {one_line(error)}"
        _failed[root, seconds] = (started + RETRY_FACTOR * (monotonic() - started), reason)
    raise Unreachable(reason, "run `ortcache doctor`")


def start_in_background(root: str, listens: Callable[[], bool]) -> None:
    """Return at once. Raises Unreachable if this start, or the one before, is known to have failed.

    The lock on the folder lasts until the daemon answers, so that others can wait for that.
    """
    paths.check_usable(root)
    log, turn, problem = f"{root}/{paths.START_LOG}", None, None
    try:
        _host.make_folder(root)
        if not (turn := _take_turn(root)) or listens():
            return
        _daemon_holds_lock(root, listens)
        if os.path.exists(log):
            with open(log, "rb", opener=_host.open_file) as said:
                problem = _last_line(said.read())
        if not problem or monotonic() >= _again_at.get(root, 0):
            _again_at[root] = monotonic() + _AGAIN_SECONDS
            command, env = _command(root, ["ortcache.daemon"], ["daemon", "run", "--detach"])
            _host.run_unwaited(
                command, _with_sys_path(env) if _needs_sys_path(problem) else env, turn.fd, log
            )
    except OSError as error:
        reraise_app_exception(error)
        problem = one_line(error)
    finally:
        if turn:
            turn.close()
    if problem:
        raise Unreachable(
            f"the daemon could not be started, at the last try: {problem}", "run `ortcache doctor`"
        )


def await_start(root: str) -> None:
    """Wait for a daemon that an app is starting just now, if there is one."""
    for _ in range(round(START_SECONDS / _POLL_SECONDS)):
        if not paths.is_locked(root):
            return
        sleep(_POLL_SECONDS)


def replace_daemon(root: str) -> bool:
    """Have the command line replace an older daemon, if it is newer itself. Tried once."""
    if root in _replaced:
        return False
    _replaced.add(root)
    try:
        _spawn(root, ["ortcache.cli", "daemon", "start"], ["daemon", "start"], START_SECONDS)
    except OSError as error:
        reraise_app_exception(error)
        return False
    return True


def _start_in_turn(root: str, listens: Callable[[], bool], seconds: float) -> None:
    _host.make_folder(root)
    for _ in range(round(seconds / _POLL_SECONDS)):
        if listens():
            return
        if turn := _take_turn(root):
            try:
                # A daemon that holds the lock is starting or stopping, and is left to finish.
                if not _daemon_holds_lock(root, listens):
                    _start(root, listens, seconds)
                    return
            finally:
                _host.unlock_folder(turn.fd)
                turn.close()
        sleep(_POLL_SECONDS)
    raise TimeoutError(f"it did not answer within {seconds:g} s")


def _start(root: str, listens: Callable[[], bool], seconds: float) -> None:
    problem = _spawn(root, ["ortcache.daemon"], ["daemon", "run", "--detach"], seconds)
    if not listens():
        raise ChildProcessError(problem or "it ended while starting")


def _daemon_holds_lock(root: str, listens: Callable[[], bool]) -> bool:
    """Raises HeldElsewhere if the holder is unknown and nothing listens.

    An unknown holder that listens is a daemon in another container, and is usable.
    """
    holder = lock_holder(root)
    if holder == UNIDENTIFIED and not listens():
        raise HeldElsewhere(root)
    return holder is not None


def _take_turn(root: str) -> Descriptor | None:
    return None if (fd := _host.lock_folder(root)) is None else Descriptor(fd)


def _spawn(root: str, module: list[str], cli_arguments: list[str], seconds: float) -> str | None:
    """Run one of our modules, or else the `ortcache` on PATH with these arguments.

    Return the last line of its standard error, if it wrote any.
    """
    command, env = _command(root, module, cli_arguments)
    problem = _run(command, env, seconds)
    return _run(command, _with_sys_path(env), seconds) if _needs_sys_path(problem) else problem


def _needs_sys_path(problem: str | None) -> bool:
    """Whether the app found us through a sys.path of its own making, as under pex or Bazel."""
    return "No module named" in (problem or "") and has_own_daemon()


def _with_sys_path(env: dict[str, str]) -> dict[str, str]:
    return env | {"PYTHONPATH": os.pathsep.join(os.path.abspath(one) for one in sys.path if one)}


def _command(
    root: str, module: list[str], cli_arguments: list[str]
) -> tuple[list[str], dict[str, str]]:
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_UNINHERITED_PREFIXES)
    }
    env |= {"ORTCACHE_DIR": root, "ORTCACHE_CONFIG": paths.config_file()}
    python = (
        paths.lasting_python(paths.PACKAGE) if has_own_daemon() else paths.variable(DAEMON_PYTHON)
    )
    if python != sys.executable or DAEMON_PYTHON in env:
        for name in ("PYTHONPATH", "PYTHONHOME", DAEMON_PYTHON):
            env.pop(name, None)
    if python:
        command = [python, "-P", "-m", *module]
    elif program := next(filter(_is_program, _on_path("ortcache" + _host.PROGRAM_SUFFIX)), None):
        command = [os.path.abspath(program), *cli_arguments]
    else:
        raise FileNotFoundError("there is no `ortcache` on PATH")
    return command, env


def _on_path(name: str) -> list[str]:
    return [os.path.join(folder, name) for folder in os.get_exec_path() if folder]


def _is_program(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def _run(command: list[str], env: dict[str, str], seconds: float) -> str | None:
    try:
        said = _host.run_briefly(command, env, seconds)
    except TimeoutError as error:
        reraise_app_exception(error)
        raise TimeoutError(f"it did not answer within {seconds:g} s") from None
    return _last_line(said)


def _last_line(said: bytes) -> str | None:
    return said.decode(errors="replace").strip().rpartition("\n")[2] or None
