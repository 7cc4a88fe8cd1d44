/* Reads and checks the files of a bundle, as client/_common/bundle_format.py does.
 *
 * docs/reference/bundle-format.md specifies the format. Anyone may have written these files, so
 * nothing in them is trusted. Each function that returns false, or an absent value, has set
 * `problem`.
 */
#pragma once

#include "content.h"

/* A larger entry or index counts as damaged, so that no bundle can use up the app's memory. */
enum { MAX_BUNDLE_TEXT_BYTES = 16 << 20 };

/* Whether the folder is a bundle that this release can read. */
bool bundle_check_marker(const char *folder, struct text *problem);

/* Returns the entry if it matches its name and all its files lie in the bundle. It points into
 * `buffer`. */
json bundle_read_entry(const char *folder, const char *name, struct text *buffer,
                       struct text *problem);

bool bundle_check_sizes(const char *folder, json entry, struct text *problem);

/* Hashing a large artifact would cost what it saves. So the first function checks the graph unless
 * that is large, and the second checks all files if they are small together. */
bool bundle_check_graph(const char *folder, json entry, struct text *problem);
bool bundle_check_files(const char *folder, json entry, struct text *problem);

/* Whether a data file lies where ORT allows it: below the model's folder, or its target's. */
bool is_beside(const char *data, const char *model);

/* Reads a text file as it was written, even if git has changed its line ends. Sets errno if it
 * returns false. */
bool bundle_read_text(const char *path, struct text *text);
