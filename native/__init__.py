"""The library for apps that use onnxruntime's C API. See ``docs/reference/native.md``."""
