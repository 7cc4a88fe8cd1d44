"""A worker's process, with all that it starts. It does not outlive this one."""

import contextlib
import os
import select
import signal
import subprocess
import time

from ortcache import _host
from ortcache._host.posix.calls import optional
from ortcache._host.posix.processes import attempt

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
                cwd=_host.NOWHERE,
                env=env,
                pass_fds=[lifeline],
                process_group=0,
            )
            _host.kill_on_close(lifeline, process.pid)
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
        _host.make_first_victim(process.pid)
        if is_low:
            self.set_low(True)

    def set_low(self, is_low: bool) -> None:
        """Its priority. Most systems let only root take niceness back."""
        with optional():
            niceness = os.getpriority(os.PRIO_PROCESS, 0) + (_LOW_NICENESS if is_low else 0)
            os.setpriority(os.PRIO_PGRP, self._process.pid, niceness)

    def send(self, data: bytes, seconds: float) -> None:
        """Write to its standard input, and give up after ``seconds``, or if it has ended."""
        stdin, unsent, deadline = self._pipes[0], memoryview(data), time.monotonic() + seconds
        writable = select.poll()
        writable.register(stdin, select.POLLOUT)
        with contextlib.suppress(BrokenPipeError):
            while unsent and time.monotonic() < deadline:
                writable.poll(_POLL_MILLISECONDS)
                unsent = unsent[stdin.write(unsent) or 0 :]

    def receive(self, seconds: float) -> tuple[bytes | None, bytes]:
        """What has come on standard output, or None at its end; and on standard error."""
        ready = {fd: os.read(fd, 1 << 16) for fd, _ in self._poll.poll(seconds * 1000)}
        output, error = (ready.get(pipe.fileno()) for pipe in self._pipes[1:])
        if error == b"":
            self._poll.unregister(self._pipes[2])
        return None if output == b"" else output or b"", error or b""

    def activity(self) -> tuple[bool, str] | None:
        """Whether it is stopped, and a text that changes with any work. None if it can run."""
        return _host.activity(self._process.pid)

    def exit_code(self, seconds: float = 0) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds) if seconds else self._process.poll()
        return None

    def kill(self) -> None:
        if self._process.returncode is None:
            attempt(os.kill, -self._process.pid, signal.SIGKILL)

    def close(self, seconds: float) -> None:
        """One that hangs on a mount cannot even die. subprocess reaps it later."""
        if self._lifeline >= 0:
            self.kill()
            os.close(self._lifeline)
            self._lifeline = -1
            for pipe in self._pipes:
                pipe.close()
            self.exit_code(seconds)
