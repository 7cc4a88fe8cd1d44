"""File events for a folder tree from the watchdog library, on systems that have no inotify."""

import contextlib
import os
import queue
from collections.abc import Iterator

from watchdog import events
from watchdog.observers import Observer

from ortcache import host

# Attribute events come only if the filter has DirModifiedEvent too.
_EVENTS: list[type[events.FileSystemEvent]] = [
    *(events.FileCreatedEvent, events.FileMovedEvent, events.FileDeletedEvent),
    *(events.DirCreatedEvent, events.DirMovedEvent, events.DirDeletedEvent),
    *(events.FileAttribEvent, events.DirModifiedEvent, events.FileModifiedEvent),
    events.EventsLostEvent,
]
# On systems that never report lost events, a burst this long is assumed to have lost some.
BURST_EVENTS = 200


class Watchdog(events.FileSystemEventHandler):
    """It has the methods of ``host.inotify.Inotify``."""

    def __init__(self, root: str) -> None:
        self._root, self._real = root.rstrip(os.sep), host.real_path(root)
        self._folders, self._burst = set[str](), 0
        self._events: queue.SimpleQueue[events.FileSystemEvent] = queue.SimpleQueue()
        self._observer = Observer(**host.WATCHDOG_OPTIONS)
        self._observer.schedule(self, self._real, recursive=True, event_filter=_EVENTS)
        self._observer.start()

    def dispatch(self, event: events.FileSystemEvent) -> None:
        self._events.put(event)

    def add(self, folder: str) -> bool:
        """Folders are remembered, because Windows does not say whether a deleted path was one."""
        self._folders.add(folder)
        return True

    def has(self, folder: str) -> bool:
        threads = (self._observer, *self._observer.emitters)
        return folder in self._folders and all(thread.is_alive() for thread in threads)

    def remove(self, folder: str) -> None:
        if folder in self._folders:
            self._folders = {one for one in self._folders if not one.startswith(folder)}

    def read(self, seconds: float) -> Iterator[tuple[str, bool] | None]:
        """Yield each changed path and whether it is a folder, or None if events were lost."""
        try:
            event = self._events.get(timeout=seconds)
        except queue.Empty:
            burst, self._burst = self._burst, 0
            if burst >= BURST_EVENTS and not host.REPORTS_LOST_EVENTS:
                yield None
            return
        self._burst += 1
        if isinstance(event, events.EventsLostEvent):
            yield None
        elif not isinstance(event, (events.DirModifiedEvent, events.DirAttribEvent)):
            for name in map(os.fsdecode, filter(None, (event.src_path, event.dest_path))):
                yield self._root + name.removeprefix(self._real.rstrip(os.sep)), event.is_directory

    def close(self) -> None:
        with contextlib.suppress(OSError, RuntimeError):
            self._observer.stop()
