"""Starting and ending other processes."""

from __future__ import annotations

import _socket
import os

from ortcache._host.posix.calls import optional
from ortcache._host.posix.sockets import send_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

    from ortcache._host.posix.child import Child

# Whether one thread may wait for standard input while another loads libraries.
READS_IN_BACKGROUND = True


def after_fork(in_child: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=in_child)


def cannot_preload() -> str | None:
    """Why the library for native apps cannot be preloaded on this system."""
    return "native apps are reached only on Linux with glibc"


def is_crash(code: int) -> bool:
    """Whether a process that ends so has brought that on itself. The code is as subprocess's."""
    from signal import SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTRAP

    return -code in (SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTRAP)


def describe_exit(code: int) -> str:
    from signal import Signals

    return f"was ended by {Signals(-code).name}" if -32 < code < 0 else f"exited with {code}"


def was_killed(code: int) -> bool:
    """Whether it was ended from outside, or crashed."""
    return code < 0


def app_exit(code: int) -> int:
    """A program that handles a crash often exits as a shell reports it."""
    return 128 - code if is_crash(128 - code) else code


def start_child(command: list[str], env: dict[str, str], is_low: bool) -> Child:
    from ortcache._host.posix.child import Child

    return Child(command, env, is_low)


def ask_to_stop(pid: int) -> None:
    """Also a process that is frozen."""
    _signal(pid, "SIGTERM", "SIGCONT")


def kill(pid: int) -> None:
    _signal(pid, "SIGKILL")


def _signal(pid: int, *names: str) -> None:
    import signal

    for name in names:
        attempt(os.kill, pid, getattr(signal, name))


def become(command: list[str], env: dict[str, str]) -> NoReturn:
    """Replace this process, which leaves the exit code and the signals to the command."""
    # The first process of a container is given every orphan, the daemon too. An app that waits
    # for all of its children would wait for ever.
    if os.getpid() == 1 and (code := _fork_and_wait()) is not None:
        exit_as(code)
    # Python ignores these, and the command would inherit that.
    signal: Any = __import__("_signal")  # `signal` would take a third of `ortcache run`
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    _execute(command, env)


def _execute(command: list[str], env: dict[str, str]) -> NoReturn:
    """As C's execvp. Python's does not give a script that lacks "#!" to the shell."""
    name = command[0]
    folders = [""] if "/" in name else env.get("PATH", os.defpath).split(os.pathsep)
    problem: OSError = FileNotFoundError("No such file or directory")
    for path in (os.path.join(folder, name) for folder in folders if name):
        try:
            os.execve(path, command, env)
        except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
            problem = problem if isinstance(problem, PermissionError) else error
        except OSError as error:
            import errno

            if error.errno == errno.ENOEXEC:
                os.execve("/bin/sh", ["/bin/sh", path, *command[1:]], env)
            if error.errno not in (errno.ESTALE, errno.ENODEV, errno.ETIMEDOUT):
                raise
    raise problem


def supervise(
    command: list[str], env: dict[str, str], refuse: Callable[[Exception], NoReturn]
) -> int:
    """Run it as ``become`` does, but return its exit code. ``refuse`` is told if it cannot run."""
    from ortcache import _host

    if (code := _fork_and_wait()) is not None:
        return code
    _host.end_with_parent()
    try:
        become(command, env)
    except (OSError, ValueError) as error:
        refuse(error)


def _fork_and_wait() -> int | None:
    """Return None in a child. Pass signals on to that, reap all, and then return its exit code."""
    import signal
    from signal import SIGCHLD, SIGKILL, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU

    # A shell must see us stop along with the child.
    stops = {SIGTSTP, SIGTTIN, SIGTTOU} if os.getpid() != 1 else set()
    heard = signal.valid_signals() - {SIGKILL, SIGSTOP} - stops
    before, on_exit = signal.pthread_sigmask(signal.SIG_BLOCK, heard), signal.getsignal(SIGCHLD)
    signal.signal(SIGCHLD, lambda *_: None)
    witness, child = _witness(), os.fork()
    try:
        while child:
            number = signal.sigwait(heard)
            if number != SIGCHLD and not _has_reached(child, number, witness):
                attempt(os.kill, child, number)
            while (ended := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                if ended[0] == child and not os.WIFSTOPPED(ended[1]):
                    for _ in signal.sigpending() & heard:
                        signal.sigwait(heard)
                    return os.waitstatus_to_exitcode(ended[1])
                if ended[0] == child and os.WSTOPSIG(ended[1]) in stops:
                    os.kill(os.getpid(), SIGTSTP)
    finally:
        witness.close()
        signal.signal(SIGCHLD, on_exit)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return None


def _witness() -> _socket.socket:
    """A process that says if it has had a signal too, which was then sent to the whole group."""
    import signal
    import time

    ours, theirs = _socket.socketpair()
    if os.fork():
        theirs.close()
        ours.settimeout(1)
        return ours
    try:
        ours.close()
        os.closerange(0, theirs.fileno())
        while number := theirs.recv(1):
            time.sleep(0.01)  # a service manager signals the processes one by one
            has_had = number[0] in signal.sigpending() and signal.sigwait([number[0]])
            theirs.send(bytes([bool(has_had)]))
    finally:
        os._exit(0)


def _has_reached(child: int, number: int, witness: _socket.socket) -> bool:
    try:
        send_all(witness, bytes([number]))
        return witness.recv(1) == b"\1" and os.getpgid(child) == os.getpgrp()
    except OSError:
        return False


def exit_as(code: int) -> NoReturn:
    """End as a process did, by its signal too. The first of a container can only name that."""
    import signal

    if code < 0:
        with optional():
            import resource

            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        attempt(signal.signal, -code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        os.kill(os.getpid(), -code)
    os._exit(code if code >= 0 else 128 - code)


def run_unwaited(command: list[str], env: dict[str, str], kept: int, log: str) -> None:
    """Start a program that is no child of ours. ``kept`` stays open until it has ended."""
    import posix

    actions: Any = [(os.POSIX_SPAWN_DUP2, kept, 0), (os.POSIX_SPAWN_DUP2, 0, 3)]
    actions += [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 1)]
    actions += [(os.POSIX_SPAWN_OPEN, 2, log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)]
    shell = ["/bin/sh", "-c", '("$@" 3<&-; :) &', "sh", *command]
    if not os.path.exists(shell[0]):
        run_briefly(command, env, 15)
        return
    attempt(
        posix.waitpid, posix.posix_spawn(shell[0], shell, env, file_actions=actions, setpgroup=0), 0
    )


def run_briefly(command: list[str], env: dict[str, str], seconds: float) -> bytes:
    """Run a program in a process group of its own, and return its standard error.

    Not with subprocess: an app may have mocked it, made it green, or a module by the name of one
    that it imports.
    """
    import posix

    ours, theirs = _socket.socketpair()
    said = b""
    try:
        streams: Any = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 2)]
        streams += [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 1)]
        pid = posix.posix_spawn(command[0], command, env, file_actions=streams, setpgroup=0)
        theirs.close()
        ours.settimeout(seconds)
        try:
            while data := ours.recv(4096):
                said += data
        except TimeoutError:
            attempt(posix.kill, pid, 9)
            raise
        finally:
            attempt(posix.waitpid, pid, 0)
    finally:
        ours.close()
        theirs.close()
    return said


def attempt(call: Callable[..., object], *arguments: object) -> None:
    try:
        call(*arguments)
    except (OSError, ValueError):
        return
