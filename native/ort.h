/* The positions of functions in onnxruntime's OrtApi table, and a way to call them. Releases only
 * append to that table, so the library is built without ORT's headers.
 *
 * Every entry is called as a function of machine words. In the 64-bit Linux conventions, integers
 * and pointers each take one word, and a function ignores the words that it does not declare.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The oldest supported minor release, and the newest ORT_API_VERSION that has been checked. */
enum { OLDEST_RELEASE = 20, NEWEST_API = 32 };

/* Each list applies the macro X to (S, name, position). S is passed through, and is the number of a
 * slot in table.c. */

/* These calls on session options can be described to the daemon. */
#define DESCRIBED_CALLS(X, S) \
    X(S, SetSessionExecutionMode, 13) \
    X(S, EnableProfiling, 14) \
    X(S, DisableProfiling, 15) \
    X(S, EnableMemPattern, 16) \
    X(S, DisableMemPattern, 17) \
    X(S, EnableCpuMemArena, 18) \
    X(S, DisableCpuMemArena, 19) \
    X(S, SetSessionLogId, 20) \
    X(S, SetSessionLogVerbosityLevel, 21) \
    X(S, SetSessionLogSeverityLevel, 22) \
    X(S, SetSessionGraphOptimizationLevel, 23) \
    X(S, SetIntraOpNumThreads, 24) \
    X(S, SetInterOpNumThreads, 25) \
    X(S, RegisterCustomOpsLibrary, 29) \
    X(S, AddFreeDimensionOverride, 79) \
    X(S, DisablePerSessionThreads, 120) \
    X(S, AddFreeDimensionOverrideByName, 124) \
    X(S, AddSessionConfigEntry, 130) \
    X(S, SessionOptionsSetCustomCreateThreadFn, 196) \
    X(S, SessionOptionsSetCustomThreadCreationOptions, 197) \
    X(S, SessionOptionsSetCustomJoinThreadFn, 198) \
    X(S, RegisterCustomOpsLibrary_V2, 228) \
    X(S, SetUserLoggingFunction, 266) \
    X(S, SetDeterministicCompute, 273) \
    X(S, SessionOptionsSetEpSelectionPolicy, 305) \
    X(S, SessionOptionsSetEpSelectionPolicyDelegate, 306)

/* These add a provider. providers.c describes those that ortcache can cache for. */
#define APPENDING_CALLS(X, S) \
    X(S, SessionOptionsAppendExecutionProvider_CUDA, 152) \
    X(S, SessionOptionsAppendExecutionProvider_ROCM, 153) \
    X(S, SessionOptionsAppendExecutionProvider_OpenVINO, 154) \
    X(S, SessionOptionsAppendExecutionProvider_TensorRT, 159) \
    X(S, SessionOptionsAppendExecutionProvider_TensorRT_V2, 170) \
    X(S, SessionOptionsAppendExecutionProvider_CUDA_V2, 204) \
    X(S, SessionOptionsAppendExecutionProvider_MIGraphX, 209) \
    X(S, SessionOptionsAppendExecutionProvider, 216) \
    X(S, SessionOptionsAppendExecutionProvider_CANN, 220) \
    X(S, SessionOptionsAppendExecutionProvider_Dnnl, 239) \
    X(S, SessionOptionsAppendExecutionProvider_OpenVINO_V2, 275) \
    X(S, SessionOptionsAppendExecutionProvider_VitisAI, 276) \
    X(S, SessionOptionsAppendExecutionProvider_V2, 304)

/* These calls on session options cannot be described, so a session with one bypasses the cache. */
#define OPAQUE_CALLS(X, S) \
    X(S, SetOptimizedModelFilePath, 11) \
    X(S, AddCustomOpDomain, 28) \
    X(S, AddInitializer, 150) \
    X(S, EnableOrtCustomOps, 175) \
    X(S, AddExternalInitializers, 210) \
    X(S, RegisterCustomOpsUsingFunction, 229) \
    X(S, AddExternalInitializersFromFilesInMemory, 279) \
    X(S, SessionOptionsSetLoadCancellationFlag, 293)

/* These are intercepted to learn what is in CUDA's and TensorRT's V2 structs. */
#define V2_STRUCT_CALLS(X, S) \
    X(S, CreateTensorRTProviderOptions, 171) \
    X(S, UpdateTensorRTProviderOptions, 172) \
    X(S, ReleaseTensorRTProviderOptions, 174) \
    X(S, CreateCUDAProviderOptions, 205) \
    X(S, UpdateCUDAProviderOptions, 206) \
    X(S, ReleaseCUDAProviderOptions, 208)

/* These are intercepted too, to follow the lives of options and sessions. */
#define OTHER_CALLS(X, S) \
    X(S, CreateSession, 7) \
    X(S, CreateSessionFromArray, 8) \
    X(S, Run, 9) \
    X(S, CreateSessionOptions, 10) \
    X(S, CloneSessionOptions, 12) \
    X(S, ReleaseSession, 95) \
    X(S, ReleaseSessionOptions, 100) \
    X(S, SessionGetModelMetadata, 111) \
    X(S, ReleaseModelMetadata, 118) \
    X(S, ModelMetadataGetCustomMetadataMapKeys, 123) \
    X(S, RunWithBinding, 133) \
    X(S, CreateSessionWithPrepackedWeightsContainer, 168) \
    X(S, CreateSessionFromArrayWithPrepackedWeightsContainer, 169)

/* ortcache calls these, and does not intercept them. */
#define USED_CALLS(X, S) \
    X(S, GetErrorMessage, 2) \
    X(S, AllocatorFree, 76) \
    X(S, GetAllocatorWithDefaultOptions, 78) \
    X(S, ReleaseStatus, 93) \
    X(S, GetAvailableProviders, 125) \
    X(S, ReleaseAvailableProviders, 126) \
    X(S, HasSessionConfigEntry, 237) \
    X(S, GetBuildInfoString, 254) \
    X(S, GetKeyValuePairs, 298) \
    X(S, ReleaseKeyValuePairs, 300) \
    X(S, GetEpDevices, 303) \
    X(S, HardwareDevice_Type, 307) \
    X(S, HardwareDevice_VendorId, 308) \
    X(S, HardwareDevice_Vendor, 309) \
    X(S, HardwareDevice_DeviceId, 310) \
    X(S, HardwareDevice_Metadata, 311) \
    X(S, EpDevice_EpName, 312) \
    X(S, EpDevice_EpMetadata, 314) \
    X(S, EpDevice_Device, 316) \
    X(S, GetSessionOptionsConfigEntries, 379)

#define WRAPPED_CALLS(X, S) \
    DESCRIBED_CALLS(X, S) \
    APPENDING_CALLS(X, S) OPAQUE_CALLS(X, S) V2_STRUCT_CALLS(X, S) OTHER_CALLS(X, S)
#define AS_POSITION(S, name, position) name = (position),
enum position {
    WRAPPED_CALLS(AS_POSITION, 0) USED_CALLS(AS_POSITION, 0)
    /* Any entry from here on is assumed to change its first argument, if that is session options.
     */
    FIRST_UNKNOWN = 390,
    /* These two are known to only read them. */
    GetMemPatternEnabled = 419,
    GetSessionExecutionMode = 420,
    TABLE_CAPACITY = 520,
};

typedef uintptr_t word;
enum { MAX_ARGUMENTS = 8 };
typedef void (*table_entry)(void);

/* Besides its table, the library exports functions whose names start with this. */
#define APPEND_PROVIDER "OrtSessionOptionsAppendExecutionProvider"
typedef word (*exported_function)(word, word, word, word, word, word);

/* One onnxruntime library in this process. `real` is its own table, and `release` its minor
 * version. */
struct runtime {
    table_entry real[TABLE_CAPACITY];
    const char *version;
    int release;
    /* The file that a worker can load, or NULL. */
    char *library;
};

/* Calls ORT's own function. Most return an OrtStatus, which is 0 for success. */
static inline word ort_call(const struct runtime *runtime, int position, const word *arguments) {
    typedef word (*of_words)(word, word, word, word, word, word, word, word);
    return ((of_words)runtime->real[position])(arguments[0], arguments[1], arguments[2],
                                               arguments[3], arguments[4], arguments[5],
                                               arguments[6], arguments[7]);
}

/* The same with a list of arguments. The remaining ones are 0. */
#define ORT(runtime, position, ...) \
    ort_call(runtime, position, (const word[MAX_ARGUMENTS]){__VA_ARGS__})

/* Returns whether the status means success, and releases it otherwise. */
static inline bool ort_succeeded(const struct runtime *runtime, word status) {
    if (status) ORT(runtime, ReleaseStatus, status);
    return !status;
}
