/* Creates a session in the app's place.
 *
 * It describes the request, asks the daemon, and loads the artifact on a hit. On any miss or error
 * it makes the app's own call unchanged, and then tells the daemon how long that load took.
 */
#include "session.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "answer.h"
#include "copies.h"
#include "daemon.h"
#include "files.h"
#include "holds.h"
#include "options.h"
#include "report.h"

/* As in client/protocol.py. */
#define SAVED_SHARE 0.7
#define DEFAULT_MIN_SAVING 0.05
#define CHANGED "the model or the provider's folder changed meanwhile"

/* Those of client/environment.py, but for Python's own. */
static const char *const variables[] = {
    "ORT_",  "MLAS_", "OV_",    "OPENVINO_", "ONEDNN_",      "DNNL_",    "QNN_",
    "ADSP_", "CUDA_", "CUDNN_", "CUBLAS_",   "NVIDIA_TF32_", "TRT_",     "MIGRAPHX_",
    "HIP_",  "ROCR_", "HSA_",   "VK_",       "XLNX_",        "MESA_VK_", "LD_LIBRARY_PATH",
};

struct creation {
    const struct runtime *runtime;
    word env, options, container, *session;
    /* `path` is empty for bytes that have no copy yet. */
    struct bytes bytes;
    struct text path, signature, ask;
    bool has_provider;
    double started;
    struct link link;
    struct answer answer;
    /* The outcome. `more` is for the report. */
    const char *state;
    struct text reason, more;
};

static double seconds(clockid_t clock) {
    struct timespec time = {0};
    clock_gettime(clock, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static bool miss(struct creation *c, const char *state, const char *format, const char *detail) {
    c->state = state;
    text_free(&c->reason);
    text_add(&c->reason, format, detail);
    return false;
}

static bool bypass(struct creation *c, const char *reason) {
    return miss(c, "bypassed", "%s", reason);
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
    text_add(ask, ",\"env\":{");
    for (char **at = environ; at && *at; at++) {
        const char *equals = strchr(*at, '=');
        for (size_t i = 0; equals && i < sizeof variables / sizeof *variables; i++) {
            if (!starts_with(*at, variables[i])) continue;
            char *name = strndup(*at, (size_t)(equals - *at));
            text_separate(ask);
            text_add(ask, "%q:%q", name, equals + 1);
            free(name);
        }
    }
    text_add(ask, "}");
}

/* Builds the request. Returns false if the session bypasses the cache without a lookup. */
static bool describe(struct creation *c, const char *path) {
    if (path && !add_absolute(&c->path, path)) return bypass(c, "the working folder is gone");
    if (path) add_signature(&c->signature, path);
    if (!c->runtime->library)
        return bypass(c, "its onnxruntime is no library that a worker could load; "
                         "name an equal libonnxruntime in ORTCACHE_LIBRARY");
    if (!path && !is_surely_on("ORTCACHE_BYTES"))
        return bypass(c,
                      "the model was passed as bytes, which are stored only with ORTCACHE_BYTES=1");
    if (!path && (c->bytes.size < 8 || memcmp(c->bytes.data + 4, "ORTM", 4) == 0))
        return bypass(c, "a .ort model is already optimized");
    text_add(&c->ask, "{");
    describe_runtime(c->runtime, &c->ask);
    describe_variables(&c->ask);
    c->has_provider = options_describe(c->runtime, c->options, &c->ask);
    text_add(&c->ask, "}");
    return !c->ask.failed || bypass(c, "there is no memory to describe the session");
}

static void add_request(const struct creation *c, struct text *params) {
    const char *path = text_of(&c->path);
    text_add(params, "\"path\":%q,\"ask\":%s,\"sees\":{%q:%s,%q:", path, text_of(&c->ask), path,
             text_of(&c->signature), c->runtime->library);
    add_signature(params, c->runtime->library);
    text_add(params, "}");
}

static bool ask(struct creation *c, const char *method, struct answer *answer) {
    struct text params = {0};
    add_request(c, &params);
    bool is_lookup = strcmp(method, "lookup") == 0;
    text_add(&params, ",\"hold\":true,%s",
             is_lookup ? "\"wait\":null,\"measures\":true" : "\"wait\":false");
    json result = link_call(&c->link, method, &params);
    text_free(&params);
    if (!result.at) return bypass(c, text_of(&c->link.problem));
    if (!answer_read(answer, result)) return bypass(c, "the daemon's answer is not understood");
    if (!answer->is_hit) return miss(c, answer->state, "%s", answer->reason);
    /* The file must also be the one whose bytes were compared. */
    struct text now = {0};
    add_signature(&now, text_of(&c->path));
    bool is_same = strcmp(text_of(&now), text_of(&c->signature)) == 0;
    text_free(&now);
    char *odd = NULL;
    if (answer_differs(answer, &odd) || !is_same) {
        is_same = miss(c, "bypassed", "the daemon does not see the same file as the app at %s",
                       odd ? odd : text_of(&c->path));
    }
    free(odd);
    return is_same;
}

/* Stores a copy of the model's bytes if the daemon judges that worthwhile. With negative seconds,
 * the load time is not considered. */
static bool keep_bytes(struct creation *c, double plain_seconds) {
    struct text params = {0};
    text_add(&params, "\"ask\":%s,\"size\":%u", text_of(&c->ask),
             (unsigned long long)c->bytes.size);
    if (plain_seconds >= 0) text_add(&params, ",\"seconds\":%t", plain_seconds);
    json result = link_call(&c->link, "keep", &params);
    text_free(&params);
    char *refusal = json_string(json_get(result, "reason"));
    bool is_kept = false;
    if (!result.at || refusal)
        bypass(c, refusal ? refusal : text_of(&c->link.problem));
    else if (!(is_kept = copy_keep(text_of(&c->link.root), c->bytes, &c->path, &c->signature)))
        bypass(c, "its bytes could not be stored");
    free(refusal);
    return is_kept;
}

/* Whether there is a hit to load. A CPU session is not worth waiting for a daemon to start. */
static bool look_up(struct creation *c) {
    bool is_open = link_open(&c->link) ||
                   (c->link.is_absent && c->has_provider && link_start_and_open(&c->link));
    if (!is_open) return bypass(c, text_of(&c->link.problem));
    if (c->bytes.data && !copy_find(text_of(&c->link.root), c->bytes, &c->path, &c->signature) &&
        !(c->has_provider && keep_bytes(c, -1)))
        return false;
    return ask(c, "lookup", &c->answer);
}

/* For a hit in which ORT read the source itself: whether the source is still the same. */
static bool is_confirmed(struct creation *c) {
    char *before = json_string(json_get(c->answer.confirm, "source"));
    struct answer again = {0};
    char *after = ask(c, "peek", &again) ? json_string(json_get(again.confirm, "source")) : NULL;
    bool is_same = before && after && strcmp(before, after) == 0;
    answer_free(&again);
    free(before);
    free(after);
    return is_same;
}

static word load(const struct creation *c, const char *path, word options, word *session) {
    if (!c->container)
        return ORT(c->runtime, CreateSession, c->env, (word)path, options, (word)session);
    return ORT(c->runtime, CreateSessionWithPrepackedWeightsContainer, c->env, (word)path, options,
               c->container, (word)session);
}

static bool load_hit(struct creation *c) {
    const struct runtime *runtime = c->runtime;
    const struct answer *hit = &c->answer;
    word options = options_for_load(runtime, c->options, hit->load_options), session = 0;
    struct hold *hold = options ? hold_begin(hit) : NULL;
    word status = hold ? load(c, hit->artifact, options, &session) : 0;
    if (options) ORT(runtime, ReleaseSessionOptions, options);
    if (!hold) return bypass(c, "the artifact's options cannot be applied");
    if (!status && json_is_set(hit->confirm) && !is_confirmed(c)) {
        ORT(runtime, ReleaseSession, session);
        hold_loaded(hold, 0);
        return bypass(c, CHANGED);
    }
    hold_loaded(hold, status ? 0 : session);
    struct text params = {0};
    text_add(&params, "\"path\":%q,\"key\":%q", text_of(&c->path), hit->key);
    if (status) {
        const char *said = (const char *)ORT(runtime, GetErrorMessage, status);
        miss(c, "bypassed", "the artifact did not load: %s", said);
        text_add(&params, ",\"error\":%q", said);
        ORT(runtime, ReleaseStatus, status);
    } else {
        double took = seconds(CLOCK_MONOTONIC) - c->started;
        double saved = hit->plain_seconds > 0 ? hit->plain_seconds - took : 0;
        text_add(&params, ",\"saved\":%t", saved);
        text_add(&c->more, ",\"saved\":%t,\"miss\":%q", saved, hit->miss);
        c->state = "hit";
        *c->session = session;
    }
    link_notify(&c->link, "loaded", &params);
    text_free(&params);
    return !status;
}

/* Reports a miss to the daemon, and starts one if none runs. `plain_seconds` is the CPU time that
 * loading the source took. */
static void tell_of_miss(struct creation *c, double plain_seconds) {
    bool is_unmeasured = c->answer.miss && strcmp(c->answer.miss, "unmeasured") == 0;
    bool is_slow =
        plain_seconds * SAVED_SHARE >= (is_unmeasured ? c->answer.min_saving : DEFAULT_MIN_SAVING);
    if (!c->path.size && !c->has_provider) {
        /* Only a daemon can allow a copy of the bytes, and they are gone after this call. */
        if (c->link.is_absent && !(is_slow ? link_start_and_open(&c->link) : link_start(&c->link)))
            bypass(c, text_of(&c->link.problem));
        is_slow = is_unmeasured = c->link.fd >= 0 && keep_bytes(c, plain_seconds);
    }
    bool has_no_daemon = c->link.is_absent && c->path.size && !c->has_provider;
    if (!is_unmeasured && !has_no_daemon) return;
    struct text params = {0};
    if (is_slow || has_no_daemon)
        add_request(c, &params);
    else
        text_add(&params, "\"path\":%q", text_of(&c->path));
    text_add(&params, ",\"seconds\":%t", plain_seconds);
    if (!has_no_daemon) {
        link_notify(&c->link, "missed", &params);
        if (is_slow) miss(c, "building", "it is being built, since it is slow to load", NULL);
        if (!is_slow)
            bypass(c, "it loads so quickly that an artifact would save less than build.min_saving");
        if (!is_slow) text_add(&c->more, ",\"quick\":true,\"ask\":%s", text_of(&c->ask));
    } else {
        link_notify_later(&c->link, "missed", &params);
        if (link_start(&c->link))
            miss(c, "building",
                 "no daemon was running; one is being started, and builds it if need be", NULL);
        else
            bypass(c, text_of(&c->link.problem));
    }
    text_free(&params);
}

word session_create(const struct runtime *runtime, int position, const word *a) {
    bool has_container = position != CreateSession && position != CreateSessionFromArray;
    bool is_bytes = position == CreateSessionFromArray ||
                    position == CreateSessionFromArrayWithPrepackedWeightsContainer;
    struct creation c = {
        .runtime = runtime,
        .env = a[0],
        .options = a[2 + is_bytes],
        .container = has_container ? a[3 + is_bytes] : 0,
        .session = (word *)a[3 + is_bytes + has_container],
        .bytes = {is_bytes ? (const unsigned char *)a[1] : NULL, is_bytes ? a[2] : 0},
        .started = seconds(CLOCK_MONOTONIC),
        .link = LINK_CLOSED,
        .state = "bypassed",
    };
    if (!a[1] || !c.session || is_on("ORTCACHE_DISABLE")) return ort_call(runtime, position, a);
    word status = 0;
    bool is_described = describe(&c, is_bytes ? NULL : (const char *)a[1]);
    if (!is_described || !look_up(&c) || !load_hit(&c)) {
        double before = seconds(CLOCK_THREAD_CPUTIME_ID);
        status = ort_call(runtime, position, a);
        if (is_described && !status) tell_of_miss(&c, seconds(CLOCK_THREAD_CPUTIME_ID) - before);
    }
    if (strcmp(c.state, "building") == 0) text_add(&c.more, ",\"ask\":%s", text_of(&c.ask));
    if (!status)
        report(c.path.size ? text_of(&c.path) : NULL, c.state,
               c.reason.size ? text_of(&c.reason) : NULL, &c.more);
    link_close(&c.link);
    answer_free(&c.answer);
    struct text *texts[] = {&c.path, &c.signature, &c.ask, &c.reason, &c.more};
    for (size_t i = 0; i < sizeof texts / sizeof(void *); i++) text_free(texts[i]);
    return status;
}
