"""The paths that are worth a look, each at its time."""

import heapq
import threading


class Timers:
    def __init__(self) -> None:
        self._due: dict[str, float] = {}
        self._heap: list[tuple[float, str]] = []
        self._lock = threading.Lock()
        # Set whenever there may be something to do sooner.
        self.woken = threading.Event()

    def add(self, path: str, due: float, *, postpone: bool = False) -> None:
        """A path has one time, the earliest, unless it is to be left alone until it is quiet."""
        with self._lock:
            before = self._due.get(path)
            if before is None or due < before:
                heapq.heappush(self._heap, (due, path))
                self.woken.set()
            elif not postpone:
                return
            # A later time needs no entry of its own: the earlier one is put back when it comes up.
            self._due[path] = due

    def next_time(self) -> float | None:
        first = self._heap[:1]
        return first[0][0] if first else None

    def take(self, now: float) -> str | None:
        with self._lock:
            while self._heap and self._heap[0][0] <= now:
                at, path = heapq.heappop(self._heap)
                if (due := self._due.get(path)) == at:
                    del self._due[path]
                    return path
                if due is not None and due > at:
                    heapq.heappush(self._heap, (due, path))
        return None
