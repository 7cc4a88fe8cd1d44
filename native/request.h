/* One call of CreateSession: the app's arguments, their description, and the outcome so far.
 *
 * In text_add, %q writes a JSON string and %t a number of seconds. A `word` is a pointer-sized
 * argument of ORT's C API, and a `position` is the index of a function in that API's table.
 */
#pragma once

#include "answer.h"
#include "connection.h"
#include "copies.h"
#include "ort.h"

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
    /* The source has loaded without the folder that was lent, so that folder is to blame. */
    FOLLOW_UP_REPORT_FOLDER,
    FOLLOW_UP_START_DAEMON,
    FOLLOW_UP_STORE_BYTES,
};

struct request {
    const struct runtime *runtime;
    struct app_call call;
    /* This thread's CPU time, since a busy machine or a cold disk stretches the elapsed time. */
    double started;
    /* The path is empty for bytes that have no copy. */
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
    /* The bundle that has served the session, or else why the nearest one did not. */
    struct text bundle, bundle_problem;
    /* The status with which ORT has refused the app's own model, or 0. */
    word refusal;
};

/* Fills in `model` and `ask`. Returns false if the session bypasses the cache without a lookup. */
bool request_describe(struct request *request);
void request_free(struct request *request);

/* The reason is a format for text_add. */
void set_outcome(struct request *request, const char *state, const char *reason, ...);

/* Records a bypass that the daemon does not know of. Returns false, for the caller to return. */
bool bypass(struct request *request, const char *reason);

const char *model_path_or_null(const struct request *request);

/* Writes the final outcome to the log, and tells `ortcache run`. */
void report_outcome(const struct request *request);
