/* Helpers for files, names, time and environment variables.
 *
 * A signature is the part of a file's stat that shows a change, as in client/_common/signature.py.
 */
#pragma once

#include <sys/stat.h>
#include <time.h>

#include "text.h"

#define COUNT(array) (sizeof(array) / sizeof(*(array)))

double read_clock(clockid_t clock);
long monotonic_seconds(void);

/* Adds a file's stat signature as JSON, or null if there is no such file. */
void add_signature(struct text *text, const char *path);
void add_stat(struct text *text, const struct stat *found);

/* Takes a list of [path, signature] pairs, and returns whether any file has another signature
 * here. If so, it adds the first such path to `path`. A malformed pair counts as a change. */
bool has_changed_file(json files, struct text *path);

bool is_regular_file(const char *path);

/* Moves a descriptor above the standard streams, which the app may have closed and still write to.
 * Passes -1 through. */
int above_standard_streams(int fd);

/* Opens a file in a folder without following a link or blocking. A new file is private. */
int open_in(const char *folder, const char *name, int flags);

/* Opens a regular file, following links. Returns -1 with errno set for anything else. */
int open_to_read(const char *path);

/* Like malloc, for a multiple of 64 bytes that a large file is read into. Its alignment avoids the
 * slow addresses that client/_common/buffers.py describes. */
void *read_buffer(size_t size);

/* Adds up to `limit` bytes from the start of a regular file. Sets errno if it returns false. */
bool read_start(const char *path, size_t limit, struct text *text);

/* Adds the last few kilobytes of a file in a folder. Returns false if it cannot be read. */
bool read_end(const char *folder, const char *name, struct text *text);

/* Appends in one write. Fails where RLIMIT_FSIZE would otherwise end the app with SIGXFSZ. */
bool write_within_limit(int fd, const char *bytes, size_t count);

/* Whether this user owns the path, and nobody else has any right to it. */
bool is_private(const char *path);

/* Returns the value of an environment variable, or NULL if it is unset or empty. */
const char *variable(const char *name);

/* These read ORTCACHE_DISABLE and ORTCACHE_BYTES as client/_common/environment.py does. */
bool is_disabled(void);
bool may_copy_bytes(void);

bool starts_with(const char *string, const char *prefix);
bool ends_with(const char *string, const char *suffix);
bool has_any_prefix(const char *string, const char *const *prefixes, size_t count);
bool contains_any(const char *string, const char *const *words, size_t count);

/* Adds the string with its ASCII letters in lower case. libc's functions depend on the locale. */
void add_lower_case(struct text *text, const char *string);

const char *base_name(const char *path);
/* Adds a path as it is if that is absolute, and otherwise below the working folder. */
void add_in_working_folder(struct text *text, const char *path);
/* Adds the folder of an absolute path. */
void add_folder_of(struct text *text, const char *path);

/* Whether the path ends with the extension, in any case. Give it in lower case, with its dot. */
bool has_extension(const char *path, const char *extension);
