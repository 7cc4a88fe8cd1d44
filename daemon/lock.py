"""The lock that makes a process the daemon of a store. It ends with its holder, however that ends.

The file holds the daemon's process id and nothing else, since earlier releases read it too.
"""

import contextlib
import os
import time
from pathlib import Path

from ortcache import host
from ortcache._common import paths
from ortcache._common.protocol import OrtcacheError
from ortcache._resolvers import connection, launch
from ortcache.store.paths import write_atomically

_POLL_SECONDS = 0.02


class DaemonLock:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._root = str(path.parent)
        self._fd = -1

    def acquire(self) -> bool:
        """Take the lock, or return False if another daemon serves this store.

        A daemon of this machine holds the lock without listening while it starts or stops, and
        is waited for.
        """
        deadline = time.monotonic() + launch.EXPLICIT_START_SECONDS
        while not self._try_to_acquire():
            holder = self.holder()
            if connection.listens(paths.socket_path(self._root)):
                return False
            if holder == launch.UNIDENTIFIED:
                raise launch.HeldElsewhere(self._root)
            if time.monotonic() > deadline:
                raise OrtcacheError(f"process {holder} holds {self._path}, but does not listen")
            time.sleep(_POLL_SECONDS)
        # A full disk is no reason not to serve hits.
        with contextlib.suppress(OSError):
            os.ftruncate(self._fd, 0)
            os.write(self._fd, f"{os.getpid()}\n".encode())
            self._claim_for_this_machine()
        return True

    def is_ours(self) -> bool:
        """False once somebody has deleted the file, after which another daemon can start."""
        try:
            return os.path.samestat(os.fstat(self._fd), self._path.stat())
        except OSError:
            return False

    def holder(self) -> int | None:
        """The daemon's process id, ``launch.UNIDENTIFIED``, or None if there is no daemon."""
        return launch.lock_holder(self._root)

    def _try_to_acquire(self) -> bool:
        fd = host.retry_if_locked(host.open_file, str(self._path), os.O_RDWR | os.O_CREAT)
        try:
            is_locked = host.flock(fd)
        except OSError as error:
            raise OrtcacheError(
                f"the file system of {self._root} cannot lock files ({error.strerror}); "
                "set ORTCACHE_DIR to a folder on a local disk"
            ) from error
        if is_locked:
            self._fd = fd
        else:
            os.close(fd)
        return is_locked

    def _claim_for_this_machine(self) -> None:
        """Send the other machines that share this home to folders of their own."""
        claim = self._path.with_name(paths.MACHINE)
        is_shared = paths.is_default_dir(self._root) and host.is_on_network(self._root)
        if is_shared and not claim.exists():
            write_atomically(claim, paths.machine_claim(self._root))
