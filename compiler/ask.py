"""A caller's request for a session: an interpreter, with providers and options.

The protocol and the index call such a request an "ask", and these structs are its wire format.
Unknown fields are refused, because an option that this release does not know must never be dropped
silently.
"""

import json
import os
import shutil
import sys
from typing import Any

import msgspec
import xxhash
from msgspec.structs import replace

from ortcache._common.protocol import INVALID_PARAMS, OrtcacheError
from ortcache.config.names import CPU
from ortcache.config.settings import LEVELS, Settings, as_text
from ortcache.workers.process import Interpreter

# Prefixes of the provider options that hold an address in the app's memory.
POINTERS = (
    *("user_compute_stream", "user_aux_stream_array", "gpu_external_", "migraphx_external_"),
    *("webgpuDevice", "webgpuInstance", "dawnProcTable"),
)


class Message(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The base of the protocol's structs, which refuse unknown fields and omit defaults."""


class Runtime(Message, frozen=True):
    """An installation of onnxruntime, as the interpreter that imports it reports it."""

    version: str
    package: str
    build: str
    folder: str
    providers: tuple[str, ...]
    # The ``libonnxruntime`` of a native app. ``package`` and ``folder`` are derived from it.
    library: str | None = None
    # On macOS, the app's architecture. Under Rosetta it is not the daemon's.
    machine: str | None = None


class Provider(Message, frozen=True):
    name: str
    options: dict[str, str] = {}
    # For a plugin: its library, and the vendor and id of each device that the app chose.
    library: str | None = None
    devices: tuple[tuple[int, int], ...] = ()
    # The indexes of those devices among the plugin's, and the plugin's SDK and version as the
    # client reports them.
    ordinals: tuple[int, ...] = ()
    about: dict[str, str] = {}


class Ask(Message, frozen=True):
    """Everything about a session except its model."""

    python: str | None = None
    env: dict[str, str] = {}
    # An app reports its runtime. For other callers the daemon asks the interpreter, which looks in
    # ``site`` first, and checks ``version`` if the caller gave one.
    runtime: Runtime | None = None
    site: str | None = None
    version: str | None = None
    # A ``libonnxruntime`` that builds instead of an interpreter's onnxruntime package.
    library: str | None = None
    # The folder that holds the app's numpy, if that is not the one that holds its onnxruntime.
    numpy_site: str | None = None
    providers: tuple[Provider, ...] = ()
    # Options for the first provider, whichever that turns out to be.
    options: dict[str, str] = {}
    session_options: dict[str, bool | int | str] = {}
    config_entries: dict[str, str] = {}
    dimensions: dict[str, int] = {}
    denotations: dict[str, int] = {}
    disabled_optimizers: tuple[str, ...] = ()
    # The custom-operator libraries, in the order of their registration.
    custom_ops: tuple[str, ...] = ()
    # By path, the digest of each of those, and of each file that a provider option names. The
    # daemon fills this in.
    digests: dict[str, str] = {}
    # The names of calls and arguments whose effect cannot be described, and so cannot be cached.
    opaque: tuple[str, ...] = ()
    # True if the app's SessionOptions were created before ortcache could record calls on them.
    unrecorded: bool = False
    # True if the app has called ``onnxruntime.set_seed``.
    seeded: bool = False
    recipe: str | None = None
    # Fail if none of the named providers is available, where ORT would fall back to the CPU.
    strict: bool = False
    # For a watched folder: it is one of several interpreters, and is skipped if it cannot build.
    optional: bool = False
    # For `export --portable`: build an artifact that any CPU of the architecture can load.
    portable: bool = False


def parse(body: object, kind: Any = Ask) -> Any:
    """Convert a message's JSON to a struct. Raises OrtcacheError if it does not fit."""
    try:
        return msgspec.convert(body, kind)
    except msgspec.ValidationError as error:
        raise OrtcacheError(
            f"the request is not understood: {error}", None, INVALID_PARAMS
        ) from None


def short_id(value: object) -> str:
    """Return a stable hash of a JSON value. Stored keys depend on it, so it must not change."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def interpreter(ask: Ask) -> Interpreter:
    """Return how to start a session worker that has the request's onnxruntime."""
    assert ask.python
    if library := (ask.runtime and ask.runtime.library) or ask.library:
        # The worker for a native library runs under the daemon's Python, which the app's PYTHON*
        # variables must not affect.
        env = {name: value for name, value in ask.env.items() if not name.startswith("PYTHON")}
        return Interpreter(sys.executable, env, {"library": library})
    site = os.path.dirname(ask.runtime.folder) if ask.runtime else ask.site
    sites = {"onnxruntime": site, "numpy": ask.numpy_site}
    return Interpreter(ask.python, ask.env, {name: at for name, at in sites.items() if at})


def builder(body: dict[str, Any]) -> str | None:
    """Return the interpreter or library that a stored request names."""
    return body.get("library") or body.get("python")


def needed_files(body: dict[str, Any]) -> list[str]:
    """Return what a stored request's builds need. An app may delete any of it when it ends."""
    return [name for name in (builder(body), body.get("site"), *body.get("custom_ops", ())) if name]


def stored_form(ask: Ask) -> dict[str, Any]:
    """Return the request in the form that the index stores.

    It leaves out what changes from run to run or with an upgrade: pointers, and the versions of
    onnxruntime and plugins.
    """
    if ask.runtime and ask.runtime.library:
        ask = replace(ask, runtime=None, library=ask.runtime.library)
    elif ask.runtime:
        ask = replace(ask, runtime=None, site=os.path.dirname(ask.runtime.folder))
    providers = (
        replace(
            p, about={}, options={k: v for k, v in p.options.items() if not k.startswith(POINTERS)}
        )
        for p in ask.providers
    )
    ask = replace(ask, providers=tuple(providers), digests={})
    body: dict[str, Any] = json.loads(json.dumps(msgspec.to_builtins(ask)))
    return body


def completed(ask: Ask, settings: Settings) -> Ask:
    """Fill in what the caller left open, first from its recipe and then from the defaults."""
    if ask.recipe:
        recipe = settings.recipe(ask.recipe)
        providers = [
            Provider(name, {} if i else as_text(recipe.options))
            for i, name in enumerate(recipe.providers)
        ]
        defaults = {provider.name: provider.options for provider in providers}
        requested = [
            replace(p, options=defaults.get(p.name, {}) | p.options) for p in ask.providers
        ]
        level = {"graph_optimization_level": LEVELS[recipe.optimization]}
        ask = replace(
            ask,
            python=ask.python or recipe.python,
            providers=tuple(requested or providers),
            session_options=level | ask.session_options,
            config_entries=as_text(recipe.config_entries) | ask.config_entries,
            dimensions=recipe.dimensions | ask.dimensions,
        )
    if ask.options:
        first, *rest = ask.providers or (Provider(CPU),)
        first = replace(first, options=first.options | ask.options)
        ask = replace(ask, providers=(first, *rest), options={})
    if ask.runtime and ask.runtime.library:
        from ortcache.workers.c_api import located  # Imported late, because it loads ctypes.

        runtime = replace(ask.runtime, **located(ask.runtime.library))
        ask = replace(ask, runtime=runtime, library=runtime.library)
    python = ask.python or sys.executable
    if not os.path.dirname(python):
        python = shutil.which(python) or python
    return replace(ask, python=python)
