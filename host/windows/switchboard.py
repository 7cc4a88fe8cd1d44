"""The daemon's end of the named pipe, with the same methods as in ``posix/switchboard.py``.

One thread keeps a connect or a one-byte read pending on each pipe instance. All of these signal the
same event, because a wait accepts at most 64 handles.
"""

import contextlib
import ctypes
import errno
import os
import queue
import time
from collections.abc import Callable, Iterator
from ctypes import byref

from ortcache._host.windows import api, pipes, security
from ortcache._host.windows.api import kernel
from ortcache._host.windows.pipes import Channel
from ortcache.host.windows import service

# How many apps can connect at once before the thread has to create more pipe instances.
_LISTENING = 8
_CONNECTED = 535


class _Pending:
    """A pipe instance with an overlapped connect or read in progress."""

    def __init__(self, channel: Channel, event: int, is_new: bool) -> None:
        self.channel, self.is_new, self.has_failed = channel, is_new, False
        self._byte, self._operation = ctypes.create_string_buffer(1), api.Overlapped(event=event)

    def connect(self) -> "_Pending":
        return self._started(kernel.ConnectNamedPipe(self.channel.handle, byref(self._operation)))

    def read(self) -> "_Pending":
        return self._started(
            kernel.ReadFile(self.channel.handle, self._byte, 1, None, byref(self._operation))
        )

    def _started(self, result: int) -> "_Pending":
        if not result and (code := api.last_error()) != api.IO_PENDING:
            self._operation.status, self.has_failed = 0, code != _CONNECTED
        return self

    def has_completed(self) -> bool:
        return not self._operation.is_pending()

    def has_succeeded(self) -> bool:
        return not (self.has_failed or self._operation.status)

    def byte(self) -> bytes:
        return self._byte.raw[: self._operation.count]


class Switchboard:
    def __init__(self, path: str, admits: Callable[[Channel], bool]) -> None:
        self._path, self._admits, self._is_open = path, admits, False
        self._done = api.checked(kernel.CreateEventW(None, 0, 0, None))
        self._woken = api.checked(kernel.CreateEventW(None, 0, 0, None))
        # Instances on their way to the thread that runs ``ready``, with True if not yet connected.
        self._handed: queue.SimpleQueue[tuple[Channel, bool]] = queue.SimpleQueue()
        self._listening: list[_Pending] = []
        self._idle: list[_Pending] = []
        # Cancelled operations. Windows may write to their buffers until they have completed.
        self._closed: list[_Pending] = []

    def listen(self) -> None:
        """Create a pipe instance, and check that this user owns the pipe.

        It need not be the first instance, since an app may still hold its end of an earlier one.
        """
        first = Channel(pipes.create(self._path), is_server=True)
        if security.pipe_owner(first.handle) != security.user_id():
            first.close()
            raise PermissionError(errno.EACCES, "another user has taken this pipe", self._path)
        self._handed.put((first, True))
        self._is_open = True
        kernel.SetEvent(self._woken)

    def is_reachable(self) -> bool:
        return self._is_open

    def close(self) -> None:
        self._is_open = False
        kernel.SetEvent(self._woken)

    def park(self, connection: Channel) -> None:
        self._handed.put((connection, False))
        kernel.SetEvent(self._woken)

    def ready(self, max_idle: int) -> Iterator[Channel]:
        events = (api.WORD * 2)(self._done, self._woken)
        while True:
            is_short = not self._start_operations()
            while len(self._idle) > max_idle:
                self._drop(self._idle.pop(0))
            # Starting an operation resets the event. So wait only after a pass that found nothing
            # completed, and therefore started nothing.
            connected, readable = _take_completed(self._listening), _take_completed(self._idle)
            _take_completed(self._closed)
            for one in connected:
                if one.has_succeeded():
                    self._idle.append(_Pending(one.channel, self._done, is_new=True).read())
                else:
                    one.channel.close()
            for one in readable:
                if one.has_succeeded() and (not one.is_new or self._accepts(one.channel)):
                    one.channel.unread += one.byte()
                    yield one.channel
                else:
                    one.channel.close()
            if not (connected or readable):
                kernel.WaitForMultipleObjects(2, events, 0, 10 if is_short else api.INFINITE)

    def _start_operations(self) -> bool:
        """Start the pending connects and reads. Return False if the system is out of resources."""
        while not self._handed.empty():
            channel, is_new = self._handed.get()
            one = _Pending(channel, self._done, is_new)
            if is_new:
                self._listening.append(one.connect())
            else:
                self._idle.append(one.read())
        while self._listening and not self._is_open:
            self._drop(self._listening.pop())
        try:
            while self._is_open and len(self._listening) < _LISTENING:
                channel = Channel(pipes.create(self._path), is_server=True)
                self._listening.append(_Pending(channel, self._done, is_new=True).connect())
        except (OSError, MemoryError):
            time.sleep(0.01)
            return False
        return True

    def _accepts(self, channel: Channel) -> bool:
        with contextlib.suppress(OSError):
            if not self._admits(channel):
                return False
            if security.client_identity(channel.handle)[1] >= security.own_identity()[1]:
                return True
            # The daemon is elevated and the client is not. A request names a program to run, which
            # must not gain an administrator's rights. So this daemon stops, and the app starts
            # another.
            self.close()
            service.ask_to_stop(os.getpid())
        return False

    def _drop(self, one: _Pending) -> None:
        kernel.CancelIoEx(one.channel.handle, None)
        one.channel.close()
        self._closed.append(one)


def _take_completed(pending: list[_Pending]) -> list[_Pending]:
    ended = [one for one in pending if one.has_completed()]
    for one in ended:
        pending.remove(one)
    return ended
