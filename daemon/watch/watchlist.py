"""The watched folders, from `ortcache watch` and from the settings, with what to build in each."""

import os
import threading
from typing import Any

from ortcache import host
from ortcache._common.protocol import OrtcacheError
from ortcache.config.names import short_name
from ortcache.config.reading import LiveSettings
from ortcache.config.settings import Settings
from ortcache.daemon.watch.tree import Tree
from ortcache.store import watched
from ortcache.store.paths import StorePaths

AskJson = dict[str, Any]
# A folder's own globs are stored with each of its configurations, under these names.
GLOBS = ("include", "exclude")


class WatchList:
    def __init__(self, store: StorePaths, settings: LiveSettings) -> None:
        self.settings, self._store = settings, store
        self._stored = watched.read(store)
        self._lock = threading.Lock()
        # The last result of ``folders``, after the settings and the stored list that it came from.
        self._cached: tuple[object, object, dict[str, tuple[Tree, list[AskJson]]]] = (
            None,
            None,
            {},
        )

    def repair(self) -> list[str]:
        return watched.repair(self._store)

    def folders(self) -> dict[str, tuple[Tree, list[AskJson]]]:
        """Each folder's tree and configurations. It is the same object until something changes."""
        stored, settings = self._stored, self.settings.current
        if self._cached[0] is not settings or self._cached[1] is not stored:
            asks = {folder: list(bodies) for folder, bodies in stored.items()}
            for folder in settings.watch.folders:
                named = [{"recipe": name, "strict": True} for name in folder.recipes]
                asks.setdefault(folder.path, []).extend(named or [{"strict": True}])
            made = {
                folder: (
                    Tree(folder, settings.watch, **_globs(bodies)),
                    [b for body in bodies for b in expanded(_without_globs(body), settings)],
                )
                for folder, bodies in asks.items()
            }
            self._cached = (settings, stored, made)
        return self._cached[2]

    def asks_for(self, path: str, found_in: str | None = None) -> list[AskJson]:
        """The configurations of all folders that hold the path, as ``found_in`` is known to."""
        return [
            body
            for tree, bodies in self.folders().values()
            if tree.root == found_in or tree.includes(path)
            for body in bodies
        ]

    def add(
        self, folders: list[str], body: AskJson, include: list[str], exclude: list[str]
    ) -> None:
        """Add this configuration to the folders. New include or exclude globs replace the old."""
        given = {name: some for name, some in zip(GLOBS, (include, exclude), strict=True) if some}
        for folder in folders:
            if not os.path.isdir(folder):
                what = "is not a folder" if os.path.exists(folder) else "does not exist"
                raise OrtcacheError(f"{folder} {what}", "`ortcache build` takes single files")
        with self._lock:
            stored = dict(self._stored)
            for folder in folders:
                before = stored.get(folder, [])
                others = [
                    old for old in map(_without_globs, before) if not _differ_only_in_env(old, body)
                ]
                stored[folder] = [one | _globs(before) | given for one in (*others, body)]
            self._save(stored)

    def remove(self, folders: list[str]) -> None:
        with self._lock:
            stored = dict(self._stored)
            for folder in folders:
                names = [name for name in stored if host.real_path(name) == host.real_path(folder)]
                if not names:
                    if folder in self.folders():
                        raise OrtcacheError(
                            f"{folder} is watched by the settings",
                            "remove it from watch.folders there",
                        )
                    raise OrtcacheError(
                        f"{folder} is not watched", "`ortcache status` lists the watched folders"
                    )
                for name in [folder] if folder in names else names:
                    del stored[name]
            self._save(stored)

    def _save(self, stored: watched.Watched) -> None:
        try:
            watched.write(self._store, stored)
        except OSError as error:
            raise OrtcacheError(
                f"{self._store.watched} cannot be written: {error.strerror}"
            ) from error
        self._stored = stored


def _without_globs(body: AskJson) -> AskJson:
    return {name: value for name, value in body.items() if name not in GLOBS}


def _differ_only_in_env(one: AskJson, other: AskJson) -> bool:
    return one | {"env": None} == other | {"env": None}


def _globs(bodies: list[AskJson]) -> dict[str, list[str]]:
    return {name: body[name] for body in bodies[:1] for name in GLOBS if name in body}


def expanded(body: AskJson, settings: Settings) -> list[AskJson]:
    """A folder that names no recipe and no provider is built for the configured recipes."""
    if settings.watch.recipes and not body.keys() & {"recipe", "providers", "options"}:
        return [{**body, "recipe": name} for name in settings.watch.recipes]
    return [body]


def describe(body: AskJson) -> str:
    providers = ",".join(
        short_name(str(provider.get("name"))) for provider in body.get("providers", ())
    )
    options = [f"{name}={value}" for name, value in body.get("options", {}).items()]
    python = [f"under {body[name]}" for name in ("python", "library") if body.get(name)]
    return " ".join([body.get("recipe") or providers or "CPU", *options, *python])
