"""Keeps a claim in the shared cache alive, from before a build until after its upload.

``store/claims.py`` explains claims. A worker has taken this one, but the daemon tells it when to
renew it. So the claim of a daemon that hangs runs out, as that of a dead one does.
"""

import contextlib
import threading
import time

from ortcache.store.records import CLAIM_RENEWAL_SECONDS
from ortcache.workers.process import Worker, WorkerError

_POLL_SECONDS = 0.05


class HeldClaim:
    def __init__(self, worker: Worker, until: threading.Event, timeout: float) -> None:
        """``timeout`` is for each request to the remote."""
        # The claim is released once this is set. It may be replaced by a later event until then.
        self.until = until
        self._worker, self._timeout = worker, timeout
        threading.Thread(target=self._hold, daemon=True).start()

    def _hold(self) -> None:
        with contextlib.closing(self._worker), contextlib.suppress(WorkerError):
            renewed = time.monotonic()
            # ``until`` may have been replaced during the wait, so it is read again.
            while not (self.until.wait(_POLL_SECONDS) and self.until.is_set()):
                if time.monotonic() - renewed >= CLAIM_RENEWAL_SECONDS:
                    renewed = time.monotonic()
                    self._renew()
            self._worker.call({"task": "release_claim"}, self._timeout)

    def _renew(self) -> None:
        """An error of the remote may pass, but a worker that has not answered is of no more use."""
        try:
            self._worker.call({"task": "renew_claim"}, self._timeout)
        except WorkerError:
            if not self._worker.is_alive():
                raise
