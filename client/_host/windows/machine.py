"""The facts about this machine that go into a cache key: its CPU, devices and libraries."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from ctypes import byref

from ortcache._host.windows import api
from ortcache._host.windows.api import kernel, setupapi

LIBRARY_SUFFIX = ".dll"
LIBRARY_FOLDERS = (os.path.join(os.environ.get("SYSTEMROOT", "\\"), "System32"),)
LIBRARY_PATH = "PATH"
# The instruction sets, by their numbers in IsProcessorFeaturePresent.
_X86 = {
    10: "sse2",
    13: "sse3",
    36: "ssse3",
    37: "sse4_1",
    38: "sse4_2",
    39: "avx",
    40: "avx2",
    41: "avx512f",
}
_ARM = {
    19: "asimd",
    43: "asimddp",
    46: "sve",
    47: "sve2",
    66: "i8mm",
    67: "fphp",
    68: "bf16",
    70: "sme",
}
_PROCESSOR = "HARDWARE\\DESCRIPTION\\System\\CentralProcessor\\0"
_DRIVERS = "SYSTEM\\CurrentControlSet\\Control\\Class\\"
# The device classes of display adapters and compute accelerators.
_CLASSES = ("4d36e968-e325-11ce-bfc1-08002be10318", "f01a9d53-3ff6-48d2-9f97-c8a7004be10c")
_PRESENT, _HARDWARE_ID, _DRIVER = 2, 1, 9
_GPU_DRIVERS = {"cuda": ("nvcuda.dll", "0x10de"), "hip": ("amdhip64_6.dll", "0x1002")}
# Once the app has loaded one of these DLLs, from any folder, its providers use that copy.
_SDKS = (
    "openvino.dll", "cudart64_12.dll", "cudart64_13.dll", "cudnn64_9.dll", "nvinfer_10.dll",
    "QnnHtp.dll",
)  # fmt: skip
_MACHINES = {0x8664: "AMD64", 0xAA64: "ARM64", 0x14C: "x86"}


class _Device(ctypes.Structure):
    """Windows' SP_DEVINFO_DATA structure."""

    _fields_ = (("size", api.DWORD), ("rest", api.DWORD * 5), ("reserved", api.WORD))


def cpu_features() -> str:
    """Include the CPU model, because Windows reports only the older instruction sets."""
    is_arm = "ARM64" in sys.version
    known = (_ARM if is_arm else _X86).items()
    flags = sorted(name for number, name in known if kernel.IsProcessorFeaturePresent(number))
    model = _registry_value(_PROCESSOR, "VendorIdentifier").split()[:1]
    model += _registry_value(_PROCESSOR, "Identifier").partition("Family")[2].split()[::2]
    return " ".join(["ARM64" if is_arm else "AMD64", *flags, "-".join(model)])


def process_architecture() -> str | None:
    """``runtime_facts`` covers this."""
    return None


def kernel_release() -> str:
    return ""


def runtime_facts(folder: str) -> dict[str, str]:
    """Add the architecture. An Arm machine also runs x64 builds, with the same build string."""
    try:
        with open(f"{folder}/capi/onnxruntime_pybind11_state.pyd", "rb") as module:
            head = module.read(4096)
        (machine,) = struct.unpack_from("<H", head, struct.unpack_from("<I", head, 60)[0] + 4)
    except (OSError, struct.error):
        return {}
    return {"machine": _MACHINES.get(machine, hex(machine))}


def library_variables() -> dict[str, str]:
    """Return PATH, preceded by the folders of the SDK libraries that the app has loaded."""
    folders, name = [], None
    for module in filter(None, map(kernel.GetModuleHandleW, _SDKS)):
        name = name or ctypes.create_unicode_buffer(1024)
        kernel.GetModuleFileNameW(module, name, len(name))
        folders.append(os.path.dirname(name.value))
    listed = (one.strip('"') for one in os.environ.get("PATH", "").split(os.pathsep))
    return {"PATH": os.pathsep.join(dict.fromkeys(filter(None, (*folders, *listed))))}


def accelerators() -> str:
    """Leave out virtual adapters, which come and go with remote desktop sessions."""
    import re

    found = []
    for hardware, driver in (device for kind in _CLASSES for device in _devices(kind)):
        if hardware.upper().startswith(("PCI\\", "ACPI\\")):
            ids = re.search(r"VEN_([\dA-F]{4})&DEV_([\dA-F]{4})", hardware.upper())
            name = f"0x{ids[1]}:0x{ids[2]}".lower() if ids else hardware.partition("&SUBSYS")[0]
            found.append(f"{name} {_registry_value(_DRIVERS + driver, 'DriverVersion')}".strip())
    return ", ".join(sorted(found))


def gpus(driver: str) -> list[str]:
    from ortcache._host import gpu

    library, vendor = _GPU_DRIVERS[driver]
    versions = {
        one.partition(" ")[2] for one in accelerators().split(", ") if one.startswith(vendor)
    }
    return gpu.listed(driver, library, " ".join(sorted(versions)))


def _devices(kind: str) -> list[tuple[str, str]]:
    """Return the hardware id and the driver's registry key of each device in a class."""
    first, second, third, *rest = (bytes.fromhex(part) for part in kind.split("-"))
    guid = b"".join([first[::-1], second[::-1], third[::-1], *rest])
    if (listed := setupapi.SetupDiGetClassDevsW(guid, None, None, _PRESENT)) == -1:
        return []
    device = byref(_Device(ctypes.sizeof(_Device)))

    def text(which: int) -> str:
        value = ctypes.create_unicode_buffer(2048)
        read = setupapi.SetupDiGetDeviceRegistryPropertyW
        read(listed, device, which, None, value, ctypes.sizeof(value) - 2, None)
        return value.value

    found: list[tuple[str, str]] = []
    while setupapi.SetupDiEnumDeviceInfo(listed, len(found), device):
        found.append((text(_HARDWARE_ID), text(_DRIVER)))
    setupapi.SetupDiDestroyDeviceInfoList(listed)
    return found


def _registry_value(key: str, name: str) -> str:
    import winreg

    try:
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, key) as opened:
            return str(winreg.QueryValueEx(opened, name)[0])
    except OSError:
        return ""


def release_memory() -> None:
    """Do nothing. Only glibc has to be asked to return freed memory."""


def share_of_mappings() -> float:
    return 0  # there is no such limit


def usable_cores() -> int:
    return os.cpu_count() or 1
