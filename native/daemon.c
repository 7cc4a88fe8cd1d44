/* Connects to the daemon and exchanges messages with it. See daemon.h.
 *
 * A daemon that goes silent costs one timeout. Its connection is then kept aside, and later
 * sessions bypass the cache at once until the late answer arrives on it or the daemon ends.
 */
#include "daemon.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#include "files.h"
#include "folder.h"
#include "holds.h"
#include "launch.h"
#include "lock.h"

#define SILENT "the daemon did not answer within 2 s"
#define MESSAGE "{\"jsonrpc\":\"2.0\",%s\"method\":%q,\"params\":{%s}}\n"

/* As in client/protocol.py and client/outcome.py. */
enum { SILENCE_SECONDS = 2, MAX_MESSAGE_BYTES = 16 << 20, MAX_JOURNAL_BYTES = 1 << 20 };
enum { BLOCK_BYTES = 4096, START_ROUNDS = 3 };

/* The connection on which an answer is overdue. The app may close any descriptor and reuse its
 * number, so its identity is checked before each use. */
static struct {
    int fd;
    struct stat identity;
} stalled = {.fd = -1};

/* Whether the daemon's queue of connections was full at the last try. */
static atomic_bool was_queue_full;

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec;
}

static void hang_up(struct link *link) {
    if (link->fd >= 0) close(link->fd);
    link->fd = -1;
}

static bool fail(struct link *link, const char *format, const char *detail) {
    hang_up(link);
    text_free(&link->problem);
    text_add(&link->problem, format, detail);
    return false;
}

static bool fail_silent(struct link *link) {
    lock();
    if (stalled.fd < 0 && link->fd >= 0 && fstat(link->fd, &stalled.identity) == 0) {
        stalled.fd = link->fd;
        link->fd = -1;
    }
    unlock();
    return fail(link, SILENT, NULL);
}

/* It only polls, so that forked children, which share the connection, see the answer too. */
static bool is_still_silent(void) {
    struct stat found;
    lock();
    struct pollfd answer = {.fd = stalled.fd, .events = POLLIN};
    bool is_ours = stalled.fd >= 0 && fstat(stalled.fd, &found) == 0 &&
                   found.st_dev == stalled.identity.st_dev &&
                   found.st_ino == stalled.identity.st_ino;
    bool is_silent = is_ours && poll(&answer, 1, 0) <= 0;
    if (is_ours && !is_silent) close(stalled.fd);
    if (!is_silent) stalled.fd = -1;
    unlock();
    return is_silent;
}

/* Signals must not stretch the wait. */
static bool is_readable(int fd, long seconds) {
    struct pollfd wanted = {.fd = fd, .events = POLLIN};
    for (long until = now() + seconds, left = seconds; left >= 0; left = until - now()) {
        int ready = poll(&wanted, 1, (int)left * 1000);
        if (ready >= 0 || errno != EINTR) return ready > 0;
    }
    return false;
}

static bool send_message(struct link *link, const char *id, const char *method,
                         const struct text *params) {
    struct text line = {.failed = params->failed};
    text_add(&line, MESSAGE, id, method, text_of(params));
    size_t sent = 0;
    while (!line.failed && link->fd >= 0 && sent < line.size) {
        ssize_t count = send(link->fd, line.data + sent, line.size - sent, MSG_NOSIGNAL);
        if (count < 0 && errno != EINTR) break;
        if (count > 0) sent += (size_t)count;
    }
    bool is_sent = !line.failed && sent == line.size;
    text_free(&line);
    return is_sent || (link->fd >= 0 && fail(link, "the daemon could not be reached", NULL));
}

static bool next_message(struct link *link, json *message) {
    struct text *unread = &link->unread;
    if (link->taken) {
        memmove(unread->data, unread->data + link->taken, unread->size - link->taken);
        unread->size -= link->taken;
        link->taken = 0;
    }
    const char *end = unread->size ? memchr(unread->data, '\n', unread->size) : NULL;
    while (!end) {
        char block[BLOCK_BYTES];
        if (link->fd < 0) return false;
        if (!is_readable(link->fd, SILENCE_SECONDS)) return fail_silent(link);
        ssize_t count = recv(link->fd, block, sizeof block, MSG_DONTWAIT);
        if (count < 0 && (errno == EINTR || errno == EAGAIN)) continue;
        if (count <= 0) return fail(link, "the daemon closed the connection", NULL);
        text_append(unread, block, (size_t)count);
        if (unread->failed || unread->size > MAX_MESSAGE_BYTES)
            return fail(link, "the daemon's answer is too large", NULL);
        end = memchr(unread->data + unread->size - count, '\n', (size_t)count);
    }
    link->taken = (size_t)(end - unread->data) + 1;
    *message = json_parse(unread->data, link->taken);
    return message->at || fail(link, "the daemon's answer is not understood", NULL);
}

json link_call(struct link *link, const char *method, const struct text *params) {
    json message = {0};
    bool is_open = send_message(link, "\"id\":1,", method, params);
    while (is_open && !json_get(message, "id").at) is_open = next_message(link, &message);
    json result = is_open ? json_get(message, "result") : (json){0};
    if (is_open && !result.at) {
        char *said = json_string(json_get(json_get(message, "error"), "message"));
        fail(link, "the daemon refused: %s", said ? said : "it gave no reason");
        free(said);
    }
    return result;
}

void link_notify(struct link *link, const char *method, const struct text *params) {
    send_message(link, "", method, params);
}

/* Returns a connected socket, or -1 with errno set. EAGAIN means that the daemon's queue is full.
 */
static int connect_to(const char *path, bool may_wait) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    struct timeval timeout = {.tv_sec = SILENCE_SECONDS};
    if (strlen(path) >= sizeof address.sun_path) {
        errno = ENAMETOOLONG;
        return -1;
    }
    memcpy(address.sun_path, path, strlen(path));
    int type = SOCK_STREAM | SOCK_CLOEXEC | (may_wait ? 0 : SOCK_NONBLOCK);
    int fd = above_standard_streams(socket(AF_UNIX, type, 0));
    if (fd < 0) return -1;
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
    if (connect(fd, (const struct sockaddr *)&address, sizeof address) == 0 &&
        fcntl(fd, F_SETFL, 0) == 0)
        return fd;
    int error = errno;
    close(fd);
    errno = error;
    return -1;
}

/* For the caller to free, or NULL if there is no socket. Where the path in the cache folder is too
 * long for a socket, that is a link to one. */
static char *socket_path(const char *root) {
    struct text name = {0};
    text_add(&name, "%s/daemon.sock", root);
    char *path = realpath(text_of(&name), NULL);
    text_free(&name);
    return path;
}

static bool listens(const char *root) {
    char *path = socket_path(root);
    int fd = path ? connect_to(path, false) : -1;
    free(path);
    if (fd >= 0) close(fd);
    return fd >= 0;
}

static bool open_socket(struct link *link, const char *path) {
    link->fd = path ? connect_to(path, !was_queue_full) : -1;
    int error = link->fd >= 0 ? 0 : path ? errno : ENOENT;
    was_queue_full = error == EAGAIN;
    link->is_absent = error == ECONNREFUSED || error == ENOENT;
    if (link->is_absent) return fail(link, "no daemon was running", NULL);
    if (error == EAGAIN) return fail(link, SILENT, NULL);
    if (error) return fail(link, "the daemon could not be reached: %s", strerror(error));
    /* The answers name files that the app will load. */
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (getsockopt(link->fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) || peer.uid != geteuid())
        return fail(link, "the socket %s is served by another user", path);
    if (!is_private(text_of(&link->root)))
        return fail(link, "%s is open to other users", text_of(&link->root));
    return is_private(path) || fail(link, "%s is open to other users", path);
}

bool link_open(struct link *link) {
    link->is_absent = false;
    if (is_still_silent()) return fail(link, SILENT, NULL);
    if (!link->root.size && !add_cache_folder(&link->root))
        return fail(link, "this user has no home folder for the cache; " NO_STORE_HINT, NULL);
    char *path = socket_path(text_of(&link->root));
    bool is_open = open_socket(link, path);
    free(path);
    struct text reason = {0};
    if (!is_open && is_unusable(text_of(&link->root), &reason)) {
        link->is_absent = false;
        fail(link, "%s; " NO_STORE_HINT, text_of(&reason));
    }
    text_free(&reason);
    if (!is_open) return false;
    struct text hello = {0};
    text_add(&hello, "\"protocol\":1,\"token\":%u", holds_token());
    is_open = link_call(link, "hello", &hello).at;
    text_free(&hello);
    return is_open;
}

void link_close(struct link *link) {
    hang_up(link);
    text_free(&link->root);
    text_free(&link->problem);
    text_free(&link->unread);
}

void link_notify_later(struct link *link, const char *method, const struct text *params) {
    const char *root = text_of(&link->root);
    int fd = is_ours_to_write(root) ? open_in(root, JOURNAL, O_WRONLY | O_APPEND | O_CREAT) : -1;
    if (fd < 0) return;
    struct text line = {.failed = params->failed};
    text_add(&line, MESSAGE, "", method, text_of(params));
    if (!line.failed && lseek(fd, 0, SEEK_END) < MAX_JOURNAL_BYTES)
        write_within_limit(fd, line.data, line.size);
    text_free(&line);
    close(fd);
}

static enum launch launch(struct link *link) {
    text_free(&link->problem);
    return launch_daemon(text_of(&link->root), listens, &link->problem);
}

bool link_start(struct link *link) {
    return launch(link) != LAUNCH_FAILED;
}

bool link_start_and_open(struct link *link) {
    /* A start that fails is found out by the next round. So is a lock that was held by a process
     * that started nothing. */
    for (int round = 0; round < START_ROUNDS; round++) {
        enum launch outcome = launch(link);
        if (outcome == LAUNCH_FAILED) return false;
        bool has_ended = outcome == LAUNCH_NEEDLESS || launch_await(text_of(&link->root));
        if (link_open(link) || !link->is_absent) return link->fd >= 0;
        if (!has_ended) return fail(link, "the daemon is taking too long to start", NULL);
    }
    return fail(link, "the daemon could not be started; run `ortcache doctor`", NULL);
}
