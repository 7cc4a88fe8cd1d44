/* Reads lines of {"entry": ..., "ask": ...}, and prints for each the reason why the entry does not
 * serve, or else its load options. With an argument, it prints the digests of that file instead. */
#include <stdio.h>
#include <stdlib.h>

#include "facts.h"
#include "files.h"
#include "hashes.h"

/* Each start of the file is hashed in two parts, and with SHA-256 also the rest of the file. */
static void print_digests(const char *path) {
    scoped_text data = {0};
    read_start(path, SIZE_MAX, &data);
    for (size_t size = 0; size <= data.size; size++) {
        struct sha256 sha[] = {sha256_begin(), sha256_begin()};
        struct blake2b blake = blake2b_begin(16);
        const unsigned char *start = (const unsigned char *)data.data;
        size_t cut = size / 3;
        sha256_add_two(sha, (const unsigned char *[]){start, start + size},
                       (size_t[]){cut, data.size - size});
        sha256_add(&sha[0], start + cut, size - cut);
        blake2b_add(&blake, start, cut);
        blake2b_add(&blake, start + cut, size - cut);
        printf("%s %s %s\n", sha256_end(&sha[0]).hex, sha256_end(&sha[1]).hex,
               blake2b_end(&blake).hex);
    }
}

int main(int argc, char **argv) {
    if (argc > 1) return print_digests(argv[1]), 0;
    scoped_string line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        json job = json_parse(line, (size_t)size);
        struct mismatch mismatch = {0};
        scoped_text result = {0};
        if (entry_serves(json_get(job, "entry"), json_get(job, "ask"), &mismatch))
            add_load_options(&result, json_get(job, "entry"), json_get(job, "ask"));
        else
            text_add(&result, "%q", text_of(&mismatch.reason));
        puts(text_of(&result));
        text_free(&mismatch.reason);
    }
    return 0;
}
