"""What an artifact depends on here: onnxruntime, other libraries, the CPU, devices and drivers.

The daemon puts these into the key, and an app compares them with a bundle's. No value holds a path.
"""

from __future__ import annotations

import os
import re

from ortcache import _host

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping, Sequence
    from typing import Any

    # An ask, or one of its providers.
    Json = Mapping[str, Any]

# The build information identifies onnxruntime's core, whose files differ with the Python version. A
# native app may also ship ortcache's own libraries in the same folder.
_CORE = ("onnxruntime_pybind11_state", "libonnxruntime.", "onnxruntime.dll", "libortcache")
_LIBRARY = r"(?i)\.(so(\.[\d.]+)?|dylib|dll)$"
# A folder with more libraries than this is the system's, and no plugin's own.
_MAX_SDK_LIBRARIES = 100
_SAMPLE_BYTES = 4096


def short_name(provider: str) -> str:
    return provider.removesuffix("ExecutionProvider")


def software(ask: Json, cpu: str, patterns: Iterable[str] | None) -> dict[str, str]:
    """The facts of onnxruntime and the CPU, and of an accelerator's libraries.

    ``patterns`` are globs for those libraries, or None if there is no accelerator.
    """
    runtime = ask["runtime"]
    found = {} if patterns is None else _libraries(ask, patterns)
    if machine := runtime.get("machine"):
        cpu = f"{machine} {cpu.partition(' ')[2]}"
    return {
        "onnxruntime": f"{runtime['package'] or 'onnxruntime'} {runtime['version']}",
        "build": runtime["build"],
        "cpu": cpu,
        **_host.runtime_facts(runtime["folder"]),
        **{f"library.{name}": build for name, build in found.items()},
    }


def hardware(provider: Json, gpus: Sequence[str]) -> tuple[dict[str, str], bool]:
    """The facts of an accelerator, and whether they name the very device that it uses.

    ``gpus`` are the models that its driver lists.
    """
    name = short_name(provider["name"])
    found = {f"{name}.{what}": value for what, value in provider.get("about", {}).items()}
    if model := _gpu(provider, gpus):
        return found | {f"{name}.gpu": model}, True
    if provider.get("devices"):
        return found | {f"{name}.driver": _drivers(provider)}, True
    return found | {"devices": _host.accelerators()}, False


def is_library(name: str) -> bool:
    return re.search(_LIBRARY, name) is not None


def portable_option(value: str) -> str:
    """A provider option in the form that is the same wherever it means the same."""
    if os.path.isabs(value) and is_library(value):
        return os.path.basename(value)
    return value.capitalize() if value in ("true", "false") else value


def portable_variable(value: str) -> str:
    """A variable without the folders in it. The libraries in those are facts of their own."""
    parts = value.split(os.pathsep)
    if not all(map(os.path.isabs, filter(None, parts))):
        return value
    return " ".join(os.path.basename(part) for part in parts if os.path.isfile(part))


def _libraries(ask: Json, patterns: Iterable[str]) -> dict[str, str]:
    """Identify the libraries of onnxruntime and its plugins, and others that match these globs."""
    from glob import escape, glob

    folder, env = ask["runtime"]["folder"], ask.get("env", {})
    # In the loader's order, since the first of each name counts.
    values = (
        env[name] for name in sorted(env, key=lambda name: (name != _host.LIBRARY_PATH, name))
    )
    named = (part for value in values for part in value.split(os.pathsep))
    folders = [escape(one) for one in (*named, os.path.dirname(folder)) if os.path.isabs(one)]
    own = (name for name in _names(f"{folder}/capi") if is_library(name) or ".so" in name)
    found = [f"{folder}/capi/{name}" for name in own if not name.startswith(_CORE)]
    if library := ask["runtime"].get("library"):
        folders.insert(0, escape(os.path.dirname(library)))
        found += glob(f"{folders[0]}/libonnxruntime_providers_*")
    of_plugins: set[str] = set()
    for provider in ask.get("providers", ()):
        given = filter(is_library, provider.get("options", {}).values())
        for path in filter(None, (provider.get("library"), *given)):
            if os.path.isabs(path):
                of_plugins.update(_with_its_sdk(path))
            else:
                patterns = [*patterns, escape(path)]
    ours = [one for one in set(patterns) if _host.LIBRARY_SUFFIX in one or one.endswith("-info")]
    for at in (*folders, *_host.LIBRARY_FOLDERS):
        found += (_host.real_path(path) for one in ours for path in glob(f"{at}/{one}"))
    facts: dict[str, str] = {}
    apart = set(map(_host.real_path, of_plugins))
    for path in found:
        if path not in apart and (name := os.path.basename(path)) not in facts:
            facts[name] = _release_of(path)
    builds: dict[str, set[str]] = {}
    for path in of_plugins:
        builds.setdefault(os.path.basename(path), set()).add(_build_of(path))
    return dict(sorted(facts.items())) | {
        name: ", ".join(sorted(ones)) for name, ones in builds.items()
    }


def _release_of(path: str) -> str:
    """A DLL has no version in its name, and its size is rounded."""
    if not os.path.isfile(path):
        return "installed"
    return _build_of(path) if path.lower().endswith(".dll") else f"{os.path.getsize(path)} bytes"


def _gpu(provider: Json, listed: Sequence[str]) -> str | None:
    """The GPU that a provider chooses by its number, among those that the driver lists."""
    number = provider.get("options", {}).get("device_id", "0")
    is_listed = number.isdecimal() and int(number) < len(listed) and not provider.get("devices")
    return listed[int(number)] if is_listed else None


def _drivers(provider: Json) -> str:
    """The drivers of a plugin's devices. One that calls itself the CPU may use any accelerator."""
    known = sorted(set(_host.accelerators().split(", ")))
    ids = tuple(f"{vendor:#06x}:{device:#06x}" for vendor, device in provider.get("devices", ()))
    return ", ".join([one for one in known if one.startswith(ids)] or known)


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def _with_its_sdk(library: str) -> list[str]:
    folder = os.path.dirname(library)
    names = [name for name in _names(folder) if is_library(name) and not name.startswith(_CORE)]
    beside = names if len(names) <= _MAX_SDK_LIBRARIES else ()
    return [library, *(os.path.join(folder, name) for name in beside)]


def _build_of(library: str) -> str:
    """Identify a library by its size, its build id and two samples. An SDK is too large to hash."""
    from _blake2 import blake2b  # hashlib would load OpenSSL

    try:
        with open(library, "rb", buffering=0) as file:
            size, digest = os.fstat(file.fileno()).st_size, blake2b(digest_size=8)
            # Installers rewrite search paths elsewhere in the head.
            head = file.read(_SAMPLE_BYTES)
            digest.update(head if head[:2] == b"MZ" else head.partition(b"\3\0\0\0GNU\0")[2][:16])
            for offset in (size // 2, max(0, size - _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    except OSError:
        return "missing"
    return f"{size} bytes, {digest.hexdigest()}"
