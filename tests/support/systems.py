"""What differs for the tests between Unix and Windows.

A test that needs a Unix feature takes one of the pytest marks below, which skips it with a reason.
"""

import ctypes
import sys

import pytest

WINDOWS = sys.platform == "win32"
WINE = WINDOWS and hasattr(ctypes.windll.ntdll, "wine_get_version")
# onnxruntime prints this under Wine, which has no display.
WINE_NOISE = "Failed to create DXGI factory."
# The exit code of a process after os.kill(pid, 9).
KILLED_CODE = 9 if WINDOWS else -9
# A path at which no cache folder can be created.
NO_STORE = "Q:\\no-store" if WINDOWS else "/proc/no-store"


def unix(reason):
    """Return a mark that skips a test on Windows."""
    return pytest.mark.skipif(WINDOWS, reason=reason)


def windows(reason):
    """Return a mark that skips a test everywhere but on Windows."""
    return pytest.mark.skipif(not WINDOWS, reason=reason)


links = unix("Wine makes no symbolic links, and Windows only with a privilege")
signals = unix("Windows has no signals")
forks = unix("Windows cannot fork")
terminal = unix("it needs a pseudo-terminal")
shell = unix("it needs a POSIX shell")
modes = unix("Windows has no file modes")
limits = unix("Windows has no resource limits")
mappings = unix("Windows has no limit on memory mappings")
namespaces = unix("it needs Linux's namespaces or mounts")
