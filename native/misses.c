/* Concludes a miss, after the app's own model has been loaded. See misses.h. */
#include "misses.h"

#include <stdlib.h>
#include <sys/statvfs.h>

#include "constants.h"
#include "daemon.h"
#include "paths.h"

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

bool store_bytes_if_allowed(struct request *request, const double *plain_seconds) {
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
        set_outcome(request, state, "%s", reason);
        request->is_too_quick = json_is(json_get(result, "quick"), "true");
    }
    free(state);
    free(reason);
}

static bool pays_by_default(double plain_seconds) {
    return plain_seconds * SAVED_SHARE >= DEFAULT_MIN_SAVING;
}

static bool has_opaque_options(const struct request *request) {
    return json_is_set(json_get(text_as_json(&request->ask), "opaque"));
}

/* Gives the reason of protocol.too_quick, which has one decimal up to 10 ms and none above. */
static void set_too_quick(struct request *request, double plain_seconds) {
    struct text milliseconds = {0};
    long long microseconds = (long long)(plain_seconds * 1e6), tenths = (microseconds + 50) / 100;
    if (plain_seconds > 0.01)
        text_add(&milliseconds, "%d", (microseconds + 500) / 1000);
    else
        text_add(&milliseconds, "%d.%d", tenths / 10, tenths % 10);
    set_outcome(request, "bypassed", REASON_TOO_QUICK, text_of(&milliseconds));
    text_free(&milliseconds);
}

/* Leaves the miss in the journal, and starts a daemon in the background, which will judge it. */
static void start_daemon(struct request *request, double plain_seconds) {
    notify_of_miss(request, plain_seconds);
    if (!connection_start(&request->connection)) {
        set_outcome(request, "bypassed", "%s", text_of(&request->connection.problem));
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
        is_stored = store_bytes_if_allowed(request, &plain_seconds);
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

static void report_folder(struct request *request) {
    scoped_string key = json_string(json_get(request->answer.loan, "key"));
    scoped_text params = {0};
    text_add(&params, "\"path\":%q,\"key\":%q,\"error\":%q", text_of(&request->model.path), key,
             text_of(&request->reason));
    connection_notify(&request->connection, "loaded", &params);
}

void conclude_miss(struct request *request, double plain_seconds) {
    if (request->follow_up == FOLLOW_UP_REPORT_TIME)
        report_load_time(request, plain_seconds);
    else if (request->follow_up == FOLLOW_UP_REPORT_FOLDER)
        report_folder(request);
    else if (request->follow_up == FOLLOW_UP_START_DAEMON)
        start_daemon(request, plain_seconds);
    else if (request->follow_up == FOLLOW_UP_STORE_BYTES)
        store_bytes(request, plain_seconds);
    /* Storing the bytes may itself have ended in a bypass. */
    if (request->follow_up == FOLLOW_UP_REPORT_BYPASS) report_bypass(request);
}
