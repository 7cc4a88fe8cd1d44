/* Helpers for files and environment variables. Signatures are those of client/signature.py. */
#pragma once

#include <sys/stat.h>

#include "text.h"

#define COUNT(array) (sizeof(array) / sizeof(*(array)))

/* Adds a file's stat signature as JSON, or null if there is no such file. */
void add_signature(struct text *text, const char *path);
void add_stat(struct text *text, const struct stat *found);

bool add_absolute(struct text *text, const char *path);

/* Moves a descriptor above the standard streams, which the app may have closed and still write to.
 * Passes -1 through. */
int above_standard_streams(int fd);

/* Opens a file in a folder without following a link or blocking. A new file is private. */
int open_in(const char *folder, const char *name, int flags);

/* Adds the last few kilobytes of a file in a folder. Returns false if it cannot be read. */
bool read_end(const char *folder, const char *name, struct text *text);

/* Appends in one write. Fails where RLIMIT_FSIZE would otherwise end the app with SIGXFSZ. */
bool write_within_limit(int fd, const char *bytes, size_t count);

/* Whether this user owns the path, and nobody else has any right to it. */
bool is_private(const char *path);

/* Its value, or NULL if it is unset or empty. */
const char *variable(const char *name);
/* Whether the variable is set, and not to 0, false or no. */
bool is_on(const char *name);
/* Whether it is 1, true, yes or on, for a switch where a misspelling must mean no. */
bool is_surely_on(const char *name);
bool starts_with(const char *string, const char *prefix);
