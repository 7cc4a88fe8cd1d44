"""The part of onnxruntime's C API that builds and trial runs need, called through ctypes.

A native app has only ``libonnxruntime``, and its artifacts must be built by that same library.
"""

import ctypes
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
        get_base = ctypes.CDLL(library).OrtGetApiBase
        get_base.restype = _WORD
        get_api, get_version = read(get_base(), 2)
        self.version: str = ctypes.CFUNCTYPE(ctypes.c_char_p)(get_version)().decode()
        if not (table := ctypes.CFUNCTYPE(_WORD, ctypes.c_uint32)(get_api)(API_VERSION)):
            raise OSError(f"{library} is onnxruntime {self.version}, which is too old")
        self._table = read(table, max(POSITIONS.values()) + 1)
        self.env = self.get("CreateEnv", _LOG_WARNINGS, b"ortcache")
        self.call("DisableTelemetryEvents", self.env)
        self.allocator = self.get("GetAllocatorWithDefaultOptions")

    def raw(self, name: str, *arguments: Any) -> Any:
        """Call a function, and return its result unchecked.

        Each argument is passed as one machine word: an integer, bytes, an array or a reference.
        """
        function = ctypes.CFUNCTYPE(_WORD, *[_WORD] * len(arguments))(self._table[POSITIONS[name]])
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
