/* Damages an answer at random, and reads it as the library does: fuzz SEED ROUNDS ANSWER */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "answer.h"
#include "damage.h"
#include "files.h"
#include "text.h"

/* Whatever string it reads must be written so that it reads the same again. */
static void walk(json value) {
    char *string = json_string(value);
    if (string) {
        struct text written = {0};
        text_add(&written, "%q", string);
        char *again = json_string(json_parse(written.data, written.size));
        if (!again || strcmp(again, string)) abort();
        free(again);
        text_free(&written);
    }
    free(string);
    json_number(value);
    json name, part;
    for (json rest = value; json_next(&rest, &name, &part);) walk(name), walk(part);
    for (json rest = value; json_next(&rest, NULL, &part);) walk(part);
}

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    state = strtoull(argv[1], NULL, 10);
    long parsed = 0, hits = 0;
    char *work = malloc(strlen(argv[3]) + MAX_GROWTH);
    for (long rounds = atol(argv[2]); rounds--;) {
        size_t size = damage(strcpy(work, argv[3]));
        /* Of its exact size, so that the sanitizer sees any read beyond it. */
        char *message = memcpy(malloc(size + !size), work, size);
        json whole = json_parse(message, size);
        struct answer answer;
        parsed += whole.at != NULL;
        hits += answer_read(&answer, json_get(whole, "result")) && answer.is_hit;
        has_changed_file(answer.files, NULL);
        walk(whole);
        answer_free(&answer);
        free(message);
    }
    free(work);
    printf("%ld parsed, %ld hits\n", parsed, hits);
    return 0;
}
