"""The names of execution providers, and error messages for names that are wrong."""

from collections.abc import Collection, Iterable
from itertools import islice

SUFFIX = "ExecutionProvider"
CPU = "CPU" + SUFFIX

# The providers that ORT knows by name. A build that lacks one of them skips it with a warning.
BUILT_IN = tuple(
    name + SUFFIX
    for name in (
        *("CPU", "CUDA", "Tensorrt", "NvTensorRTRTX", "OpenVINO", "QNN", "CoreML", "MIGraphX"),
        *("ROCM", "Dml", "Dnnl", "VitisAI", "Nnapi", "VSINPU", "Js", "Rknpu", "WebNN", "WebGpu"),
        *("Xnnpack", "CANN", "ACL", "ArmNN", "Azure"),
    )
)
_SHORT_NAMES = {name.removesuffix(SUFFIX).lower(): name for name in BUILT_IN}
_ALIASES = {"trt": "Tensorrt" + SUFFIX, "directml": "Dml" + SUFFIX}
_SPELLINGS = _SHORT_NAMES | _ALIASES | {name.lower(): name for name in BUILT_IN}

# A message repeats at most this many characters of a value that the user wrote.
_MAX_QUOTED_LENGTH = 60
# A message lists at most this many valid names.
_MAX_LISTED = 30
# difflib takes at least quadratic time, so it gets a limited number of short names.
_MAX_COMPARED = 100
_MAX_COMPARED_LENGTH = 50


def provider_name(written: str) -> str:
    """Return ORT's name for a provider written as ``cpu`` or ``CUDAExecutionProvider``.

    A built-in provider may be in any letter case. Any other full name is taken to be a plugin's.
    """
    written = written.strip()
    if name := _SPELLINGS.get(written.lower()):
        return name
    if written.endswith(SUFFIX):
        return written
    raise ValueError(
        f"there is no provider {quoted(written)}{alternatives(written, _SHORT_NAMES)}, "
        f"or give a plugin's exact name, which ends with {SUFFIX}"
    )


def short_name(provider: str) -> str:
    return provider.removesuffix(SUFFIX)


def choice(written: object, choices: Collection[str]) -> str:
    """Return the one of these lower-case choices that was written, in whatever letter case."""
    name = str(written).strip().lower()
    if name not in choices:
        raise ValueError(f"{quoted(written)} is not valid{alternatives(name, choices)}")
    return name


def alternatives(written: str, valid: Collection[str]) -> str:
    """Return the end of a message about a wrong name: the closest valid name, and the list."""
    if not valid:
        return ""
    listed = ", ".join(shortened(name, _MAX_QUOTED_LENGTH) for name in islice(valid, _MAX_LISTED))
    if len(valid) > _MAX_LISTED:
        listed += ", ..."
    return f"{suggestion(written, valid) or ';'} choose from {listed}"


def suggestion(written: str, valid: Iterable[str]) -> str:
    """Return the end of a message about a misspelled name, or "" if no valid name is close."""
    import difflib

    compared = {name.lower()[:_MAX_COMPARED_LENGTH]: name for name in islice(valid, _MAX_COMPARED)}
    close = difflib.get_close_matches(written.lower()[:_MAX_COMPARED_LENGTH], list(compared), n=1)
    return f"; did you mean {quoted(compared[close[0]])}?" if close else ""


def quoted(value: object) -> str:
    """Return a value that the user wrote, in the form in which a message repeats it."""
    return shortened(repr(value), _MAX_QUOTED_LENGTH)


def shortened(text: str, limit: int) -> str:
    """Leave out the middle of a text that is longer than ``limit``."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}...{text[-limit // 2 :]}"
