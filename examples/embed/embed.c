/* Loads a model through ortcache without `ortcache run`, by wrapping onnxruntime's entry point.
 *
 * Only the call of ortcache_wrap differs from a plain app. docs/guides/native-apps.md shows how to
 * build it.
 */
#include <onnxruntime_c_api.h>
#include <ortcache.h>
#include <stdio.h>

int main(int argc, char **argv) {
    const OrtApi *ort = ortcache_wrap(OrtGetApiBase())->GetApi(ORT_API_VERSION);
    OrtEnv *env = NULL;
    OrtSessionOptions *options = NULL;
    OrtSession *session = NULL;
    size_t inputs = 0;
    OrtStatus *status = ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "example", &env);
    if (!status) status = ort->CreateSessionOptions(&options);
    if (!status) status = ort->CreateSession(env, argv[argc - 1], options, &session);
    if (!status) status = ort->SessionGetInputCount(session, &inputs);
    if (status)
        fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
    else
        printf("inputs: %zu\n", inputs);
    ort->ReleaseSession(session);
    ort->ReleaseSessionOptions(options);
    ort->ReleaseEnv(env);
    return status != NULL;
}
