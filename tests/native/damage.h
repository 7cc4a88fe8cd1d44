/* Random damage to JSON, for the fuzzers. `state` is the seed. */
#include <stdint.h>
#include <string.h>

#include "json.h"

enum { MAX_GROWTH = 512 };

static uint64_t state;

static size_t below(size_t limit) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    return limit ? (state >> 33) % limit : 0;
}

#define ANY(array) (array)[below(sizeof(array) / sizeof *(array))]

/* Returns the length of the first value at or after `*at`, and moves `*at` to it. */
static size_t find_value(const char *text, size_t size, size_t *at) {
    const char *colon = memchr(text + *at, ':', size - *at);
    if (!colon) return 0;
    *at = (size_t)(colon + 1 - text);
    for (size_t end = *at; end < size; end++)
        if (text[end] && strchr(",}", text[end]) && json_parse(text + *at, end - *at).at)
            return end - *at;
    return 0;
}

/* Changes the text in place, by at most MAX_GROWTH bytes, and returns its new size. Half of the
 * rounds only replace whole values, so that the result is still JSON. */
static size_t damage(char *work) {
    static const char *const pieces[] = {
        "\\",
        "\"",
        "{",
        "}",
        "[",
        "]",
        ",",
        ":",
        "\\u",
        "\\ud83d",
        "\\ude00",
        "\\udcff",
        "\\u0000",
        "1e999",
        "-",
        "null",
        "\xf0\x9f",
        "\xed\xa0\x80",
        "[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[",
    };
    static const char *const values[] = {"null",   "true",       "0",
                                         "-1",     "1e99",       "18446744073709551616",
                                         "[]",     "{}",         "[[]]",
                                         "[{}]",   "[1]",        "{\"a\":{}}",
                                         "\"\"",   "\"..\"",     "\"/dev/zero\"",
                                         "\"/\"",  "\"%s%n\"",   "\"\\u0000\"",
                                         "[\"\"]", "[\"*.so*\"]"};
    size_t size = strlen(work);
    bool keeps_json = below(2);
    for (size_t edits = 1 + below(4); edits-- && size;) {
        size_t at = below(size), way = below(8), cut = way < 2 ? below(size - at) % 40 : 0;
        const char *piece = way > 4 ? ANY(pieces) : "";
        if (keeps_json) piece = (cut = find_value(work, size, &at)) ? ANY(values) : "";
        memmove(work + at + strlen(piece), work + at + cut, size - at - cut);
        memcpy(work + at, piece, strlen(piece));
        size += strlen(piece) - cut;
        if (!keeps_json && (way == 2 || way == 3)) work[at] = (char)below(256);
        if (!keeps_json && way == 4 && !below(4)) size = at;
    }
    return size;
}
