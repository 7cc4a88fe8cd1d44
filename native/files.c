/* Helpers for files, names, time and environment variables. See files.h. */
#include "files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "constants.h"

/* This is enough for the longest path and a sentence about it. */
enum { END_BYTES = 8192 };
enum { BLOCK_BYTES = 4096 };

static int ascii_lower(char letter) {
    return letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter;
}

static long long nanoseconds(struct timespec time) {
    return (long long)((unsigned long long)time.tv_sec * 1000000000U + (unsigned long)time.tv_nsec);
}

double read_clock(clockid_t clock) {
    struct timespec time = {0};
    clock_gettime(clock, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

long monotonic_seconds(void) {
    return (long)read_clock(CLOCK_MONOTONIC);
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

static bool has_signature(const char *path, json signature) {
    scoped_text ours = {0};
    scoped_text theirs = {0};
    add_signature(&ours, path);
    for (const char *at = signature.at; at != signature.end; at++)
        if (*at != ' ') text_append(&theirs, at, 1);
    return !ours.failed && strcmp(text_of(&ours), text_of(&theirs)) == 0;
}

bool has_changed_file(json files, struct text *path) {
    for (json pair; json_next(&files, NULL, &pair);) {
        json name = {0}, signature = {0};
        bool is_pair = json_next(&pair, NULL, &name) && json_next(&pair, NULL, &signature);
        scoped_string file = is_pair ? json_string(name) : NULL;
        if (file && has_signature(file, signature)) continue;
        if (file && path) text_add(path, "%s", file);
        return true;
    }
    return false;
}

bool is_regular_file(const char *path) {
    struct stat found;
    return stat(path, &found) == 0 && S_ISREG(found.st_mode);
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

int open_to_read(const char *path) {
    struct stat found;
    if (stat(path, &found) != 0) return -1;
    /* Opening a FIFO or a device can have effects of its own. */
    if (S_ISREG(found.st_mode))
        return above_standard_streams(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    errno = S_ISDIR(found.st_mode) ? EISDIR : EINVAL;
    return -1;
}

void *read_buffer(size_t size) {
    return aligned_alloc(64, size);
}

bool read_start(const char *path, size_t limit, struct text *text) {
    int fd = open_to_read(path);
    if (fd < 0) return false;
    char block[BLOCK_BYTES];
    ssize_t count = 0;
    while (limit && (count = read(fd, block, limit < sizeof block ? limit : sizeof block)) > 0) {
        text_append(text, block, (size_t)count);
        limit -= (size_t)count;
    }
    int error = count < 0 ? errno : ENOMEM;
    close(fd);
    errno = error;
    return count >= 0 && !text->failed;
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

/* Whether the variable's value is one of the words, ignoring case and surrounding spaces. Letters
 * are compared as ASCII, because strcasecmp depends on the app's locale. */
static bool is_one_of(const char *name, const char *const *words, size_t count) {
    const char *value = variable(name) ? variable(name) : "";
    value += strspn(value, SPACES);
    size_t length = strlen(value);
    while (length && strchr(SPACES, value[length - 1])) length--;
    for (size_t i = 0; i < count; i++) {
        bool is_same = strlen(words[i]) == length;
        for (size_t at = 0; is_same && at < length; at++)
            is_same = ascii_lower(value[at]) == words[i][at];
        if (is_same) return true;
    }
    return false;
}

bool is_disabled(void) {
    static const char *const no[] = {NO_WORDS};
    return !is_one_of("ORTCACHE_DISABLE", no, COUNT(no));
}

bool may_copy_bytes(void) {
    static const char *const yes[] = {YES_WORDS};
    return is_one_of(BYTES_VARIABLE, yes, COUNT(yes));
}

bool has_any_prefix(const char *string, const char *const *prefixes, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (starts_with(string, prefixes[i])) return true;
    return false;
}

bool has_extension(const char *path, const char *extension) {
    const char *at = strrchr(path, '.');
    if (!at) return false;
    while (*at && ascii_lower(*at) == *extension) {
        at++;
        extension++;
    }
    return !*at && !*extension;
}

bool starts_with(const char *string, const char *prefix) {
    return strncmp(string, prefix, strlen(prefix)) == 0;
}

bool ends_with(const char *string, const char *suffix) {
    size_t length = strlen(string), suffix_length = strlen(suffix);
    return length >= suffix_length && strcmp(string + length - suffix_length, suffix) == 0;
}

bool contains_any(const char *string, const char *const *words, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (strstr(string, words[i])) return true;
    return false;
}

void add_lower_case(struct text *text, const char *string) {
    for (; *string; string++) text_append(text, &(char){(char)ascii_lower(*string)}, 1);
}

const char *base_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

void add_folder_of(struct text *text, const char *path) {
    size_t length = (size_t)(base_name(path) - path);
    text_append(text, path, length > 1 ? length - 1 : length);
}

void add_in_working_folder(struct text *text, const char *path) {
    scoped_string folder = path[0] == '/' ? NULL : getcwd(NULL, 0);
    if (path[0] != '/' && !folder) text->failed = true;
    if (folder) text_add(text, "%s%s", folder, folder[1] ? "/" : "");
    text_add(text, "%s", path);
}
