"""Detects that an app has died in its first run on an artifact, and quarantines that artifact.

An app keeps a crash marker on disk during the load and the first run. A marker whose app no longer
holds its lock means that the app died. If the daemon has a handle on the process, the kernel may
still know the exit code, which tells a crash from a kill.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from ortcache import host
from ortcache.daemon.state import State
from ortcache.daemon.timers import Timers
from ortcache.store.markers import CrashMarkers


def judge(exit_code: int | None) -> tuple[str, str] | None:
    """Return the kind of failure and its description, or None if the artifact is not to blame."""
    if exit_code is None:
        return "app died", "died"
    if host.is_crash(ended := host.app_exit(exit_code)):
        return "app crashed", host.describe_exit(ended)
    if exit_code and not host.was_killed(exit_code):
        return "app died", host.describe_exit(exit_code)
    return None


@dataclass(kw_only=True)
class CrashMonitor:
    state: State
    timers: Timers
    markers: CrashMarkers
    open_process: Callable[[int], host.Process]
    # By each app's token. The lock keeps a handle from being closed while it is read.
    _processes: dict[int, host.Process] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def follow(self, token: int, pid: int) -> None:
        with self._lock:
            if token not in self._processes:
                self._processes[token] = self.open_process(pid)

    def review(self) -> None:
        """Runs before every lookup, so that an app that restarts at once is spared the artifact."""
        for marker in self.markers.abandoned():
            with self._lock:
                if not self.markers.remove(marker):
                    continue  # the app removed it just before it exited
                process = self._processes.get(marker.token)
                if verdict := judge(process.exit_code() if process else None):
                    self.timers.add_all(self.state.app_crashed(marker.key, *verdict))

    def tick(self) -> None:
        ended = [token for token, process in list(self._processes.items()) if process.has_ended()]
        self.review()
        with self._lock:
            for token in ended:
                self._processes.pop(token).close()
