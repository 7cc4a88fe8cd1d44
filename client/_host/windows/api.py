"""Calling the Win32 API through ctypes.

The libraries are loaded as private objects. Setting prototypes on the shared ``ctypes.windll``
would change them for the app too.
"""

from __future__ import annotations

import ctypes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

WORD, DWORD = ctypes.c_size_t, ctypes.c_uint32
GENERIC_READ, GENERIC_WRITE = 0x80000000, 0x40000000
SHARE_READ, SHARE_WRITE, SHARE_DELETE, SHARE_ALL = 1, 2, 4, 7
OPEN_EXISTING, OVERLAPPED, INFINITE = 3, 0x40000000, 0xFFFFFFFF
ACCESS_DENIED, SHARING_VIOLATION, LOCK_VIOLATION, IO_PENDING = 5, 32, 33, 997
_STATUS_PENDING = 0x103
# The functions that return a handle or an address. All others return 32 bits.
_RETURN_WORDS = (
    "CreateFileW", "CreateFile2", "CreateNamedPipeW", "CreateEventW", "CreateJobObjectW",
    "OpenProcess", "OpenEventW", "GetCurrentProcess", "GetCurrentThread", "GetModuleHandleW",
    "FindFirstFileW", "SetupDiGetClassDevsW", "RtlGetCurrentPeb",
)  # fmt: skip


class _Library:
    """A DLL whose functions are looked up on first use.

    Each argument is passed as one machine word: an integer, a string, bytes, an array or a
    reference.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        function = ctypes.WinDLL(self._name, use_last_error=True)[name]
        function.restype = ctypes.c_ssize_t if name in _RETURN_WORDS else ctypes.c_int

        def first_call(*arguments: Any) -> Any:
            function.argtypes = (ctypes.c_void_p,) * len(arguments)
            setattr(self, name, function)
            return function(*arguments)

        return first_call


kernel, advapi, ntdll, setupapi = map(_Library, ("kernel32", "advapi32", "ntdll", "setupapi"))
last_error = ctypes.get_last_error


def error(path: str | None = None, code: int | None = None) -> OSError:
    """Return an OSError for a Windows error code, by default that of the last failed call."""
    code = last_error() if code is None else code
    return OSError(0, ctypes.FormatError(code).strip(), path, code)


def checked(result: int, path: str | None = None) -> int:
    """Return a call's handle or BOOL result, or raise OSError if it signals a failure."""
    if result in (0, -1):
        raise error(path)
    return result


class Handle:
    """Checks a handle, and closes it at the end of a ``with`` block."""

    def __init__(self, result: int, path: str | None = None) -> None:
        self._value = checked(result, path)

    def __enter__(self) -> int:
        return self._value

    def __exit__(self, *exception: object) -> None:
        kernel.CloseHandle(self._value)


class Overlapped(ctypes.Structure):
    """Windows' OVERLAPPED structure. It must stay alive until its operation has completed."""

    _fields_ = (("status", WORD), ("count", WORD), ("offset", ctypes.c_uint64), ("event", WORD))

    def is_pending(self) -> bool:
        return bool(self.status & 0xFFFFFFFF == _STATUS_PENDING)


def milliseconds(seconds: float) -> int:
    """Convert a timeout for a wait function. It is rounded up, and is never infinite."""
    return int(min(max(0, seconds) * 1000 + 0.999, INFINITE - 1))
