/* An app that does what its arguments say, in order, and prints a line for each session. */
#include <dlfcn.h>
#include <malloc.h>
#include <onnxruntime_c_api.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static void *library;
static const OrtApi *ort;
static OrtEnv *env;
static OrtSessionOptions *options;
static OrtPrepackedWeightsContainer *container;
static OrtSession *kept;
static int version = 20, is_timed;

#ifdef __SANITIZE_ADDRESS__
/* OpenVINO asks for RTLD_DEEPBIND, which the sanitizer refuses. */
void *__interceptor_dlopen(const char *, int);
void *dlopen(const char *path, int flags) {
    return __interceptor_dlopen(path, flags & ~RTLD_DEEPBIND);
}
#endif

static int failed(OrtStatus *status) {
    if (status) printf("error %d\n", ort->GetErrorCode(status));
    ort->ReleaseStatus(status);
    return status != NULL;
}

#define CHECK(call) \
    if (failed(ort->call)) exit(3)

#define IS(word) (strcmp(name, word) == 0)

#include "provider_steps.h"

static void show(OrtSession *session) {
    OrtAllocator *allocator;
    OrtModelMetadata *metadata;
    OrtValue *values[2] = {NULL, NULL};
    const char *input = "x", *output = "y";
    char **keys;
    int64_t count, shape[] = {2, 32};
    float *numbers;
    CHECK(GetAllocatorWithDefaultOptions(&allocator));
    CHECK(CreateTensorAsOrtValue(allocator, shape, 2, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, values));
    CHECK(GetTensorMutableData(values[0], (void **)&numbers));
    for (int i = 0; i < 64; i++) numbers[i] = (float)i / 7;
    CHECK(Run(session, NULL, &input, (const OrtValue *const *)values, 1, &output, 1, values + 1));
    CHECK(GetTensorMutableData(values[1], (void **)&numbers));
    CHECK(SessionGetModelMetadata(session, &metadata));
    CHECK(ModelMetadataGetCustomMetadataMapKeys(metadata, allocator, &keys, &count));
    printf("%a %a %a with %d keys\n", numbers[0], numbers[17], numbers[63], (int)count);
    fflush(stdout);
    while (count--) CHECK(AllocatorFree(allocator, keys[count]));
    if (keys) CHECK(AllocatorFree(allocator, keys));
    ort->ReleaseModelMetadata(metadata);
    ort->ReleaseValue(values[0]);
    ort->ReleaseValue(values[1]);
}

static OrtSession *create(const char *path, int as_bytes) {
    OrtSession *session = NULL;
    char before[256] = "", *data = NULL;
    size_t size = 0;
    struct timespec start, end;
    if (options) memcpy(before, options, sizeof before);
    if (as_bytes) {
        FILE *file = fopen(path, "rb");
        fseek(file, 0, SEEK_END);
        data = malloc(size = (size_t)ftell(file));
        rewind(file);
        if (fread(data, 1, size, file) != size) exit(4);
        fclose(file);
    }
    clock_gettime(CLOCK_MONOTONIC, &start);
    if (container && as_bytes)
        failed(ort->CreateSessionFromArrayWithPrepackedWeightsContainer(env, data, size, options,
                                                                        container, &session));
    else if (container)
        failed(ort->CreateSessionWithPrepackedWeightsContainer(env, path, options, container,
                                                               &session));
    else if (as_bytes)
        failed(ort->CreateSessionFromArray(env, data, size, options, &session));
    else
        failed(ort->CreateSession(env, path, options, &session));
    clock_gettime(CLOCK_MONOTONIC, &end);
    free(data);
    if (options && memcmp(before, options, sizeof before)) puts("the options were changed");
    if (is_timed)
        printf("%f\n",
               (double)(end.tv_sec - start.tv_sec) + (double)(end.tv_nsec - start.tv_nsec) / 1e9);
    else if (session)
        show(session);
    return session;
}

static void *in_thread(void *path) {
    for (int i = 0; i < 3; i++) ort->ReleaseSession(create(path, i == 1));
    return NULL;
}

/* Returns once something has arrived on each connection that ortcache has kept open. */
static void await_answers(void) {
    struct stat found;
    for (int fd = 3; fd < 64; fd++)
        if (fstat(fd, &found) == 0 && S_ISSOCK(found.st_mode))
            poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 90000);
}

static void release(void) {
    if (!ort) return;
    ort->ReleaseSession(kept);
    ort->ReleaseSessionOptions(options);
    kept = NULL;
    options = NULL;
}

/* Each readable page between two unreadable ones makes two mappings. */
static void use_mappings(long percent) {
    long limit = 0, page = sysconf(_SC_PAGESIZE);
    FILE *file = fopen("/proc/sys/vm/max_map_count", "r");
    if (!file || fscanf(file, "%ld", &limit) != 1 || fclose(file)) exit(9);
    long count = limit * percent / 100;
    char *area = mmap(NULL, count * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (long at = 0; at < count; at += 2) mprotect(area + at * page, page, PROT_READ);
}

int main(int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        char *name = strtok(argv[i], "="), *first = strtok(NULL, "="), *second = strtok(NULL, "");
        size_t given = option_count;
        provider_step(name, first, second);
        if (IS("folder") && chdir(first)) return 12;
        if (IS("api")) version = atoi(first);
        if (IS("timed")) is_timed = 1;
        if (IS("library")) {
            release();
            if (!(library = dlopen(first, RTLD_NOW))) return puts(dlerror()), 5;
            const OrtApiBase *(*base)(void) =
                (const OrtApiBase *(*)(void))dlsym(library, "OrtGetApiBase");
            if (!(ort = base()->GetApi((uint32_t)version))) return 6;
            CHECK(CreateEnv(ORT_LOGGING_LEVEL_WARNING, "app", &env));
            CHECK(CreateSessionOptions(&options));
        }
        if (IS("mappings")) use_mappings(atoi(first));
        if (IS("null")) release();
        if (IS("verbose")) CHECK(UpdateEnvWithCustomLogLevel(env, ORT_LOGGING_LEVEL_VERBOSE));
        if (IS("rename") && rename(first, second)) return 11;
        if (IS("level"))
            CHECK(SetSessionGraphOptimizationLevel(options, (GraphOptimizationLevel)atoi(first)));
        if (IS("cores")) CHECK(SetIntraOpNumThreads(options, atoi(first)));
        if (IS("profile")) CHECK(EnableProfiling(options, first));
        if (IS("entry")) CHECK(AddSessionConfigEntry(options, first, second));
        if (IS("dimension")) CHECK(AddFreeDimensionOverrideByName(options, first, atoi(second)));
        if (IS("save")) CHECK(SetOptimizedModelFilePath(options, first));
        if (IS("container")) CHECK(CreatePrepackedWeightsContainer(&container));
        if (IS("provider"))
            failed(ort->SessionOptionsAppendExecutionProvider(options, first, keys, values, given));
        if (IS("openvino")) {
            const char *keys[] = {"device_type", "cache_dir"}, *values[] = {"CPU", first};
            CHECK(SessionOptionsAppendExecutionProvider_OpenVINO_V2(options, keys, values,
                                                                    first ? 2 : 1));
        }
        if (IS("exported"))
            failed(((OrtStatus * (*)(void *, int)) dlsym(library, first))(options, 1));
        if (IS("call"))
            failed(((OrtStatus * (*const *)(void *, int *)) ort)[atoi(first)](options, &version));
        if (IS("clone")) {
            OrtSessionOptions *original = options;
            CHECK(CloneSessionOptions(original, &options));
            ort->ReleaseSessionOptions(original);
        }
        if (IS("path") || IS("bytes")) {
            ort->ReleaseSession(kept);
            kept = create(first, IS("bytes"));
        }
        if (IS("threads")) {
            pthread_t threads[4];
            for (int n = 0; n < 4; n++) pthread_create(threads + n, NULL, in_thread, first);
            for (int n = 0; n < 4; n++) pthread_join(threads[n], NULL);
        }
        if (IS("fork")) {
            int status;
            if (fork() == 0) _exit(create(first, 0) == NULL);
            if (wait(&status) < 0 || status) return 7;
        }
        if (IS("close"))
            for (int fd = 3; fd < 64; fd++) close(fd);
        if (IS("answered")) await_answers();
        if (IS("wait") && getchar() == EOF) return 8;
    }
    release();
    return 0;
}
