/* Samples and hashes files and bytes, in threads. See content.h. */
#include "content.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "files.h"

/* A block of this size stays in the CPU's cache between the read and the hash. */
enum { BLOCK_BYTES = 128 << 10 };

/* Threads walk the list of contents, so they end before that changes. */
static void join_threads(struct contents *all) {
    while (all->thread_count) pthread_join(all->threads[--all->thread_count], NULL);
}

static struct content *add_content(struct contents *all, size_t size) {
    struct content *content = calloc(1, sizeof *content);
    if (!content) return NULL;
    join_threads(all);
    content->size = size;
    content->next = all->first;
    return all->first = content;
}

struct content *content_of_file(struct contents *all, const char *path) {
    for (struct content *known = all->first; known; known = known->next)
        if (known->path && strcmp(known->path, path) == 0) return known;
    struct stat seen;
    char *copy = stat(path, &seen) == 0 ? strdup(path) : NULL;
    struct content *content = copy ? add_content(all, (size_t)seen.st_size) : NULL;
    if (!content) {
        free(copy);
        return NULL;
    }
    content->path = copy;
    content->seen = seen;
    return content;
}

struct content *content_of_bytes(struct contents *all, const unsigned char *bytes, size_t size) {
    struct content *content = add_content(all, size);
    if (content) content->bytes = bytes;
    return content;
}

/* Reads one content, in one thread. It has a buffer for each of the two pieces that are hashed
 * together. */
struct reader {
    struct content *content;
    int fd;
    unsigned char (*buffers)[BLOCK_BYTES];
};

static struct reader begin_reading(struct content *content) {
    struct reader reader = {content, -1, NULL};
    if (content->bytes) return reader;
    reader.fd = open_to_read(content->path);
    if (reader.fd < 0 || !(reader.buffers = read_buffer(2 * sizeof *reader.buffers)))
        content->error = errno;
    return reader;
}

/* Returns up to BLOCK_BYTES of the content, or NULL after setting its error. */
static const unsigned char *read_block(struct reader *reader, size_t buffer, size_t offset,
                                       size_t count) {
    struct content *content = reader->content;
    if (content->bytes) return content->bytes + offset;
    if (!reader->buffers) return NULL;
    for (size_t done = 0; done < count;) {
        ssize_t got =
            pread(reader->fd, reader->buffers[buffer] + done, count - done, (off_t)(offset + done));
        if (got < 0 && errno == EINTR) continue;
        if (got <= 0) {
            content->error = got ? errno : CONTENT_CHANGED;
            return NULL;
        }
        done += (size_t)got;
    }
    return reader->buffers[buffer];
}

static void check_signature(struct content *content, const struct stat *now) {
    scoped_text before = {0};
    scoped_text after = {0};
    add_stat(&before, &content->seen);
    add_stat(&after, now);
    if (before.failed || strcmp(text_of(&before), text_of(&after)) != 0)
        content->error = CONTENT_CHANGED;
}

static void end_reading(struct reader *reader) {
    free(reader->buffers);
    if (reader->fd < 0) return;
    struct stat now = {0};
    fstat(reader->fd, &now);
    check_signature(reader->content, &now);
    close(reader->fd);
}

static size_t smaller(size_t one, size_t other) {
    return one < other ? one : other;
}

struct digest content_sample(struct content *content, size_t count, size_t length) {
    struct reader reader = begin_reading(content);
    struct sha256 hash = sha256_begin();
    length = smaller(length, content->size);
    for (size_t i = 0; i < count; i++) {
        size_t offset = (content->size - length) * i / (count - 1);
        const unsigned char *window = read_block(&reader, 0, offset, length);
        if (window) sha256_add(&hash, window, length);
    }
    end_reading(&reader);
    return digest_start(sha256_end(&hash), content->error ? 0 : SAMPLE_DIGITS);
}

/* Hashes one piece, or two that follow each other. */
static void hash_pieces(const struct contents *all, struct content *content, size_t first,
                        size_t count) {
    struct reader reader = begin_reading(content);
    struct sha256 hashes[] = {sha256_begin(), sha256_begin()};
    size_t start = first * PIECE_BYTES, end = smaller(start + PIECE_BYTES, content->size);
    for (size_t at = start; at < end && !content->error && !all->is_cancelled; at += BLOCK_BYTES) {
        const unsigned char *blocks[2] = {0};
        size_t sizes[2] = {0};
        for (size_t i = 0, offset = at; i < count && offset < content->size;
             i++, offset += PIECE_BYTES) {
            size_t size = smaller(BLOCK_BYTES, content->size - offset);
            if ((blocks[i] = read_block(&reader, i, offset, size))) sizes[i] = size;
        }
        sha256_add_two(hashes, blocks, sizes);
    }
    end_reading(&reader);
    content->digests[first] = sha256_end(&hashes[0]);
    if (count == 2) content->digests[first + 1] = sha256_end(&hashes[1]);
}

static void *hash_all_pieces(void *contents) {
    struct contents *all = contents;
    size_t at_once = smaller(sha256_lanes(), 2);
    for (struct content *content = all->first; content; content = content->next) {
        while (content->digests && !content->error && !all->is_cancelled) {
            size_t first = atomic_fetch_add(&content->next_piece, at_once);
            if (first >= content->piece_count) break;
            hash_pieces(all, content, first, smaller(at_once, content->piece_count - first));
        }
    }
    return NULL;
}

void content_request(struct contents *all, struct content *content) {
    if (content->digests || !content->size) return;
    join_threads(all);
    size_t count = (content->size - 1) / PIECE_BYTES + 1;
    if ((content->digests = calloc(count, sizeof *content->digests)))
        content->piece_count = count;
    else
        content->error = ENOMEM;
}

static size_t usable_cores(void) {
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) == 0) return (size_t)CPU_COUNT(&cores);
    return (size_t)sysconf(_SC_NPROCESSORS_ONLN);
}

void contents_start(struct contents *all) {
    size_t large_jobs = 0, cores = usable_cores();
    for (const struct content *content = all->first; content; content = content->next)
        if (content->size >= THREAD_BYTES && content->next_piece < content->piece_count)
            large_jobs += (content->piece_count - 1) / sha256_lanes() + 1;
    size_t wanted = cores > 1 ? smaller(smaller(large_jobs, cores), MAX_HASHING_THREADS) : 0;
    /* The app's signal handlers must not run in our threads, which inherit this mask. */
    sigset_t all_signals, before;
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &before);
    /* If no thread can start, contents_wait does all the work. */
    while (all->thread_count < wanted &&
           pthread_create(&all->threads[all->thread_count], NULL, hash_all_pieces, all) == 0)
        all->thread_count++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void contents_wait(struct contents *all) {
    hash_all_pieces(all);
    join_threads(all);
}

bool content_has_problem(struct content *content, struct text *problem) {
    if (content->bytes) {
        if (content->error) text_set(problem, "%s", strerror(content->error));
        return content->error;
    }
    struct stat now = {0};
    stat(content->path, &now);
    check_signature(content, &now);
    if (content->error == CONTENT_CHANGED)
        text_set(problem, "%s changed while it was read", content->path);
    else if (content->error)
        text_set(problem, "%s cannot be read: %s", content->path, strerror(content->error));
    return content->error;
}

bool content_matches(const struct content *content, json digests) {
    size_t count = 0;
    for (json one; json_next(&digests, NULL, &one); count++)
        if (count >= content->piece_count || !json_is_string(one, content->digests[count].hex))
            return false;
    return count == content->piece_count && (count || !content->size) && !content->error;
}

void contents_free(struct contents *all) {
    all->is_cancelled = true;
    join_threads(all);
    for (struct content *content; (content = all->first); free(content)) {
        all->first = content->next;
        free(content->path);
        free(content->digests);
    }
}
