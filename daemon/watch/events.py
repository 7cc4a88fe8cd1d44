"""Events for a folder and all below it from watchdog, where the host has no source of its own."""

import contextlib
import os
import queue
from collections.abc import Iterator

from watchdog import events
from watchdog.observers import Observer

# Attribute events come only if the filter has DirModifiedEvent too. Some systems never report that
# events were lost, which the periodic scan makes up for.
_EVENTS: list[type[events.FileSystemEvent]] = [
    *(events.FileCreatedEvent, events.FileMovedEvent, events.FileDeletedEvent),
    *(events.DirCreatedEvent, events.DirMovedEvent, events.DirDeletedEvent),
    *(events.FileAttribEvent, events.DirModifiedEvent, events.FileModifiedEvent),
    events.EventsLostEvent,
]


class Watchdog(events.FileSystemEventHandler):
    """It has the methods of ``host.inotify.Inotify``."""

    def __init__(self, root: str) -> None:
        self._root, self._real = root.rstrip("/"), os.path.realpath(root)
        self._events: queue.SimpleQueue[events.FileSystemEvent] = queue.SimpleQueue()
        self._observer = Observer()
        self._observer.schedule(self, self._real, recursive=True, event_filter=_EVENTS)
        self._observer.start()

    def dispatch(self, event: events.FileSystemEvent) -> None:
        self._events.put(event)

    def add(self, folder: str) -> bool:
        return True

    def has(self, folder: str) -> bool:
        threads = (self._observer, *self._observer.emitters)
        return folder == f"{self._root}/" and all(thread.is_alive() for thread in threads)

    def remove(self, folder: str) -> None:
        pass

    def read(self, seconds: float) -> Iterator[tuple[str, bool] | None]:
        with contextlib.suppress(queue.Empty):
            event = self._events.get(timeout=seconds)
            if isinstance(event, events.EventsLostEvent):
                yield None
            elif not isinstance(event, events.DirModifiedEvent):
                for name in map(os.fsdecode, filter(None, (event.src_path, event.dest_path))):
                    yield self._root + name.removeprefix(self._real), event.is_directory

    def close(self) -> None:
        with contextlib.suppress(OSError, RuntimeError):
            self._observer.stop()
