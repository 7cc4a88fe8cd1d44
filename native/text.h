/* A growing string, for JSON, paths and messages. If memory runs out, `failed` is set and stays
 * set, so a caller needs to check only once, at the end. */
#pragma once

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>

#include "json.h"

struct text {
    char *data;
    size_t size, capacity;
    bool failed;
};

void text_append(struct text *text, const char *bytes, size_t count);
/* Shortens the text to this size. */
void text_cut(struct text *text, size_t size);

/* Appends formatted text. %s is a plain string, %q a JSON string or null, %d a long long, %u an
 * unsigned long long, and %t a double as seconds. Unlike printf, it does not depend on the app's
 * locale. */
void text_add(struct text *text, const char *format, ...);
/* The same, in the place of what the text had. */
void text_set(struct text *text, const char *format, ...);
void text_add_list(struct text *text, const char *format, va_list values);

/* Appends a value as it is written, or null if it is absent. */
void text_add_json(struct text *text, json value);
/* The result points into the text. */
json text_as_json(const struct text *text);

/* Appends a comma, unless the text is empty or has just opened an object or a list. */
void text_separate(struct text *text);

/* Returns the content, or an empty string if memory has run out. */
const char *text_of(const struct text *text);
/* Sets `part` to `*rest` up to the next of these characters, and moves `*rest` past that. After the
 * last part `*rest` is NULL, and this then returns false. Parts may be empty. */
bool text_next_part(struct text *part, const char **rest, const char *separators);

struct text text_copy(const struct text *text);
void text_free(struct text *text);
void string_free(char **string);

/* A variable of one of these types is freed when it goes out of scope, and must be initialized. */
#define scoped_text __attribute__((cleanup(text_free))) struct text
#define scoped_string __attribute__((cleanup(string_free))) char *
