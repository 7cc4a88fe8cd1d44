/* Where the cache folder and the settings are, and whether this user can use the folder.
 *
 * The rules are those of client/_common/paths.py. tests/native/test_both_clients.py compares them.
 */
#pragma once

#include "text.h"

/* Adds the absolute, normalized form of a path to an empty text. Symbolic links are kept, since a
 * model's external data lies beside the path as given. Returns false if the working folder is gone.
 */
bool add_absolute(struct text *text, const char *path);

/* The same after expanding a leading ~. */
bool add_absolute_with_home(struct text *text, const char *path);

/* These return false if the path depends on a home folder, or a working folder, that is missing. */
bool add_cache_folder(struct text *text);
bool add_config_file(struct text *text);

/* Whether there is no settings file. Only the daemon reads one, so only then are they known here.
 */
bool has_default_settings(void);

/* Returns true, and adds the reason, if no daemon of this user's can keep its store in `root`. */
bool is_unusable(const char *root, struct text *reason);

/* Creates a private folder, and any that are missing above it. Sets errno on failure. */
bool make_folder(const char *path);

/* Whether the folder is a store, or is empty enough to become one. */
bool is_ours_to_write(const char *root);
