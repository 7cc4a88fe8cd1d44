"""Computes the keys under which release 0.1.0 stored an accelerator's artifacts.

Those keys included paths and device ordinals, and lacked a plugin's SDK. An artifact that is found
under one is tested with the current toolchain and then moved to the current key, which saves a
compile. The tables here are copies of that release's, and must never change.
"""

import os
from glob import escape, glob
from pathlib import Path
from typing import Any, NamedTuple

from ortcache import host
from ortcache.compiler import options, toolchain
from ortcache.compiler.ask import Ask, Provider, Runtime, short_id
from ortcache.config.names import CPU, short_name

_STREAM = ("user_compute_stream", "has_user_compute_stream")
_CUDA = ("libcudart.so.*", "libcudnn.so.*", "nvidia_cud*.dist-info")
_CORE = ("onnxruntime_pybind11_state", "libonnxruntime.")
# For each provider: its kinds of artifact, the prefixes of the options that were not part of the
# key, and the globs for its libraries.
_ROWS: dict[str, tuple[tuple[str, ...], ...]] = {
    "CPU": (("graph",), ("",), ()),
    "CUDA": (
        ("graph",),
        (*_STREAM, "gpu_", "arena_", "cudnn_conv", "do_copy_", "tunable_op_"),
        _CUDA,
    ),
    "OpenVINO": (
        ("context", "folder"),
        ("cache_dir",),
        ("libopenvino.so.*", "openvino-*.dist-info"),
    ),
    "QNN": (
        ("context",),
        ("profiling_", "htp_performance_mode", "rpc_control_latency"),
        ("libQnn*.so",),
    ),
    "Tensorrt": (
        ("context",),
        (*_STREAM, "trt_engine_cache_", "trt_timing_cache_", "trt_force_timing", "trt_detailed_"),
        (*_CUDA, "libnvinfer.so.*", "tensorrt*.dist-info"),
    ),
    "NvTensorRTRTX": (
        ("context",),
        (*_STREAM, "nv_runtime_cache_path"),
        (*_CUDA, "libtensorrt_rtx.so.*", "tensorrt_rtx*.dist-info"),
    ),
    "CoreML": (("folder",), ("ModelCacheDirectory",), ()),
    "MIGraphX": (("folder",), ("migraphx_model_cache_dir",), ("libmigraphx*.so.*",)),
}
_PLUGIN = (("context",), (), ())
_VARIABLES_ADDED_LATER = ("VK_", "MESA_VK_", "XLNX_")


class LegacyPlan(NamedTuple):
    """What is needed of release 0.1.0's plan to compute its keys."""

    id: str
    kinds: tuple[str, ...]
    # Whether the key of a cache folder included the model's path.
    by_path: bool


def plan(
    ask: Ask, active: list[Provider], main_provider: str, runtime: Runtime, quantize: bool
) -> LegacyPlan:
    """Return the plan of release 0.1.0. ``active`` must have the options as the app gave them."""
    rows = {p.name: _ROWS.get(short_name(p.name), _PLUGIN) for p in active}
    left_out = (*options.LOAD_VARIABLES, *_VARIABLES_ADDED_LATER)
    tables: dict[str, dict[str, Any]] = {
        "session": options.shaping_attributes(ask),
        "config": options.shaping_entries(ask),
        "dimension": ask.dimensions,
        "denotation": ask.denotations,
        "variable": {k: v for k, v in ask.env.items() if not k.startswith(left_out)},
        "optimizer": dict.fromkeys(ask.disabled_optimizers, "disabled"),
        "devices": {p.name: p.devices for p in active if p.devices and p.name != CPU},
    }
    for one in active:
        unkeyed = rows[one.name][1]
        tables[short_name(one.name)] = {
            name: value for name, value in one.options.items() if not name.startswith(unkeyed)
        }
    found = _libraries(ask, runtime, {pattern for row in rows.values() for pattern in row[2]})
    found["devices"] = host.accelerators()
    facts = {
        "recipe version": "1",
        "providers": ", ".join(short_name(provider.name) for provider in active),
        **{f"{table}.{k}": str(v) for table, values in tables.items() for k, v in values.items()},
        **toolchain.software(Ask(), runtime),
        **{toolchain.PREFIX + name: value for name, value in found.items()},
        **({"quantize": f"int8 with {toolchain.quantizer()}"} if quantize else {}),
    }
    by_path = short_name(main_provider) in ("CoreML", "MIGraphX")
    return LegacyPlan(id=short_id(facts), kinds=rows[main_provider][0], by_path=by_path)


def _libraries(ask: Ask, runtime: Runtime, patterns: set[str]) -> dict[str, str]:
    paths = {
        path
        for path in Path(runtime.folder, "capi").glob("*")
        if (".so" in path.name or path.suffix == ".dylib") and not path.name.startswith(_CORE)
    }
    paths |= {Path(provider.library) for provider in ask.providers if provider.library}
    own = [os.path.dirname(runtime.folder), *ask.env.get("LD_LIBRARY_PATH", "").split(":")]
    for folder in filter(None, [*map(escape, own), *host.LIBRARY_FOLDERS]):
        paths |= {Path(one).resolve() for name in patterns for one in glob(f"{folder}/{name}")}
    found: dict[str, str] = {}
    for path in sorted(paths):
        size = f"{path.stat().st_size} bytes" if path.is_file() else "installed"
        found.setdefault(f"library.{path.name}", size)
    return found
