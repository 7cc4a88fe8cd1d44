"""Work in a thread of its own, which all who need it at the same time share."""

import threading
import time
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Flight(Generic[T]):
    """Unlike an executor's, its thread ends with the work and never delays the daemon's exit."""

    def __init__(self, work: Callable[[], T]) -> None:
        self.started = time.monotonic()
        self.done = threading.Event()
        self._error: Exception | None = None
        threading.Thread(target=self._run, args=(work,), daemon=True).start()

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._value = work()
        except Exception as error:
            self._error = error
        finally:
            self.done.set()

    def result(self) -> T:
        self.done.wait()
        if self._error:
            raise self._error
        return self._value


class Flights(Generic[T]):
    def __init__(self) -> None:
        self._flying: dict[Hashable, Flight[T]] = {}
        self._lock = threading.Lock()

    def join(self, key: Hashable, work: Callable[[], T]) -> Flight[T]:
        def work_and_land() -> T:
            try:
                return work()
            finally:
                with self._lock:
                    del self._flying[key]

        with self._lock:
            if key not in self._flying:
                self._flying[key] = Flight(work_and_land)
            return self._flying[key]
