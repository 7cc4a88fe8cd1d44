/* The daemon's answer to a lookup, as docs/protocol.md gives it. */
#pragma once

#include "json.h"

/* Each string is NULL if it is absent. The JSON values point into the message. */
struct answer {
    char *state, *reason, *miss;
    char *artifact, *key, *folder, *holds, *marks, *added_metadata;
    double plain_seconds;
    json files, load_options, confirm;
    bool is_hit;
};

/* False unless it is a whole hit, or a miss with a reason. Free it either way. */
bool answer_read(struct answer *answer, json result);
void answer_free(struct answer *answer);

/* The first of its files that does not have its signature here, for the caller to free.
 * Returns false if there is none. */
bool answer_differs(const struct answer *answer, char **path);
