/* Reads and checks the daemon's answer to a lookup. See answer.h. */
#include "answer.h"

#include <stdlib.h>
#include <string.h>

#include "files.h"

bool answer_read(struct answer *answer, json result) {
    *answer = (struct answer){
        .state = json_string(json_get(result, "state")),
        .reason = json_string(json_get(result, "reason")),
        .miss = json_string(json_get(result, "miss")),
        .waited = json_string(json_get(result, "waited")),
        .artifact = json_string(json_get(result, "artifact")),
        .key = json_string(json_get(result, "key")),
        .folder = json_string(json_get(result, "folder")),
        .holds = json_string(json_get(result, "holds")),
        .marks = json_string(json_get(result, "marks")),
        .added_metadata = json_string(json_get(result, "added_metadata")),
        .plain_seconds = json_number(json_get(result, "plain_seconds")),
        .releases_memory = json_is(json_get(result, "release_memory"), "true"),
        .files = json_get(result, "files"),
        .load_options = json_get(result, "load_options"),
        .faster_options = json_get(result, "faster_options"),
        .confirm = json_get(result, "confirm"),
    };
    if (!answer->state) return false;
    if (strcmp(answer->state, "hit") != 0) return answer->reason != NULL;
    json files = answer->files, first;
    answer->is_hit = answer->artifact && answer->key && answer->folder && answer->holds &&
                     answer->marks && json_next(&files, NULL, &first) &&
                     json_is_set(json_get(answer->load_options, "session_options"));
    return answer->is_hit;
}

void answer_free(struct answer *answer) {
    char *strings[] = {
        answer->state,  answer->reason, answer->miss,  answer->artifact,       answer->key,
        answer->folder, answer->holds,  answer->marks, answer->added_metadata, answer->waited};
    for (size_t i = 0; i < COUNT(strings); i++) free(strings[i]);
    *answer = (struct answer){0};
}

bool answer_differs(const struct answer *answer, char **path) {
    for (json files = answer->files, pair; json_next(&files, NULL, &pair);) {
        json name = {0}, theirs = {0};
        bool is_pair = json_next(&pair, NULL, &name) && json_next(&pair, NULL, &theirs);
        *path = is_pair ? json_string(name) : NULL;
        if (!*path) return true;
        struct text ours = {0};
        add_signature(&ours, *path);
        bool is_same = json_is(theirs, text_of(&ours));
        text_free(&ours);
        if (!is_same) return true;
        free(*path);
    }
    *path = NULL;
    return false;
}
