/* Helpers for files and environment variables. See files.h. */
#include "files.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/resource.h>
#include <unistd.h>

/* Enough for the longest path, with a sentence about it. */
enum { END_BYTES = 8192 };

static long long nanoseconds(struct timespec time) {
    return (long long)((unsigned long long)time.tv_sec * 1000000000U + (unsigned long)time.tv_nsec);
}

void add_stat(struct text *text, const struct stat *found) {
    text_add(text, "[%u,%u,%d,%d,%d]", (unsigned long long)found->st_dev,
             (unsigned long long)found->st_ino, (long long)found->st_size,
             nanoseconds(found->st_mtim), nanoseconds(found->st_ctim));
}

void add_signature(struct text *text, const char *path) {
    struct stat found;
    if (stat(path, &found) == 0)
        add_stat(text, &found);
    else
        text_add(text, "null");
}

bool add_absolute(struct text *text, const char *path) {
    if (path[0] != '/') {
        char *here = getcwd(NULL, 0);
        if (!here) return false;
        text_add(text, "%s%s", here, here[1] ? "/" : "");
        free(here);
        while (starts_with(path, "./")) path += 2;
    }
    text_add(text, "%s", path);
    return !text->failed;
}

const char *variable(const char *name) {
    const char *value = secure_getenv(name);
    return value && *value ? value : NULL;
}

int above_standard_streams(int fd) {
    if (fd < 0 || fd > STDERR_FILENO) return fd;
    int moved = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(fd);
    return moved;
}

int open_in(const char *folder, const char *name, int flags) {
    struct text path = {0};
    text_add(&path, "%s/%s", folder, name);
    int fd = open(text_of(&path), flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600);
    text_free(&path);
    return above_standard_streams(fd);
}

bool read_end(const char *folder, const char *name, struct text *text) {
    int fd = open_in(folder, name, O_RDONLY);
    if (fd < 0) return false;
    char *block = malloc(END_BYTES);
    off_t size = lseek(fd, 0, SEEK_END);
    ssize_t count =
        block ? pread(fd, block, END_BYTES, size > END_BYTES ? size - END_BYTES : 0) : -1;
    if (count > 0) text_append(text, block, (size_t)count);
    free(block);
    close(fd);
    return count >= 0;
}

bool write_within_limit(int fd, const char *bytes, size_t count) {
    struct rlimit limit;
    struct stat found;
    return getrlimit(RLIMIT_FSIZE, &limit) == 0 && fstat(fd, &found) == 0 &&
           (rlim_t)found.st_size + count <= limit.rlim_cur &&
           write(fd, bytes, count) == (ssize_t)count;
}

bool is_private(const char *path) {
    struct stat found;
    return stat(path, &found) == 0 && found.st_uid == geteuid() && !(found.st_mode & 077);
}

bool is_on(const char *name) {
    const char *value = variable(name);
    return value && strcmp(value, "0") != 0 && strcasecmp(value, "false") != 0 &&
           strcasecmp(value, "no") != 0;
}

bool is_surely_on(const char *name) {
    const char *value = variable(name);
    return value && (strcmp(value, "1") == 0 || strcasecmp(value, "true") == 0 ||
                     strcasecmp(value, "yes") == 0 || strcasecmp(value, "on") == 0);
}

bool starts_with(const char *string, const char *prefix) {
    return strncmp(string, prefix, strlen(prefix)) == 0;
}
