/* Finds a hit while no daemon runs, in the ready records that the daemon has left.
 *
 * A record lists a model's files with their signatures, and has an entry for each of its CPU
 * artifacts. Both clients use the same records, which client/_resolvers/records.py explains.
 */
#pragma once

#include "answer.h"

/* Returns true after filling `hit` with the answer that the daemon would give. `root` is the cache
 * folder, and `path` the model's. */
bool record_find(const char *root, const char *path, json ask, struct answer *hit);
