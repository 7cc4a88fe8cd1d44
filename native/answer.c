/* Reads and checks the daemon's answer to a lookup. See answer.h. */
#include "answer.h"

#include <stdlib.h>
#include <string.h>

#include "files.h"

bool answer_read(struct answer *answer, json result) {
    struct text message = {0};
    text_add_json(&message, result);
    result = text_as_json(&message);
    *answer = (struct answer){
        .message = message,
        .state = json_string(json_get(result, "state")),
        .reason = json_string(json_get(result, "reason")),
        .miss = json_string(json_get(result, "miss")),
        .waited = json_string(json_get(result, "waited")),
        .artifact = json_string(json_get(result, "artifact")),
        .key = json_string(json_get(result, "key")),
        .folder = json_string(json_get(result, "folder")),
        .holds = json_string(json_get(result, "holds")),
        .marks = json_string(json_get(result, "marks")),
        .in_use = json_string(json_get(result, "in_use")),
        .added_metadata = json_string(json_get(result, "added_metadata")),
        .plain_seconds = json_number(json_get(result, "plain_seconds")),
        .releases_memory = json_is(json_get(result, "release_memory"), "true"),
        .files = json_get(result, "files"),
        .load_options = json_get(result, "load_options"),
        .faster_options = json_get(result, "faster_options"),
        .confirm = json_get(result, "confirm"),
        .loan = json_get(result, "loan"),
    };
    if (!answer->state) return false;
    if (strcmp(answer->state, "hit") != 0) return answer->reason != NULL;
    answer->is_hit = answer->artifact && answer->key && answer->folder && answer->holds &&
                     answer->marks && json_first(answer->files).at &&
                     json_is_set(json_get(answer->load_options, "session_options"));
    return answer->is_hit;
}

void answer_free(struct answer *answer) {
    char *strings[] = {answer->state,    answer->reason, answer->miss,          answer->waited,
                       answer->artifact, answer->key,    answer->folder,        answer->holds,
                       answer->marks,    answer->in_use, answer->added_metadata};
    for (size_t i = 0; i < COUNT(strings); i++) free(strings[i]);
    text_free(&answer->message);
    *answer = (struct answer){0};
}
