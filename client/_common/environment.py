"""Environment variables: ortcache's own, and those of an app that its builds need too."""

from __future__ import annotations

import os
import sys

from ortcache import _host
from ortcache._common import paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The words that switch one of our variables on or off, in any letter case.
YES = ("1", "true", "yes", "on")
NO = ("", "0", "false", "no", "off")
# These are ignored around such a word. Other Unicode spaces are not, as in the C client.
SPACES = " \t\n\r\f\v"
DISABLED = "ORTCACHE_DISABLE is set"

# Variables that steer ORT or a provider, or that decide which libraries the loader finds.
NATIVE_PREFIXES = (
    *("ORT_", "MLAS_", "OV_", "OPENVINO_", "ONEDNN_", "DNNL_", "QNN_", "ADSP_"),
    *("CUDA_", "CUDNN_", "CUBLAS_", "NVIDIA_TF32_", "TRT_", "MIGRAPHX_", "HIP_", "ROCR_", "HSA_"),
    *("VK_", "MESA_VK_", "XLNX_", "LD_LIBRARY_PATH"),
)
PREFIXES = (*NATIVE_PREFIXES, "DYLD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE")
# What a command brings along to reach the shared cache.
CLOUDS = ("AWS_", "GOOGLE_", "AZURE_", "SERVICE_ACCOUNT")

# The whole environment as it was at the last call of ``current``, and the part that matters.
_last: tuple[object, dict[str, str]] = (None, {})


def is_disabled() -> bool:
    """A misspelt value disables the cache, which is the safe side."""
    return os.environ.get("ORTCACHE_DISABLE", "").strip(SPACES).lower() not in NO


def may_copy_bytes() -> bool:
    """A misspelt value means no, since a copy may give away what an app has decrypted."""
    return (paths.variable(paths.BYTES) or "").strip(SPACES).lower() in YES


def log() -> Any:
    """Import and return the client's logging module, or None if ORTCACHE_LOG is not set."""
    if not os.environ.get(paths.LOG):
        return None
    try:
        from ortcache._common import log
    except Exception:  # the app may have dropped its rights, or patched the file system
        return None
    return log


def current() -> dict[str, str]:
    """The variables of this process that a build for it must have too."""
    global _last
    # Going through os.environ decodes every name, which would be a fifth of a lookup.
    raw, (seen, found) = getattr(os.environ, "_data", None), _last
    if raw is None or raw != seen:
        seen = raw and dict(raw)
        found = {name: os.environ[name] for name in os.environ if name.startswith(PREFIXES)}
        _last = seen, found
    found = found | _host.library_variables()
    if folders := found.get("LD_LIBRARY_PATH"):
        found["LD_LIBRARY_PATH"] = ":".join(map(_absolute_folder, folders.split(":")))
    if sys.flags.ignore_environment:  # as under `python -I`
        return {name: value for name, value in found.items() if not name.startswith("PYTHON")}
    if "PYTHONPATH" in found:
        # Workers start in another folder, and must not be patched by `ortcache run`.
        parts = [os.path.abspath(part) for part in found.pop("PYTHONPATH").split(os.pathsep)]
        if others := [part for part in parts if part != paths.BOOTSTRAP]:
            found["PYTHONPATH"] = os.pathsep.join(others)
    return found


def _absolute_folder(folder: str) -> str:
    """Workers start in another folder. The loader itself expands a name that starts with `$`."""
    return folder if folder[:1] in "/$" else os.path.abspath(folder)
