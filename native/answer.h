/* The daemon's answer to a lookup, whose members docs/reference/protocol.md explains. */
#pragma once

#include "text.h"

/* Each string is NULL if it is absent. The JSON values point into `message`. */
struct answer {
    struct text message;
    char *state, *reason, *miss, *waited;
    char *artifact, *key, *folder, *holds, *marks, *in_use, *added_metadata;
    double plain_seconds;
    json files, load_options, faster_options, confirm, loan;
    bool is_hit, releases_memory;
};

/* Returns whether the result is a complete hit, or a miss with a reason. Call answer_free in either
 * case. */
bool answer_read(struct answer *answer, json result);
void answer_free(struct answer *answer);
