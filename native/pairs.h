/* Converts between tables and the arrays of keys and values in which ORT passes options. */
#pragma once

#include "map.h"
#include "ort.h"

enum { MAX_PROVIDER_OPTIONS = 256 };

struct pairs {
    const char *keys[MAX_PROVIDER_OPTIONS], *values[MAX_PROVIDER_OPTIONS];
    size_t count;
};

/* The three words are the keys, the values and their count. */
void read_pairs(struct map *map, const word *keys_values_count);

/* Reads an OrtKeyValuePairs, which may be 0. */
void read_key_value_pairs(const struct runtime *runtime, struct map *map, word object);

/* The result points into the table. Returns false if that is incomplete or too large. */
bool write_pairs(struct pairs *pairs, const struct map *map);
