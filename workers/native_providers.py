"""Adds execution providers to session options through the C API, for ``native.py``.

Python has one way to add a provider by its name, where the C API has a function for each vendor.
"""

import os
from types import SimpleNamespace
from typing import Any

from ortcache.workers.c_api import Api, strings, words

_APPEND = "SessionOptionsAppendExecutionProvider"
# By a provider's short name: how the functions for its V2 struct spell it.
_STRUCTS = {"CUDA": "CUDA", "Tensorrt": "TensorRT"}
_OWN_FUNCTIONS = {"OpenVINO": f"{_APPEND}_OpenVINO_V2", "VitisAI": f"{_APPEND}_VitisAI"}
# The short names that the general function spells differently.
_SPELLINGS = {"WebGpu": "WebGPU", "Azure": "AZURE", "NvTensorRTRTX": "NvTensorRtRtx"}
_DEVICE_TYPES = ("CPU", "GPU", "NPU")


def register_library(api: Api, name: str, library: str) -> None:
    api.call("RegisterExecutionProviderLibrary", api.env, name.encode(), os.fsencode(library))


def devices(api: Api) -> list[SimpleNamespace]:
    """Return the same as ``onnxruntime.get_ep_devices``. Each also has its ``handle``."""
    handles = api.get_array("GetEpDevices", api.env) if api.has_plugins else []
    return [_device(api, handle) for handle in handles]


def append(
    api: Api, session_options: int, name: str, options: dict[str, str], chosen: list[Any]
) -> None:
    """``chosen`` are the provider's devices, if the app has chosen any. Raises OSError."""
    keys = strings([os.fsencode(key) for key in options])
    pairs = (keys, strings([os.fsencode(value) for value in options.values()]), len(options))
    short_name = name.removesuffix("ExecutionProvider")
    try:
        if chosen:
            handles = words([device.handle for device in chosen])
            api.call(f"{_APPEND}_V2", session_options, api.env, handles, len(chosen), *pairs)
        elif vendor := _STRUCTS.get(short_name):
            struct = api.get(f"Create{vendor}ProviderOptions")
            try:
                api.call(f"Update{vendor}ProviderOptions", struct, *pairs)
                api.call(f"{_APPEND}_{vendor}_V2", session_options, struct)
            finally:
                api.raw(f"Release{vendor}ProviderOptions", struct)
        elif function := _OWN_FUNCTIONS.get(short_name):
            api.call(function, session_options, *pairs)
        else:
            spelled = _SPELLINGS.get(short_name, short_name)
            api.call(_APPEND, session_options, spelled.encode(), *pairs)
    except RuntimeError as error:
        raise OSError(f"{name} did not start: {error}") from error


def _device(api: Api, handle: int) -> SimpleNamespace:
    hardware = api.raw("EpDevice_Device", handle)

    def number(name: str) -> int:
        return int(api.raw(f"HardwareDevice_{name}", hardware) or 0) & 0xFFFFFFFF

    return SimpleNamespace(
        handle=handle,
        ep_name=api.text("EpDevice_EpName", handle),
        ep_metadata=api.table("EpDevice_EpMetadata", handle),
        ep_options=api.table("EpDevice_EpOptions", handle),
        device=SimpleNamespace(
            type=SimpleNamespace(
                name=dict(enumerate(_DEVICE_TYPES)).get(number("Type"), "unknown")
            ),
            vendor=api.text("HardwareDevice_Vendor", hardware),
            vendor_id=number("VendorId"),
            device_id=number("DeviceId"),
            metadata=api.table("HardwareDevice_Metadata", hardware),
        ),
    )
