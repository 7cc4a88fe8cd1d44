/* Describes a request, and keeps and reports its outcome. See request.h. */
#include "request.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "constants.h"
#include "files.h"
#include "log.h"
#include "options.h"
#include "paths.h"
#include "providers.h"
#include "report.h"
#include "variables.h"

void set_outcome(struct request *request, const char *state, const char *reason, ...) {
    text_set(&request->state, "%s", state);
    text_cut(&request->reason, 0);
    va_list values;
    va_start(values, reason);
    text_add_list(&request->reason, reason, values);
    va_end(values);
    request->follow_up = FOLLOW_UP_NONE;
}

bool bypass(struct request *request, const char *reason) {
    set_outcome(request, "bypassed", "%s", reason);
    request->follow_up = FOLLOW_UP_REPORT_BYPASS;
    return false;
}

const char *model_path_or_null(const struct request *request) {
    return request->model.path.size ? text_of(&request->model.path) : NULL;
}

void report_outcome(const struct request *request) {
    const char *state = text_of(&request->state), *path = model_path_or_null(request);
    scoped_text more = {0};
    text_add(&more, ",\"miss\":%q", request->answer.miss);
    if (request->bundle.size)
        text_add(&more, ",\"bundle\":%q", text_of(&request->bundle));
    else if (strcmp(state, "hit") == 0)
        text_add(&more, ",\"saved\":%t", request->seconds_saved);
    if (request->answer.waited) text_add(&more, ",\"waited\":%q", request->answer.waited);
    if (request->is_too_quick) text_add(&more, ",\"quick\":true");
    /* With the configuration, `run --wait` can wait for the build, and `export` can repeat it. */
    bool is_unbuilt = request->is_too_quick || request->bundle.size || !path;
    if (request->ask.size && (is_unbuilt || strcmp(state, "building") == 0))
        text_add(&more, ",\"ask\":%s", text_of(&request->ask));
    if (!request->call.path)
        text_add(&more, ",\"size\":%u", (unsigned long long)request->call.bytes.size);
    scoped_text reason = {0};
    if (request->bundle_problem.size) {
        text_add(&more, ",\"unbundled\":%q", text_of(&request->bundle_problem));
        if (request->reason.size) text_add(&reason, "%s; ", text_of(&request->bundle_problem));
    }
    text_add(&reason, "%s", text_of(&request->reason));
    report(path, state, reason.size ? text_of(&reason) : NULL, &more);
}

static bool check_path(struct request *request) {
    if (!add_absolute(&request->model.path, request->call.path))
        return bypass(request, "the working folder is gone");
    const char *path = text_of(&request->model.path);
    /* For example, "absent/../model.onnx" does not load, although its normalized form would. */
    if (access(request->call.path, F_OK) != 0 && access(path, F_OK) == 0)
        return bypass(request, REASON_PATH_LEADS_NOWHERE);
    if (has_extension(path, ".ort")) return bypass(request, REASON_ORT_FILE);
    add_signature(&request->model.signature, path);
    return true;
}

static bool check_bytes(struct request *request) {
    struct bytes model = request->call.bytes;
    if (model.size < 8 || memcmp(model.data + 4, "ORTM", 4) == 0)
        return bypass(request, REASON_ORT_BYTES);
    return true;
}

static void describe_runtime(const struct runtime *runtime, struct text *ask) {
    scoped_map available = {0};
    list_available_providers(runtime, &available);
    text_add(ask, "\"runtime\":{\"library\":%q,\"version\":%q,\"build\":%q,", runtime->library,
             runtime->version, (const char *)ORT(runtime, GetBuildInfoString, 0));
    text_add(ask, "\"package\":\"\",\"folder\":\"\",\"providers\":[");
    FOR_EACH_PAIR(provider, &available) {
        text_separate(ask);
        text_add(ask, "%q", provider->name);
    }
    text_add(ask, "]}");
}

bool request_describe(struct request *request) {
    const struct app_call *call = &request->call;
    if (!(call->path ? check_path(request) : check_bytes(request))) return false;
    struct text *ask = &request->ask;
    scoped_text problem = {0};
    text_add(ask, "{");
    describe_runtime(request->runtime, ask);
    request->has_provider =
        options_describe(request->runtime, call->env, call->options, ask, &problem);
    describe_variables(ask, request->has_provider);
    text_add(ask, "}");
    log_line("request for %q under onnxruntime %s",
             call->path ? call->path : "a model passed as bytes", request->runtime->version);
    if (ask->failed) text_set(&problem, "there is no memory to describe the session");
    if (!ask->failed && !problem.size) return true;
    text_free(ask);
    return bypass(request, text_of(&problem));
}

void request_free(struct request *request) {
    connection_close(&request->connection);
    answer_free(&request->answer);
    struct text *texts[] = {&request->model.path,    &request->model.signature, &request->ask,
                            &request->state,         &request->reason,          &request->bundle,
                            &request->bundle_problem};
    for (size_t i = 0; i < COUNT(texts); i++) text_free(texts[i]);
}
