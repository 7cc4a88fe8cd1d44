"""The instruction sets of the CPU on which this process runs.

They come from ``/proc/cpuinfo``, unless that describes another CPU. Under an emulator, as in a
`docker buildx` build, it may be the host's. ``native/cpu.c`` gives the same result.
"""

from __future__ import annotations

import os
import sys

from ortcache._host.linux_procfs import read

# Prefixes of the flags of vector instructions. ``compiler/cpu_classes.py`` narrows them further.
# Keys of earlier releases have these flags, so the list must not change.
PREFIXES = (
    *("sse", "ssse", "avx", "amx", "fma", "f16c"),
    *("asimd", "sve", "sme", "i8mm", "bf16", "fphp"),
)
# Each flag's bit in AT_HWCAP, or from 64 on in AT_HWCAP2.
ARM_BITS = {
    "asimd": 1, "fphp": 9, "asimdhp": 10, "asimdrdm": 12, "asimddp": 20, "sve": 22, "asimdfhm": 23,
    "sve2": 65, "sveaes": 66, "svepmull": 67, "svebitperm": 68, "svesha3": 69, "svesm4": 70,
    "svei8mm": 73, "svef32mm": 74, "svef64mm": 75, "svebf16": 76, "i8mm": 77, "bf16": 78, "sme": 87,
    "smei16i64": 88, "smef64f64": 89, "smei8i32": 90, "smef16f32": 91, "smeb16f32": 92,
    "smef32f32": 93, "smefa64": 94, "sveebf16": 97, "sve2p1": 100, "sme2": 101, "sme2p1": 102,
}  # fmt: skip
# Each flag's bit in the registers EAX to EDX of CPUID's leaf 1, or from 128 on of its leaf 7.
X86_BITS = {
    "ssse3": 73, "fma": 76, "sse4_1": 83, "sse4_2": 84, "avx": 92, "f16c": 93, "sse": 121,
    "sse2": 122, "avx2": 165, "avx512f": 176, "avx512dq": 177, "avx512bw": 190, "avx512vl": 191,
    "avx512_vnni": 203, "amx_tile": 248, "amx_int8": 249,
}  # fmt: skip
_AT_HWCAP, _AT_HWCAP2 = 16, 26


def features() -> str:
    """Return the architecture and the flags, in the kernel's names."""
    machine = os.uname().machine
    # Read only the first core, because the kernel queries the frequency of each core that is read.
    first = read("/proc/cpuinfo", 1 << 13).partition("\n\n")[0]
    fields = {k.strip(): v for k, _, v in (line.partition(":") for line in first.splitlines())}
    flags = set((fields.get("flags") or fields.get("Features", "")).split())
    if machine == "aarch64" and "Features" not in fields:
        flags = _named(ARM_BITS, _hardware_capabilities())
    elif machine == "x86_64" and (bits := _cpuid()):
        actual = _named(X86_BITS, bits)
        if "flags" not in fields or flags & X86_BITS.keys() - actual:
            flags = actual
    return " ".join([machine, *sorted(flag for flag in flags if flag.startswith(PREFIXES))])


def _named(table: dict[str, int], bits: int) -> set[str]:
    return {name for name, bit in table.items() if bits >> bit & 1}


def _hardware_capabilities() -> int:
    import ctypes

    getauxval = ctypes.CDLL(None).getauxval
    getauxval.restype = ctypes.c_ulong
    return int(getauxval(_AT_HWCAP) | getauxval(_AT_HWCAP2) << 64)


def _cpuid() -> int:
    """Return what CPUID told glibc as this process started, or 0 before glibc 2.33."""
    try:
        import ctypes

        get_leaf = ctypes.CDLL(None)["__x86_get_cpuid_feature_leaf"]
    except (ImportError, OSError, AttributeError):
        return 0
    get_leaf.restype = ctypes.POINTER(ctypes.c_ubyte * 16)
    return int.from_bytes(b"".join(bytes(get_leaf(n).contents) for n in (0, 1)), sys.byteorder)
