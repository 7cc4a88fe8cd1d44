"""The queue of paths that warming should look at, each with the time at which it is due."""

import heapq
import threading
from collections.abc import Callable, Iterable


class Timers:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._due: dict[str, float] = {}
        self._heap: list[tuple[float, str]] = []
        self._lock = threading.Lock()
        # Set whenever there may be something to do sooner than was known.
        self.woken = threading.Event()

    def add(self, path: str, delay: float = 0.0, *, postpone: bool = False) -> None:
        """A path has one time. The earliest wins, unless ``postpone`` asks for the later one."""
        due = self._clock() + delay
        with self._lock:
            before = self._due.get(path)
            if before is None or due < before:
                heapq.heappush(self._heap, (due, path))
                self.woken.set()
            elif not postpone:
                return
            # A later time needs no new heap entry: `take` moves the old one when it comes up.
            self._due[path] = due

    def add_all(self, paths: Iterable[str], delay: float = 0.0) -> None:
        for path in paths:
            self.add(path, delay)

    def add_first(self, path: str) -> None:
        """Put the path before those that are due already, such as the files of a scan."""
        self.add(path, delay=-self._clock())

    def next_time(self) -> float | None:
        first = self._heap[:1]
        return first[0][0] if first else None

    def take(self) -> str | None:
        """Remove and return a path that is due."""
        now = self._clock()
        with self._lock:
            while self._heap and self._heap[0][0] <= now:
                at, path = heapq.heappop(self._heap)
                if (due := self._due.get(path)) == at:
                    del self._due[path]
                    return path
                if due is not None and due > at:
                    heapq.heappush(self._heap, (due, path))
        return None
