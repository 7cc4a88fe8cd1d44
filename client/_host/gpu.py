"""Asking a GPU's driver for its devices."""

from __future__ import annotations

import ctypes


def listed(driver: str, file: str, release: str) -> list[str]:
    """``file`` is the library of "cuda" or "hip", and ``release`` what the system calls it."""
    try:
        library = ctypes.CDLL(file)
    except OSError:
        return []
    prefix, counter = ("cu", "DeviceGetCount") if driver == "cuda" else ("hip", "GetDeviceCount")

    def works(name: str, *arguments: object) -> bool:
        return bool(getattr(library, prefix + name)(*arguments) == 0)

    found, name = [], ctypes.create_string_buffer(256)
    count, version, device = (ctypes.c_int() for _ in range(3))
    if works("Init", 0) and works(counter, ctypes.byref(count)):
        works("DriverGetVersion", ctypes.byref(version))
        for number in range(count.value):
            if not works("DeviceGet", ctypes.byref(device), number):
                return []
            if not works("DeviceGetName", name, len(name), device):
                return []
            model = name.value.decode(errors="replace")
            found.append(f"{model}, driver {version.value} {release}".strip())
    return found
