"""The part of onnxruntime's C API that builds and trial runs need, called through ctypes.

A native app has only ``libonnxruntime``, and its artifacts must be built by that same library.
"""

import ctypes
import os
import re
from pathlib import Path
from typing import Any

# The API version of the oldest supported release. Later releases only append to the table.
API_VERSION = 20
# The index of each function in the OrtApi table.
POSITIONS = {
    "GetErrorMessage": 2, "CreateEnv": 3, "DisableTelemetryEvents": 6, "CreateSession": 7,
    "Run": 9, "CreateSessionOptions": 10, "SetOptimizedModelFilePath": 11,
    "DisableMemPattern": 17, "DisableCpuMemArena": 19, "SetSessionGraphOptimizationLevel": 23,
    "SessionGetInputCount": 30, "SessionGetOutputCount": 31,
    "SessionGetOverridableInitializerCount": 32, "SessionGetInputTypeInfo": 33,
    "SessionGetOutputTypeInfo": 34, "SessionGetOverridableInitializerTypeInfo": 35,
    "SessionGetInputName": 36, "SessionGetOutputName": 37,
    "SessionGetOverridableInitializerName": 38, "CreateRunOptions": 39,
    "RunOptionsSetTerminate": 46, "RunOptionsUnsetTerminate": 47, "CreateTensorAsOrtValue": 48,
    "GetTensorMutableData": 51, "FillStringTensor": 52, "CastTypeInfoToTensorInfo": 55,
    "GetOnnxTypeFromTypeInfo": 56, "GetTensorElementType": 60, "GetDimensionsCount": 61,
    "GetDimensions": 62, "GetSymbolicDimensions": 63, "GetTensorTypeAndShape": 65,
    "GetValueType": 67, "AllocatorFree": 76, "GetAllocatorWithDefaultOptions": 78,
    "AddFreeDimensionOverride": 79, "GetValue": 80, "GetValueCount": 81, "CreateValue": 82,
    "ReleaseStatus": 93, "ReleaseSession": 95, "ReleaseValue": 96, "ReleaseRunOptions": 97,
    "ReleaseTypeInfo": 98, "ReleaseTensorTypeAndShapeInfo": 99, "ReleaseSessionOptions": 100,
    "CastTypeInfoToMapTypeInfo": 103, "CastTypeInfoToSequenceTypeInfo": 104,
    "GetMapKeyType": 105, "GetMapValueType": 106, "GetSequenceElementType": 107,
    "SessionGetModelMetadata": 111, "ModelMetadataGetProducerName": 112,
    "ModelMetadataGetGraphName": 113, "ModelMetadataGetDomain": 114,
    "ModelMetadataGetDescription": 115, "ModelMetadataLookupCustomMetadataMap": 116,
    "ModelMetadataGetVersion": 117, "ReleaseModelMetadata": 118,
    "ModelMetadataGetCustomMetadataMapKeys": 123, "AddFreeDimensionOverrideByName": 124,
    "GetAvailableProviders": 125, "GetStringTensorElementLength": 127,
    "GetStringTensorElement": 128, "AddSessionConfigEntry": 130,
    "ModelMetadataGetGraphDescription": 158, "AddRunConfigEntry": 165, "HasValue": 192,
    "SessionOptionsAppendExecutionProvider": 216, "CastTypeInfoToOptionalTypeInfo": 250,
    "GetOptionalContainedTypeInfo": 251, "GetBuildInfoString": 254,
    "SetDeterministicCompute": 273, "SessionOptionsAppendExecutionProvider_OpenVINO_V2": 275,
    "SessionOptionsAppendExecutionProvider_TensorRT_V2": 170, "CreateTensorRTProviderOptions": 171,
    "UpdateTensorRTProviderOptions": 172, "ReleaseTensorRTProviderOptions": 174,
    "SessionOptionsAppendExecutionProvider_CUDA_V2": 204, "CreateCUDAProviderOptions": 205,
    "UpdateCUDAProviderOptions": 206, "ReleaseCUDAProviderOptions": 208,
    "RegisterCustomOpsLibrary_V2": 228, "SessionOptionsAppendExecutionProvider_VitisAI": 276,
}  # fmt: skip
# The functions for plugins, which came with this version of the API.
PLUGIN_API_VERSION = 22
PLUGIN_POSITIONS = {
    "GetKeyValuePairs": 298, "RegisterExecutionProviderLibrary": 301, "GetEpDevices": 303,
    "SessionOptionsAppendExecutionProvider_V2": 304, "HardwareDevice_Type": 307,
    "HardwareDevice_VendorId": 308, "HardwareDevice_Vendor": 309, "HardwareDevice_DeviceId": 310,
    "HardwareDevice_Metadata": 311, "EpDevice_EpName": 312, "EpDevice_EpMetadata": 314,
    "EpDevice_EpOptions": 315, "EpDevice_Device": 316,
}  # fmt: skip
_WORD = ctypes.c_void_p
_LOG_WARNINGS = 2


def located(library: str) -> dict[str, str]:
    """Return the runtime's ``library``, ``package`` and ``folder``, from the library's path.

    For a library inside a wheel, the values are those that the Python package reports.
    """
    folder, info = Path(library).parent, Path(library).with_name("build_and_package_info.py")
    try:
        package = re.search(r"package_name\s*=\s*.([\w-]+)", info.read_text())
    except OSError:
        package = None
    if package:
        return {"library": library, "package": package[1], "folder": str(folder.parent)}
    return {"library": library, "package": "", "folder": str(folder)}


def words(values: list[Any], kind: Any = _WORD) -> Any:
    """Return a C array of these values, by default of pointers."""
    return (kind * len(values))(*values)


def strings(values: list[bytes]) -> Any:
    return words(values, ctypes.c_char_p)


def read(address: int, count: int, kind: Any = _WORD) -> list[Any]:
    """Return ``count`` values from the C array at this address."""
    return list((kind * count).from_address(address)) if count else []


class Api:
    """A loaded ``libonnxruntime``, with its OrtEnv and its default allocator."""

    def __init__(self, library: str) -> None:
        self.library = library
        if not (get_base := getattr(ctypes.CDLL(library), "OrtGetApiBase", None)):
            raise OSError(f"{library} is not an onnxruntime library")
        get_base.restype = _WORD
        get_api, get_version = read(get_base(), 2)
        self.version: str = ctypes.CFUNCTYPE(ctypes.c_char_p)(get_version)().decode()
        if not (table := ctypes.CFUNCTYPE(_WORD, ctypes.c_uint32)(get_api)(API_VERSION)):
            raise OSError(f"{library} is onnxruntime {self.version}, which is too old")
        self.has_plugins = int(self.version.split(".")[1]) >= PLUGIN_API_VERSION
        positions = POSITIONS | (PLUGIN_POSITIONS if self.has_plugins else {})
        entries = read(table, max(positions.values()) + 1)
        self._functions = {name: entries[position] for name, position in positions.items()}
        self.env = self.get("CreateEnv", _LOG_WARNINGS, b"ortcache")
        self.call("DisableTelemetryEvents", self.env)
        self.allocator = self.get("GetAllocatorWithDefaultOptions")

    def raw(self, name: str, *arguments: Any) -> Any:
        """Call a function, and return its result unchecked.

        Each argument is passed as one machine word: an integer, bytes, an array or a reference.
        """
        function = ctypes.CFUNCTYPE(_WORD, *[_WORD] * len(arguments))(self._functions[name])
        return function(*arguments)

    def call(self, name: str, *arguments: Any) -> None:
        """Call a function that returns an OrtStatus, and raise RuntimeError if it fails."""
        if status := self.raw(name, *arguments):
            message = ctypes.string_at(self.raw("GetErrorMessage", status)).decode(errors="replace")
            self.raw("ReleaseStatus", status)
            raise RuntimeError(message)

    def get(self, name: str, *arguments: Any) -> int:
        """Call a function whose last parameter receives the result, and return that result."""
        result = ctypes.c_uint64()
        self.call(name, *arguments, ctypes.byref(result))
        return result.value

    def take_string(self, address: int) -> bytes:
        """Return a string that the default allocator has allocated, and free it."""
        text = ctypes.string_at(address)
        self.call("AllocatorFree", self.allocator, address)
        return text

    def get_array(self, name: str, *arguments: Any) -> list[int]:
        """Call a function whose last two parameters receive an array and its length."""
        array = ctypes.c_uint64()
        count = self.get(name, *arguments, ctypes.byref(array))
        return read(array.value, count)

    def text(self, name: str, *arguments: Any) -> str:
        """Call a function that returns a string which ORT goes on owning."""
        return os.fsdecode(ctypes.string_at(self.raw(name, *arguments)))

    def table(self, name: str, *arguments: Any) -> dict[str, str]:
        """Call a function that returns an OrtKeyValuePairs which ORT goes on owning."""
        keys, values, count = (ctypes.c_uint64() for _ in range(3))
        if pairs := self.raw(name, *arguments):
            self.raw("GetKeyValuePairs", pairs, *map(ctypes.byref, (keys, values, count)))
        columns = (read(array.value, count.value, ctypes.c_char_p) for array in (keys, values))
        return {os.fsdecode(key): os.fsdecode(value) for key, value in zip(*columns, strict=True)}
