/* BLAKE2b without a key, as RFC 7693 defines it. See hashes.h. */
#include <stdbool.h>
#include <string.h>

#include "hashes.h"

enum { BLOCK = 128, ROUNDS = 12 };

static const uint64_t initial[8] = {0x6a09e667f3bcc908, 0xbb67ae8584caa73b, 0x3c6ef372fe94f82b,
                                    0xa54ff53a5f1d36f1, 0x510e527fade682d1, 0x9b05688c2b3e6c1f,
                                    0x1f83d9abfb41bd6b, 0x5be0cd19137e2179};

/* The order in which each round takes the words of a block, in hexadecimal digits. */
static const uint64_t word_orders[10] = {0x0123456789abcdef, 0xea489fd61c02b753, 0xb8c052fdae367194,
                                         0x7931dcbe265a40f8, 0x905724afe1bc683d, 0x2c6a0b834d75fe19,
                                         0xc51fed4a0763928b, 0xdb7ec13950f4862a, 0x6fe9b308c2d714a5,
                                         0xa2847615fb9e3cd0};

static uint64_t rotate(uint64_t value, int bits) {
    return value >> bits | value << (64 - bits);
}

static void compress(struct blake2b *hash, bool is_last) {
    uint64_t words[16] = {0}, v[16];
    for (size_t i = 0; i < BLOCK; i++) words[i / 8] |= (uint64_t)hash->block[i] << 8 * (i % 8);
    memcpy(v, hash->state, sizeof hash->state);
    memcpy(v + 8, initial, sizeof initial);
    v[12] ^= hash->size;
    if (is_last) v[14] = ~v[14];
#pragma GCC unroll 12
    for (size_t round = 0; round < ROUNDS; round++) {
        /* `v` is a matrix of 4 by 4. A round mixes its four columns and then its four diagonals. */
#pragma GCC unroll 8
        for (size_t i = 0; i < 8; i++) {
            size_t slope = i / 4;
            uint64_t *a = &v[i % 4], *b = &v[4 + (i + slope) % 4], *c = &v[8 + (i + 2 * slope) % 4],
                     *d = &v[12 + (i + 3 * slope) % 4];
            uint64_t two_digits = word_orders[round % 10] >> (56 - 8 * i);
            *a += *b + words[(two_digits >> 4) % 16];
            *d = rotate(*d ^ *a, 32);
            *c += *d;
            *b = rotate(*b ^ *c, 24);
            *a += *b + words[two_digits % 16];
            *d = rotate(*d ^ *a, 16);
            *c += *d;
            *b = rotate(*b ^ *c, 63);
        }
    }
    for (size_t i = 0; i < 8; i++) hash->state[i] ^= v[i] ^ v[i + 8];
    memset(hash->block, 0, BLOCK);
    hash->used = 0;
}

struct blake2b blake2b_begin(size_t digest_bytes) {
    struct blake2b hash = {.digest_bytes = digest_bytes};
    memcpy(hash.state, initial, sizeof initial);
    hash.state[0] ^= 0x01010000 | digest_bytes; /* the parameters for sequential hashing */
    return hash;
}

void blake2b_add(struct blake2b *hash, const void *data, size_t size) {
    for (const unsigned char *at = data; size;) {
        /* A full block waits for more input, since the last one is compressed differently. */
        if (hash->used == BLOCK) compress(hash, false);
        size_t count = size < BLOCK - hash->used ? size : BLOCK - hash->used;
        memcpy(hash->block + hash->used, at, count);
        hash->used += count;
        hash->size += count;
        at += count;
        size -= count;
    }
}

struct digest blake2b_end(struct blake2b *hash) {
    unsigned char bytes[32];
    compress(hash, true);
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (unsigned char)(hash->state[i / 8] >> 8 * (i % 8));
    return digest_of_bytes(bytes, hash->digest_bytes);
}
