"""Reading and copying ``SessionOptions``.

ORT cannot read back what was passed to their methods, and each such call may change what must be
built. So calls are recorded as they are made, and an object with no record cannot be cached.
"""

from __future__ import annotations

import os
from _weakref import ref

from ortcache import _host, _ort
from ortcache._common import cached

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from ortcache._common.messages import LoadOptions

    Call = tuple[str, tuple[Any, ...], dict[str, Any]]

# The calls on each object, with a weak reference to it. By id, since a subclass may be unhashable.
_histories: dict[int, tuple[list[Call], object]] = {}

REGISTER = "register_custom_ops_library"
# The signature of each custom-operator library when this process first registered it. The process
# may keep that code, whatever becomes of the file.
registered: dict[str, object] = {}


def history(options: Any) -> list[Call] | None:
    """The calls made on the object, or None if nobody was recording."""
    return [] if options is None else _histories.get(id(options), (None,))[0]


def inherit(twin: Any, original: Any) -> None:
    """Give ORT's own copy of an object the same history. With None, start an empty one."""
    if (calls := history(original)) is not None:
        number, forget = id(twin), _histories.pop
        _histories[number] = (list(calls), ref(twin, lambda _: forget(number, None)))


def recording_methods(base: type) -> Iterator[tuple[str, Callable[..., Any]]]:
    """A recording wrapper for each method that may change the object, known to us or not."""
    for name, member in list(vars(base).items()):
        changes = name == "__init__" or not name.startswith(("_", "get_", "has_"))
        if changes and callable(member) and not hasattr(member, "records"):
            yield name, _recording(name, getattr(base, name))


def _recording(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    from functools import wraps  # onnxruntime has imported it by now

    @wraps(method)
    def record(self: Any, *args: Any, **kwargs: Any) -> Any:
        calls = history(self)
        count = len(calls or ())
        noted = _note_library(args) if name == REGISTER else args
        try:
            result = method(self, *args, **kwargs)
        except Exception:
            # ORT may keep the options of a provider that it refuses, and use them later.
            if calls is not None and name.startswith("add_provider"):
                calls.append((f"{name} with an error", (), {}))
            raise
        if name == "__init__":
            inherit(self, None)
        elif calls is not None and len(calls) == count:
            # The app may go on to change a list or a dict that it has passed.
            kept = tuple(one.copy() if type(one) in (list, dict) else one for one in noted)
            calls.append((name, kept, kwargs))
        return result

    record.records = True  # type: ignore[attr-defined]
    return record


def _note_library(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the arguments with an absolute path. The system searches for a bare name."""
    if not (len(args) == 1 and isinstance(args[0], str) and os.path.isfile(args[0])):
        return args
    if not os.path.dirname(path := args[0]):
        return args
    path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
    signature = _host.signature(path)
    # The loader knows a library by the name that it was given, also in another working folder.
    if registered.setdefault(args[0], signature) != signature:
        registered[path] = "changed"
    registered.setdefault(path, signature)
    return (path,)


def _orts_class() -> Any:
    import onnxruntime

    return (_ort.native() or onnxruntime).SessionOptions


@cached
def recording_class() -> type:
    members = {
        "__module__": "ortcache",
        "__doc__": "ORT's SessionOptions, which remembers the calls that ORT cannot read back.",
        **dict(recording_methods(_orts_class())),
    }
    return type("SessionOptions", (_orts_class(),), members)


@cached
def _defaults() -> dict[str, Any]:
    fresh = _fresh()
    members = vars(_orts_class()).items()
    return {name: getattr(fresh, name) for name, member in members if isinstance(member, property)}


def _fresh() -> Any:
    """New options with ORT's own defaults, also if somebody has wrapped the constructor."""
    return _ort.python_layer().C.get_default_session_options()


def attributes(options: Any) -> dict[str, bool | int | str]:
    """The attributes that differ from their defaults, with enums as numbers."""
    if options is None:
        return {}
    values = {name: getattr(options, name) for name in _defaults()}
    return {
        name: value if isinstance(value, (bool, str)) else int(value)
        for name, value in values.items()
        if value != _defaults()[name]
    }


def _with_attributes(options: Any, values: dict[str, Any]) -> Any:
    for name, value in values.items():
        setattr(options, name, type(getattr(options, name))(value))
    return options


def copy(options: Any) -> Any:
    """A separate object with the same values; ORT's own cannot be copied."""
    twin = _with_attributes(recording_class()(), _defaults() | attributes(options))
    for name, args, kwargs in history(options) or ():
        if (name, args, kwargs) not in (history(twin) or ()):
            getattr(twin, name)(*args, **kwargs)
    return twin


def from_load_options(load_options: LoadOptions, callers: Any) -> Any:
    """The object that the daemon describes, with the caller's own devices and libraries."""
    options = _fresh()
    # This comes first, since a library may change the options as it is registered.
    for name, args, _ in history(callers) or ():
        if name == REGISTER:
            options.register_custom_ops_library(*args)
    _with_attributes(options, load_options["session_options"])
    for key, value in load_options["config_entries"].items():
        options.add_session_config_entry(key, value)
    for name, size in load_options["dimensions"].items():
        options.add_free_dimension_override_by_name(name, size)
    for name, size in load_options["denotations"].items():
        options.add_free_dimension_override_by_denotation(name, size)
    chosen = dict(zip(load_options["providers"], load_options["provider_options"], strict=True))
    for name, args, _ in history(callers) or ():
        if name == "add_provider_for_devices":
            options.add_provider_for_devices(args[0], chosen[args[0][0].ep_name])
    return options
