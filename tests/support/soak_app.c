/* The native app of the soak test. Its argument is the path of a libonnxruntime.
 *
 * It reads and prints the same lines as soak_app.py. The C API has no way to wait for a build or to
 * tell a hit from a miss, so this app ignores WAIT and reports no state.
 */
#include <dlfcn.h>
#include <math.h>
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const OrtApi *ort;
static OrtEnv *env;

static void check(OrtStatus *status) {
    if (!status) return;
    fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
    exit(1);
}

static OrtStatus *create_from_bytes(const char *path, const OrtSessionOptions *options,
                                    OrtSession **session) {
    static char data[1 << 20];
    FILE *file = fopen(path, "rb");
    if (!file) exit(2);
    size_t size = fread(data, 1, sizeof data, file);
    fclose(file);
    return ort->CreateSessionFromArray(env, data, size, options, session);
}

static void print_output_range(OrtSession *session) {
    const char *input_name = "x", *output_name = "y";
    const int64_t shape[] = {2, 32};
    OrtAllocator *allocator;
    OrtValue *x, *y = NULL;
    OrtTensorTypeAndShapeInfo *info;
    float *values, least = INFINITY, greatest = -INFINITY;
    size_t count;
    check(ort->GetAllocatorWithDefaultOptions(&allocator));
    check(
        ort->CreateTensorAsOrtValue(allocator, shape, 2, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &x));
    check(ort->GetTensorMutableData(x, (void **)&values));
    for (int i = 0; i < 2 * 32; i++) values[i] = 1;
    check(
        ort->Run(session, NULL, &input_name, (const OrtValue *const *)&x, 1, &output_name, 1, &y));
    check(ort->GetTensorTypeAndShape(y, &info));
    check(ort->GetTensorShapeElementCount(info, &count));
    check(ort->GetTensorMutableData(y, (void **)&values));
    for (size_t i = 0; i < count; i++) {
        if (isnan(values[i])) exit(3);
        if (values[i] < least) least = values[i];
        if (values[i] > greatest) greatest = values[i];
    }
    printf("{\"range\": [%.9g, %.9g]}\n", least, greatest);
    ort->ReleaseTensorTypeAndShapeInfo(info);
    ort->ReleaseValue(x);
    ort->ReleaseValue(y);
}

static void run_session(const char *source, const char *path) {
    OrtSessionOptions *options;
    OrtSession *session = NULL;
    OrtStatus *status;
    check(ort->CreateSessionOptions(&options));
    check(ort->SetIntraOpNumThreads(options, 1));
    if (strcmp(source, "bytes") == 0)
        status = create_from_bytes(path, options, &session);
    else
        status = ort->CreateSession(env, path, options, &session);
    if (status)
        printf("{\"error\": \"[ONNXRuntimeError] : %d\"}\n", ort->GetErrorCode(status));
    else
        print_output_range(session);
    ort->ReleaseStatus(status);
    ort->ReleaseSession(session);
    ort->ReleaseSessionOptions(options);
}

int main(int argc, char **argv) {
    char source[8], path[4096];
    void *library = argc == 2 ? dlopen(argv[1], RTLD_NOW) : NULL;
    if (!library) return 4;
    const OrtApiBase *(*get_base)(void) =
        (const OrtApiBase *(*)(void))dlsym(library, "OrtGetApiBase");
    ort = get_base()->GetApi(20);
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "soak", &env));
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    while (scanf("%7s %*s %4095[^\n]", source, path) == 2) run_session(source, path);
    ort->ReleaseEnv(env);
    return 0;
}
