"""The daemon's listening socket, and its idle connections.

Apps keep their connections open between requests. One thread watches all of the idle ones, so a
connection needs a thread of its own only while it is active.
"""

import contextlib
import os
import queue
import selectors
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ortcache._host.posix import Channel


class Switchboard:
    """Accepts connections, and watches idle ones until they have a request."""

    def __init__(self, path: str, admits: Callable[[Channel], bool]) -> None:
        self._path, self._admits = Path(path), admits
        self._listener: socket.socket | None = None
        self._inode = 0
        # New listeners and idle connections, on their way to the thread that runs ``ready``.
        self._handed: queue.SimpleQueue[Channel] = queue.SimpleQueue()
        self._woken, self._wake = socket.socketpair()
        self._wake.setblocking(False)

    def listen(self) -> None:
        """Create the socket, replacing any old one.

        Only the holder of the daemon's lock calls this, so no other daemon can be using it.
        """
        self.close()
        self._path.parent.mkdir(mode=0o700, exist_ok=True)
        self._path.unlink(missing_ok=True)
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        self._listener.bind(str(self._path))
        os.chmod(self._path, 0o600)
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._inode = self._path.stat().st_ino
        self.park(self._listener)

    def is_reachable(self) -> bool:
        """Whether the socket file is still ours, and has not been deleted or replaced."""
        try:
            return self._path.stat().st_ino == self._inode
        except OSError:
            return False

    def close(self) -> None:
        if self._listener and self.is_reachable():
            self._path.unlink()
        self._listener = None

    def park(self, connection: Channel) -> None:
        """Hand back an idle connection, from any thread. ``ready`` yields it when it has data."""
        self._handed.put(connection)
        with contextlib.suppress(BlockingIOError):  # a wake-up is already pending
            self._wake.send(b".")

    def ready(self, max_idle: int) -> Iterator[Channel]:
        """Yield each connection that becomes readable, for ever.

        If more than ``max_idle`` connections are idle, the oldest is closed.
        """
        selector, idle = selectors.DefaultSelector(), dict[Channel, None]()
        selector.register(self._woken, selectors.EVENT_READ)
        while True:
            for key, _ in selector.select():
                source: Any = key.fileobj
                try:
                    if source in idle:
                        del idle[source]
                        selector.unregister(source)
                        yield source
                    elif source is self._woken:
                        source.recv(4096)
                        while not self._handed.empty():
                            selector.register(handed := self._handed.get(), selectors.EVENT_READ)
                            if handed.getblocking():  # only listeners are non-blocking
                                idle[handed] = None
                    elif connection := self._accept(source):
                        selector.register(connection, selectors.EVENT_READ)
                        idle[connection] = None
                except (OSError, MemoryError):  # out of descriptors, or of memory
                    time.sleep(0.01)
            while len(idle) > max_idle:
                del idle[oldest := next(iter(idle))]
                selector.unregister(oldest)
                oldest.close()

    def _accept(self, listener: socket.socket) -> socket.socket | None:
        connection, _ = listener.accept()
        connection.setblocking(True)
        if self._admits(connection):
            return connection
        connection.close()
        return None
