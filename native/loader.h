/* Creates a session from another file or with other options than the app's own.
 *
 * Such a session may still turn out to be invalid, so the app gets it only in a second step.
 */
#pragma once

#include "holds.h"
#include "request.h"

struct load {
    struct request *request;
    /* The session, or else the status with which ORT failed. Both are 0 before ORT is called. */
    word session, status;
    struct hold *hold;
};

/* Begins a load by holding these folders. Returns whether their locks were taken. Each load ends
 * with load_accept or load_discard. */
bool load_begin(struct load *load, struct request *request, const struct hold_request *wanted);

/* Returns whether there is a session, and otherwise sets `error`. */
bool load_file(struct load *load, const char *file, json load_options, struct text *error);

/* Gives the session to the app. */
void load_accept(struct load *load);
void load_discard(struct load *load);
