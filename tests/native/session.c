/* Creates one session, and is built as a program or as a plugin that reaches onnxruntime by symbol.
 *
 * With -DEARLY it takes the table in a constructor, as ORT's C++ header does. With -DPROVIDER=name
 * it first calls that exported function to add a provider.
 */
#include <onnxruntime_c_api.h>
#include <stdio.h>

#ifdef PROVIDER
OrtStatus *PROVIDER(OrtSessionOptions *options, int use_arena);
#endif

static const OrtApi *ort;

#ifdef EARLY
__attribute__((constructor))
#endif
static void take_table(void) {
    if (!ort) ort = OrtGetApiBase()->GetApi(20);
}

int create_session(const char *path) {
    OrtEnv *env;
    OrtSessionOptions *options;
    OrtSession *session;
    take_table();
    if (ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "app", &env)) return 3;
    if (ort->CreateSessionOptions(&options)) return 4;
#ifdef PROVIDER
    if (PROVIDER(options, 1)) return 5;
#endif
    if (ort->CreateSession(env, path, options, &session)) return 6;
    puts(OrtGetApiBase()->GetVersionString());
    ort->ReleaseSession(session);
    ort->ReleaseSessionOptions(options);
    ort->ReleaseEnv(env);
    return 0;
}

int main(int count, char **words) {
    return count < 2 ? 2 : create_session(words[1]);
}
