/* Where the cache folder and the settings are, and whether this user can use the folder.
 *
 * The answers and their wording are those of client/paths.py.
 */
#pragma once

#include "text.h"

/* Files in the cache folder that apps write while no daemon runs. */
#define JOURNAL "journal-v1"
#define START_LOG "start.log"

#define NO_STORE_HINT "set ORTCACHE_DIR to a writable folder of this user's"

/* These return false if the path depends on a home folder, or a working folder, that is missing. */
bool add_cache_folder(struct text *text);
bool add_config_file(struct text *text);

/* Returns true, and adds the reason, if no daemon of this user's can keep its store in `root`. */
bool is_unusable(const char *root, struct text *reason);

/* Creates a private folder, and any that are missing above it. Sets errno on failure. */
bool make_folder(const char *path);

/* Whether the folder is a store, or is empty enough to become one. */
bool is_ours_to_write(const char *root);
