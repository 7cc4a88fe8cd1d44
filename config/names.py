"""The names of execution providers, and help with names that are nearly right."""

from collections.abc import Iterable

SUFFIX = "ExecutionProvider"
CPU = "CPU" + SUFFIX

# What ORT itself knows, and so skips with a warning in a build that lacks it.
BUILT_IN = tuple(
    name + SUFFIX
    for name in (
        *("CPU", "CUDA", "Tensorrt", "NvTensorRTRTX", "OpenVINO", "QNN", "CoreML", "MIGraphX"),
        *("ROCM", "Dml", "Dnnl", "VitisAI", "Nnapi", "VSINPU", "Js", "Rknpu", "WebNN", "WebGpu"),
        *("Xnnpack", "CANN", "ACL", "ArmNN", "Azure"),
    )
)
_SPELLINGS = {form.lower(): name for name in BUILT_IN for form in (name, name.removesuffix(SUFFIX))}
_SPELLINGS |= {"trt": "Tensorrt" + SUFFIX, "directml": "Dml" + SUFFIX}


def provider_name(written: str) -> str:
    """ORT's name for ``cpu``, ``CUDA`` or ``OpenVINOExecutionProvider``."""
    written = written.strip()
    if name := _SPELLINGS.get(written.lower()):
        return name
    if written.endswith(SUFFIX):
        return written
    raise ValueError(f"there is no provider {written!r}{suggestion(written.lower(), _SPELLINGS)}")


def short_name(provider: str) -> str:
    return provider.removesuffix(SUFFIX)


def suggestion(written: str, known: Iterable[str]) -> str:
    """The end of a sentence about a misspelt name; empty if nothing comes close."""
    import difflib

    close = difflib.get_close_matches(written.lower(), list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""
