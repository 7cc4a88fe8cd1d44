/* The store's copies of models that were passed as bytes. A copy is then a model like any other.
 *
 * A copy is named by its size, a sample of its bytes, and their CRC-32. To find it, the bytes are
 * compared with each copy of that size and sample. The CRC is computed only to store one.
 * client/_resolvers/copies.py does the same, and both clients use the same copies.
 */
#pragma once

#include <stdint.h>

#include "json.h"
#include "text.h"

struct bytes {
    const unsigned char *data;
    size_t size;
};

/* The file of a model, and its signature as JSON. For a copy, that is the signature that it had
 * while it was compared. */
struct model_file {
    struct text path, signature;
};

/* Looks for a copy of the bytes in the cache folder `root`. Fills `copy` only if there is one. */
bool copy_find(const char *root, struct bytes model, struct model_file *copy);

/* Returns the number for the name of a new copy, which is the CRC-32 of the bytes. */
uint32_t copy_number(struct bytes model);

/* Sets `name` to the name of a new copy, and returns whether that is in the list `names`. */
bool copy_is_listed(struct bytes model, uint32_t number, json names, struct text *name);

/* Writes a copy. Returns NULL after filling `copy`, or else the reason why there is none. */
const char *copy_store(const char *root, struct bytes model, uint32_t number,
                       struct model_file *copy);
