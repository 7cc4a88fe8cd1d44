"""A table of how each execution provider builds and loads an artifact.

The differences between providers are data, so supporting a new one means adding a row here. A
plugin needs no row, because ``abilities.py`` tests what it can save. A provider option is part of
the key unless its row or ``provider_options.py`` says otherwise, so an incomplete row at worst
costs an extra build.
"""

from dataclasses import dataclass, field, replace
from typing import Literal

from ortcache.config.names import SUFFIX


@dataclass(frozen=True)
class Description:
    """One row of the table. In the comments, "it" is the provider."""

    # The names of the kinds of artifact to try, in order.
    kinds: tuple[str, ...]
    # The options for building an EPContext model. {graph} is the file to write, and {scratch} is a
    # temporary folder.
    context_options: dict[str, str] = field(default_factory=dict)
    # Whether the compiled blob must be embedded in the EPContext node.
    embeds_context: bool = False
    # The model traits and provider options with which an EPContext model cannot be built.
    no_context: tuple[str, ...] = ()
    # The options that give it a cache folder, {cache}, for the kind "folder".
    folder_options: dict[str, str] = field(default_factory=dict)
    # What it finds cache entries by, besides the names in the graph: the model's "name" or "path".
    finds_by: str = ""
    # Whether building an EPContext model also fills the cache folder, so that falling back to the
    # folder needs no second compile.
    context_fills_folder: bool = False
    # Whether it compiles a model with free dimensions only at run time, unless one of
    # ``shape_options`` is set.
    compiles_at_run: bool = False
    shape_options: tuple[str, ...] = ()
    # When a running session may add to the cache folder. Apps then get a copy of the artifact's.
    writes_at_run: Literal["never", "with free dimensions", "always"] = "with free dimensions"
    # Whether a session that saves its graph computes differently from a plain one.
    differs_while_saving: bool = False
    # Whether it may reuse what it compiled at run time for other shapes. If so, apps are never lent
    # a cache folder.
    mixes_up_shapes: bool = False
    # The options for its timing cache in the folder {timing}, and a glob for that cache's files. A
    # timing cache holds no weights, so all models of a toolchain share it.
    timing_cache_options: dict[str, str] = field(default_factory=dict)
    timing_cache_files: str = "*"
    # Whether the timing cache speeds up runs rather than compiles, and is safe to read while it is
    # half written.
    timing_cache_is_for_runs: bool = False
    # Prefixes of the options that set up the app's own cache. That could be stale, so ortcache
    # replaces it.
    own_cache: tuple[str, ...] = ()
    # Prefixes of options that only matter to a running session.
    at_load: tuple[str, ...] = ()
    # Prefixes of those among them that limit its memory, which the worker must respect too.
    limits: tuple[str, ...] = ()
    # Prefixes of options with an effect that the key cannot cover.
    opaque: tuple[str, ...] = ()
    # The prefix of the environment variables that it reads if it is given no options.
    variables: str = ""
    # Whether the GPUs and NPUs, with their drivers, are part of the toolchain.
    accelerated: bool = True
    # The option and value with which it runs on the CPU, and so needs no device memory.
    on_cpu: tuple[str, str] | None = None
    # What its artifacts need of the CPU. A "graph" needs the class of ORT's own kernels, and an
    # engine for a device only the "architecture". Code for the CPU may use any of its "vectors".
    cpu: Literal["graph", "architecture", "vectors"] = "vectors"
    # An option, and the prefixes of its values with which it compiles only for a device.
    on_device: tuple[str, tuple[str, ...]] | None = None
    # The driver that numbers the devices for ``device_id``: "cuda" or "hip".
    driver: str = ""
    # Globs for libraries and packages outside onnxruntime whose versions shape the result.
    libraries: tuple[str, ...] = ()
    # Packages that load those libraries as they are imported.
    imports: tuple[str, ...] = ()
    # The folders below site-packages where pip puts its DLLs. An app adds them to PATH itself, but
    # for a command ortcache has to.
    dll_folders: tuple[str, ...] = ()

    def cpu_needs(self, options: dict[str, str]) -> str:
        """Return ``cpu`` as it holds with these provider options."""
        name, devices = self.on_device or ("", ())
        return "architecture" if options.get(name, "").startswith(devices) else self.cpu

    def grows(self, *, has_free_dimensions: bool) -> bool:
        """Whether a running session may add to its cache folder."""
        if self.writes_at_run == "with free dimensions":
            return has_free_dimensions
        return self.writes_at_run == "always"


# A plugin either compiles, and then supports EPContext, or only has kernels.
PLUGIN = Description(("context", "graph"))
_CUDA = (
    "libcudart.so.*",
    "libcudnn.so.*",
    "cudart64_*.dll",
    "cudnn64_*.dll",
    "nvidia_cud*.dist-info",
)

_ROWS = {
    "CPU": Description(("graph",), at_load=("",), accelerated=False, cpu="graph"),
    # Azure only runs custom operators, and takes no node.
    "Azure": Description(("graph",), at_load=("",), accelerated=False, cpu="graph"),
    "CUDA": Description(
        ("graph",),
        cpu="graph",
        at_load=(
            *("gpu_", "arena_", "cudnn_conv", "do_copy_", "tunable_op_"),
            *("use_ep_level_unified_stream", "external_data_loader_", "enable_cuda_graph"),
        ),
        limits=("gpu_mem_limit", "arena_extend_strategy", "cudnn_conv"),
        driver="cuda",
        libraries=_CUDA,
    ),
    # ORT leaves DirectML's fusion out of a saved graph, and repeats it on load at any level.
    "Dml": Description(
        ("graph",),
        cpu="graph",
        differs_while_saving=True,
        opaque=("enable_graph_capture",),
        libraries=("DirectML.dll",),
    ),
    # This also holds where it is built into onnxruntime. Its enableGraphCapture is in the key,
    # because that registers other kernels, and so places nodes differently.
    "WebGpu": replace(PLUGIN, cpu="graph"),
    "OpenVINO": Description(
        ("context", "folder"),
        no_context=("scalar input", "overridable", "reshape_input"),
        folder_options={"cache_dir": "{cache}"},
        own_cache=("cache_dir",),
        opaque=("context",),
        on_cpu=("device_type", "CPU"),
        on_device=("device_type", ("GPU", "NPU")),
        libraries=("libopenvino.so.*", "openvino*.dll", "openvino-*.dist-info"),
        dll_folders=("openvino/libs",),
    ),
    "QNN": Description(
        ("context",),
        cpu="architecture",
        at_load=("profiling_", "htp_performance_mode", "rpc_control_", "qnn_context_priority"),
        opaque=("op_packages", "qnn_saver_path", "dump_", "enable_framework_op_trace"),
        libraries=("libQnn*.so", "Qnn*.dll"),
    ),
    # Unless it is given a folder, VitisAI caches in the working directory, by the model's name.
    "VitisAI": Description(
        ("context",),
        cpu="architecture",
        context_options={"cache_dir": "{scratch}", "cache_key": "model"},
        embeds_context=True,
        own_cache=("cache_dir", "cache_key", "cacheDir", "cacheKey"),
        opaque=("encryption", "ep_context_"),
        libraries=(
            "libonnxruntime_vitisai_ep.so*",
            "libxrt_core*.so*",
            "onnxruntime_vitisai_ep.dll",
            "xrt_core*.dll",
            "voe-*.dist-info",
        ),
    ),
    # TensorRT's EPContext model holds one partition, so a split graph needs the cache folder.
    "Tensorrt": Description(
        ("context", "folder"),
        cpu="architecture",
        context_options={
            "trt_engine_cache_enable": "True",
            "trt_engine_cache_path": "cache",  # This is relative to the EPContext model.
            "trt_dump_ep_context_model": "True",
            "trt_ep_context_file_path": "{graph}",
            "trt_ep_context_embed_mode": "0",
        },
        folder_options={"trt_engine_cache_enable": "True", "trt_engine_cache_path": "{cache}"},
        finds_by="name",
        context_fills_folder=True,
        compiles_at_run=True,
        # A partition's shapes may depend on the data, even if the model's inputs have fixed ones.
        writes_at_run="always",
        shape_options=("trt_profile_min_shapes",),
        timing_cache_options={
            "trt_timing_cache_enable": "True",
            "trt_timing_cache_path": "{timing}",
        },
        timing_cache_files="*.timing",
        own_cache=("trt_engine_cache_",),
        at_load=(
            "trt_timing_cache_",
            "trt_force_",
            "trt_detailed_build_log",
            "trt_cuda_graph_enable",
        ),
        opaque=(
            *("trt_int8_calibration_table_name", "trt_extra_plugin_lib_paths", "trt_dump_"),
            *("trt_ep_context_", "trt_onnx_", "trt_weight_stripped_", "trt_engine_decryption_"),
            "trt_external_data_",
        ),
        variables="ORT_TENSORRT_",
        driver="cuda",
        libraries=(*_CUDA, "libnvinfer.so.*", "nvinfer_*.dll", "tensorrt*.dist-info"),
        imports=("tensorrt",),
    ),
    "NvTensorRTRTX": Description(
        ("context",),
        cpu="architecture",
        timing_cache_options={"nv_runtime_cache_path": "{timing}"},
        timing_cache_is_for_runs=True,
        at_load=(
            "nv_runtime_cache_path",
            "nv_detailed_build_log",
            "nv_length_aux_stream_array",
            "enable_cuda_graph",
        ),
        opaque=("nv_dump_", "nv_enable_profiling"),
        driver="cuda",
        libraries=(*_CUDA, "libtensorrt_rtx.so.*", "tensorrt_rtx*.dll", "tensorrt_rtx*.dist-info"),
        imports=("tensorrt_rtx",),
    ),
    "CoreML": Description(
        ("folder",),
        folder_options={"ModelCacheDirectory": "{cache}"},
        finds_by="path",
        # It specializes a model for the folder's full path, so a copy would start over.
        writes_at_run="never",
        own_cache=("ModelCacheDirectory",),
    ),
    # MIGraphX names what it compiles in the first run as if the inputs had no shapes.
    "MIGraphX": Description(
        ("folder",),
        cpu="architecture",
        folder_options={"migraphx_model_cache_dir": "{cache}"},
        finds_by="name",
        compiles_at_run=True,
        mixes_up_shapes=True,
        own_cache=("migraphx_model_cache_dir",),
        at_load=("migraphx_mem_limit", "migraphx_arena_"),
        limits=("migraphx_mem_limit", "migraphx_arena_"),
        opaque=("migraphx_int8_calibration_table_name",),
        driver="hip",
        libraries=("libmigraphx*.so.*", "migraphx*.dll"),
    ),
}
KNOWN = {name + SUFFIX: description for name, description in _ROWS.items()}


def description_of(name: str, library: str | None = None) -> Description:
    """Return a provider's row. ``library`` is set if the provider is a plugin."""
    found = KNOWN.get(name, PLUGIN)
    # A vendor's plugin can have a built-in provider's name, but other options for its cache folder.
    if library and found.folder_options and "context" not in found.kinds:
        return PLUGIN
    return found
