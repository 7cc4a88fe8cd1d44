/* Imitates how a binding for another language finds and calls onnxruntime, after its source code:
 * bindings LANGUAGE LIBRARY MODEL. It prints some results of each session. */
#include <dlfcn.h>
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const OrtApi *ort;
static void *library;

#define CHECK(call) \
    if (ort->call) exit(3)

static const OrtApi *open_library(const char *path, int flags, uint32_t version) {
    if (!(library = dlopen(path, flags))) exit(2);
    const OrtApiBase *(*get_base)(void) = dlsym(library, "OrtGetApiBase");
    return get_base()->GetApi(version);
}

static void run_and_release(OrtSession *session) {
    OrtAllocator *allocator;
    OrtValue *x, *y = NULL;
    char *input, *output;
    float *numbers;
    CHECK(GetAllocatorWithDefaultOptions(&allocator));
    CHECK(SessionGetInputName(session, 0, allocator, &input));
    CHECK(SessionGetOutputName(session, 0, allocator, &output));
    CHECK(CreateTensorAsOrtValue(allocator, (int64_t[]){2, 32}, 2,
                                 ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &x));
    CHECK(GetTensorMutableData(x, (void **)&numbers));
    for (int i = 0; i < 64; i++) numbers[i] = (float)i / 7;
    CHECK(Run(session, NULL, (const char **)&input, (const OrtValue **)&x, 1,
              (const char **)&output, 1, &y));
    CHECK(GetTensorMutableData(y, (void **)&numbers));
    printf("%a %a\n", numbers[0], numbers[63]);
    ort->ReleaseSession(session);
}

/* Every binding can create a session from a file and from bytes. */
static void load(OrtEnv *env, OrtSessionOptions *options, const char *model) {
    static char bytes[1 << 20];
    size_t size = fread(bytes, 1, sizeof bytes, fopen(model, "rb"));
    OrtSession *sessions[2];
    CHECK(CreateSession(env, model, options, &sessions[0]));
    CHECK(CreateSessionFromArray(env, bytes, size, options, &sessions[1]));
    ort->ReleaseSessionOptions(options);
    for (int i = 0; i < 2; i++) run_and_release(sessions[i]);
}

/* onnxruntime_go searches for "onnxruntime.so", and an app may unload it and start over. */
static void go(const char *model) {
    for (int round = 0; round < 2; round++) {
        OrtEnv *env;
        OrtSessionOptions *options;
        ort = open_library("onnxruntime.so", RTLD_LAZY, ORT_API_VERSION);
        dlsym(library, "OrtSessionOptionsAppendExecutionProvider_CoreML");
        CHECK(CreateEnv(ORT_LOGGING_LEVEL_ERROR, "Golang onnxruntime environment", &env));
        CHECK(DisableTelemetryEvents(env));
        CHECK(CreateSessionOptions(&options));
        load(env, options, model);
        ort->ReleaseEnv(env);
        dlclose(library);
    }
}

static void log_nothing(void *param, OrtLoggingLevel level, const char *category, const char *id,
                        const char *where, const char *message) {
}

/* The crate `ort` with the feature load-dynamic. It sets a policy on all options, and clones them
 * with its builder. Its CPU provider only switches the arena. */
static void rust(const char *model) {
    OrtEnv *env;
    OrtThreadingOptions *pool;
    OrtSessionOptions *options, *clone;
    ort = open_library(getenv("ORT_DYLIB_PATH"), RTLD_LAZY | RTLD_LOCAL, ORT_API_VERSION);
    CHECK(CreateThreadingOptions(&pool));
    CHECK(CreateEnvWithCustomLoggerAndGlobalThreadPools(
        log_nothing, NULL, ORT_LOGGING_LEVEL_VERBOSE, "default", pool, &env));
    CHECK(CreateSessionOptions(&options));
    CHECK(SessionOptionsSetEpSelectionPolicy(options,
                                             OrtExecutionProviderDevicePolicy_MAX_EFFICIENCY));
    CHECK(CloneSessionOptions(options, &clone));
    ort->ReleaseSessionOptions(options);
    CHECK(DisableCpuMemArena(clone));
    CHECK(DisablePerSessionThreads(clone));
    load(env, clone, model);
}

/* Java's has unpacked the library into a new folder, and deletes it as the app ends. */
static void java(const char *path, const char *model) {
    OrtEnv *env;
    OrtSessionOptions *options;
    ort = open_library(path, RTLD_LAZY, 23);
    CHECK(CreateEnv(ORT_LOGGING_LEVEL_WARNING, "ort-java", &env));
    CHECK(SetLanguageProjection(env, ORT_PROJECTION_JAVA));
    CHECK(CreateSessionOptions(&options));
    CHECK(SetInterOpNumThreads(options, 1));
    load(env, options, model);
    unlink(path);
}

/* C#'s copies the table of version 14, with the later entries too. It creates options before the
 * environment, and adds the CPU through the exported function. */
static void csharp(const char *path, const char *model) {
    static OrtApi copy;
    OrtEnv *env;
    OrtSessionOptions *options;
    copy = *open_library(path, RTLD_LAZY, 14);
    ort = &copy;
    CHECK(CreateSessionOptions(&options));
    CHECK(CreateEnv(ORT_LOGGING_LEVEL_WARNING, "CSharpOnnxRuntime", &env));
    CHECK(SetLanguageProjection(env, ORT_PROJECTION_CSHARP));
    OrtStatus *(*add_cpu)(OrtSessionOptions *, int) =
        dlsym(library, "OrtSessionOptionsAppendExecutionProvider_CPU");
    if (add_cpu(options, 1)) exit(3);
    load(env, options, model);
}

int main(int argc, char **argv) {
    if (strcmp(argv[1], "go") == 0) go(argv[3]);
    if (strcmp(argv[1], "rust") == 0) rust(argv[3]);
    if (strcmp(argv[1], "java") == 0) java(argv[2], argv[3]);
    if (strcmp(argv[1], "csharp") == 0) csharp(argv[2], argv[3]);
    return 0;
}
