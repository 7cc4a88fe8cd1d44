"""The watched folders, from `ortcache watch` and from the settings, with what to build in each.

A configuration that names no interpreter is built by the daemon's own, and by that of each enabled
environment, since an artifact serves only the onnxruntime that has built it.
"""

import os
import sys
import threading
from typing import Any

from ortcache import host
from ortcache._common.protocol import OrtcacheError
from ortcache._common.signature import signature
from ortcache.config.names import short_name
from ortcache.config.reading import LiveSettings
from ortcache.config.settings import Settings
from ortcache.daemon.watch.tree import Tree
from ortcache.store import enabled, watched
from ortcache.store.paths import StorePaths

AskJson = dict[str, Any]
# A folder's own globs are stored with each of its configurations, under these names.
GLOBS = ("include", "exclude")


class WatchList:
    def __init__(self, store: StorePaths, settings: LiveSettings) -> None:
        self.settings, self._store = settings, store
        self._stored = watched.read(store)
        self._lock = threading.Lock()
        # The interpreters of the enabled environments, and the signature of their list.
        self._enabled: list[str] = []
        self._enabled_signature: object = None
        # What the last result of ``folders`` came from, and that result.
        self._cached: tuple[tuple[object, ...], dict[str, tuple[Tree, list[AskJson]]]] = ((), {})
        self.reload_enabled()

    def reload_enabled(self) -> None:
        if (seen := signature(str(self._store.root / enabled.FOLDER))) != self._enabled_signature:
            found = [one.python for one in enabled.read(str(self._store.root))]
            self._enabled_signature, self._enabled = seen, found

    def repair(self) -> list[str]:
        return watched.repair(self._store)

    def folders(self) -> dict[str, tuple[Tree, list[AskJson]]]:
        """Each folder's tree and configurations. It is the same object until something changes."""
        stored, settings, pythons = self._stored, self.settings.current, self._enabled
        if tuple(map(id, self._cached[0])) != (id(stored), id(settings), id(pythons)):
            asks = {folder: list(bodies) for folder, bodies in stored.items()}
            for folder in settings.watch.folders:
                named = [{"recipe": name, "strict": True} for name in folder.recipes]
                asks.setdefault(folder.path, []).extend(named or [{"strict": True}])
            made = {
                folder: (
                    Tree(folder, settings.watch, **_globs(bodies)),
                    self.expanded(list(map(_without_globs, bodies))),
                )
                for folder, bodies in asks.items()
            }
            self._cached = ((stored, settings, pythons), made)
        return self._cached[1]

    def expanded(self, bodies: list[AskJson]) -> list[AskJson]:
        """Return a configuration for each recipe and each interpreter that these stand for."""
        settings, found = self.settings.current, []
        for body in (one for given in bodies for one in _with_recipes(given, settings)):
            if not leaves_interpreter_open(body, settings):
                found.append(body)
                continue
            others = [
                body | {"python": one, "optional": True} for one in self._enabled if not is_own(one)
            ]
            found += [body | {"optional": True}, *others] if others else [body]
        return [body for number, body in enumerate(found) if body not in found[:number]]

    def asks_for(self, path: str, found_in: str | None = None) -> list[AskJson]:
        """The configurations of all folders that hold the path, as ``found_in`` is known to."""
        return [
            body
            for tree, bodies in self.folders().values()
            if tree.root == found_in or tree.includes(path)
            for body in bodies
        ]

    def add(
        self, folders: list[str], bodies: list[AskJson], include: list[str], exclude: list[str]
    ) -> None:
        """Watch the folders, and build for these requests. Given globs replace the stored ones."""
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
                    old
                    for old in map(_without_globs, before)
                    if not any(_replaces(body, old) for body in bodies)
                ]
                stored[folder] = [one | _globs(before) | given for one in (*others, *bodies)]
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


def _replaces(new: AskJson, old: AskJson) -> bool:
    ignored = dict.fromkeys(("env", "optional"))
    return new | ignored == old | ignored


def is_own(python: str) -> bool:
    """Whether this interpreter is in the daemon's environment."""
    return host.real_path(os.path.dirname(python)) == host.real_path(
        os.path.dirname(sys.executable)
    )


def leaves_interpreter_open(body: AskJson, settings: Settings) -> bool:
    recipe = settings.recipes.get(body.get("recipe") or "")
    return not (body.get("python") or body.get("library") or (recipe and recipe.python))


def _globs(bodies: list[AskJson]) -> dict[str, list[str]]:
    return {name: body[name] for body in bodies[:1] for name in GLOBS if name in body}


def _with_recipes(body: AskJson, settings: Settings) -> list[AskJson]:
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
