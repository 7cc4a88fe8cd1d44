/* A small table of strings by name, for options and facts. It keeps the order of insertion.
 *
 * If memory runs out, a name or value is NULL, or the table grows beyond a few thousand entries,
 * `failed` is set and stays set. So a caller needs to check only once, at the end.
 */
#pragma once

#include "text.h"

struct pair {
    char *name, *value;
};

struct map {
    struct pair *pairs;
    size_t count;
    bool failed;
};

void map_free(struct map *map);
/* A variable of this type is freed when it goes out of scope, and must be initialized. */
#define scoped_map __attribute__((cleanup(map_free))) struct map
#define FOR_EACH_PAIR(at, map) \
    for (struct pair * (at) = (map)->pairs; (at) && (at) < (map)->pairs + (map)->count; (at)++)

/* Returns the value, or NULL if there is none. */
const char *map_get(const struct map *map, const char *name);

/* These copy their strings. The second joins the prefix and the name. */
void map_set(struct map *map, const char *name, const char *value);
void map_set_under(struct map *map, const char *prefix, const char *name, const char *value);
void map_set_all(struct map *map, const char *prefix, const struct map *others);
void map_remove(struct map *map, struct pair *pair);

/* Adds a further value for a name. Call map_merge after the last one. */
void map_append(struct map *map, const char *name, const char *value);
/* Sorts by name, and joins the distinct values of each name in sorted order, with ", ". */
void map_merge(struct map *map);

/* A table that has failed is equal to none. */
bool map_equal(const struct map *one, const struct map *other);

/* Sets the members of a JSON object. Numbers and booleans become the text that Python prints. */
void map_read(struct map *map, const char *prefix, json object);
/* Adds the table as a JSON object. */
void map_write(const struct map *map, struct text *text);
