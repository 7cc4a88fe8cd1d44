/* Prints the SHA-256 and BLAKE2b digests of each start of its input, hashed in two parts. */
#include "hashes.h"

#include <stdio.h>

int main(void) {
    unsigned char data[1024];
    size_t total = fread(data, 1, sizeof data, stdin);
    for (size_t size = 0; size <= total; size++) {
        struct sha256 sha = sha256_begin();
        struct blake2b blake = blake2b_begin(16);
        size_t cut = size / 3;
        sha256_add(&sha, data, cut);
        sha256_add(&sha, data + cut, size - cut);
        blake2b_add(&blake, data, cut);
        blake2b_add(&blake, data + cut, size - cut);
        printf("%s %s\n", sha256_end(&sha).hex, blake2b_end(&blake).hex);
    }
    return 0;
}
