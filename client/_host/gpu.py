"""Listing GPUs through the CUDA or HIP driver library, which have nearly the same interface."""

from __future__ import annotations

import ctypes


def listed(driver: str, file: str, release: str) -> list[str]:
    """Return the name and driver version of each GPU, or nothing if the driver is unusable.

    ``driver`` is "cuda" or "hip", and ``file`` is its library. ``release`` is the driver's version
    according to the operating system.
    """
    try:
        library = ctypes.CDLL(file)
    except OSError:
        return []
    prefix, counter = ("cu", "DeviceGetCount") if driver == "cuda" else ("hip", "GetDeviceCount")

    def succeeds(name: str, *arguments: object) -> bool:
        return bool(getattr(library, prefix + name)(*arguments) == 0)

    found, name = [], ctypes.create_string_buffer(256)
    count, version, device = (ctypes.c_int() for _ in range(3))
    if succeeds("Init", 0) and succeeds(counter, ctypes.byref(count)):
        succeeds("DriverGetVersion", ctypes.byref(version))
        for number in range(count.value):
            if not succeeds("DeviceGet", ctypes.byref(device), number):
                return []
            if not succeeds("DeviceGetName", name, len(name), device):
                return []
            model = name.value.decode(errors="replace")
            found.append(f"{model}, driver {version.value} {release}".strip())
    return found
