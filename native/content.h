/* Hashes models and other files for comparison with a bundle, as client/_common/content.py does.
 *
 * A file has one SHA-256 for each piece of PIECE_BYTES, so several threads can hash it while ORT
 * loads the artifact. Each thread reads through small buffers. Nothing is mapped, since a
 * mapped file that is cut short would end the app with SIGBUS.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <sys/stat.h>

#include "constants.h"
#include "hashes.h"
#include "text.h"

/* A file, or a model that the app passed as bytes. */
struct content {
    struct content *next;
    /* One of these two is NULL. */
    char *path;
    const unsigned char *bytes;
    size_t size;
    struct stat seen;
    /* One for each piece, once hashing has been requested. */
    struct digest *digests;
    size_t piece_count;
    atomic_size_t next_piece;
    /* An errno, or CONTENT_CHANGED, or 0. */
    atomic_int error;
};

enum { CONTENT_CHANGED = -1 };

/* All content that one request has looked at. Only the request's thread calls these functions. */
struct contents {
    struct content *first;
    pthread_t threads[MAX_HASHING_THREADS];
    size_t thread_count;
    atomic_bool is_cancelled;
};

/* These return NULL with errno set on failure. A path yields the same object each time. */
struct content *content_of_file(struct contents *all, const char *path);
struct content *content_of_bytes(struct contents *all, const unsigned char *bytes, size_t size);

/* Returns the digest of `count` evenly spaced windows of `length` bytes, or "" on failure. It tells
 * most files of one size apart at once, and proves nothing. It takes two windows or more, of up to
 * 128 kB. */
struct digest content_sample(struct content *content, size_t count, size_t length);

/* Hashing takes three steps: request it for each content, start the threads, and wait. */
void content_request(struct contents *all, struct content *content);
void contents_start(struct contents *all);
void contents_wait(struct contents *all);

/* Returns true, and sets `problem`, if the content could not be read or has
 * changed since it was first looked at. */
bool content_has_problem(struct content *content, struct text *problem);

/* After the wait: whether the content has this JSON list of digests. */
bool content_matches(const struct content *content, json digests);

/* Stops the threads, and frees all content. */
void contents_free(struct contents *all);
