/* Creates, runs and releases sessions in several threads at once: threads MODEL...
 *
 * It embeds ortcache, so that the thread sanitizer sees the whole library. The threads share one
 * set of options and one session, and also make their own.
 */
#include <onnxruntime_c_api.h>
#include <ortcache.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { THREADS = 4, ROUNDS = 4, MAX_MODEL_BYTES = 1 << 20 };

static pthread_barrier_t barrier;
static OrtEnv *env;
static OrtSessionOptions *shared_options;
static OrtSession *shared_session;
static char **models;

#define CHECK(call) \
    if (ort->call) abort()

static void run_session(const OrtApi *ort, OrtSession *session) {
    OrtAllocator *allocator;
    OrtModelMetadata *metadata;
    OrtValue *x, *y = NULL;
    const char *input = "x", *output = "y";
    char **keys;
    float *numbers;
    int64_t key_count, shape[] = {2, 32};
    CHECK(GetAllocatorWithDefaultOptions(&allocator));
    CHECK(CreateTensorAsOrtValue(allocator, shape, 2, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &x));
    CHECK(GetTensorMutableData(x, (void **)&numbers));
    for (int i = 0; i < 64; i++) numbers[i] = 1;
    CHECK(Run(session, NULL, &input, (const OrtValue *const *)&x, 1, &output, 1, &y));
    CHECK(SessionGetModelMetadata(session, &metadata));
    CHECK(ModelMetadataGetCustomMetadataMapKeys(metadata, allocator, &keys, &key_count));
    ort->ReleaseModelMetadata(metadata);
    ort->ReleaseValue(x);
    ort->ReleaseValue(y);
}

static void use_model(const OrtApi *ort, const char *path) {
    OrtSessionOptions *own_options;
    OrtSession *from_path, *from_bytes;
    char *data = malloc(MAX_MODEL_BYTES);
    FILE *file = fopen(path, "rb");
    size_t size = fread(data, 1, MAX_MODEL_BYTES, file);
    fclose(file);
    CHECK(CloneSessionOptions(shared_options, &own_options));
    CHECK(SetSessionLogId(own_options, "own"));
    CHECK(CreateSession(env, path, shared_options, &from_path));
    CHECK(CreateSessionFromArray(env, data, size, own_options, &from_bytes));
    ort->ReleaseSessionOptions(own_options);
    free(data);
    run_session(ort, from_path);
    ort->ReleaseSession(from_path);
    run_session(ort, from_bytes);
    ort->ReleaseSession(from_bytes);
}

static void *work(void *unused) {
    (void)unused;
    const OrtApi *ort = ortcache_wrap(OrtGetApiBase())->GetApi(20);
    if (pthread_barrier_wait(&barrier) == PTHREAD_BARRIER_SERIAL_THREAD) {
        CHECK(CreateSessionOptions(&shared_options));
        CHECK(SetIntraOpNumThreads(shared_options, 1));
        CHECK(CreateSession(env, models[0], shared_options, &shared_session));
    }
    pthread_barrier_wait(&barrier);
    run_session(ort, shared_session);
    for (int round = 0; round < ROUNDS; round++)
        for (char **model = models; *model; model++) use_model(ort, *model);
    return NULL;
}

int main(int count, char **arguments) {
    if (count < 2) return 2;
    models = arguments + 1;
    /* This is ORT's own table, so that the threads are the first to ask for ortcache's. */
    const OrtApi *ort = OrtGetApiBase()->GetApi(20);
    CHECK(CreateEnv(ORT_LOGGING_LEVEL_ERROR, "app", &env));
    pthread_t threads[THREADS];
    pthread_barrier_init(&barrier, NULL, THREADS);
    for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, work, NULL);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    ort = ortcache_wrap(OrtGetApiBase())->GetApi(20);
    ort->ReleaseSession(shared_session);
    ort->ReleaseSessionOptions(shared_options);
    return 0;
}
