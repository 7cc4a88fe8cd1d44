/* The two hash functions that the formats of bundles and ready records use. They are written here
 * because this library is loaded into other people's programs, and so links only libc. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* In lower-case hexadecimal, with a NUL at the end. */
struct digest {
    char hex[65];
};

static inline struct digest digest_of_bytes(const unsigned char *bytes, size_t count) {
    struct digest digest = {{0}};
    for (size_t i = 0; i < 2 * count; i++)
        digest.hex[i] = "0123456789abcdef"[i % 2 ? bytes[i / 2] % 16 : bytes[i / 2] / 16];
    return digest;
}

static inline struct digest digest_start(struct digest digest, size_t digits) {
    digest.hex[digits] = '\0';
    return digest;
}

struct sha256 {
    uint32_t state[8];
    uint64_t size;
    unsigned char block[64];
};

struct sha256 sha256_begin(void);
void sha256_add(struct sha256 *hash, const void *data, size_t size);
struct digest sha256_end(struct sha256 *hash);
struct digest sha256_of(const void *data, size_t size);

/* Adds data to each of two hashes. Where sha256_lanes returns 2, that is faster than two calls. */
void sha256_add_two(struct sha256 *hashes, const unsigned char *const *data, const size_t *sizes);
size_t sha256_lanes(void);

struct blake2b {
    uint64_t state[8], size;
    size_t digest_bytes, used;
    unsigned char block[128];
};

/* The digest has at most 32 bytes. */
struct blake2b blake2b_begin(size_t digest_bytes);
void blake2b_add(struct blake2b *hash, const void *data, size_t size);
struct digest blake2b_end(struct blake2b *hash);
