/* Reads and writes ORT's arrays of options. See pairs.h. */
#include "pairs.h"

void read_pairs(struct map *map, const word *keys_values_count) {
    const char *const *keys = (const char *const *)keys_values_count[0];
    const char *const *values = (const char *const *)keys_values_count[1];
    for (size_t i = 0; i < keys_values_count[2]; i++)
        if (keys[i]) map_set(map, keys[i], values[i]);
}

void read_key_value_pairs(const struct runtime *runtime, struct map *map, word object) {
    word found[3] = {0};
    if (object)
        ORT(runtime, GetKeyValuePairs, object, (word)&found[0], (word)&found[1], (word)&found[2]);
    read_pairs(map, found);
}

bool write_pairs(struct pairs *pairs, const struct map *map) {
    if (map->failed || map->count > MAX_PROVIDER_OPTIONS) return false;
    for (size_t i = 0; i < map->count; i++) {
        pairs->keys[i] = map->pairs[i].name;
        pairs->values[i] = map->pairs[i].value;
    }
    pairs->count = map->count;
    return true;
}
