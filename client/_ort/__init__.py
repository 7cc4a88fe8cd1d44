"""Every use of onnxruntime's classes and private names.

This module finds onnxruntime's own classes, and checks that their private parts are as we know
them. An app may have put a wrapper or a mock under a public name, and a later release may rename
or reorder what is private. Either way the app must get a working session.
"""

from __future__ import annotations

import sys

from ortcache._common import cached

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

REPLACED = "something else has taken the place of onnxruntime's own way to create a session"
# The method that InferenceSession's constructor calls, with its parameters.
CREATE = "_create_inference_session"
_PARAMETERS = ("self", "providers", "provider_options", "disabled_optimizers")
# The attributes from which that method takes the model and its options.
INPUTS = ("_model_path", "_model_bytes", "_sess_options", "_read_config_from_model")
# Other attributes of a session that we read or replace.
_STATE = ("_sess", "_sess_options_initial", "_model_meta")
_NATIVE_NAMES = ("InferenceSession", "SessionOptions", "get_default_session_options")
_VARIABLE_ARGUMENTS = 0x0C  # the flags of a code object for *args and **kwargs


def native() -> Any:
    """The extension module, or None if what was imported as onnxruntime is a stand-in."""
    return _real("onnxruntime.capi.onnxruntime_pybind11_state")


def python_layer() -> Any:
    """The module with the Python classes around it, or None likewise."""
    return _real("onnxruntime.capi.onnxruntime_inference_collection")


def session_class() -> Any:
    """onnxruntime's own InferenceSession, whatever has that name by now; None for a stand-in."""
    base = getattr(python_layer(), "Session", None)
    public = getattr(_real("onnxruntime"), "InferenceSession", None)
    candidates = base.__subclasses__() if base else getattr(public, "__mro__", ())
    return next(filter(is_own, candidates), None)


def is_session_class(thing: Any) -> bool:
    """Whether this is onnxruntime's InferenceSession or a subclass, and no mock or function."""
    is_class = issubclass(type(thing), type)  # a proxy would fool isinstance
    return is_class and issubclass(thing, session_class() or ())


def is_own(thing: Any) -> bool:
    """Whether a class or function is onnxruntime's, and no wrapper that took over its name."""
    if isinstance(thing, type):
        return thing.__module__.startswith("onnxruntime.")
    return getattr(thing, "__globals__", None) is vars(python_layer())


def is_wrapped(create: Any) -> bool:
    """Whether something has taken the place of this ``CREATE`` method, or of the native class."""
    return not (is_own(create) and is_own(python_layer().C.InferenceSession))


@cached
def unknown_part(own_class: Any) -> str | None:
    """Name the first private part of this class or its modules that is not as we expect."""
    if not (native() and hasattr(python_layer(), "C")):
        return "the modules in onnxruntime.capi"
    for name in _NATIVE_NAMES:
        if not hasattr(python_layer().C, name):
            return name
    if not (create := getattr(own_class, CREATE, None)):
        return CREATE
    if not is_own(create):
        return None  # ``is_wrapped`` reports that
    code = create.__code__
    takes_more = code.co_kwonlyargcount or code.co_flags & _VARIABLE_ARGUMENTS
    if code.co_varnames[: code.co_argcount] != _PARAMETERS or takes_more:
        return f"the arguments of {CREATE}"
    # co_names lists the attributes that a function uses.
    used = {name for one in vars(own_class).values() for name in _names_used_by(one)}
    missing = [name for name in INPUTS if name not in code.co_names]
    missing += [name for name in _STATE if name not in used]
    return missing[0] if missing else None


def _names_used_by(member: Any) -> tuple[str, ...]:
    return getattr(getattr(member, "__code__", None), "co_names", ())


def _real(name: str) -> Any:
    module = sys.modules.get(name)
    return module if type(module) is type(sys) and hasattr(module, "__file__") else None
