"""How each execution provider builds and loads an artifact. A new one is a row in ``KNOWN``.

A provider option enters the key unless its row says otherwise, which is the safe default:
at worst it costs a build.
"""

from dataclasses import dataclass, field

from ortcache.config.names import SUFFIX


@dataclass(frozen=True)
class Description:
    # The names of the kinds of artifact to try, in order.
    kinds: tuple[str, ...]
    # The option that names the EP's own cache folder, for the kind "folder".
    folder_option: str = ""
    # The EP finds its cache by the model's path, so that is part of the key.
    by_path: bool = False
    # Further options for building the kind "context". {graph} is the file to write.
    context_options: dict[str, str] = field(default_factory=dict)
    # Prefixes of options that set up the app's own cache, which could be stale. Ours replaces it.
    own_cache: tuple[str, ...] = ()
    # Prefixes of options that only matter to a running session.
    at_load: tuple[str, ...] = ()
    # Prefixes of options that name a file or memory whose content shapes the result.
    opaque: tuple[str, ...] = ()
    # Whether the GPUs and NPUs, with their drivers, are part of the toolchain.
    accelerated: bool = True
    # Globs for libraries and packages outside onnxruntime whose versions shape the result.
    libraries: tuple[str, ...] = ()


_STREAM = ("user_compute_stream", "has_user_compute_stream")
_CUDA = ("libcudart.so.*", "libcudnn.so.*", "nvidia_cud*.dist-info")

_ROWS = {
    "CPU": Description(("graph",), at_load=("",), accelerated=False),
    # It only runs custom operators, and a custom-op library bypasses the cache.
    "Azure": Description(("graph",), at_load=("",), accelerated=False),
    "CUDA": Description(
        ("graph",),
        at_load=(*_STREAM, "gpu_", "arena_", "cudnn_conv", "do_copy_", "tunable_op_"),
        libraries=_CUDA,
    ),
    "OpenVINO": Description(
        ("context", "folder"),
        folder_option="cache_dir",
        own_cache=("cache_dir",),
        opaque=("context",),
        libraries=("libopenvino.so.*", "openvino-*.dist-info"),
    ),
    "QNN": Description(
        ("context",),
        at_load=("profiling_", "htp_performance_mode", "rpc_control_latency"),
        opaque=("op_packages", "qnn_saver_path", "dump_"),
        libraries=("libQnn*.so",),
    ),
    "Tensorrt": Description(
        ("context",),
        context_options={
            "trt_engine_cache_enable": "True",
            "trt_engine_cache_path": "engines",  # relative to the context model
            "trt_dump_ep_context_model": "True",
            "trt_ep_context_file_path": "{graph}",
            "trt_ep_context_embed_mode": "0",
        },
        own_cache=("trt_engine_cache_", "trt_timing_cache_", "trt_force_timing_cache"),
        at_load=(*_STREAM, "trt_detailed_build_log"),
        opaque=(
            *("trt_int8_calibration_table_name", "trt_extra_plugin_lib_paths", "trt_dump_"),
            *("trt_ep_context_", "trt_onnx_", "trt_weight_stripped_", "trt_engine_decryption_"),
        ),
        libraries=(*_CUDA, "libnvinfer.so.*", "tensorrt*.dist-info"),
    ),
    "NvTensorRTRTX": Description(
        ("context",),
        own_cache=("nv_runtime_cache_path",),
        at_load=_STREAM,
        opaque=("nv_dump_",),
        libraries=(*_CUDA, "libtensorrt_rtx.so.*", "tensorrt_rtx*.dist-info"),
    ),
    "CoreML": Description(
        ("folder",),
        folder_option="ModelCacheDirectory",
        by_path=True,
        own_cache=("ModelCacheDirectory",),
    ),
    "MIGraphX": Description(
        ("folder",),
        folder_option="migraphx_model_cache_dir",
        by_path=True,
        own_cache=("migraphx_model_cache_dir",),
        opaque=("migraphx_int8_calibration_table_name",),
        libraries=("libmigraphx*.so.*",),
    ),
}
KNOWN = {name + SUFFIX: description for name, description in _ROWS.items()}
# Any EP that the app has registered from a library: EPContext is their common interface.
PLUGIN = Description(("context",))
