/* The path from an app's call of CreateSession to a session, as client/_call.py is for Python.
 *
 * 1. Describe the request (request.c).
 * 2. Look for an artifact in a bundle (bundles.c), and then in the store (store.c).
 * 3. If there is none, or on any error, make the app's own call. Then tell the daemon how long that
 *    took, and take the final state and reason from its reply (misses.c).
 */
#include "session.h"

#include <time.h>

#include "bundles.h"
#include "constants.h"
#include "files.h"
#include "loader.h"
#include "log.h"
#include "mappings.h"
#include "misses.h"
#include "store.h"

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

static bool load_entry(void *context, const char *graph, json load_options,
                       const char *added_metadata, struct text *error) {
    struct load *load = context;
    if (!load->request->has_provider && are_mappings_scarce()) {
        text_set(error, REASON_FEW_MAPPINGS);
        return false;
    }
    load_begin(load, load->request, &(struct hold_request){.added_metadata = added_metadata});
    if (load_file(load, graph, load_options, error)) return true;
    load_discard(load);
    return false;
}

static void discard_entry(void *load) {
    load_discard(load);
}

static bool serve_from_bundle(struct request *request) {
    struct load load = {.request = request};
    struct bundle_request wanted = {.path = model_path_or_null(request),
                                    .bytes = request->call.bytes,
                                    .ask = text_as_json(&request->ask),
                                    .load = load_entry,
                                    .discard = discard_entry,
                                    .context = &load};
    if (!bundles_serve(&wanted, &request->bundle, &request->bundle_problem)) return false;
    load_accept(&load);
    set_outcome(request, "hit", "");
    return true;
}

/* Makes the app's own call, with faster options if the daemon has named any. */
static void load_source(struct request *request, int position, const word *arguments) {
    const struct answer *answer = &request->answer;
    const struct app_call *call = &request->call;
    /* While the app holds `in_use`, no build of the model takes its device. */
    struct hold_request wanted = {.holds_file = answer->holds, .folders = {answer->in_use}};
    struct load load;
    scoped_text error = {0};
    load_begin(&load, request, &wanted);
    if (call->path && json_is_set(answer->faster_options))
        load_file(&load, call->path, answer->faster_options, &error);
    if (!load.session && !load.status) {
        load.status = ort_call(request->runtime, position, arguments);
        if (!load.status) load.session = *call->session;
    }
    request->refusal = load.status;
    load.status = 0;
    if (load.session)
        load_accept(&load);
    else
        load_discard(&load);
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
    bool is_served =
        request_describe(&request) && (serve_from_bundle(&request) || store_serve(&request));
    if (!is_served) {
        double before = read_clock(CLOCK_THREAD_CPUTIME_ID);
        load_source(&request, position, arguments);
        if (!request.refusal) conclude_miss(&request, read_clock(CLOCK_THREAD_CPUTIME_ID) - before);
    }
    word status = request.refusal;
    if (status)
        log_line("onnxruntime itself refused %q", model_path_or_null(&request));
    else
        report_outcome(&request);
    request_free(&request);
    return status;
}
