/* The daemon's answer to a lookup, whose members docs/protocol.md explains. */
#pragma once

#include "json.h"

/* Each string is NULL if it is absent. The JSON values point into the message. */
struct answer {
    char *state, *reason, *miss, *waited;
    char *artifact, *key, *folder, *holds, *marks, *added_metadata;
    double plain_seconds;
    json files, load_options, faster_options, confirm;
    bool is_hit, releases_memory;
};

/* Returns whether the result is a complete hit, or a miss with a reason. Call answer_free in either
 * case. */
bool answer_read(struct answer *answer, json result);
void answer_free(struct answer *answer);

/* Returns whether any file of a hit has another signature in this process than the daemon saw. If
 * so, `path` names the first one, or is NULL if the list is malformed. The caller frees it. */
bool answer_differs(const struct answer *answer, char **path);
