"""Running the user's command for ``ortcache run``, and writing to the user's terminal.

The command must behave as if the shell had started it, with the same signals, job control and exit
code. So this process replaces itself where it can, and otherwise forwards signals.
"""

from __future__ import annotations

import _socket
import os

from ortcache._host.posix import (
    optional,
    send_all,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn, TextIO

SHELL = "sh"
SHELL_EXPANDS_GLOBS = True


def is_terminal(stream: TextIO) -> bool:
    """Whether the stream is a terminal that understands escape sequences."""
    return stream.isatty()


def for_pipe(text: str, stream: TextIO) -> bytes:
    """Encode text that contains paths, so that the program that reads it finds the same files."""
    return os.fsencode(text)


def quoted(word: str) -> str:
    """Quote a word of a command that the user is to copy into a shell."""
    import shlex

    return shlex.quote(word)


def become(command: list[str], env: dict[str, str]) -> NoReturn:
    """Replace this process with the command, which then gets the signals and sets the exit code."""
    # PID 1 of a container adopts every orphan, including the daemon. An app that waits for all of
    # its children would then wait for ever, so this process stays as PID 1.
    if os.getpid() == 1 and (code := _fork_and_wait()) is not None:
        exit_as(code)
    # Python ignores these, and the command would inherit that.
    signal: Any = __import__("_signal")  # importing `signal` would slow `run` by a third
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    _execute(command, env)


def _execute(command: list[str], env: dict[str, str]) -> NoReturn:
    """Act like C's execvp. Python's version does not pass a script without "#!" to the shell."""
    name = command[0]
    folders = [""] if "/" in name else env.get("PATH", os.defpath).split(os.pathsep)
    problem: OSError = FileNotFoundError("No such file or directory")
    for path in (os.path.join(folder, name) for folder in folders if name):
        try:
            os.execve(path, command, env)
        except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
            if not isinstance(problem, PermissionError):
                problem = error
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
    """Run the command as ``become`` does, but in a child process, and return its exit code.

    If the command cannot be started, ``refuse`` is called with the error and must exit.
    """
    from ortcache import host

    if (code := _fork_and_wait()) is not None:
        return code
    host.end_with_parent()
    try:
        become(command, env)
    except (OSError, ValueError) as error:
        refuse(error)


def _fork_and_wait() -> int | None:
    """Fork, and return None in the child.

    The parent forwards signals to the child, reaps every process that it adopts, and returns the
    child's exit code.
    """
    import signal
    from signal import SIGCHLD, SIGKILL, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU

    # Job control signals are not intercepted, because the shell must see us stop with the child.
    stops = {SIGTSTP, SIGTTIN, SIGTTOU} if os.getpid() != 1 else set()
    forwarded = signal.valid_signals() - {SIGKILL, SIGSTOP} - stops
    old_mask, old_handler = (
        signal.pthread_sigmask(signal.SIG_BLOCK, forwarded),
        signal.getsignal(SIGCHLD),
    )
    signal.signal(SIGCHLD, lambda *_: None)
    witness, child = _witness(), os.fork()
    try:
        while child:
            number = signal.sigwait(forwarded)
            if number != SIGCHLD and not _has_reached(child, number, witness):
                with optional():
                    os.kill(child, number)
            while (ended := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                if ended[0] == child and not os.WIFSTOPPED(ended[1]):
                    for _ in signal.sigpending() & forwarded:
                        signal.sigwait(forwarded)
                    return os.waitstatus_to_exitcode(ended[1])
                if ended[0] == child and os.WSTOPSIG(ended[1]) in stops:
                    os.kill(os.getpid(), SIGTSTP)
    finally:
        witness.close()
        signal.signal(SIGCHLD, old_handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, old_mask)
    return None


def _witness() -> _socket.socket:
    """Fork a process that tells whether a signal was sent to the whole process group.

    Such a signal, like Ctrl-C, has already reached the child, and must not be forwarded again. The
    witness reads a signal's number from the returned socket, and replies whether it has received
    that signal too.
    """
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
            is_pending = number[0] in signal.sigpending()
            if is_pending:
                signal.sigwait([number[0]])
            theirs.send(bytes([is_pending]))
    finally:
        os._exit(0)


def _has_reached(child: int, number: int, witness: _socket.socket) -> bool:
    """Whether the child has received this signal directly, as a member of our process group."""
    try:
        send_all(witness, bytes([number]))
        return witness.recv(1) == b"\1" and os.getpgid(child) == os.getpgrp()
    except OSError:
        return False


def exit_as(code: int) -> NoReturn:
    """Exit as the command did: with the same code, or by the same signal.

    PID 1 of a container cannot kill itself, so it exits with 128 plus the signal's number.
    """
    import signal

    if code < 0:
        with optional():
            import resource

            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with optional():
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        os.kill(os.getpid(), -code)
    os._exit(code if code >= 0 else 128 - code)
