"""Installations that are known to save artifacts that they cannot load.

An app does not wait for a build there. The daemon still tries each on a tiny model, and believes
what it finds.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container

_FRONTEND = "libopenvino_ir_frontend"


def suspected(folder: str, providers: Container[str]) -> str | None:
    """The defect with its remedy, for the onnxruntime in this folder."""
    try:
        names = os.listdir(f"{folder}/capi") if "OpenVINOExecutionProvider" in providers else []
    except OSError:
        return None
    has_onnx_frontend = any(name.startswith("libopenvino_onnx_frontend.so") for name in names)
    if not has_onnx_frontend or any(name.startswith(_FRONTEND) for name in names):
        return None
    return (
        "this OpenVINO cannot load what it saves, since it lacks its IR frontend; "
        f"copy {_FRONTEND} and libpugixml into {folder}/capi as docs/guides/accelerators.md shows"
    )
