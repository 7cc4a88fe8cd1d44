/* Growing strings, with JSON's quoting. See text.h. */
#include "text.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void text_append(struct text *text, const char *bytes, size_t count) {
    if (text->failed) return;
    if (text->size + count >= text->room) {
        size_t room = 2 * (text->size + count) + 64;
        char *grown = realloc(text->data, room);
        if (!grown) {
            text->failed = true;
            return;
        }
        text->data = grown;
        text->room = room;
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

/* The length of the valid UTF-8 character that starts here, or 0. */
static size_t character_length(const unsigned char *at) {
    if (at[0] < 0x80) return 1;
    if (at[0] < 0xC2 || at[0] > 0xF4) return 0;
    size_t length = at[0] < 0xE0 ? 2 : at[0] < 0xF0 ? 3 : 4;
    unsigned lowest = at[0] == 0xE0 ? 0xA0 : at[0] == 0xF0 ? 0x90 : 0x80;
    unsigned highest = at[0] == 0xED ? 0x9F : at[0] == 0xF4 ? 0x8F : 0xBF;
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

void text_add(struct text *text, const char *format, ...) {
    va_list values;
    va_start(values, format);
    for (const char *at = format; *at; at++) {
        char number[32] = "";
        const char *plain = number;
        if (*at != '%') {
            number[0] = *at;
        } else if (*++at == 's') {
            plain = va_arg(values, const char *);
        } else if (*at == 'q') {
            const char *string = va_arg(values, const char *);
            if (string) add_quoted(text, string);
            plain = string ? "" : "null";
        } else if (*at == 'd') {
            (void)snprintf(number, sizeof number, "%lld", va_arg(values, long long));
        } else if (*at == 'u') {
            (void)snprintf(number, sizeof number, "%llu", va_arg(values, unsigned long long));
        } else {
            double seconds = va_arg(values, double);
            long long micro = seconds > -1e9 && seconds < 1e9 ? (long long)(seconds * 1e6) : 0;
            (void)snprintf(number, sizeof number, "%llde-6", micro);
        }
        text_append(text, plain, strlen(plain));
    }
    va_end(values);
}

void text_separate(struct text *text) {
    if (text->size && !strchr("{[", text->data[text->size - 1])) text_append(text, ",", 1);
}

const char *text_of(const struct text *text) {
    return text->data && !text->failed ? text->data : "";
}

void text_free(struct text *text) {
    free(text->data);
    *text = (struct text){0};
}
