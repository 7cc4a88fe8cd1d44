/* Finds and hashes the files that options name. See option_files.h. */
#include "option_files.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "constants.h"
#include "files.h"
#include "hashes.h"

enum { BLOCK_BYTES = 64 << 10, DIGEST_BYTES = 16 };

bool is_library(const char *name) {
    scoped_text lower = {0};
    add_lower_case(&lower, name);
    for (const char *at = text_of(&lower); (at = strstr(at, ".so"));) {
        at += strlen(".so");
        if (!*at || (at[0] == '.' && at[1] && !at[strspn(at, ".0123456789")])) return true;
    }
    return has_extension(name, ".dylib") || has_extension(name, ".dll");
}

bool names_input_file(const char *option) {
    static const char *const endings[] = {FILE_OPTION_ENDINGS};
    static const char *const output_words[] = {OUTPUT_OPTION_WORDS};
    scoped_text lower = {0};
    add_lower_case(&lower, option);
    for (size_t i = 0; i < COUNT(endings); i++)
        if (ends_with(text_of(&lower), endings[i]))
            return !contains_any(text_of(&lower), output_words, COUNT(output_words));
    return false;
}

void find_option_files(json ask, struct map *files) {
    for (json rest = json_get(ask, "custom_ops"), one; json_next(&rest, NULL, &one);) {
        scoped_string path = json_string(one);
        map_set(files, path, "");
    }
    for (json rest = json_get(ask, "providers"), one; json_next(&rest, NULL, &one);) {
        scoped_map options = {0};
        map_read(&options, "", json_get(one, "options"));
        FOR_EACH_PAIR(option, &options) {
            if (option->value[0] == '/' && names_input_file(option->name))
                map_set(files, option->value, "");
        }
    }
}

bool add_file_digest(struct text *text, const char *path) {
    int fd = open_to_read(path);
    if (fd < 0) return false;
    struct blake2b hash = blake2b_begin(DIGEST_BYTES);
    char *block = read_buffer(BLOCK_BYTES);
    ssize_t count = -1;
    while (block && (count = read(fd, block, BLOCK_BYTES)) > 0)
        blake2b_add(&hash, block, (size_t)count);
    free(block);
    close(fd);
    if (count == 0) text_add(text, "content %s", blake2b_end(&hash).hex);
    return count == 0;
}
