/* Growing strings, with JSON's quoting. See text.h. */
#include "text.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void text_append(struct text *text, const char *bytes, size_t count) {
    if (text->failed) return;
    if (text->size + count >= text->capacity) {
        size_t capacity = 2 * (text->size + count) + 64;
        char *grown = realloc(text->data, capacity);
        if (!grown) {
            text->failed = true;
            return;
        }
        text->data = grown;
        text->capacity = capacity;
    }
    memcpy(text->data + text->size, bytes, count);
    text->size += count;
    text->data[text->size] = '\0';
}

void text_cut(struct text *text, size_t size) {
    if (size >= text->size) return;
    text->size = size;
    text->data[size] = '\0';
}

/* Returns the length of the valid UTF-8 character that starts here, or 0. */
static size_t character_length(const unsigned char *at) {
    if (at[0] < 0x80) return 1;
    if (at[0] < 0xC2 || at[0] > 0xF4) return 0;
    size_t length = 2;
    if (at[0] >= 0xE0) length = 3;
    if (at[0] >= 0xF0) length = 4;
    /* These limits on the second byte exclude overlong forms, surrogates and values above U+10FFFF.
     */
    unsigned lowest = 0x80, highest = 0xBF;
    if (at[0] == 0xE0) lowest = 0xA0;
    if (at[0] == 0xF0) lowest = 0x90;
    if (at[0] == 0xED) highest = 0x9F;
    if (at[0] == 0xF4) highest = 0x8F;
    if (at[1] < lowest || at[1] > highest) return 0;
    for (size_t i = 2; i < length; i++)
        if ((at[i] & 0xC0) != 0x80) return 0;
    return length;
}

static void add_quoted(struct text *text, const char *string) {
    text_append(text, "\"", 1);
    for (const unsigned char *at = (const unsigned char *)string; *at;) {
        size_t length = character_length(at);
        if (length && *at >= ' ' && *at != '"' && *at != '\\') {
            text_append(text, (const char *)at, length);
            at += length;
        } else {
            /* Bytes that are not UTF-8 travel as lone surrogates. */
            char escape[8];
            (void)snprintf(escape, sizeof escape, "\\u%s%02x", length ? "00" : "dc", *at++);
            text_append(text, escape, 6);
        }
    }
    text_append(text, "\"", 1);
}

/* Writes whole microseconds with an exponent, which needs no decimal point. */
static void format_seconds(char *number, size_t size, double seconds) {
    long long microseconds = seconds > -1e9 && seconds < 1e9 ? (long long)(seconds * 1e6) : 0;
    (void)snprintf(number, size, "%llde-6", microseconds);
}

void text_add(struct text *text, const char *format, ...) {
    va_list values;
    va_start(values, format);
    text_add_list(text, format, values);
    va_end(values);
}

void text_set(struct text *text, const char *format, ...) {
    text_cut(text, 0);
    va_list values;
    va_start(values, format);
    text_add_list(text, format, values);
    va_end(values);
}

void text_add_list(struct text *text, const char *format, va_list values) {
    for (const char *at = format; *at; at++) {
        if (*at != '%') {
            text_append(text, at, 1);
            continue;
        }
        char conversion = *++at, number[32] = "";
        const char *plain = number;
        if (conversion == 's') {
            plain = va_arg(values, const char *);
        } else if (conversion == 'q') {
            const char *string = va_arg(values, const char *);
            if (string)
                add_quoted(text, string);
            else
                plain = "null";
        } else if (conversion == 'd') {
            (void)snprintf(number, sizeof number, "%lld", va_arg(values, long long));
        } else if (conversion == 'u') {
            (void)snprintf(number, sizeof number, "%llu", va_arg(values, unsigned long long));
        } else {
            format_seconds(number, sizeof number, va_arg(values, double));
        }
        text_append(text, plain, strlen(plain));
    }
}

void text_add_json(struct text *text, json value) {
    if (value.at)
        text_append(text, value.at, (size_t)(value.end - value.at));
    else
        text_add(text, "null");
}

json text_as_json(const struct text *text) {
    return json_parse(text_of(text), text->failed ? 0 : text->size);
}

void text_separate(struct text *text) {
    if (text->size && !strchr("{[", text->data[text->size - 1])) text_append(text, ",", 1);
}

const char *text_of(const struct text *text) {
    return text->data && !text->failed ? text->data : "";
}

struct text text_copy(const struct text *text) {
    struct text copy = {.failed = text->failed};
    if (text->size) text_append(&copy, text->data, text->size);
    return copy;
}

void text_free(struct text *text) {
    free(text->data);
    *text = (struct text){0};
}

void string_free(char **string) {
    free(*string);
}

bool text_next_part(struct text *part, const char **rest, const char *separators) {
    if (!*rest) return false;
    size_t length = strcspn(*rest, separators);
    text_cut(part, 0);
    text_append(part, *rest, length);
    *rest = (*rest)[length] ? *rest + length + 1 : NULL;
    return true;
}
