"""`make bench`, or `make bench ARGS="loading hashing"`.

Each benchmark is a module with a ``main``. Its docstring is its method, as the manual prints it.
"""

# Each module's title in docs/reference/benchmarks.md, in the order of that page.
SUITES = {
    "commands": "Whole programs",
    "loading": "Creating a CPU session",
    "alternatives": "Saving a model by hand",
    "releases": "Releases of onnxruntime",
    "gain": "Models that gain little",
    "cold": "A cold page cache",
    "openvino": "OpenVINO",
    "plugins": "QNN and WebGPU",
    "first": "The first start",
    "native": "Native apps",
    "bundles": "Bundles",
    "portable": "Portable bundles",
    "native_bundles": "Native apps with no daemon",
    "sharing": "Fine-tunes",
    "remote": "The shared cache",
    "overhead": "The cost of leaving it on",
    "serving": "The daemon",
    "hashing": "Hashing",
    "windows": "Windows",
}
