/* Reads JSON in place, without building a tree.
 *
 * A value is a range of the text. An absent value has NULL pointers, and every function accepts
 * one, so calls can be nested without a check in between.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    const char *at, *end;
} json;

/* Returns an absent value unless the whole text is one JSON value. */
json json_parse(const char *text, size_t size);

/* Returns the member of an object, or an absent value. */
json json_get(json object, const char *name);

/* Takes the first member off an object or a list, and leaves the rest in its place.
 * `name` is NULL for a list. */
bool json_next(json *rest, json *name, json *value);

/* Returns the first item of a list, or an absent value. */
json json_first(json list);

/* Whether the value has exactly this text, with its quotes if it is a string. */
bool json_is(json value, const char *written);
/* Whether the value is a string that decodes to this one. */
bool json_is_string(json value, const char *string);

/* Whether the value is present and not null. */
bool json_is_set(json value);
bool json_is_number(json value);
double json_number(json value);
/* Returns a whole number exactly, or ULLONG_MAX if the value is negative or anything else. */
unsigned long long json_count(json value);

/* Returns a decoded string that the caller frees, or NULL if the value is not a string or contains
 * a NUL. */
char *json_string(json value);
