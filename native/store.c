/* Looks a model up in the store, and loads what is offered. See store.h. */
#include "store.h"

#include <malloc.h>
#include <string.h>
#include <time.h>

#include "constants.h"
#include "daemon.h"
#include "files.h"
#include "loader.h"
#include "log.h"
#include "mappings.h"
#include "misses.h"
#include "records.h"

#define REASON_NO_LIBRARY \
    "its onnxruntime is not a shared library that a worker can load; set ORTCACHE_LIBRARY to a " \
    "libonnxruntime of the same build"

/* ---- Looking up ---- */

/* Whether the files of a hit are the ones that this process sees, and the model has not changed. */
static bool check_same_files(struct request *request, const struct answer *hit) {
    const char *path = text_of(&request->model.path);
    scoped_text now = {0};
    scoped_text other_file = {0};
    add_signature(&now, path);
    if (strcmp(text_of(&now), text_of(&request->model.signature)) != 0)
        set_outcome(request, "bypassed", REASON_CHANGED);
    else if (has_changed_file(hit->files, &other_file))
        set_outcome(request, "bypassed", REASON_OTHER_FILE,
                    other_file.size ? text_of(&other_file) : path);
    else
        return true;
    return false;
}

/* Calls `lookup` or `peek`, with further parameters. Returns whether the answer can be used. */
static bool ask_daemon(struct request *request, const char *method, const char *more_params,
                       struct answer *answer) {
    scoped_text params = {0};
    add_model_params(request, &params);
    text_add(&params, ",\"hold\":true,%s", more_params);
    json result = connection_call(&request->connection, method, &params);
    if (!result.at) return bypass_for_connection(request);
    if (!answer_read(answer, result)) return bypass(request, REASON_NOT_UNDERSTOOD);
    log_line("the daemon answered %s: %q", answer->state,
             answer->is_hit ? answer->artifact : answer->reason);
    if (answer->is_hit) return check_same_files(request, answer);
    set_outcome(request, answer->state, "%s", answer->reason);
    if (answer->miss && strcmp(answer->miss, MISS_UNMEASURED) == 0)
        request->follow_up = FOLLOW_UP_REPORT_TIME;
    return true;
}

/* Finds or makes the copy of the bytes. A CPU session without one is loaded first, so that the
 * daemon can judge it by its load time. */
static bool find_copy(struct request *request) {
    if (copy_find(text_of(&request->connection.root), request->call.bytes, &request->model))
        return true;
    if (!request->has_provider) {
        request->follow_up = FOLLOW_UP_STORE_BYTES;
        return false;
    }
    if (!connect_to_daemon(request)) return bypass_for_connection(request);
    return store_bytes_if_allowed(request, NULL);
}

/* ---- Loading ---- */

/* Tells the daemon how a load went. `more` is further members, each after a comma. */
static void notify_of_load(struct request *request, const char *key, const char *more) {
    scoped_text params = {0};
    text_add(&params, "\"path\":%q,\"key\":%q%s", text_of(&request->model.path), key, more);
    connection_notify(&request->connection, "loaded", &params);
}

static bool have_same_member(json one, json other, const char *name) {
    scoped_string value = json_string(json_get(one, name));
    return value && json_is_string(json_get(other, name), value);
}

/* For a hit in which ORT read the source itself, this asks again, and sets the outcome if anything
 * has changed. It returns whether the session may be used. If the provider has compiled again, it
 * may, but is not reported as a hit. */
static bool confirm_hit(struct request *request) {
    json before = request->answer.confirm;
    if (!json_is_set(before)) return true;
    struct answer again = {0};
    bool has_answer = ask_daemon(request, "peek", "\"wait\":false", &again);
    bool is_valid = has_answer && have_same_member(before, again.confirm, "source");
    if (has_answer && !is_valid)
        set_outcome(request, "bypassed", REASON_CHANGED);
    else if (is_valid && !have_same_member(before, again.confirm, "folder"))
        set_outcome(request, "bypassed", REASON_COMPILED_AGAIN);
    answer_free(&again);
    return is_valid;
}

static void finish_hit(struct request *request, struct text *params) {
    const struct answer *hit = &request->answer;
#ifdef __GLIBC__
    if (hit->releases_memory) malloc_trim(0);
#endif
    double elapsed = read_clock(CLOCK_THREAD_CPUTIME_ID) - request->started;
    if (hit->plain_seconds > 0) request->seconds_saved = hit->plain_seconds - elapsed;
    text_add(params, ",\"saved\":%t", request->seconds_saved);
    notify_of_load(request, hit->key, text_of(params));
}

/* With `is_from_record`, the daemon is told to count the lookup that it never saw. */
static bool load_hit(struct request *request, bool is_from_record) {
    const struct answer *hit = &request->answer;
    if (!request->has_provider && are_mappings_scarce()) {
        set_outcome(request, "bypassed", REASON_FEW_MAPPINGS);
        return false;
    }
    struct hold_request wanted = {.holds_file = hit->holds,
                                  .folders = {hit->folder, hit->in_use},
                                  .marks = hit->marks,
                                  .key = hit->key,
                                  .added_metadata = hit->added_metadata};
    struct load load;
    scoped_text error = {0};
    scoped_text params = {0};
    if (is_from_record) text_add(&params, ",\"alone\":true");
    /* Without its locks, the worst case is that gc deletes the artifact and the load fails. */
    load_begin(&load, request, &wanted);
    set_outcome(request, "hit", "");
    if (!load_file(&load, hit->artifact, hit->load_options, &error)) {
        set_outcome(request, "bypassed", "the artifact did not load: %s", text_of(&error));
        text_add(&params, ",\"error\":%q", text_of(&error));
        if (load.status) notify_of_load(request, hit->key, text_of(&params));
    } else if (confirm_hit(request)) {
        load_accept(&load);
        if (!request->reason.size) finish_hit(request, &params);
        return true;
    }
    load_discard(&load);
    return false;
}

/* Loads the source with a cache folder that the daemon has lent to the app's provider. The app is
 * told what the daemon said of the model. Also returns true if the app is to get ORT's error. */
static bool load_with_loan(struct request *request) {
    const struct answer *answer = &request->answer;
    scoped_string key = json_string(json_get(answer->loan, "key"));
    scoped_string folder = json_string(json_get(answer->loan, "folder"));
    if (!key || !folder) return bypass(request, REASON_NOT_UNDERSTOOD);
    const char *source = request->call.path ? request->call.path : text_of(&request->model.path);
    struct hold_request wanted = {.holds_file = answer->holds, .folders = {folder, answer->in_use}};
    struct load load;
    scoped_text error = {0};
    /* After our message, only this lock keeps the daemon from lending the folder again. */
    if (!load_begin(&load, request, &wanted)) {
        set_outcome(request, "bypassed", REASON_LOAN_NOT_HELD);
        load_discard(&load);
        return false;
    }
    notify_of_load(request, key, "");
    double before = read_clock(CLOCK_THREAD_CPUTIME_ID);
    if (!load_file(&load, source, json_get(answer->loan, "load_options"), &error)) {
        set_outcome(request, "bypassed", "the provider's folder did not load: %s", text_of(&error));
        /* An empty folder cannot be the cause of an error, so the app gets that error at once. */
        if (!json_is(json_get(answer->loan, "is_filled"), "true")) {
            request->refusal = load.status;
            load.status = 0;
        } else if (load.status) {
            request->follow_up = FOLLOW_UP_REPORT_FOLDER;
        }
    } else if (has_changed_file(json_get(answer->loan, "files"), NULL)) {
        set_outcome(request, "bypassed", REASON_CHANGED);
    } else {
        load_accept(&load);
        if (answer->is_hit) set_outcome(request, "hit", "");
        conclude_miss(request, read_clock(CLOCK_THREAD_CPUTIME_ID) - before);
        return true;
    }
    load_discard(&load);
    return request->refusal != 0;
}

static bool serve_from_daemon(struct request *request) {
    const char *params = request->has_provider ? "\"wait\":null,\"measures\":true,\"borrows\":true"
                                               : "\"wait\":null,\"measures\":true";
    if (!ask_daemon(request, "lookup", params, &request->answer)) return false;
    if (json_is_set(request->answer.loan)) return load_with_loan(request);
    return request->answer.is_hit && load_hit(request, false);
}

/* The daemon is started after the load, so that the two do not compete for the CPU. */
static bool serve_from_record(struct request *request) {
    bool is_found = record_find(text_of(&request->connection.root), text_of(&request->model.path),
                                text_as_json(&request->ask), &request->answer) &&
                    check_same_files(request, &request->answer);
    log_line("from the ready records: %s", is_found ? "hit" : "no answer");
    if (!is_found) {
        request->follow_up = FOLLOW_UP_START_DAEMON;
        return false;
    }
    bool is_served = load_hit(request, true);
    connection_start(&request->connection);
    return is_served;
}

bool store_serve(struct request *request) {
    if (!request->call.path && !may_copy_bytes()) return bypass(request, REASON_BYTES_NOT_ALLOWED);
    if (!request->runtime->library) return bypass(request, REASON_NO_LIBRARY);
    if (!connection_locate(&request->connection)) return bypass_for_connection(request);
    if (!request->call.path && !find_copy(request)) return false;
    if (connect_to_daemon(request)) return serve_from_daemon(request);
    if (request->connection.is_absent && !request->has_provider) return serve_from_record(request);
    return bypass_for_connection(request);
}
