/* A small JSON reader that never reads outside its text. See json.h.
 *
 * Each function named after_* returns the position that follows what it has skipped, or NULL if the
 * text is malformed there.
 */
#include "json.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_DEPTH = 32, MAX_EXPONENT = 400, LOWER_CASE_BIT = 0x20 };

static const json absent = {NULL, NULL};

static bool is_one_of(char c, const char *set) {
    return c && strchr(set, c);
}

static const char *after_spaces(const char *at, const char *end) {
    while (at < end && is_one_of(*at, " \t\r\n")) at++;
    return at;
}

static const char *after_string(const char *at, const char *end) {
    if (at >= end || *at != '"') return NULL;
    for (at++; at < end; at++) {
        if (*at == '"') return at + 1;
        if (*at == '\\' && at + 1 < end) at++;
    }
    return NULL;
}

static const char *after_value(const char *at, const char *end, int depth);

/* Skips one member of an object, or one item of a list if `name` is NULL. */
static const char *after_member(const char *at, const char *end, int depth, json *name,
                                json *value) {
    at = after_spaces(at, end);
    if (name) {
        *name = (json){at, after_string(at, end)};
        if (!name->end) return NULL;
        at = after_spaces(name->end, end);
        if (at == end || *at != ':') return NULL;
        at = after_spaces(at + 1, end);
    }
    *value = (json){at, after_value(at, end, depth + 1)};
    return value->end ? after_spaces(value->end, end) : NULL;
}

static const char *after_value(const char *at, const char *end, int depth) {
    if (at >= end || depth > MAX_DEPTH) return NULL;
    if (*at == '"') return after_string(at, end);
    if (*at != '{' && *at != '[') {
        const char *start = at;
        while (at < end && is_one_of(*at, "0123456789+-.Eaeflnrstu")) at++;
        return at > start ? at : NULL;
    }
    char closing = *at == '{' ? '}' : ']';
    const char *first = after_spaces(at + 1, end);
    if (first < end && *first == closing) return first + 1;
    do {
        json name, value;
        at = after_member(at + 1, end, depth, closing == '}' ? &name : NULL, &value);
        if (!at || at == end) return NULL;
    } while (*at == ',');
    return *at == closing ? at + 1 : NULL;
}

json json_parse(const char *text, size_t size) {
    json value;
    return after_member(text, text + size, 0, NULL, &value) == text + size ? value : absent;
}

bool json_next(json *rest, json *name, json *value) {
    if (rest->at == rest->end || !is_one_of(*rest->at, name ? "{," : "[,")) return false;
    const char *after = after_member(rest->at + 1, rest->end, 0, name, value);
    *rest = after ? (json){after, rest->end} : absent;
    return after != NULL;
}

json json_get(json object, const char *name) {
    size_t length = strlen(name);
    for (json key, value; json_next(&object, &key, &value);)
        if ((size_t)(key.end - key.at) == length + 2 && memcmp(key.at + 1, name, length) == 0)
            return value;
    return absent;
}

json json_first(json list) {
    json first;
    return json_next(&list, NULL, &first) ? first : absent;
}

bool json_is(json value, const char *written) {
    size_t length = strlen(written);
    return value.at && (size_t)(value.end - value.at) == length &&
           memcmp(value.at, written, length) == 0;
}

bool json_is_string(json value, const char *string) {
    char *decoded = json_string(value);
    bool is_same = decoded && strcmp(decoded, string) == 0;
    free(decoded);
    return is_same;
}

bool json_is_set(json value) {
    return value.at && !json_is(value, "null");
}

bool json_is_number(json value) {
    return value.at && is_one_of(*value.at, "-0123456789");
}

unsigned long long json_count(json value) {
    unsigned long long count = 0;
    for (const char *at = value.at; at != value.end; at++)
        if (!is_one_of(*at, "0123456789") || __builtin_mul_overflow(count, 10, &count) ||
            __builtin_add_overflow(count, *at - '0', &count))
            return ULLONG_MAX;
    return value.at ? count : ULLONG_MAX;
}

/* strtod is not used, because it expects the decimal point of the app's locale. */
double json_number(json value) {
    double number = 0;
    int exponent = 0, decimals = 0;
    bool is_fraction = false;
    const char *at = value.at;
    for (; at != value.end && !is_one_of(*at, "eE"); at++) {
        if (*at == '.') is_fraction = true;
        if (!is_one_of(*at, "0123456789")) continue;
        number = number * 10 + (*at - '0');
        if (is_fraction) decimals++;
    }
    bool is_negative_exponent = false;
    for (; at != value.end && exponent < MAX_EXPONENT; at++) {
        if (*at == '-') is_negative_exponent = true;
        if (is_one_of(*at, "0123456789")) exponent = exponent * 10 + (*at - '0');
    }
    exponent = (is_negative_exponent ? -exponent : exponent) - decimals;
    for (; exponent > 0; exponent--) number *= 10;
    for (; exponent < 0; exponent++) number /= 10;
    return value.at && *value.at == '-' ? -number : number;
}

/* Returns the UTF-16 code unit of a \u escape that starts here, or -1 if there is none. */
static long escaped_unit(const char *at, const char *end) {
    static const char digits[] = "0123456789abcdef";
    if (end - at < 6 || at[0] != '\\' || at[1] != 'u') return -1;
    long unit = 0;
    for (int i = 2; i < 6; i++) {
        const char *digit = strchr(digits, at[i] | LOWER_CASE_BIT);
        if (!digit) return -1;
        unit = unit * 16 + (digit - digits);
    }
    return unit;
}

/* Writes a code point as UTF-8, and returns the position after it. */
static char *put_character(char *out, long code) {
    /* A lone surrogate stands for a byte that is not UTF-8. */
    if (code < 0x80 || (code >= 0xDC80 && code <= 0xDCFF)) {
        *out++ = (char)(code & 0xFF);
        return out;
    }
    static const long lead_bits[] = {[1] = 0xC0, [2] = 0xE0, [3] = 0xF0};
    int continuations = 1;
    if (code >= 0x800) continuations = 2;
    if (code >= 0x10000) continuations = 3;
    *out++ = (char)(lead_bits[continuations] | (code >> (6 * continuations)));
    for (int i = continuations - 1; i >= 0; i--) *out++ = (char)(0x80 | ((code >> (6 * i)) & 0x3F));
    return out;
}

char *json_string(json value) {
    static const char letters[] = "bfnrt\"\\/", characters[] = "\b\f\n\r\t\"\\/";
    if (value.end - value.at < 2 || *value.at != '"') return NULL;
    char *string = malloc((size_t)(value.end - value.at)), *out = string;
    if (!string) return NULL;
    const char *at = value.at + 1, *end = value.end - 1;
    while (at < end && *at) {
        long code = escaped_unit(at, end);
        if (code > 0) {
            long low = code >= 0xD800 && code < 0xDC00 ? escaped_unit(at + 6, end) : -1;
            bool is_pair = low >= 0xDC00 && low < 0xE000;
            if (is_pair) code = 0x10000 + ((code - 0xD800) << 10) + (low - 0xDC00);
            out = put_character(out, code);
            at += is_pair ? 12 : 6;
        } else if (*at != '\\') {
            *out++ = *at++;
        } else if (at + 1 < end && is_one_of(at[1], letters)) {
            *out++ = characters[strchr(letters, at[1]) - letters];
            at += 2;
        } else {
            break;
        }
    }
    *out = '\0';
    if (at == end) return string;
    free(string);
    return NULL;
}
