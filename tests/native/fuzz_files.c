/* Damages one file of a bundle, or a ready record, at random, and looks for a hit as the library
 * does: fuzz_files SEED ROUNDS FOLDER FILE ASK MODEL OTHER_MODEL
 *
 * Names and checksums are mostly made to fit the damage, so that it reaches the code behind them.
 * It aborts if OTHER_MODEL, whose content was never exported, is served.
 */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "bundles.h"
#include "damage.h"
#include "files.h"
#include "hashes.h"
#include "records.h"

static const char *folder;
static int open_sessions;

static bool load(void *context, const char *graph, json options, const char *metadata,
                 struct text *error) {
    if (!starts_with(graph, folder) || strstr(graph, "/../") || open_sessions) abort();
    text_set(error, "refused");
    return open_sessions = below(8) > 0;
}

static void discard(void *context) {
    open_sessions--;
}

static bool is_served(const char *model, json ask, bool is_record) {
    if (is_record) {
        struct answer hit = {0};
        bool is_hit = record_find(folder, model, ask, &hit);
        answer_free(&hit);
        return is_hit;
    }
    scoped_text bytes = {0};
    scoped_text bundle = {0};
    scoped_text problem = {0};
    struct bundle_request request = {.path = model, .ask = ask, .load = load, .discard = discard};
    if (!below(4) && read_start(model, SIZE_MAX, &bytes)) {
        request.path = NULL;
        request.bytes = (struct bytes){(const unsigned char *)bytes.data, bytes.size};
    }
    bool is_hit = bundles_serve(&request, &bundle, &problem);
    if (open_sessions != is_hit || !problem.size != is_hit) abort();
    open_sessions = 0;
    return is_hit;
}

static void write_file(const char *path, const char *first_line, const char *text, size_t size) {
    FILE *file = fopen(path, "wb");
    if (first_line) fprintf(file, "%s\n", first_line);
    fwrite(text, 1, size, file);
    fclose(file);
}

int main(int argc, char **argv) {
    if (argc != 8) return 2;
    state = strtoull(argv[1], NULL, 10);
    setenv("ORTCACHE_BUNDLE", folder = argv[3], 1);
    const char *file = argv[4];
    json ask = json_parse(argv[5], strlen(argv[5]));
    scoped_text original = {0};
    if (!read_start(file, SIZE_MAX, &original) || unlink(file)) return 3;
    bool is_entry = strstr(file, "/entries/"), is_index = strstr(file, "/index/");
    bool is_record = strstr(file, "/ready-v1/");
    const char *body = is_index ? strchr(original.data, '\n') + 1 : original.data;
    scoped_string work = malloc(original.size + MAX_GROWTH);
    long hits = 0;
    for (long rounds = atol(argv[2]); rounds--;) {
        size_t size = damage(strcpy(work, body));
        struct digest digest = sha256_of(work, below(10) ? size : 0);
        scoped_text path = {0};
        text_add(&path, "%s", file);
        if (is_entry) {
            text_cut(&path, (size_t)(strrchr(file, '-') - file));
            text_add(&path, "-%s.json", digest_start(digest, 32).hex);
        }
        write_file(path.data, is_index ? digest.hex : NULL, work, size);
        hits += is_served(argv[6], ask, is_record);
        if (is_served(argv[7], ask, is_record)) abort();
        unlink(path.data);
    }
    write_file(file, NULL, original.data, original.size);
    printf("%ld\n", hits);
    return 0;
}
