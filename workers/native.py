"""An imitation of the ``onnxruntime`` module on top of a native app's ``libonnxruntime``.

It offers as much as ``session.py`` and ``trial.py`` use, so that they work for both kinds of app.
Names, types and shapes are reported exactly as the Python binding reports them, because the two
share artifacts.
"""

import ctypes
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from ortcache.workers import native_providers
from ortcache.workers.c_api import Api, located, strings, words

# The values of ONNXType, and the names of ONNXTensorElementDataType in the order of their values.
_TENSOR, _SEQUENCE, _MAP, _OPAQUE, _SPARSE, _OPTIONAL = range(1, 7)
_ELEMENTS = (
    "undefined", "float", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool",
    "float16", "double", "uint32", "uint64", "complex64", "complex128", "bfloat16",
    "float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz", "uint4", "int4",
    "float4e2m1", "uint2", "int2", "float8e8m0",
)  # fmt: skip
_NUMPY = {"float": "float32", "double": "float64", "string": "object"}
_DTYPES = {n: np.dtype(_NUMPY.get(name, name)) for n, name in enumerate(_ELEMENTS[:14]) if n}
_NUMBERS = {dtype: number for number, dtype in _DTYPES.items()}
_CPU = "CPUExecutionProvider"
# How many bytes of OrtSessionOptions are searched for the memory flags.
_FLAGS_WITHIN = 256


def module(api: Api) -> SimpleNamespace:
    """Return the object that takes the place of the ``onnxruntime`` module."""
    providers = [ctypes.string_at(name).decode() for name in api.get_array("GetAvailableProviders")]
    build = api.text("GetBuildInfoString")
    runtime = {"version": api.version, "build": build, "providers": providers}
    return SimpleNamespace(
        runtime=runtime | located(api.library),
        SessionOptions=partial(SessionOptions, api),
        InferenceSession=partial(InferenceSession, api),
        RunOptions=partial(RunOptions, api),
        get_ep_devices=partial(native_providers.devices, api),
        register_execution_provider_library=partial(native_providers.register_library, api),
    )


class _Owned:
    """An ORT object that is released with this one. ``kind`` is its name in the C API."""

    kind: str

    def __init__(self, api: Api, *arguments: Any) -> None:
        self.api, self.handle = api, 0
        self.handle = api.get(f"Create{self.kind}", *arguments)

    def __del__(self) -> None:
        if self.handle:
            self.api.raw(f"Release{self.kind}", self.handle)


class RunOptions(_Owned):
    kind = "RunOptions"
    _terminate = False

    def add_run_config_entry(self, name: str, value: str) -> None:
        self.api.call("AddRunConfigEntry", self.handle, name.encode(), value.encode())

    @property
    def terminate(self) -> bool:
        return self._terminate

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._terminate = value
        function = "RunOptionsSetTerminate" if value else "RunOptionsUnsetTerminate"
        self.api.call(function, self.handle)


class SessionOptions(_Owned):
    kind = "SessionOptions"
    graph_optimization_level = 99
    optimized_model_filepath = ""
    use_deterministic_compute = False
    enable_mem_reuse = True
    enable_cpu_mem_arena = True

    def __init__(self, api: Api) -> None:
        super().__init__(api)
        # The providers' names, options and devices. They are added last, as in Python.
        self.providers: list[tuple[str, dict[str, str], list[Any]]] = []

    def register_custom_ops_library(self, library: str) -> None:
        self.api.call("RegisterCustomOpsLibrary_V2", self.handle, os.fsencode(library))

    def add_provider_for_devices(self, devices: list[Any], options: dict[str, str]) -> None:
        self.providers.append((devices[0].ep_name, options, devices))

    def add_provider(self, name: str, options: dict[str, str]) -> None:
        self.providers.append((name, options, []))

    def add_session_config_entry(self, name: str, value: str) -> None:
        self.api.call("AddSessionConfigEntry", self.handle, os.fsencode(name), os.fsencode(value))

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self.api.call("AddFreeDimensionOverrideByName", self.handle, os.fsencode(name), size)

    def add_free_dimension_override_by_denotation(self, name: str, size: int) -> None:
        self.api.call("AddFreeDimensionOverride", self.handle, os.fsencode(name), size)

    def apply(self) -> int:
        """Pass the attributes and the providers to ORT, and return the handle of the options."""
        api, handle = self.api, self.handle
        api.call("SetSessionGraphOptimizationLevel", handle, self.graph_optimization_level)
        api.call("SetDeterministicCompute", handle, int(self.use_deterministic_compute))
        if self.optimized_model_filepath:
            api.call(
                "SetOptimizedModelFilePath", handle, os.fsencode(self.optimized_model_filepath)
            )
        if not self.enable_cpu_mem_arena:
            api.call("DisableCpuMemArena", handle)
        if not self.enable_mem_reuse:
            self._skip_reuse_planning()
        for name, options, devices in self.providers:
            if name != _CPU:
                native_providers.append(api, handle, name, options, devices)
        return handle

    def _skip_reuse_planning(self) -> None:
        """Clear ``enable_mem_reuse``, for which the C API has no function.

        The flag lies between two that do have one, so changing those in a spare object shows its
        offset. ``native/load_options.c`` does the same when an app loads the artifact.
        """
        probe = SessionOptions(self.api)
        before = ctypes.string_at(probe.handle, _FLAGS_WITHIN)
        self.api.call("DisableMemPattern", probe.handle)
        self.api.call("DisableCpuMemArena", probe.handle)
        after = ctypes.string_at(probe.handle, _FLAGS_WITHIN)
        for at in range(_FLAGS_WITHIN):
            if (before[at : at + 3], after[at : at + 3]) == (b"\1\1\1", b"\0\1\0"):
                ctypes.memset(self.handle + at + 1, 0, 1)


class InferenceSession(_Owned):
    kind = "Session"

    def __init__(self, api: Api, path: Any, options: SessionOptions, providers: Any, **_: Any):
        self.handle = 0
        for name, provider_options in providers or ():
            options.add_provider(name, provider_options)
        super().__init__(api, api.env, os.fsencode(path), options.apply())
        # The C API fails if a provider does not start, so every requested provider is in use.
        self._providers = list(dict.fromkeys([*(name for name, *_ in options.providers), _CPU]))

    def get_providers(self) -> list[str]:
        return self._providers

    def get_inputs(self) -> list[SimpleNamespace]:
        return list(self._describe_values("Input"))

    def get_outputs(self) -> list[SimpleNamespace]:
        return list(self._describe_values("Output"))

    def get_overridable_initializers(self) -> list[SimpleNamespace]:
        return list(self._describe_values("OverridableInitializer"))

    def get_modelmeta(self) -> SimpleNamespace:
        api = self.api
        meta = api.get("SessionGetModelMetadata", self.handle)

        def text(name: str, *key: bytes) -> str:
            return api.take_string(
                api.get(f"ModelMetadata{name}", meta, api.allocator, *key)
            ).decode()

        try:
            keys = api.get_array("ModelMetadataGetCustomMetadataMapKeys", meta, api.allocator)
            return SimpleNamespace(
                producer_name=text("GetProducerName"),
                graph_name=text("GetGraphName"),
                domain=text("GetDomain"),
                description=text("GetDescription"),
                graph_description=text("GetGraphDescription"),
                version=ctypes.c_int64(api.get("ModelMetadataGetVersion", meta)).value,
                custom_metadata_map={
                    key.decode(): text("LookupCustomMetadataMap", key)
                    for key in map(api.take_string, keys)
                },
            )
        finally:
            api.raw("ReleaseModelMetadata", meta)

    def run(self, _: None, feed: dict[str, Any], run_options: RunOptions) -> list[Any]:
        names = [output.name.encode() for output in self.get_outputs()]
        results = words([None] * len(names))
        with ExitStack() as values:
            given = words([self._to_ort(value, values) for value in feed.values()])
            inputs = (strings([name.encode() for name in feed]), given, len(feed))
            outputs = (strings(names), len(names), results)
            self.api.call("Run", self.handle, run_options.handle, *inputs, *outputs)
            return [self._from_ort(one, values) for one in [self._own(r, values) for r in results]]

    def _describe_values(self, role: str) -> Iterator[SimpleNamespace]:
        api = self.api
        for number in range(api.get(f"SessionGet{role}Count", self.handle)):
            name = api.take_string(
                api.get(f"SessionGet{role}Name", self.handle, number, api.allocator)
            )
            kind, shape = self._take_type(api.get(f"SessionGet{role}TypeInfo", self.handle, number))
            yield SimpleNamespace(name=name.decode(), type=kind, shape=shape)

    def _take_type(self, info: int) -> tuple[str, list[Any]]:
        """Return the type and the shape that an OrtTypeInfo describes, and release it."""
        get = self.api.get
        try:
            kind = get("GetOnnxTypeFromTypeInfo", info)
            if kind in (_TENSOR, _SPARSE):
                number, shape = self._element_and_shape(get("CastTypeInfoToTensorInfo", info))
                container = "sparse_tensor" if kind == _SPARSE else "tensor"
                return f"{container}({_element(number)})", shape
            if kind == _SEQUENCE:
                inner = get("GetSequenceElementType", get("CastTypeInfoToSequenceTypeInfo", info))
                return f"seq({self._take_type(inner)[0]})", []
            if kind == _MAP:
                pair = get("CastTypeInfoToMapTypeInfo", info)
                value = self._take_type(get("GetMapValueType", pair))[0]
                return f"map({_element(get('GetMapKeyType', pair))},{value})", []
            if kind == _OPTIONAL:
                optional = get("CastTypeInfoToOptionalTypeInfo", info)
                value, shape = self._take_type(get("GetOptionalContainedTypeInfo", optional))
                return f"optional({value})", shape
            return "opaque", []
        finally:
            self.api.raw("ReleaseTypeInfo", info)

    def _element_and_shape(self, info: int) -> tuple[int, list[Any]]:
        rank = self.api.get("GetDimensionsCount", info)
        sizes, names = words([0] * rank, ctypes.c_int64), strings([b""] * rank)
        self.api.call("GetDimensions", info, sizes, rank)
        self.api.call("GetSymbolicDimensions", info, names, rank)
        pairs = zip(sizes, names, strict=True)
        shape = [size if size >= 0 else (name or b"").decode() or None for size, name in pairs]
        return self.api.get("GetTensorElementType", info), shape

    def _own(self, value: int, values: ExitStack) -> int:
        """Have the OrtValue released when ``values`` closes, and return it."""
        values.callback(self.api.raw, "ReleaseValue", value)
        return value

    def _to_ort(self, given: Any, values: ExitStack) -> int:
        """Convert a numpy array, or a list of them, to an OrtValue."""
        api = self.api
        if isinstance(given, list):
            parts = words([self._to_ort(part, values) for part in given])
            return self._own(api.get("CreateValue", parts, len(given), _SEQUENCE), values)
        shape = (words(given.shape, ctypes.c_int64), given.ndim)
        value = api.get("CreateTensorAsOrtValue", api.allocator, *shape, _NUMBERS[given.dtype])
        self._own(value, values)
        if given.dtype == object:
            texts = strings([text.encode() for text in given.flat])
            api.call("FillStringTensor", value, texts, given.size)
        elif given.size:
            ctypes.memmove(api.get("GetTensorMutableData", value), given.tobytes(), given.nbytes)
        return value

    def _from_ort(self, value: int, values: ExitStack) -> Any:
        """Convert an OrtValue to a numpy array, a list, or None for an empty optional."""
        api = self.api
        if not value or not api.get("HasValue", value):
            return None
        if api.get("GetValueType", value) in (_SEQUENCE, _MAP):
            count = api.get("GetValueCount", value)
            parts = (api.get("GetValue", value, number, api.allocator) for number in range(count))
            return [self._from_ort(self._own(part, values), values) for part in parts]
        info = api.get("GetTensorTypeAndShape", value)
        values.callback(api.raw, "ReleaseTensorTypeAndShapeInfo", info)
        number, shape = self._element_and_shape(info)
        if (dtype := _DTYPES.get(number)) is None:
            raise RuntimeError(f"numpy has no value for a result of type {_element(number)}")
        if dtype.kind == "O":
            return np.array([self._text(value, at) for at in range(math.prod(shape))], object)
        size = math.prod(shape) * dtype.itemsize
        data = ctypes.string_at(api.get("GetTensorMutableData", value), size) if size else b""
        return np.frombuffer(data, dtype).reshape(shape)

    def _text(self, value: int, at: int) -> bytes:
        text = ctypes.create_string_buffer(self.api.get("GetStringTensorElementLength", value, at))
        self.api.call("GetStringTensorElement", value, len(text), at, text)
        return text.raw


def _element(number: int) -> str:
    return _ELEMENTS[number] if number < len(_ELEMENTS) else f"type {number}"
