/* Reads a model's ready record, and matches its entries. See records.h. */
#include "records.h"

#include <string.h>

#include "constants.h"
#include "facts.h"
#include "files.h"
#include "hashes.h"
#include "holds.h"

enum { MAX_RECORD_BYTES = 16 << 20, NAME_BYTES = 16 };

static bool read_record(const char *root, const char *path, struct text *buffer) {
    struct blake2b hash = blake2b_begin(NAME_BYTES);
    blake2b_add(&hash, path, strlen(path));
    scoped_text file = {0};
    text_add(&file, "%s/" RECORDS_FOLDER "/%s.json", root, blake2b_end(&hash).hex);
    return read_start(text_of(&file), MAX_RECORD_BYTES, buffer);
}

/* A copy of a store has other signatures, and an earlier release may have judged otherwise. */
static bool is_of_this_store(json record, const char *root) {
    struct stat found;
    scoped_string version = json_string(json_get(record, "version"));
    if (!version || strverscmp(version, ORTCACHE_VERSION) < 0 || stat(root, &found)) return false;
    const unsigned long long identity[] = {found.st_dev, found.st_ino, RECORD_FORMAT};
    json rest = json_get(record, "store"), number;
    for (size_t i = 0; i < COUNT(identity); i++)
        if (!json_next(&rest, NULL, &number) || json_count(number) != identity[i]) return false;
    return !json_next(&rest, NULL, &number);
}

static bool are_unchanged(json files) {
    return json_first(files).at && !has_changed_file(files, NULL);
}

static bool read_hit(json entry, json ask, struct answer *hit) {
    scoped_text reply = {0};
    text_add(&reply, "{\"state\":\"hit\",\"files\":");
    text_add_json(&reply, json_get(entry, "files"));
    text_add(&reply, ",\"load_options\":");
    add_load_options(&reply, entry, ask);
    for (json rest = json_get(entry, "reply"), name, value; json_next(&rest, &name, &value);) {
        text_add(&reply, ",");
        text_add_json(&reply, name);
        text_add(&reply, ":");
        text_add_json(&reply, value);
    }
    text_add(&reply, "}");
    /* Only the daemon can judge an artifact on which a process has died. */
    if (answer_read(hit, text_as_json(&reply)) && !holds_show_crash(hit)) return true;
    answer_free(hit);
    return false;
}

bool record_find(const char *root, const char *path, json ask, struct answer *hit) {
    scoped_text buffer = {0};
    /* A record names files that the app will load, so nobody else may be able to write it. */
    if (!is_private(root) || !read_record(root, path, &buffer)) return false;
    json record = text_as_json(&buffer);
    if (!is_of_this_store(record, root) || !json_is_string(json_get(record, "path"), path) ||
        !are_unchanged(json_get(record, "model")))
        return false;
    for (json rest = json_get(record, "entries"), entry; json_next(&rest, NULL, &entry);)
        if (entry_serves(entry, ask, NULL) && are_unchanged(json_get(entry, "files")))
            return read_hit(entry, ask, hit);
    return false;
}
