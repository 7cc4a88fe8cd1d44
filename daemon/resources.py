"""What all parts of the daemon share: the folder, the index, the settings and the workers."""

import logging
import resource
import threading

from ortcache import paths
from ortcache.config import reading
from ortcache.protocol import VERSION
from ortcache.store.index import Index
from ortcache.store.layout import Layout
from ortcache.store.signature import signature
from ortcache.workers.process import Crew, Pool

log = logging.getLogger(__name__)


class Resources:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.settings_file = paths.config_file()
        self._settings_seen = signature(self.settings_file)
        self.settings = reading.load(self.settings_file)
        self.settings_problem: str | None = None
        self.index = Index(layout.index)
        self.pool = Pool()
        # Set to have the main thread write the index and see to gc now, not at its next tick.
        self.attention = threading.Event()
        self.stopping = threading.Event()

    def crew(self, urgent: bool) -> Crew:
        return Crew(self.pool, urgent)

    def problems(self) -> list[str]:
        limits = {
            "file size": resource.RLIMIT_FSIZE,
            "memory": resource.RLIMIT_AS,
            "CPU time": resource.RLIMIT_CPU,
        }
        inherited = [
            f"it was started under a limit on {name}, which its builds share"
            for name, limit in limits.items()
            if resource.getrlimit(limit)[0] != resource.RLIM_INFINITY
        ]
        return [*filter(None, (self.settings_problem, self.index.problem)), *inherited]

    def limits(self) -> str:
        """The settings that can make a build fail."""
        return f"{VERSION} {self.settings.store.max_size} {self.settings.build.timeout}"

    def stop(self) -> None:
        self.stopping.set()
        self.attention.set()

    def record(self, path: str, kind: str, text: str) -> None:
        """Put an event into the model's history and the log."""
        self.index.record(path, kind, text)
        log.info("%s: %s: %s", kind, path, text)
        self.attention.set()

    def reload_settings(self) -> None:
        """Follow the file. While it is wrong, the last good settings stay in force."""
        seen = signature(self.settings_file)
        if seen != self._settings_seen:
            try:
                self.settings = reading.load(self.settings_file)
                self.settings_problem = None
            except reading.SettingsError as error:
                log.warning("%s", error)
                self.settings_problem = str(error)
            self._settings_seen = seen
