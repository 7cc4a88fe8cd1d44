/* Creates a default session for each argument, which is "path=FILE" or "bytes=FILE", and prints
 * whether it loaded. test_both_clients.py has the same app in Python. */
#include <dlfcn.h>
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_MODEL_BYTES = 64 << 20 };

int main(int count, char **arguments) {
    void *library = dlopen(LIBRARY, RTLD_NOW);
    if (!library) return 2;
    const OrtApiBase *(*get_base)(void) = dlsym(library, "OrtGetApiBase");
    const OrtApi *ort = get_base()->GetApi(20);
    OrtEnv *env;
    if (ort->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "app", &env)) return 3;
    for (int i = 1; i < count; i++) {
        const char *path = strchr(arguments[i], '=') + 1;
        OrtSession *session = NULL;
        OrtStatus *status;
        if (strncmp(arguments[i], "path=", 5) == 0) {
            status = ort->CreateSession(env, path, NULL, &session);
        } else {
            static char data[MAX_MODEL_BYTES];
            FILE *file = fopen(path, "rb");
            size_t size = fread(data, 1, sizeof data, file);
            fclose(file);
            status = ort->CreateSessionFromArray(env, data, size, NULL, &session);
        }
        puts(status ? "error" : "loaded");
        ort->ReleaseStatus(status);
        ort->ReleaseSession(session);
    }
    ort->ReleaseEnv(env);
    return 0;
}
