"""Decides what becomes of each option of an execution provider.

An option is part of the key unless one of these applies:

- It only affects a running session, as a stream does. It is applied at load and not given to the
  worker unless it limits memory.
- It sets up the provider's own cache, which could be stale. It is dropped.
- It is the ordinal of a device whose model is in the key. It is given to the worker and applied at
  load.
- It names a file that the provider reads. The file's content is in the key, and not its path.
- It refers to a folder, an output or memory, which the key cannot cover. The request bypasses the
  cache.
"""

import os
import re
from collections.abc import Container
from pathlib import Path

from msgspec.structs import replace

from ortcache._common import toolchain_facts
from ortcache._common.protocol import names_input_file
from ortcache.compiler import providers
from ortcache.compiler.ask import POINTERS, Provider
from ortcache.compiler.options import Bypass
from ortcache.compiler.providers import Description

# The options of any provider that apply only at load. WebGPU's ``deviceId`` is among them because
# it numbers the context that its pointers set up.
_AT_LOAD = (*POINTERS, "has_user_compute_stream", "deviceId", "preserveDevice")
ORDINAL = "device_id"
_OFF = ("", "0", "False", "false")
# These recognize unknown options that name a file or hold a pointer. A worker cannot use the app's
# pointers, and must not write to its files.
_FILE = re.compile(r"(?i)(path|dir|directory|file|folder|xclbin)$")
_POINTER = re.compile(r"(?i)(stream|handle|ptr|pointer|allocator|queue|context)$")
_LOWEST_ADDRESS, _SURELY_AN_ADDRESS = 1 << 16, 1 << 44
# The TensorRT variables whose names differ from those of their options.
_TENSORRT_NAMES = {
    "cache_path": "engine_cache_path",
    "global_cache_path": "timing_cache_path",
    "cache_prefix": "engine_cache_prefix",
    "force_timing_cache_enable": "force_timing_cache",
    "detailed_build_log_enable": "detailed_build_log",
}
# The endings of TensorRT's boolean options, which its variables give as numbers.
_SWITCHES = ("_enable", "_native_calibration_table", "_subgraphs", "_engine_build", "_fallback")


def description_of(provider: Provider) -> Description:
    return providers.description_of(provider.name, provider.library)


def with_variables(provider: Provider, env: dict[str, str]) -> Provider:
    """Turn TensorRT's environment variables into the options that they stand for.

    TensorRT reads its variables only if it is given no options. ortcache adds options, which would
    otherwise turn the variables off.
    """
    prefix = description_of(provider).variables
    if not prefix or provider.options:
        return provider
    found = {}
    for variable, value in env.items():
        if variable.startswith(prefix) and value:
            name = variable.removeprefix(prefix).lower()
            if name.endswith(_SWITCHES):
                if not re.fullmatch(r"-?\d+", value):
                    raise Bypass(f"{variable} is not a number")
                value = str(int(value) != 0)
            found[f"trt_{_TENSORRT_NAMES.get(name, name)}"] = value
    return replace(provider, options=found) if found else provider


def without_own_cache(provider: Provider, digests: Container[str] = ()) -> Provider:
    """Drop the options that set up the provider's own cache.

    Raises Bypass if another option refers to something that the key cannot cover. It does cover
    the files that have ``digests``.
    """
    description = description_of(provider)
    remaining = {
        k: v for k, v in provider.options.items() if not k.startswith(description.own_cache)
    }
    for name, value in _shaping(replace(provider, options=remaining)).items():
        if value in digests and names_input_file(name):
            is_covered = name != "load_config" or b"CACHE_DIR" not in Path(value).read_bytes()
        else:
            is_covered = not _refers_to_file_or_memory(name, value)
        if value not in _OFF and (name.startswith(description.opaque) or not is_covered):
            raise Bypass(f"the provider option {name} refers to something the key cannot cover")
    return replace(provider, options=remaining)


def at_load(provider: Provider) -> tuple[str, ...]:
    """Return the prefixes of the options that are applied only at load."""
    return (*_AT_LOAD, *description_of(provider).at_load)


def for_worker(provider: Provider) -> dict[str, str]:
    limits = description_of(provider).limits
    return _shaping(provider) | {k: v for k, v in provider.options.items() if k.startswith(limits)}


def _shaping(provider: Provider) -> dict[str, str]:
    prefixes = at_load(provider)
    return {k: v for k, v in provider.options.items() if not k.startswith(prefixes)}


def _refers_to_file_or_memory(name: str, value: str) -> bool:
    # OpenVINO takes a whole configuration as one option, as JSON or as the name of a file.
    if name == "load_config":
        return "CACHE_DIR" in value or not value.startswith("{")
    if toolchain_facts.is_library(value):
        # A relative path would mean another file to the worker, which starts in another folder.
        return bool(os.path.dirname(value)) and not os.path.isabs(value)
    if re.fullmatch(r"0x[\da-fA-F]+|[1-9]\d{0,19}", value):
        least = _LOWEST_ADDRESS if _POINTER.search(name) else _SURELY_AN_ADDRESS
        return least <= int(value, 0) < 1 << 57
    if value.lower() == "true":
        return False
    return bool(_FILE.search(name)) or (os.path.isabs(value) and os.path.exists(value))
