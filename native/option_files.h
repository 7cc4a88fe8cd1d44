/* Recognizes the options that name a file, and hashes such files.
 *
 * The rules are those of client/_common/protocol.py, toolchain_facts.py and option_digests.py.
 */
#pragma once

#include "map.h"

/* Whether this is the name or path of a shared library. */
bool is_library(const char *name);

/* Whether a provider option, by its name, gives a file that the provider reads. */
bool names_input_file(const char *option);

/* Adds the ask's custom-operator libraries, and the input files that its provider options name by
 * an absolute path. The paths are the names in `files`. */
void find_option_files(json ask, struct map *files);

/* Adds the fact that stands for a file's content. Returns false if the file cannot be read. */
bool add_file_digest(struct text *text, const char *path);
