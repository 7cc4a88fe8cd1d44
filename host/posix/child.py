"""A worker process, with pipes to its standard streams.

The worker leads its own process group, so that whatever it starts is killed with it. It also holds
the read end of a "lifeline" pipe, through which Linux kills the group if the daemon dies.
"""

import contextlib
import os
import select
import signal
import subprocess
import time

from ortcache import host
from ortcache._host.posix import optional

_LOW_NICENESS = 10
_POLL_MILLISECONDS = 100


class Child:
    def __init__(self, command: list[str], env: dict[str, str], is_low: bool) -> None:
        lifeline, self._lifeline = os.pipe()
        try:
            self._process = process = subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=host.NOWHERE,
                env=env,
                pass_fds=[lifeline],
                process_group=0,
            )
            host.kill_on_close(lifeline, process.pid)
        except BaseException:
            os.close(self._lifeline)
            raise
        finally:
            os.close(lifeline)
        assert process.stdin and process.stdout and process.stderr
        self._pipes = (process.stdin, process.stdout, process.stderr)
        os.set_blocking(process.stdin.fileno(), False)
        self._poll = select.poll()
        for pipe in self._pipes[1:]:
            self._poll.register(pipe, select.POLLIN)
        host.make_first_victim(process.pid)
        if is_low:
            self.set_low(True)

    def set_low(self, is_low: bool) -> None:
        """Lower or restore the worker's priority. Most systems let only root restore it."""
        with optional():
            niceness = os.getpriority(os.PRIO_PROCESS, 0) + (_LOW_NICENESS if is_low else 0)
            os.setpriority(os.PRIO_PGRP, self._process.pid, niceness)

    def send(self, data: bytes, seconds: float) -> None:
        """Write to the worker's standard input. Give up after ``seconds``, or if it has exited."""
        stdin, unsent, deadline = self._pipes[0], memoryview(data), time.monotonic() + seconds
        writable = select.poll()
        writable.register(stdin, select.POLLOUT)
        with contextlib.suppress(BrokenPipeError):
            while unsent and time.monotonic() < deadline:
                writable.poll(_POLL_MILLISECONDS)
                unsent = unsent[stdin.write(unsent) or 0 :]

    def receive(self, seconds: float) -> tuple[bytes | None, bytes]:
        """Wait up to ``seconds``, and return new data from standard output and standard error.

        The first value is None once standard output has closed.
        """
        ready = {fd: os.read(fd, 1 << 16) for fd, _ in self._poll.poll(seconds * 1000)}
        output, error = (ready.get(pipe.fileno()) for pipe in self._pipes[1:])
        if error == b"":
            self._poll.unregister(self._pipes[2])
        if output == b"":
            return None, error or b""
        return output or b"", error or b""

    def activity(self) -> tuple[bool, str] | None:
        """Return the worker's state, as ``host.activity`` describes it."""
        return host.activity(self._process.pid)

    def exit_code(self, seconds: float = 0) -> int | None:
        """Wait up to ``seconds`` for the worker to exit. Return None if it is still running."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds) if seconds else self._process.poll()
        return None

    def kill(self) -> None:
        if self._process.returncode is None:
            with optional():
                os.kill(-self._process.pid, signal.SIGKILL)

    def close(self, seconds: float) -> None:
        """Kill the worker, and wait up to ``seconds`` for it to exit.

        A process that hangs on a mount cannot even be killed. ``subprocess`` reaps it later.
        """
        if self._lifeline >= 0:
            self.kill()
            os.close(self._lifeline)
            self._lifeline = -1
            for pipe in self._pipes:
                pipe.close()
            self.exit_code(seconds)
