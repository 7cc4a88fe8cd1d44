/* Counts this process's memory mappings. See mappings.h. */
#include "mappings.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "constants.h"
#include "files.h"

/* The last answer, and the time until which it stands. */
static atomic_bool were_scarce;
static _Atomic double valid_until;

static long count_mappings(void) {
    char block[4096];
    long count = 0;
    int fd = open_in("/proc/self", "maps", O_RDONLY);
    if (fd < 0) return 0;
    for (ssize_t size; (size = read(fd, block, sizeof block)) > 0;)
        for (ssize_t at = 0; at < size; at++) count += block[at] == '\n';
    close(fd);
    return count;
}

/* Returns 0 if the limit is unknown. */
static long read_limit(void) {
    char digits[32] = {0};
    int fd = open_in("/proc/sys/vm", "max_map_count", O_RDONLY);
    if (fd < 0) return 0;
    ssize_t size = read(fd, digits, sizeof digits - 1);
    close(fd);
    return size > 0 ? strtol(digits, NULL, 10) : 0;
}

bool are_mappings_scarce(void) {
    if (read_clock(CLOCK_MONOTONIC) < valid_until) return were_scarce;
    double before = read_clock(CLOCK_THREAD_CPUTIME_ID);
    long limit = read_limit();
    were_scarce = limit > 0 && (double)count_mappings() > (double)limit * MAX_MAPPINGS_SHARE;
    double took = read_clock(CLOCK_THREAD_CPUTIME_ID) - before;
    valid_until = read_clock(CLOCK_MONOTONIC) + took * MAPPINGS_PAUSE_FACTOR;
    return were_scarce;
}
