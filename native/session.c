/* The path from an app's call of CreateSession to a session. See session.h.
 *
 * 1. Find the model's file. For bytes, that is their copy in the store.
 * 2. Describe the request, and ask the daemon.
 * 3. On a hit, load the artifact.
 * 4. On any miss or error, make the app's own call. Then tell the daemon how long that
 *    took, and take the final state and reason from its reply.
 *
 * The daemon decides what is built. While none runs, this file applies the default of
 * build.min_saving, from constants.h. client/_resolvers/ is the reference for each step.
 *
 * In text_add, %q writes a JSON string and %t a number of seconds. A `word` is a pointer-sized
 * argument of ORT's C API, and a `position` is the index of a function in that API's table.
 */
#include "session.h"

#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

#include "answer.h"
#include "connection.h"
#include "constants.h"
#include "copies.h"
#include "files.h"
#include "holds.h"
#include "log.h"
#include "mappings.h"
#include "options.h"
#include "paths.h"
#include "report.h"

/* The app's call. It has either a `path` or `bytes`, and `container` may be 0. */
struct app_call {
    word env, options, container, *session;
    const char *path;
    struct bytes bytes;
};

/* What remains to be done after the source has been loaded. */
enum follow_up {
    FOLLOW_UP_NONE,
    /* The client has bypassed the cache by itself. The daemon is told, for `ortcache status`. */
    FOLLOW_UP_REPORT_BYPASS,
    /* The daemon needs the load time to decide whether to build. */
    FOLLOW_UP_REPORT_TIME,
    FOLLOW_UP_START_DAEMON,
    FOLLOW_UP_STORE_BYTES,
};

struct request {
    const struct runtime *runtime;
    struct app_call call;
    /* This thread's CPU time, since a busy machine or a cold disk stretches the elapsed time. */
    double started;
    /* The path is empty for bytes that have no copy yet. */
    struct model_file model;
    /* The app's configuration, as the protocol's `ask`. */
    struct text ask;
    /* Whether the options name a provider other than the CPU. */
    bool has_provider;
    struct connection connection;
    struct answer answer;

    /* The outcome so far. */
    struct text state, reason;
    enum follow_up follow_up;
    bool is_too_quick;
    double seconds_saved;
};

/* ---- Outcomes ---- */

static void set_outcome(struct request *request, const char *state, const char *reason) {
    text_cut(&request->state, 0);
    text_cut(&request->reason, 0);
    text_add(&request->state, "%s", state);
    text_add(&request->reason, "%s", reason);
    request->follow_up = FOLLOW_UP_NONE;
}

/* Sets the state "bypassed". The format has one %s, for the detail. */
static void set_bypassed(struct request *request, const char *format, const char *detail) {
    set_outcome(request, "bypassed", "");
    text_add(&request->reason, format, detail);
}

/* Records a bypass that the daemon does not know of. Returns false, for the caller to return. */
static bool bypass(struct request *request, const char *reason) {
    set_outcome(request, "bypassed", reason);
    request->follow_up = FOLLOW_UP_REPORT_BYPASS;
    return false;
}

static bool bypass_for_connection(struct request *request) {
    return bypass(request, text_of(&request->connection.problem));
}

static const char *model_path_or_null(const struct request *request) {
    return request->model.path.size ? text_of(&request->model.path) : NULL;
}

static void report_outcome(const struct request *request) {
    const char *state = text_of(&request->state);
    struct text more = {0};
    text_add(&more, ",\"miss\":%q", request->answer.miss);
    if (strcmp(state, "hit") == 0) text_add(&more, ",\"saved\":%t", request->seconds_saved);
    if (request->answer.waited) text_add(&more, ",\"waited\":%q", request->answer.waited);
    if (request->is_too_quick) text_add(&more, ",\"quick\":true");
    /* With the configuration, `run --wait` can wait for the build. */
    if (request->is_too_quick || strcmp(state, "building") == 0)
        text_add(&more, ",\"ask\":%s", text_of(&request->ask));
    const char *reason = request->reason.size ? text_of(&request->reason) : NULL;
    report(model_path_or_null(request), state, reason, &more);
    text_free(&more);
}

/* ---- Describing the request ---- */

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
    if (!may_copy_bytes()) return bypass(request, REASON_BYTES_NOT_ALLOWED);
    if (model.size < 8 || memcmp(model.data + 4, "ORTM", 4) == 0)
        return bypass(request, REASON_ORT_BYTES);
    return true;
}

static void describe_runtime(const struct runtime *runtime, struct text *ask) {
    char **names = NULL;
    int count = 0;
    text_add(ask, "\"runtime\":{\"library\":%q,\"version\":%q,\"build\":%q,", runtime->library,
             runtime->version, (const char *)ORT(runtime, GetBuildInfoString, 0));
    text_add(ask, "\"package\":\"\",\"folder\":\"\",\"providers\":[");
    if (ort_succeeded(runtime, ORT(runtime, GetAvailableProviders, (word)&names, (word)&count))) {
        for (int i = 0; i < count; i++) text_add(ask, "%s%q", i ? "," : "", names[i]);
        ort_succeeded(runtime, ORT(runtime, ReleaseAvailableProviders, (word)names, (word)count));
    }
    text_add(ask, "]}");
}

static void describe_variables(struct text *ask) {
    static const char *const prefixes[] = {BUILD_VARIABLE_PREFIXES};
    text_add(ask, ",\"env\":{");
    for (char **at = environ; at && *at; at++) {
        const char *equals = strchr(*at, '=');
        if (!equals || !has_any_prefix(*at, prefixes, COUNT(prefixes))) continue;
        char *name = strndup(*at, (size_t)(equals - *at));
        text_separate(ask);
        text_add(ask, "%q:%q", name, equals + 1);
        free(name);
    }
    text_add(ask, "}");
}

/* Fills in the request. Returns false if the session bypasses the cache without a lookup. */
static bool describe(struct request *request) {
    bool is_cacheable = request->call.path ? check_path(request) : check_bytes(request);
    if (!is_cacheable) return false;
    if (!request->runtime->library)
        return bypass(request, "its onnxruntime is not a shared library that a worker can load; "
                               "set ORTCACHE_LIBRARY to a libonnxruntime of the same build");
    struct text *ask = &request->ask;
    text_add(ask, "{");
    describe_runtime(request->runtime, ask);
    describe_variables(ask);
    request->has_provider = options_describe(request->runtime, request->call.options, ask);
    text_add(ask, "}");
    log_line("request for %q under onnxruntime %s",
             request->call.path ? request->call.path : "a model passed as bytes",
             request->runtime->version);
    if (ask->failed) return bypass(request, "there is no memory to describe the session");
    return true;
}

/* Adds the parameters that `lookup`, `peek` and `missed` have in common. */
static void add_model_params(const struct request *request, struct text *params) {
    const char *path = text_of(&request->model.path), *library = request->runtime->library;
    text_add(params, "\"path\":%q,\"ask\":%s,", path, text_of(&request->ask));
    text_add(params, "\"sees\":{%q:%s,%q:", path, text_of(&request->model.signature), library);
    add_signature(params, library);
    text_add(params, "}");
}

/* ---- Asking the daemon ---- */

/* Connects to the daemon. A CPU session never waits for one to start, since that takes longer than
 * most loads. A session with another provider does. */
static bool connect_to_daemon(struct request *request) {
    struct connection *connection = &request->connection;
    if (connection->fd >= 0 || connection_open(connection)) return true;
    return connection->is_absent && request->has_provider && connection_start_and_open(connection);
}

/* Whether the files of a hit are the ones that this process sees, and the model has not changed. */
static bool check_same_files(struct request *request, const struct answer *hit) {
    const char *path = text_of(&request->model.path);
    struct text now = {0};
    add_signature(&now, path);
    bool has_changed = strcmp(text_of(&now), text_of(&request->model.signature)) != 0;
    text_free(&now);
    char *other_file = NULL;
    bool differs = answer_differs(hit, &other_file);
    if (has_changed)
        set_outcome(request, "bypassed", REASON_CHANGED);
    else if (differs)
        set_bypassed(request, REASON_OTHER_FILE, other_file ? other_file : path);
    free(other_file);
    return !has_changed && !differs;
}

/* Calls `lookup` or `peek`, with further parameters. Returns whether the answer is a usable hit. */
static bool ask_daemon(struct request *request, const char *method, const char *more_params,
                       struct answer *answer) {
    struct text params = {0};
    add_model_params(request, &params);
    text_add(&params, ",\"hold\":true,%s", more_params);
    json result = connection_call(&request->connection, method, &params);
    text_free(&params);
    if (!result.at) return bypass_for_connection(request);
    if (!answer_read(answer, result)) return bypass(request, REASON_NOT_UNDERSTOOD);
    log_line("the daemon answered %s: %q", answer->state,
             answer->is_hit ? answer->artifact : answer->reason);
    if (answer->is_hit) return check_same_files(request, answer);
    set_outcome(request, answer->state, answer->reason);
    if (answer->miss && strcmp(answer->miss, MISS_UNMEASURED) == 0)
        request->follow_up = FOLLOW_UP_REPORT_TIME;
    return false;
}

static bool write_copy(struct request *request, uint32_t number) {
    const char *root = text_of(&request->connection.root);
    const char *problem = copy_store(root, request->call.bytes, number, &request->model);
    if (problem) return bypass(request, problem);
    return true;
}

/* Calls `keep`. Returns its result, or an absent value if no copy may be stored. */
static json ask_to_store(struct request *request, const struct text *params) {
    json result = connection_call(&request->connection, "keep", params);
    if (!result.at) bypass_for_connection(request);
    char *refusal = json_string(json_get(result, "reason"));
    if (!refusal) return result;
    bypass(request, refusal);
    free(refusal);
    return (json){0};
}

/* Stores a copy of the bytes if the daemon allows that. `plain_seconds` is the CPU time of their
 * load, or NULL if they have not been loaded yet. */
static bool store_if_allowed(struct request *request, const double *plain_seconds) {
    struct bytes model = request->call.bytes;
    struct text params = {0}, name = {0};
    text_add(&params, "\"ask\":%s,\"size\":%u", text_of(&request->ask),
             (unsigned long long)model.size);
    if (plain_seconds) text_add(&params, ",\"seconds\":%t", *plain_seconds);
    json result = ask_to_store(request, &params);
    /* The CRC comes second, since most refusals need only the size and the load time. */
    uint32_t number = result.at ? copy_number(model) : 0;
    if (copy_is_listed(model, number, json_get(result, "deleted"), &name)) {
        text_add(&params, ",\"name\":%q", text_of(&name));
        result = ask_to_store(request, &params);
    }
    text_free(&params);
    text_free(&name);
    return result.at && write_copy(request, number);
}

/* Finds or makes the copy of the bytes. A CPU session without one is loaded first, so that the
 * daemon can judge it by its load time. */
static bool find_copy(struct request *request) {
    if (!connection_locate(&request->connection)) return bypass_for_connection(request);
    if (copy_find(text_of(&request->connection.root), request->call.bytes, &request->model))
        return true;
    if (!request->has_provider) {
        request->follow_up = FOLLOW_UP_STORE_BYTES;
        return false;
    }
    if (!connect_to_daemon(request)) return bypass_for_connection(request);
    return store_if_allowed(request, NULL);
}

/* Returns whether there is a hit to load. */
static bool look_up(struct request *request) {
    if (!request->call.path && !find_copy(request)) return false;
    if (connect_to_daemon(request))
        return ask_daemon(request, "lookup", "\"wait\":null,\"measures\":true", &request->answer);
    if (!request->connection.is_absent || request->has_provider)
        return bypass_for_connection(request);
    request->follow_up = FOLLOW_UP_START_DAEMON;
    return false;
}

/* ---- Loading a hit ---- */

/* For a hit in which ORT read the source itself: whether the source is still the same. */
static bool is_confirmed(struct request *request) {
    char *before = json_string(json_get(request->answer.confirm, "source")), *after = NULL;
    struct answer again = {0};
    if (ask_daemon(request, "peek", "\"wait\":false", &again))
        after = json_string(json_get(again.confirm, "source"));
    bool is_same = before && after && strcmp(before, after) == 0;
    answer_free(&again);
    free(before);
    free(after);
    return is_same;
}

static word load_file(const struct request *request, const char *file, word options,
                      word *session) {
    const struct app_call *call = &request->call;
    word path = (word)file;
    if (!call->container)
        return ORT(request->runtime, CreateSession, call->env, path, options, (word)session);
    return ORT(request->runtime, CreateSessionWithPrepackedWeightsContainer, call->env, path,
               options, call->container, (word)session);
}

/* Returns whether the app now has its session. */
static bool load_hit(struct request *request) {
    const struct runtime *runtime = request->runtime;
    const struct answer *hit = &request->answer;
    if (!request->has_provider && are_mappings_scarce()) {
        set_outcome(request, "bypassed", REASON_FEW_MAPPINGS);
        return false;
    }
    word options = options_for_load(runtime, request->call.options, hit->load_options), session = 0;
    struct hold *hold = options ? hold_begin(hit) : NULL;
    word status = hold ? load_file(request, hit->artifact, options, &session) : 0;
    if (options) ORT(runtime, ReleaseSessionOptions, options);
    if (!hold) {
        set_outcome(request, "bypassed", "the artifact's options cannot be applied");
        return false;
    }
    if (!status && json_is_set(hit->confirm) && !is_confirmed(request)) {
        ORT(runtime, ReleaseSession, session);
        hold_loaded(hold, 0);
        set_outcome(request, "bypassed", REASON_CHANGED);
        return false;
    }
    hold_loaded(hold, status ? 0 : session);
    struct text params = {0};
    text_add(&params, "\"path\":%q,\"key\":%q", text_of(&request->model.path), hit->key);
    if (status) {
        const char *error = (const char *)ORT(runtime, GetErrorMessage, status);
        set_bypassed(request, "the artifact did not load: %s", error);
        text_add(&params, ",\"error\":%q", error);
        ORT(runtime, ReleaseStatus, status);
    } else {
#ifdef __GLIBC__
        if (hit->releases_memory) malloc_trim(0);
#endif
        double elapsed = read_clock(CLOCK_THREAD_CPUTIME_ID) - request->started;
        if (hit->plain_seconds > 0) request->seconds_saved = hit->plain_seconds - elapsed;
        text_add(&params, ",\"saved\":%t", request->seconds_saved);
        set_outcome(request, "hit", "");
        *request->call.session = session;
    }
    connection_notify(&request->connection, "loaded", &params);
    text_free(&params);
    return !status;
}

/* ---- After a miss. `plain_seconds` is the CPU time that loading the source took. ---- */

static struct text missed_params(const struct request *request, double plain_seconds) {
    struct text params = {0};
    add_model_params(request, &params);
    text_add(&params, ",\"seconds\":%t", plain_seconds);
    return params;
}

static void notify_of_miss(struct request *request, double plain_seconds) {
    struct text params = missed_params(request, plain_seconds);
    connection_notify(&request->connection, "missed", &params);
    text_free(&params);
}

/* Has the daemon judge the miss. Release 0.2.0's daemon does so too, but replies with null. The
 * lookup's reason then stays, which says that the model is built if it is slow to load. */
static void report_load_time(struct request *request, double plain_seconds) {
    struct text params = missed_params(request, plain_seconds);
    json result = connection_call(&request->connection, "missed", &params);
    text_free(&params);
    char *state = json_string(json_get(result, "state"));
    char *reason = json_string(json_get(result, "reason"));
    if (state && reason) {
        set_outcome(request, state, reason);
        request->is_too_quick = json_is(json_get(result, "quick"), "true");
    }
    free(state);
    free(reason);
}

static bool pays_by_default(double plain_seconds) {
    return plain_seconds * SAVED_SHARE >= DEFAULT_MIN_SAVING;
}

static bool has_opaque_options(const struct request *request) {
    return json_is_set(json_get(json_parse(text_of(&request->ask), request->ask.size), "opaque"));
}

/* Gives the reason of protocol.too_quick, which has one decimal up to 10 ms and none above. */
static void set_too_quick(struct request *request, double plain_seconds) {
    struct text milliseconds = {0};
    long long microseconds = (long long)(plain_seconds * 1e6), tenths = (microseconds + 50) / 100;
    if (plain_seconds > 0.01)
        text_add(&milliseconds, "%d", (microseconds + 500) / 1000);
    else
        text_add(&milliseconds, "%d.%d", tenths / 10, tenths % 10);
    set_bypassed(request, REASON_TOO_QUICK, text_of(&milliseconds));
    text_free(&milliseconds);
}

/* Leaves the miss in the journal, and starts a daemon in the background, which will judge it. */
static void start_daemon(struct request *request, double plain_seconds) {
    notify_of_miss(request, plain_seconds);
    if (!connection_start(&request->connection)) {
        set_outcome(request, "bypassed", text_of(&request->connection.problem));
    } else if (has_opaque_options(request)) {
        set_outcome(request, "bypassed", REASON_UNDESCRIBED);
    } else if (!pays_by_default(plain_seconds) && has_default_settings()) {
        set_too_quick(request, plain_seconds);
        request->is_too_quick = true;
    } else {
        set_outcome(request, "building", REASON_STARTING);
    }
}

/* Starts a daemon in the background, and stores a copy if the default settings would allow it.
 * The decision cannot wait for that daemon, since the bytes are gone after the app's call. If the
 * real settings forbid the copy, the daemon deletes it. */
static bool store_by_default_rules(struct request *request, double plain_seconds) {
    const char *root = text_of(&request->connection.root);
    if (!connection_start(&request->connection)) return bypass_for_connection(request);
    if (has_opaque_options(request) || !is_ours_to_write(root))
        return bypass(request, REASON_UNJUDGED);
    if (!pays_by_default(plain_seconds)) {
        if (!has_default_settings()) return bypass(request, REASON_UNJUDGED);
        set_too_quick(request, plain_seconds);
        request->follow_up = FOLLOW_UP_REPORT_BYPASS;
        return false;
    }
    struct statvfs disk;
    if (statvfs(root, &disk) ||
        disk.f_bavail * disk.f_frsize < UNJUDGED_ROOM_FACTOR * request->call.bytes.size)
        return bypass(request, REASON_UNJUDGED);
    return write_copy(request, copy_number(request->call.bytes));
}

static void store_bytes(struct request *request, double plain_seconds) {
    bool is_stored = false;
    if (connect_to_daemon(request))
        is_stored = store_if_allowed(request, &plain_seconds);
    else if (request->connection.is_absent)
        is_stored = store_by_default_rules(request, plain_seconds);
    else
        bypass_for_connection(request);
    if (!is_stored) return;
    notify_of_miss(request, plain_seconds);
    set_outcome(request, "building", REASON_STORED);
}

static void report_bypass(struct request *request) {
    struct text params = {0};
    text_add(&params, "\"path\":%q,\"reason\":%q", model_path_or_null(request),
             text_of(&request->reason));
    connection_notify(&request->connection, "missed", &params);
    text_free(&params);
}

static void conclude_miss(struct request *request, double plain_seconds) {
    if (request->follow_up == FOLLOW_UP_REPORT_TIME)
        report_load_time(request, plain_seconds);
    else if (request->follow_up == FOLLOW_UP_START_DAEMON)
        start_daemon(request, plain_seconds);
    else if (request->follow_up == FOLLOW_UP_STORE_BYTES)
        store_bytes(request, plain_seconds);
    /* Storing the bytes may itself have ended in a bypass. */
    if (request->follow_up == FOLLOW_UP_REPORT_BYPASS) report_bypass(request);
}

/* ---- The app's call ---- */

/* The arguments are (env, path or data and size, options, perhaps a container, session). */
static struct app_call read_arguments(int position, const word *next) {
    struct app_call call = {.env = *next++};
    if (position == CreateSession || position == CreateSessionWithPrepackedWeightsContainer) {
        call.path = (const char *)*next++;
    } else {
        call.bytes.data = (const unsigned char *)*next++;
        call.bytes.size = *next++;
    }
    call.options = *next++;
    if (position != CreateSession && position != CreateSessionFromArray) call.container = *next++;
    call.session = (word *)*next;
    return call;
}

/* Makes the app's own call, with faster options if the daemon has named any. */
static word load_source(const struct request *request, int position, const word *arguments) {
    const struct runtime *runtime = request->runtime;
    const struct app_call *call = &request->call;
    json faster = request->answer.faster_options;
    word options =
        call->path && json_is_set(faster) ? options_for_load(runtime, call->options, faster) : 0;
    if (!options) return ort_call(runtime, position, arguments);
    word status = load_file(request, call->path, options, call->session);
    ORT(runtime, ReleaseSessionOptions, options);
    return status;
}

static void free_request(struct request *request) {
    connection_close(&request->connection);
    answer_free(&request->answer);
    text_free(&request->model.path);
    text_free(&request->model.signature);
    text_free(&request->ask);
    text_free(&request->state);
    text_free(&request->reason);
}

word session_create(const struct runtime *runtime, int position, const word *arguments) {
    struct app_call call = read_arguments(position, arguments);
    bool is_complete = (call.path || call.bytes.data) && call.session;
    if (!is_complete || is_disabled()) return ort_call(runtime, position, arguments);
    struct request request = {
        .runtime = runtime,
        .call = call,
        .started = read_clock(CLOCK_THREAD_CPUTIME_ID),
        .connection = CONNECTION_CLOSED,
    };
    word status = 0;
    if (!describe(&request) || !look_up(&request) || !load_hit(&request)) {
        double before = read_clock(CLOCK_THREAD_CPUTIME_ID);
        status = load_source(&request, position, arguments);
        if (!status) conclude_miss(&request, read_clock(CLOCK_THREAD_CPUTIME_ID) - before);
    }
    if (status)
        log_line("onnxruntime itself refused %q", model_path_or_null(&request));
    else
        report_outcome(&request);
    free_request(&request);
    return status;
}
