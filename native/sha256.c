/* SHA-256, as FIPS 180-4 defines it. See hashes.h.
 *
 * A bundle's hit hashes the whole model, so this uses the CPU's SHA instructions if it has them.
 * They are about five times as fast as plain C.
 */
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>

#include "hashes.h"

/* Tests define WITHOUT_SHA_INSTRUCTIONS, to run the plain code on any CPU. */
#if defined(__x86_64__) && !defined(WITHOUT_SHA_INSTRUCTIONS)
#define X86_INSTRUCTIONS
#include <cpuid.h>
#include <immintrin.h>
#elif defined(__aarch64__) && !defined(__clang__) && !defined(WITHOUT_SHA_INSTRUCTIONS)
#define ARM_INSTRUCTIONS
#include <arm_neon.h>
#include <sys/auxv.h>
#endif

enum { BLOCK = 64, ROUNDS = 64 };

static const uint32_t round_constants[ROUNDS] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

static uint32_t rotate(uint32_t value, int bits) {
    return value >> bits | value << (32 - bits);
}

static void compress_plainly(uint32_t *state, const unsigned char *data, size_t blocks) {
    for (; blocks--; data += BLOCK) {
        uint32_t w[16], a = state[0], b = state[1], c = state[2], d = state[3], e = state[4],
                        f = state[5], g = state[6], h = state[7];
#pragma GCC unroll 64
        for (size_t i = 0; i < ROUNDS; i++) {
            if (i < 16) {
                w[i] = (uint32_t)data[4 * i] << 24 | (uint32_t)data[4 * i + 1] << 16 |
                       (uint32_t)data[4 * i + 2] << 8 | data[4 * i + 3];
            } else {
                uint32_t x = w[(i - 15) % 16], y = w[(i - 2) % 16];
                w[i % 16] += (rotate(x, 7) ^ rotate(x, 18) ^ x >> 3) + w[(i - 7) % 16] +
                             (rotate(y, 17) ^ rotate(y, 19) ^ y >> 10);
            }
            uint32_t first = h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) +
                             (g ^ (e & (f ^ g))) + round_constants[i] + w[i % 16];
            uint32_t second =
                (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + ((a & b) | (c & (a | b)));
            h = g, g = f, f = e, e = d + first, d = c, c = b, b = a, a = first + second;
        }
        const uint32_t result[] = {a, b, c, d, e, f, g, h};
        for (size_t i = 0; i < 8; i++) state[i] += result[i];
    }
}

#if defined(X86_INSTRUCTIONS)
#define WITH_SHA __attribute__((target("sha,sse4.1")))

/* The instructions keep the state as the words (a, b, e, f) and (c, d, g, h). `w` holds the last 16
 * words of the message schedule. */
struct lane {
    __m128i abef, cdgh, w[4];
};

WITH_SHA static inline void four_rounds(struct lane *lane, const unsigned char *block, size_t i) {
    const __m128i byte_order = _mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3);
    __m128i *w = lane->w;
    if (i < 4) {
        w[i] = _mm_shuffle_epi8(_mm_loadu_si128((const void *)(block + 16 * i)), byte_order);
    } else {
        __m128i sum = _mm_add_epi32(_mm_sha256msg1_epu32(w[i % 4], w[(i + 1) % 4]),
                                    _mm_alignr_epi8(w[(i + 3) % 4], w[(i + 2) % 4], 4));
        w[i % 4] = _mm_sha256msg2_epu32(sum, w[(i + 3) % 4]);
    }
    __m128i input = _mm_add_epi32(w[i % 4], _mm_loadu_si128((const void *)&round_constants[4 * i]));
    lane->cdgh = _mm_sha256rnds2_epu32(lane->cdgh, lane->abef, input);
    lane->abef = _mm_sha256rnds2_epu32(lane->abef, lane->cdgh, _mm_srli_si128(input, 8));
}

WITH_SHA static inline struct lane begin_lane(const uint32_t *state) {
    return (struct lane){
        .abef = _mm_set_epi32((int)state[0], (int)state[1], (int)state[4], (int)state[5]),
        .cdgh = _mm_set_epi32((int)state[2], (int)state[3], (int)state[6], (int)state[7])};
}

WITH_SHA static inline void end_block(struct lane *lane, const struct lane *before) {
    lane->abef = _mm_add_epi32(lane->abef, before->abef);
    lane->cdgh = _mm_add_epi32(lane->cdgh, before->cdgh);
}

WITH_SHA static inline void end_lane(const struct lane *lane, uint32_t *state) {
    static const int place_of_word[] = {3, 2, 7, 6, 1, 0, 5, 4};
    uint32_t words[8];
    _mm_storeu_si128((void *)words, lane->abef);
    _mm_storeu_si128((void *)(words + 4), lane->cdgh);
    for (size_t i = 0; i < 8; i++) state[i] = words[place_of_word[i]];
}

WITH_SHA static void compress_quickly(uint32_t *state, const unsigned char *data, size_t blocks) {
    struct lane lane = begin_lane(state);
    for (; blocks--; data += BLOCK) {
        struct lane before = lane;
#pragma GCC unroll 16
        for (size_t i = 0; i < ROUNDS / 4; i++) four_rounds(&lane, data, i);
        end_block(&lane, &before);
    }
    end_lane(&lane, state);
}

/* Each round waits for the one before, and the CPU can run another hash's round meanwhile. */
WITH_SHA static void compress_two(struct sha256 *hashes, const unsigned char *const *data,
                                  size_t blocks) {
    struct lane one = begin_lane(hashes[0].state), other = begin_lane(hashes[1].state);
    for (size_t at = 0; at < blocks * BLOCK; at += BLOCK) {
        struct lane one_before = one, other_before = other;
#pragma GCC unroll 16
        for (size_t i = 0; i < ROUNDS / 4; i++) {
            four_rounds(&one, data[0] + at, i);
            four_rounds(&other, data[1] + at, i);
        }
        end_block(&one, &one_before);
        end_block(&other, &other_before);
    }
    end_lane(&one, hashes[0].state);
    end_lane(&other, hashes[1].state);
}

static bool ask_cpu(void) {
    unsigned a = 0, b = 0, c = 0, d = 0;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && b & bit_SHA;
}

#elif defined(ARM_INSTRUCTIONS)
/* Each step of the inner loop is four rounds, and `w` holds the last 16 words of the schedule. */
__attribute__((target("+crypto"))) static void
compress_quickly(uint32_t *state, const unsigned char *data, size_t blocks) {
    for (; blocks--; data += BLOCK) {
        uint32x4_t w[4], abcd = vld1q_u32(state), efgh = vld1q_u32(state + 4);
#pragma GCC unroll 16
        for (size_t i = 0; i < ROUNDS / 4; i++) {
            if (i < 4)
                w[i] = vreinterpretq_u32_u8(vrev32q_u8(vld1q_u8(data + 16 * i)));
            else
                w[i % 4] = vsha256su1q_u32(vsha256su0q_u32(w[i % 4], w[(i + 1) % 4]),
                                           w[(i + 2) % 4], w[(i + 3) % 4]);
            uint32x4_t input = vaddq_u32(w[i % 4], vld1q_u32(&round_constants[4 * i]));
            uint32x4_t next_abcd = vsha256hq_u32(abcd, efgh, input);
            efgh = vsha256h2q_u32(efgh, abcd, input);
            abcd = next_abcd;
        }
        vst1q_u32(state, vaddq_u32(abcd, vld1q_u32(state)));
        vst1q_u32(state + 4, vaddq_u32(efgh, vld1q_u32(state + 4)));
    }
}

static bool ask_cpu(void) {
    return getauxval(AT_HWCAP) & HWCAP_SHA2;
}

#else
#define compress_quickly compress_plainly

static bool ask_cpu(void) {
    return false;
}
#endif

static bool has_instructions(void) {
    /* The CPU is asked once, since that is slow in a virtual machine. */
    enum { UNKNOWN, YES, NO };
    static atomic_int answer;
    if (answer == UNKNOWN) answer = ask_cpu() ? YES : NO;
    return answer == YES;
}

static void compress(uint32_t *state, const unsigned char *data, size_t blocks) {
    if (has_instructions())
        compress_quickly(state, data, blocks);
    else
        compress_plainly(state, data, blocks);
}

size_t sha256_lanes(void) {
#ifdef X86_INSTRUCTIONS
    if (has_instructions()) return 2;
#endif
    return 1;
}

void sha256_add_two(struct sha256 *hashes, const unsigned char *const *data, const size_t *sizes) {
    size_t done = 0;
#ifdef X86_INSTRUCTIONS
    if (has_instructions() && hashes[0].size % BLOCK == 0 && hashes[1].size % BLOCK == 0) {
        done = (sizes[0] < sizes[1] ? sizes[0] : sizes[1]) / BLOCK * BLOCK;
        compress_two(hashes, data, done / BLOCK);
    }
#endif
    for (size_t i = 0; i < 2; i++) {
        hashes[i].size += done;
        if (sizes[i] > done) sha256_add(&hashes[i], data[i] + done, sizes[i] - done);
    }
}

struct sha256 sha256_begin(void) {
    return (struct sha256){.state = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f,
                                     0x9b05688c, 0x1f83d9ab, 0x5be0cd19}};
}

void sha256_add(struct sha256 *hash, const void *data, size_t size) {
    for (const unsigned char *at = data; size;) {
        size_t used = hash->size % BLOCK, count = size - size % BLOCK;
        if (used || !count) {
            count = size < BLOCK - used ? size : BLOCK - used;
            memcpy(hash->block + used, at, count);
            if (used + count == BLOCK) compress(hash->state, hash->block, 1);
        } else {
            compress(hash->state, at, count / BLOCK);
        }
        hash->size += count;
        at += count;
        size -= count;
    }
}

struct digest sha256_end(struct sha256 *hash) {
    static const unsigned char padding[BLOCK] = {0x80};
    unsigned char bits[8], bytes[32];
    for (size_t i = 0; i < sizeof bits; i++)
        bits[i] = (unsigned char)(hash->size * 8 >> (56 - 8 * i));
    sha256_add(hash, padding, BLOCK - (hash->size + sizeof bits) % BLOCK);
    sha256_add(hash, bits, sizeof bits);
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (unsigned char)(hash->state[i / 4] >> (24 - 8 * (i % 4)));
    return digest_of_bytes(bytes, sizeof bytes);
}

struct digest sha256_of(const void *data, size_t size) {
    struct sha256 hash = sha256_begin();
    sha256_add(&hash, data, size);
    return sha256_end(&hash);
}
