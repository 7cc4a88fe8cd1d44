/* Finds and writes copies of models that were passed as bytes. See copies.h. */
#include "copies.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "constants.h"
#include "files.h"
#include "paths.h"

#define CRC_POLYNOMIAL 0xEDB88320U
enum { CRC_STRIDE = 8 };

/* Computes zlib's CRC-32, eight bytes at a time ("slicing by 8"). */
uint32_t copy_number(struct bytes model) {
    uint32_t tables[CRC_STRIDE][256];
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int table = 0; table < CRC_STRIDE; table++) {
            for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (crc & 1 ? CRC_POLYNOMIAL : 0);
            tables[table][byte] = crc;
        }
    }
    uint32_t crc = UINT32_MAX;
    const unsigned char *at = model.data, *end = model.data + model.size;
    for (; end - at >= CRC_STRIDE; at += CRC_STRIDE) {
        crc = tables[7][(crc ^ at[0]) & 0xFF] ^ tables[6][((crc >> 8) ^ at[1]) & 0xFF] ^
              tables[5][((crc >> 16) ^ at[2]) & 0xFF] ^ tables[4][(crc >> 24) ^ at[3]] ^
              tables[3][at[4]] ^ tables[2][at[5]] ^ tables[1][at[6]] ^ tables[0][at[7]];
    }
    for (; at < end; at++) crc = (crc >> 8) ^ tables[0][(crc ^ *at) & 0xFF];
    return ~crc;
}

/* Adds "<size>-<sample>-", with which the names of all similar models start. */
static void add_stem(struct text *stem, struct bytes model) {
    uint32_t sample = 0;
    for (size_t i = 0; i < COPY_SAMPLES; i++)
        sample = sample * 257 + model.data[i * model.size / COPY_SAMPLES];
    text_add(stem, "%u-%u-", (unsigned long long)model.size, (unsigned long long)sample);
}

/* Compares block by block, starting with number `*first_block` and wrapping around. If a block
 * differs, its number is left in `*first_block`. */
static bool has_content(int fd, struct bytes model, size_t *first_block) {
    unsigned char *buffer = read_buffer(COPY_BLOCK_BYTES);
    if (!buffer) return false;
    size_t block_count = (model.size + COPY_BLOCK_BYTES - 1) / COPY_BLOCK_BYTES;
    bool is_same = true;
    for (size_t i = 0; is_same && i < block_count; i++) {
        size_t block = (*first_block + i) % block_count, offset = block * COPY_BLOCK_BYTES;
        size_t length = block == block_count - 1 ? model.size - offset : COPY_BLOCK_BYTES;
        is_same = pread(fd, buffer, length, (off_t)offset) == (ssize_t)length &&
                  memcmp(buffer, model.data + offset, length) == 0;
        if (!is_same) *first_block = block;
    }
    free(buffer);
    return is_same;
}

/* Whether this file in the folder equals the model. `found` gets its stat from before the read. */
static bool equals_model(const char *folder, const char *name, struct bytes model,
                         size_t *first_block, struct stat *found) {
    int fd = open_in(folder, name, O_RDONLY);
    if (fd < 0) return false;
    bool is_same = fstat(fd, found) == 0 && (size_t)found->st_size == model.size &&
                   has_content(fd, model, first_block);
    close(fd);
    return is_same;
}

bool copy_find(const char *root, struct bytes model, struct model_file *copy) {
    struct text folder = {0}, stem = {0};
    text_add(&folder, "%s/" COPIES_FOLDER, root);
    add_stem(&stem, model);
    DIR *listing = opendir(text_of(&folder));
    /* Fine-tunes of one model mostly differ in the same place. So the block in which the last copy
     * differed is compared first, and any number of them cost little more than one. */
    size_t first_block = 0;
    bool is_found = false;
    while (listing && !is_found) {
        const struct dirent *file = readdir(listing);
        if (!file) break;
        struct stat found;
        is_found = starts_with(file->d_name, text_of(&stem)) &&
                   equals_model(text_of(&folder), file->d_name, model, &first_block, &found);
        if (is_found) {
            text_add(&copy->path, "%s/%s", text_of(&folder), file->d_name);
            add_stat(&copy->signature, &found);
        }
    }
    if (listing) closedir(listing);
    text_free(&folder);
    text_free(&stem);
    return is_found;
}

static void set_name(struct text *name, struct bytes model, unsigned long long number) {
    text_cut(name, 0);
    add_stem(name, model);
    text_add(name, "%u.onnx", number);
}

bool copy_is_listed(struct bytes model, uint32_t number, json names, struct text *name) {
    struct text quoted = {0};
    set_name(name, model, number);
    text_add(&quoted, "%q", text_of(name));
    bool is_found = false;
    for (json listed; !is_found && json_next(&names, NULL, &listed);)
        is_found = json_is(listed, text_of(&quoted));
    text_free(&quoted);
    return is_found;
}

static bool write_all(int fd, struct bytes model) {
    for (size_t done = 0; done < model.size;) {
        ssize_t count = write(fd, model.data + done, model.size - done);
        if (count == 0 || (count < 0 && errno != EINTR)) return false;
        if (count > 0) done += (size_t)count;
    }
    return true;
}

/* Gives the written file its name. A link replaces nothing, such as the same bytes that another
 * process has just stored. If other bytes have the name, the next number is tried. */
static void link_to_free_name(const char *partial, const char *folder, struct bytes model,
                              uint32_t first_number) {
    struct text name = {0}, path = {0};
    for (unsigned long long number = first_number;; number++) {
        set_name(&name, model, number);
        text_cut(&path, 0);
        text_add(&path, "%s/%s", folder, text_of(&name));
        if (name.failed || link(partial, text_of(&path)) == 0 || errno != EEXIST) break;
        size_t first_block = 0;
        struct stat found;
        if (equals_model(folder, text_of(&name), model, &first_block, &found)) break;
    }
    text_free(&name);
    text_free(&path);
}

const char *copy_store(const char *root, struct bytes model, uint32_t number,
                       struct model_file *copy) {
    /* A write beyond this limit would end the app with SIGXFSZ. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) || model.size > limit.rlim_cur)
        return REASON_OVER_FILE_LIMIT;

    struct text folder = {0}, partial = {0};
    text_add(&folder, "%s/" COPIES_FOLDER, root);
    text_add(&partial, "%s/.XXXXXX", text_of(&folder));
    int fd = -1;
    if (!partial.failed && make_folder(text_of(&folder))) fd = mkostemp(partial.data, O_CLOEXEC);
    if (fd >= 0) {
        /* In an app that has closed its standard streams, output must not end up in the copy. */
        fd = above_standard_streams(fd);
        bool is_written = fd >= 0 && write_all(fd, model);
        if (fd >= 0 && close(fd) != 0) is_written = false;
        if (is_written) link_to_free_name(partial.data, text_of(&folder), model, number);
        unlink(partial.data);
    }
    text_free(&folder);
    text_free(&partial);
    /* The signature is taken only now, because removing the first name has changed it. */
    return copy_find(root, model, copy) ? NULL : REASON_NOT_WRITTEN;
}
