/* Reads a bundle's index, and computes the clues that select its lines. See bundle_index.h. */
#include "bundle_index.h"

#include <stdlib.h>
#include <string.h>

#include "bundle_format.h"
#include "files.h"

/* Each clue is followed by a space. */
#define CLUE_WIDTH ((size_t)CLUE_DIGITS + 1)
#define CONTENT_WIDTH (MODEL_NAME * CLUE_WIDTH)
#define CLUES_WIDTH (CONTENT_WIDTH + CLUE_WIDTH)

const char *line_entry_name(const char *line) {
    return strrchr(line, ' ') + 1;
}

static int compare_strings(const void *one, const void *other) {
    return strcmp(*(const char *const *)one, *(const char *const *)other);
}

/* Returns what follows the first line, if that line is its SHA-256. */
static char *checked_body(const struct text *text) {
    char *end = text->size ? memchr(text->data, '\n', text->size) : NULL;
    if (!end) return NULL;
    *end++ = '\0';
    size_t size = text->size - (size_t)(end - text->data);
    return strcmp(text->data, sha256_of(end, size).hex) == 0 ? end : NULL;
}

void index_read(struct bundle_index *index, const char *folder, size_t model_size) {
    scoped_text path = {0};
    text_add(&path, "%s/" BUNDLE_INDEX "/%u.txt", folder, (unsigned long long)model_size);
    if (!bundle_read_text(text_of(&path), &index->text)) return;
    char *rest = checked_body(&index->text);
    size_t most = index->text.size / CLUES_WIDTH + 1, count = 0;
    index->lines.at = (const char **)calloc(most, sizeof(char *));
    index->names = (const char **)calloc(most, sizeof(char *));
    if (!index->lines.at || !index->names) return;
    for (const char *line; (line = strsep(&rest, "\n"));) {
        if (strlen(line) <= CLUES_WIDTH || !strchr(line + CLUES_WIDTH, ' ')) continue;
        index->names[count] = line_entry_name(line);
        index->lines.at[count++] = line;
    }
    index->lines.count = count;
    qsort((void *)index->names, count, sizeof(char *), compare_strings);
}

void index_free(struct bundle_index *index) {
    text_free(&index->text);
    free((void *)index->lines.at);
    free((void *)index->names);
    *index = (struct bundle_index){0};
}

bool index_has(const struct bundle_index *index, const char *entry_name) {
    return index->lines.count && bsearch((const void *)&entry_name, (const void *)index->names,
                                         index->lines.count, sizeof(char *), compare_strings);
}

bool line_has_clue(const char *line, enum clue which, struct digest clue) {
    return strncmp(line + which * CLUE_WIDTH, clue.hex, CLUE_DIGITS) == 0;
}

struct lines lines_with_clue(struct lines lines, enum clue which, struct digest clue) {
    size_t first = 0;
    while (first < lines.count && !line_has_clue(lines.at[first], which, clue)) first++;
    size_t end = first;
    while (end < lines.count && line_has_clue(lines.at[end], which, clue)) end++;
    return (struct lines){lines.at + first, end - first};
}

bool lines_are_of_one_content(struct lines lines) {
    return !lines.count || strncmp(lines.at[0], lines.at[lines.count - 1], CONTENT_WIDTH) == 0;
}

bool lines_are_all_slower(struct lines lines) {
    for (size_t i = 0; i < lines.count; i++)
        if (!starts_with(lines.at[i] + CLUES_WIDTH, INDEX_SLOWER)) return false;
    return true;
}

bool lines_have_one_named(struct lines lines, struct digest name) {
    const char *first = NULL;
    for (size_t i = 0; i < lines.count; i++) {
        if (!line_has_clue(lines.at[i], MODEL_NAME, name)) continue;
        if (first && strncmp(first, lines.at[i], CONTENT_WIDTH) != 0) return false;
        first = lines.at[i];
    }
    return first != NULL;
}

struct digest clue_of_name(const char *name) {
    return digest_start(sha256_of(name, strlen(name)), CLUE_DIGITS);
}

static void add_digest(struct sha256 *hash, struct digest digest) {
    sha256_add(hash, digest.hex, strlen(digest.hex));
}

static struct digest end_clue(struct sha256 *hash, struct content *const *files, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (files[i]->error) return (struct digest){{0}};
    return digest_start(sha256_end(hash), CLUE_DIGITS);
}

struct digest clue_of_probes(struct content *const *files, size_t count) {
    struct sha256 hash = sha256_begin();
    for (size_t i = 0; i < count; i++)
        if (files[i]->size > PROBED_BYTES)
            add_digest(&hash, content_sample(files[i], PROBES, PROBE_BYTES));
    return end_clue(&hash, files, count);
}

struct digest clue_of_hashes(struct contents *all, struct content *const *files, size_t count) {
    for (size_t i = 0; i < count; i++) content_request(all, files[i]);
    contents_start(all);
    contents_wait(all);
    struct sha256 hash = sha256_begin();
    for (size_t i = 0; i < count; i++)
        for (size_t piece = 0; piece < files[i]->piece_count; piece++)
            add_digest(&hash, files[i]->digests[piece]);
    return end_clue(&hash, files, count);
}
