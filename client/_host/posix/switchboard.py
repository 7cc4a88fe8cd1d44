"""The daemon's end of the socket: one thread holds all the connections that are quiet."""

import contextlib
import os
import queue
import selectors
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ortcache._host.posix.sockets import Channel


class Switchboard:
    def __init__(self, path: str, admits: Callable[[Channel], bool]) -> None:
        self._path, self._admits = Path(path), admits
        self._listener: socket.socket | None = None
        self._inode = 0
        # For ``ready``: new listeners, and connections that have gone quiet.
        self._handed: queue.SimpleQueue[Channel] = queue.SimpleQueue()
        self._woken, self._wake = socket.socketpair()
        self._wake.setblocking(False)

    def listen(self) -> None:
        """Only the holder of the daemon's lock calls this, so any socket in the way is dead."""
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
        try:
            return self._path.stat().st_ino == self._inode
        except OSError:
            return False

    def close(self) -> None:
        if self._listener and self.is_reachable():
            self._path.unlink()
        self._listener = None

    def park(self, connection: Channel) -> None:
        """From any thread. It comes out of ``ready`` again."""
        self._handed.put(connection)
        with contextlib.suppress(BlockingIOError):  # it has enough to wake for
            self._wake.send(b".")

    def ready(self, most: int) -> Iterator[Channel]:
        """Each that has something to read. Beyond ``most`` quiet ones, the oldest is closed."""
        selector, quiet = selectors.DefaultSelector(), dict[Channel, None]()
        selector.register(self._woken, selectors.EVENT_READ)
        while True:
            for key, _ in selector.select():
                one: Any = key.fileobj
                try:
                    if one in quiet:
                        del quiet[one]
                        selector.unregister(one)
                        yield one
                    elif one is self._woken:
                        one.recv(4096)
                        while not self._handed.empty():
                            selector.register(handed := self._handed.get(), selectors.EVENT_READ)
                            if handed.getblocking():  # a listener is not
                                quiet[handed] = None
                    elif connection := self._accept(one):
                        selector.register(connection, selectors.EVENT_READ)
                        quiet[connection] = None
                except (OSError, MemoryError):  # out of descriptors, or of memory
                    time.sleep(0.01)
            while len(quiet) > most:
                del quiet[oldest := next(iter(quiet))]
                selector.unregister(oldest)
                oldest.close()

    def _accept(self, listener: socket.socket) -> socket.socket | None:
        connection, _ = listener.accept()
        connection.setblocking(True)
        if self._admits(connection):
            return connection
        connection.close()
        return None
