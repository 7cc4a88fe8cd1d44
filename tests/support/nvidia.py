"""Stand-ins for NVIDIA's libraries, behind which onnxruntime-gpu's real providers start.

There are two GPUs of one model. Their memory is the host's, and their kernels do nothing. So ORT
parses its options, partitions a graph and creates a session as on a real GPU, but computes nothing.
TensorRT cannot build, so its provider can only be given a model of which it takes no node.
"""

import re

from tests.support.harness import run, tool
from tests.support.native import SHARED, compile_text, library

# The functions that must do more than return 0, which means success.
_BODIES = {
    "cudaGetDeviceCount": "*(int *)a = 2",
    "cuDeviceGetCount": "*(int *)a = 2",
    "cuDeviceGet": "*(int *)a = b; return (int)b > 1",
    "cuDeviceGetName": 'strcpy((char *)a, "Stand-in")',
    "cuDriverGetVersion": "*(int *)a = 13000",
    "cudaDriverGetVersion": "*(int *)a = 13000",
    "cudaRuntimeGetVersion": "*(int *)a = 13000",
    "cudaGetDevice": "*(int *)a = 0",
    "cudaMemGetInfo": "*(long *)a = *(long *)b = 1L << 32",
    "cudaMalloc": "*(void **)a = calloc(1, b)",
    "cudaMallocHost": "*(void **)a = calloc(1, b)",
    "cudaHostAlloc": "*(void **)a = calloc(1, b)",
    "cudaMemcpy": "memcpy((void *)a, (void *)b, c)",
    "cudaMemcpyAsync": "memcpy((void *)a, (void *)b, c)",
    # The result is a C++ object whose methods all return 0.
    "getPluginRegistry": "static void *methods[64], *object = methods;"
    "for (int i = 0; i < 64; i++) methods[i] = nothing; return (long)&object",
}
# These libraries have no symbol versions, so their functions are told apart by their names.
_UNVERSIONED = {
    "libcuda.so.1": r"cu[A-Z]",
    "libnvinfer.so.10": r"get[A-Z]|createInfer",
    "libnvonnxparser.so.10": r"createNvOnnx",
}


def gpu_library():
    tool("gpu")
    return library("gpu")


def write_libraries(folder):
    """Compile the stand-ins into the folder, which then belongs in LD_LIBRARY_PATH."""
    providers = list(gpu_library().parent.glob("libonnxruntime_providers_[ct]*.so"))
    symbols = [*run("nm", "-Duj", *providers).stdout.split(), *_BODIES]
    for name in set(re.findall(r"\[(lib(?:cu|nv)\S+)\]", run("readelf", "-d", *providers).stdout)):
        pattern = _UNVERSIONED.get(name, rf"\w+@{name}")
        functions = {one.partition("@")[0] for one in symbols if re.match(pattern, one)}
        text = "#include <stdlib.h>\n#include <string.h>\nstatic long nothing() { return 0; }\n"
        for function in functions:
            body = _BODIES.get(function, "")
            text += f"long {function}(long a, long b, long c) {{ {body}; return 0; }}\n"
        versions = () if name in _UNVERSIONED else ("-Wl,--default-symver",)
        compile_text(folder / name, text, *SHARED, "-w", f"-Wl,-soname,{name}", *versions)
    return folder
