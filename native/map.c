/* A table of strings, searched linearly. See map.h. */
#include "map.h"

#include <stdlib.h>
#include <string.h>

/* Real tables have a few dozen entries. This keeps a damaged file from costing quadratic time. */
enum { MAX_PAIRS = 4096 };

static struct pair *find(const struct map *map, const char *name) {
    FOR_EACH_PAIR(pair, map) {
        if (strcmp(pair->name, name) == 0) return pair;
    }
    return NULL;
}

const char *map_get(const struct map *map, const char *name) {
    const struct pair *pair = find(map, name);
    return pair ? pair->value : NULL;
}

void map_append(struct map *map, const char *name, const char *value) {
    struct pair added = {name ? strdup(name) : NULL, value ? strdup(value) : NULL};
    bool fits = added.name && added.value && map->count < MAX_PAIRS;
    struct pair *grown = fits ? realloc(map->pairs, (map->count + 1) * sizeof *grown) : NULL;
    if (grown) {
        map->pairs = grown;
        map->pairs[map->count++] = added;
    } else {
        map->failed = true;
        free(added.name);
        free(added.value);
    }
}

void map_set(struct map *map, const char *name, const char *value) {
    struct pair *pair = name ? find(map, name) : NULL;
    char *copy = pair && value ? strdup(value) : NULL;
    if (!pair) {
        map_append(map, name, value);
    } else if (!copy) {
        map->failed = true;
    } else {
        free(pair->value);
        pair->value = copy;
    }
}

void map_set_under(struct map *map, const char *prefix, const char *name, const char *value) {
    scoped_text joined = {0};
    if (name) text_add(&joined, "%s%s", prefix, name);
    map_set(map, name && !joined.failed ? text_of(&joined) : NULL, value);
}

void map_set_all(struct map *map, const char *prefix, const struct map *others) {
    if (others->failed) map->failed = true;
    FOR_EACH_PAIR(pair, others) map_set_under(map, prefix, pair->name, pair->value);
}

void map_remove(struct map *map, struct pair *pair) {
    free(pair->name);
    free(pair->value);
    map->count--;
    memmove(pair, pair + 1, (size_t)(map->pairs + map->count - pair) * sizeof *pair);
}

static int compare_pairs(const void *one, const void *other) {
    const struct pair *a = one, *b = other;
    int by_name = strcmp(a->name, b->name);
    return by_name ? by_name : strcmp(a->value, b->value);
}

void map_merge(struct map *map) {
    if (!map->count) return;
    qsort(map->pairs, map->count, sizeof *map->pairs, compare_pairs);
    struct map merged = {.failed = map->failed};
    scoped_text values = {0};
    FOR_EACH_PAIR(pair, map) {
        if (pair == map->pairs || strcmp(pair[-1].name, pair->name) != 0)
            text_set(&values, "%s", pair->value);
        else if (strcmp(pair[-1].value, pair->value) != 0)
            text_add(&values, ", %s", pair->value);
        map_set(&merged, pair->name, values.failed ? NULL : text_of(&values));
    }
    map_free(map);
    *map = merged;
}

bool map_equal(const struct map *one, const struct map *other) {
    if (one->failed || other->failed || one->count != other->count) return false;
    FOR_EACH_PAIR(pair, one) {
        const char *value = map_get(other, pair->name);
        if (!value || strcmp(value, pair->value) != 0) return false;
    }
    return true;
}

static char *as_python_prints(json value) {
    if (json_is(value, "true")) return strdup("True");
    if (json_is(value, "false")) return strdup("False");
    if (*value.at == '"') return json_string(value);
    return strndup(value.at, (size_t)(value.end - value.at));
}

void map_read(struct map *map, const char *prefix, json object) {
    for (json name, value; !map->failed && json_next(&object, &name, &value);) {
        char *key = json_string(name), *text = as_python_prints(value);
        map_set_under(map, prefix, key, text);
        free(key);
        free(text);
    }
}

void map_write(const struct map *map, struct text *text) {
    if (map->failed) text->failed = true;
    text_add(text, "{");
    FOR_EACH_PAIR(pair, map) {
        text_separate(text);
        text_add(text, "%q:%q", pair->name, pair->value);
    }
    text_add(text, "}");
}

void map_free(struct map *map) {
    while (map->count) map_remove(map, &map->pairs[map->count - 1]);
    free(map->pairs);
    *map = (struct map){0};
}
