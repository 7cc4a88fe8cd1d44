"""Loading the settings, and saying exactly what is wrong with them.

``document.py`` parses the file. This module converts each value to its type in ``settings.py``.
It accepts the short forms that people write, such as one item for a list, or a choice in capitals.
"""

import os
import re
import threading
from collections.abc import Iterator
from functools import cache
from typing import Any, get_origin

import msgspec
from msgspec.structs import fields, replace

from ortcache import host
from ortcache._common import paths
from ortcache._common.protocol import OrtcacheError
from ortcache._common.signature import signature
from ortcache.config import document, units
from ortcache.config.names import choice, provider_name, quoted, shortened, suggestion
from ortcache.config.settings import (
    LEVELS,
    PREPACKING,
    PUBLIC_KEY_PREFIX,
    QUANTIZATIONS,
    Folder,
    Recipe,
    Remote,
    Settings,
    Table,
)

REMOTE_SCHEMES = ("s3", "gs", "az", "file")
_PARSERS = {units.Size: units.parse_size, units.Duration: units.parse_duration}
_CHOICES = {
    "optimization": tuple(LEVELS),
    "quantize": QUANTIZATIONS,
    "prepacked_weights": PREPACKING,
}
_MAY_BE_ZERO = ("min_free", "min_saving")
_HINT = "`ortcache config --example` prints every setting"
# A message may repeat names from the file, and it is shown by `status` and given to apps.
_MAX_MESSAGE_LENGTH = 600
# ORT refuses a longer key for a session config entry.
_MAX_ENTRY_KEY_LENGTH = 1024
# Each path may take a look-up of a user, so a far longer list would stall the daemon.
_MAX_ITEMS = 1000
# Linux's PATH_MAX. Resolving a much longer path takes quadratic time.
_MAX_PATH_LENGTH = 4096


class SettingsError(OrtcacheError):
    pass


def load(file: str | None = None) -> Settings:
    """Return the settings in force: the defaults, then the file, then ``ORTCACHE_REMOTE``."""
    return _load(file or paths.config_file())[0]


def with_url(remote: Remote, variable: str | None) -> Remote:
    """Apply the value of ``ORTCACHE_REMOTE``, if it has one."""
    try:
        return replace(remote, url=_url(variable)) if variable else remote
    except ValueError as error:
        raise SettingsError(f"ORTCACHE_REMOTE: {error}") from error


def no_remote() -> OrtcacheError:
    hint = "set ORTCACHE_REMOTE, or url under [remote] in the settings"
    return OrtcacheError("there is no shared cache", hint)


def origins(file: str) -> Iterator[tuple[str, object, str]]:
    """Yield each setting's name, its value in force, and where that value came from."""
    settings, written = _load(file)
    tables = [
        (name, getattr(settings, name), written.get(name, {}))
        for name in _types(Settings)
        if name != "recipes"
    ]
    for name, recipe in settings.recipes.items():
        tables.append((f"recipes.{name}", recipe, written["recipes"][name]))
    for prefix, table, given in tables:
        for key in table.__struct_fields__:
            name, value = f"{prefix}.{key}", getattr(table, key)
            origin = "file" if key in given else "default"
            if name == "remote.url" and os.environ.get("ORTCACHE_REMOTE"):
                origin = "ORTCACHE_REMOTE"
            if name == "remote.options":
                value = dict.fromkeys(value, "(hidden)")  # they may hold credentials
            yield name, value, origin


def _load(file: str) -> tuple[Settings, dict[str, Any]]:
    """Return the settings, and the tables as the file has them."""
    try:
        written = document.read(file)
        settings: Settings = _convert_table(Settings, written, "", os.path.dirname(file))
        for names in (settings.watch.recipes, *(one.recipes for one in settings.watch.folders)):
            for name in names:
                settings.recipe(name)  # raises if there is no such recipe
    except (OSError, ValueError, OrtcacheError) as error:
        cause = shortened(getattr(error, "strerror", None) or str(error), _MAX_MESSAGE_LENGTH)
        raise SettingsError(f"{file}: {cause}", _HINT) from error
    remote = with_url(settings.remote, os.environ.get("ORTCACHE_REMOTE"))
    return replace(settings, remote=remote), written


@cache
def _types(table: type[Table]) -> dict[str, Any]:
    return {entry.name: entry.type for entry in fields(table)}


def _convert_table(table: Any, written: object, prefix: str, folder: str) -> Any:
    """``prefix`` is the table's name with a dot, and relative paths start from ``folder``."""
    if not isinstance(written, dict):
        raise ValueError(f"{prefix[:-1]}: expected a table such as [{prefix[:-1]}]")
    types, values = _types(table), {}
    for key, value in written.items():
        name = prefix + key
        if key not in types:
            raise ValueError(f"unknown setting {quoted(name)}{_advice_on_unknown(key, types)}")
        if isinstance(types[key], type) and issubclass(types[key], Table):
            values[key] = _convert_table(types[key], value, f"{name}.", folder)
        elif table is Settings and key == "recipes" and isinstance(value, dict):
            values[key] = {
                recipe: _convert_table(Recipe, body, f"recipes.{recipe}.", folder)
                for recipe, body in value.items()
            }
        else:
            try:
                values[key] = _convert_value(key, types[key], value, folder)
            except (ValueError, msgspec.ValidationError) as error:
                raise ValueError(f"{name}: {error}") from error
    return table(**values)


def _advice_on_unknown(key: str, siblings: dict[str, Any]) -> str:
    if close := suggestion(key, siblings):
        return close
    for name, table in _types(Settings).items():
        if key in getattr(table, "__struct_fields__", ()):
            return f"; it belongs under [{name}]"
    return f"; known here: {', '.join(siblings)}"


def _convert_value(key: str, expected: Any, value: Any, folder: str) -> Any:
    if expected in _PARSERS:
        amount = _PARSERS[expected](value)
        if not amount and key not in _MAY_BE_ZERO:
            raise ValueError("must be more than zero")
        return amount
    if key in _CHOICES:
        return choice(value, _CHOICES[key])
    if get_origin(expected) is tuple and not isinstance(value, list):
        value = [value]
    if isinstance(value, list) and len(value) > _MAX_ITEMS:
        raise ValueError(f"it has more than {_MAX_ITEMS:,} items")
    if key == "folders":
        return tuple(_convert_folder(item, folder) for item in value)
    if key == "config_entries" and isinstance(value, dict):
        value = dict(_flattened(value))
    value = msgspec.convert(value, expected, strict=False)
    if key == "providers":
        return tuple(map(provider_name, value))
    # An interpreter without a folder in its name is looked for on PATH.
    if key == "path" or (key == "python" and os.path.dirname(value)):
        return _path(value, folder)
    if key == "url":
        return _url(value)
    if key == "signing_key":
        if not value or "PRIVATE KEY" in value or value.startswith(PUBLIC_KEY_PREFIX):
            raise ValueError("expected the name of the file that `ortcache keygen` has written")
        return _path(value, folder)
    if key == "trusted_keys":
        return tuple(map(_public_key, value))
    return value


def _convert_folder(written: object, folder: str) -> Any:
    """A watched folder is a path, or a table that must have one."""
    table = {"path": ""} | written if isinstance(written, dict) else {"path": written}
    return _convert_table(Folder, table, "", folder)


def _flattened(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """ORT's keys contain dots, which TOML takes for nesting unless the key is quoted."""
    for key, value in table.items():
        name = prefix + key
        if len(name) > _MAX_ENTRY_KEY_LENGTH:
            raise ValueError(f"{quoted(name)} is longer than {_MAX_ENTRY_KEY_LENGTH} characters")
        if isinstance(value, dict):
            yield from _flattened(value, f"{name}.")
        else:
            yield name, int(value) if isinstance(value, bool) else value


def _path(written: str, folder: str) -> str:
    if not written:
        raise ValueError("expected the name of a folder")
    if len(written) > _MAX_PATH_LENGTH:
        raise ValueError(f"the path is longer than {_MAX_PATH_LENGTH} characters")
    if set(written) & set("\b\t\n\f\r") and os.sep == "\\":
        raise ValueError(
            f"{quoted(written)} has an escape; put a path with backslashes in 'single quotes'"
        )
    return paths.absolute(os.path.join(folder, os.path.expanduser(written)))


def _public_key(written: str) -> str:
    """The error does not repeat the value, which may be a private key."""
    if not re.fullmatch(PUBLIC_KEY_PREFIX + "[A-Za-z0-9+/]{43}=", key := written.strip()):
        raise ValueError(f"expected a key as `ortcache keygen` prints it: {PUBLIC_KEY_PREFIX}...")
    return key


def _url(written: str) -> str:
    """No message repeats the URL, which might hold a secret."""
    scheme, separator, rest = written.strip().partition("://")
    scheme = scheme.lower()
    if not separator or scheme not in REMOTE_SCHEMES or not rest:
        raise ValueError("expected a URL that starts with s3://, gs://, az:// or file://")
    if scheme == "file":
        rest = os.path.expanduser(host.path_of_url(rest))
        if not host.is_absolute(rest):
            raise ValueError("expected an absolute path, as in file:///mnt/cache")
    elif "@" in rest or "?" in rest:
        raise ValueError("put credentials in the cloud's own variables, not in the URL")
    return f"{scheme}://{rest.rstrip('/')}"


class LiveSettings:
    """The daemon's settings, which follow the file. While it is wrong, the last good ones stay."""

    def __init__(self, file: str) -> None:
        self.file = file
        self._signature = signature(file)
        self.current = load(file)
        self.problem: str | None = None
        # A file that could not be read may become readable without changing, so it is tried again.
        self._was_unreadable = False
        self._reloading = threading.Lock()

    def reload(self) -> Settings:
        """Read the file again if it has changed, and return the settings in force."""
        if self._is_stale():
            with self._reloading:
                if self._is_stale():  # unless another thread has read it meanwhile
                    self._read()
        return self.current

    def checked(self) -> Settings:
        """Like ``reload``, but raise while the file is wrong. A command must not ignore that."""
        self.reload()
        if self.problem:
            raise OrtcacheError(self.problem)
        return self.current

    def limits(self) -> str:
        """Return the settings that can make a build fail. It is tried again when they change."""
        store = self.current.store
        return f"{store.max_size} {store.min_free} {self.current.build.timeout}"

    def _is_stale(self) -> bool:
        return self._was_unreadable or signature(self.file) != self._signature

    def _read(self) -> None:
        before = signature(self.file)
        try:
            self.current, self.problem = load(self.file), None
            self._was_unreadable = False
        except SettingsError as error:
            self.problem = str(error)
            self._was_unreadable = isinstance(error.__cause__, OSError)
        self._signature = before
