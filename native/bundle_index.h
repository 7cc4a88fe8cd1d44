/* The index of a bundle, which leads to a model's entries among those of many fine-tunes.
 *
 * It has a line for each entry, which starts with clues to the model's content. It is only a hint.
 * client/_common/bundle_index.py explains it, and docs/reference/bundle-format.md specifies the
 * format.
 */
#pragma once

#include "content.h"

/* The fields at the start of a line. */
enum clue { MODEL_PROBE, MODEL_HASH, DATA_PROBE, DATA_HASH, MODEL_NAME };

/* Some consecutive lines of an index, in sorted order. */
struct lines {
    const char **at;
    size_t count;
};

struct bundle_index {
    struct text text;
    struct lines lines;
    /* The names of the entries, sorted. */
    const char **names;
};

/* Reads the index for models of this size. It has no lines if its file is missing or damaged. */
void index_read(struct bundle_index *index, const char *folder, size_t model_size);
void index_free(struct bundle_index *index);
bool index_has(const struct bundle_index *index, const char *entry_name);

const char *line_entry_name(const char *line);
bool line_has_clue(const char *line, enum clue which, struct digest clue);

/* The lines must agree in all earlier clues. */
struct lines lines_with_clue(struct lines lines, enum clue which, struct digest clue);
bool lines_are_of_one_content(struct lines lines);
bool lines_are_all_slower(struct lines lines);

/* Whether some lines have this MODEL_NAME, and all of those are of one content. */
bool lines_have_one_named(struct lines lines, struct digest name);

struct digest clue_of_name(const char *name);

/* These return an empty clue if a file cannot be read. The second hashes the files whole. */
struct digest clue_of_probes(struct content *const *files, size_t count);
struct digest clue_of_hashes(struct contents *all, struct content *const *files, size_t count);
