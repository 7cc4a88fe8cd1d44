"""Decides for each session option whether it is in the key, applies at load, or bypasses.

An option that shapes the artifact is part of the key, and is applied at load as well. An option
that only affects a running session is applied at load alone. An option that is in neither list
bypasses the cache, so that one from a later release of ORT is never dropped silently.
"""

from ortcache import host
from ortcache._common.facts import ENABLE_ALL
from ortcache._common.protocol import LEVEL, OrtcacheError
from ortcache.compiler.ask import Ask

KEY_ATTRIBUTES = frozenset((LEVEL, "execution_order", "use_deterministic_compute"))
LOAD_ATTRIBUTES = frozenset(
    (
        *("enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse", "execution_mode"),
        *("inter_op_num_threads", "intra_op_num_threads", "use_per_session_threads"),
        *("enable_profiling", "profile_file_prefix"),
        *("log_severity_level", "log_verbosity_level", "logid"),
    )
)
# This list and the next hold prefixes of config entries.
KEY_ENTRIES = (
    *("optimization.", "mlas.", "session.qdq", "session.x64quantprecision"),
    *("session.disable_quant_qdq", "session.disable_double_qdq_remover"),
    *("session.disable_qdq_constant_folding", "session.enable_quant_qdq_cleanup"),
    *("session.enable_dq_matmulnbits_fusion", "session.graph_optimizations_loop_level"),
    *("session.disable_prepacking", "session.set_denormal_as_zero"),
    *("session.disable_aot_function_inlining", "session.disable_cpu_ep_fallback"),
    *("session.strict_shape_type_inference", "session.allow_released_opsets_only"),
    *("session.max_shape_override", "session.gqa_value_layout", "session.function_expansion_"),
    *("session.kernel_dispatch_policy", "ep.cuda."),
)
LOAD_ENTRIES = (
    *("session.intra_op", "session.inter_op", "session.dynamic_block_base"),
    *("session.force_spinning_stop", "session.use_env_allocators", "session.prepack."),
    *("session.use_device_allocator_for_initializers", "session.external_data_loader."),
    *("session.use_ort_model_bytes_", "ep.dynamic."),
)
# Config entries that have no effect with this value.
IDLE_ENTRIES = {"session.load_model_format": "ONNX", "ep.context_enable": "0"}
# These bypass despite their prefix, because CUDA stores them in files, one beside the model.
OPAQUE_ENTRIES = ("ep.cuda.gemm_tactic_cache",)
# Prefixes of the variables that are passed to the worker, but do not shape what it builds.
LOAD_VARIABLES = (
    *("ORT_DISABLE_TELEMETRY", "ORT_INTRA_OP_", "ORT_INTER_OP_", "ORT_LOG"),
    *("LD_", "DYLD_", "PYTHON", "CUDA_HOME", "CUDA_PATH", "CUDA_CACHE_", "CUDA_MODULE_LOADING"),
    *host.library_variables(),
)
# onnxruntime-genai sets this to where it has found the library.
PATH_VARIABLES = ("ORT_LIB_PATH",)
# These tell Rust's `ort` crate where to find the library, or how to link it. ORT reads none.
RUST_VARIABLES = (
    *("ORT_DYLIB_PATH", "ORT_LIB_LOCATION", "ORT_LIB_PROFILE", "ORT_PREFER_DYNAMIC_LINK"),
    *("ORT_STRATEGY", "ORT_SKIP_DOWNLOAD", "ORT_OFFLINE", "ORT_CXX_STDLIB", "ORT_CUDA_VERSION"),
)
# Build scripts use these to say where onnxruntime is installed.
INSTALL_VARIABLES = ("ORT_HOME", "ORT_ROOT", "ORT_DIR", "ORT_INCLUDE_DIR", "ORT_LIB_DIR")
# Kubernetes and Docker name variables after each service, such as ORT_SERVER_SERVICE_HOST for
# "ort-server". One of these parts is in each `name=`.
SERVICE_VARIABLES = ("_SERVICE_HOST=", "_PORT=", "_PORT_")
# These choose a GPU. The key has that GPU's model instead, if the driver can report it.
DEVICE_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
)
# Prefixes of the variables that shape every artifact. The others concern only accelerators.
GENERAL_VARIABLES = ("ORT_", "MLAS_")


class Bypass(OrtcacheError):
    """The request is valid, but cannot be served from a cache. The app gets a plain session."""


def check(ask: Ask) -> None:
    """Raise Bypass if the request has an option that a cached session cannot honour."""
    if ask.unrecorded:
        raise Bypass(
            "ORT cannot tell what was set on its SessionOptions; "
            "create them with ortcache.SessionOptions(), or call ortcache.install() first"
        )
    if ask.opaque:
        raise Bypass(f"{ask.opaque[0]} changes the session in a way that the key cannot cover")
    for library in ask.custom_ops:
        if library not in ask.digests:
            raise Bypass(f"the custom-operator library {library} is gone")
    for name in ask.session_options:
        if name not in KEY_ATTRIBUTES and name not in LOAD_ATTRIBUTES:
            raise Bypass(f"the session option {name} cannot be honoured by a cached session")
    for name, value in ask.config_entries.items():
        is_known = name.startswith(KEY_ENTRIES + LOAD_ENTRIES) or IDLE_ENTRIES.get(name) == value
        if not is_known or name.startswith(OPAQUE_ENTRIES):
            raise Bypass(f"the config entry {name} is not known to be safe with a cached session")
    if ask.env.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1":
        raise Bypass("ORT_LOAD_CONFIG_FROM_MODEL lets the model choose its own options")


def shaping_attributes(ask: Ask) -> dict[str, bool | int | str]:
    found = {name: v for name, v in ask.session_options.items() if name in KEY_ATTRIBUTES}
    return {LEVEL: ENABLE_ALL} | found


def shaping_entries(ask: Ask) -> dict[str, str]:
    return {name: v for name, v in ask.config_entries.items() if name.startswith(KEY_ENTRIES)}
