"""The last line of defence: an artifact on which an app has died is kept from apps for a while.

An app leaves a mark during the load and the first run (``client/first_run.py``). A mark whose app
no longer holds its lock means a death, and the kernel may still know of what.
"""

import contextlib
import os
import signal
import threading
import time

from ortcache import host
from ortcache.daemon.demands import Demands
from ortcache.daemon.resources import Resources
from ortcache.protocol import VERSION
from ortcache.store import artifacts
from ortcache.store.records import Failure, crash_key

# Even a crash may have had another cause, so no pause is for good.
CRASH_PAUSE_SECONDS = 7 * 86400.0
# A death of unknown cause starts with this, and each soon after makes it so many times as long.
FIRST_PAUSE_SECONDS = 60.0
PAUSE_FACTOR = 60
SOON_SECONDS = 86400.0


def judge(key: str, code: int | None, last: Failure | None, now: float) -> Failure | None:
    """What follows from an app's end with this exit code, or with None if that is unknown."""
    crashes = host.crash_signals()
    if code is not None and (number := -code if code < 0 else code - 128) in crashes:
        how, pause = f"was ended by {signal.Signals(number).name}", CRASH_PAUSE_SECONDS
    elif code is None or code > 0:
        how, pause = "died" if code is None else f"exited with {code}", FIRST_PAUSE_SECONDS
        if last and now < last.retry_at:
            return None  # several apps at once are one event
        if last and now < last.retry_at + SOON_SECONDS:
            pause = min(CRASH_PAUSE_SECONDS, PAUSE_FACTOR * (last.retry_at - last.at))
    else:
        return None  # it was killed, or had finished
    until = time.strftime("%b %d %H:%M", time.localtime(now + pause))
    reason = (
        f"an app {how} in its first run on the artifact, so apps load the model itself "
        f"until {until}, or until `ortcache build` is run"
    )
    return Failure(crash_key(key), reason, now, retry_at=now + pause, limits=VERSION)


class Deaths:
    def __init__(self, resources: Resources, demands: Demands) -> None:
        self._resources = resources
        self._demands = demands
        self._marks = str(resources.layout.marks)
        self._apps: dict[int, host.Process] = {}
        self._lock = threading.Lock()

    def follow(self, token: int, pid: int) -> None:
        if token not in self._apps:
            with self._lock:
                self._apps[token] = self._apps.get(token) or host.Process(pid)

    def verdict(self, key: str, forgive: bool) -> Failure | None:
        self.review()
        failures = self._resources.index.failures
        if forgive:
            failures.drop(crash_key(key))
        found = failures.get(crash_key(key))
        return found if found and found.stands(time.time(), "") else None

    def review(self) -> None:
        try:
            names = os.listdir(self._marks)
        except FileNotFoundError:
            with contextlib.suppress(OSError):
                os.mkdir(self._marks)
            return
        for name in names:
            key, _, token = name.rpartition(".")[0].partition(".")
            if token.isdigit():
                with artifacts.unlocked(self._resources.layout, int(token)) as is_dead:
                    if is_dead:
                        self._bury(name, key, int(token))

    def tick(self) -> None:
        ended = [token for token, app in list(self._apps.items()) if app.has_ended()]
        self.review()
        with self._lock:
            for token in ended:
                self._apps.pop(token).close()

    def _bury(self, name: str, key: str, token: int) -> None:
        failures = self._resources.index.failures
        with self._lock:
            try:
                os.rmdir(f"{self._marks}/{name}")
            except OSError:
                return  # the app had removed it in time
            code = app.exit_code() if (app := self._apps.get(token)) else None
            if failure := judge(key, code, failures.get(crash_key(key)), time.time()):
                failures.put(failure)
                for path in self._demands.wanting(key):
                    self._resources.record(path, "crashed", failure.reason)
