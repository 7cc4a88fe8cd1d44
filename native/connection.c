/* Connects to the daemon and exchanges messages with it. See connection.h.
 *
 * A daemon that goes silent costs one timeout. Its connection is then kept aside, and later
 * sessions bypass the cache at once until the late answer arrives on it or the daemon ends.
 */
#include "connection.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "constants.h"
#include "files.h"
#include "holds.h"
#include "launch.h"
#include "lock.h"
#include "log.h"
#include "paths.h"

#define MESSAGE "{\"jsonrpc\":\"2.0\",%s\"method\":%q,\"params\":{%s}}\n"

/* A reply holds only paths and options, so a larger one is a fault. */
enum { MAX_MESSAGE_BYTES = 16 << 20 };
enum { BLOCK_BYTES = 4096, START_ROUNDS = 3 };

/* The connection on which an answer is overdue. The app may close any descriptor and reuse its
 * number, so its identity is checked before each use. */
static struct {
    int fd;
    struct stat identity;
} stalled = {.fd = -1};

/* Whether the daemon's queue of connections was full at the last try. */
static atomic_bool was_queue_full;

static void hang_up(struct connection *connection) {
    if (connection->fd >= 0) close(connection->fd);
    connection->fd = -1;
}

static bool fail(struct connection *connection, const char *format, const char *detail) {
    hang_up(connection);
    text_free(&connection->problem);
    text_add(&connection->problem, format, detail);
    log_line("ignored: %q", text_of(&connection->problem));
    return false;
}

static bool fail_silent(struct connection *connection) {
    lock();
    if (stalled.fd < 0 && connection->fd >= 0 && fstat(connection->fd, &stalled.identity) == 0) {
        stalled.fd = connection->fd;
        connection->fd = -1;
    }
    unlock();
    return fail(connection, REASON_SILENT, NULL);
}

/* Whether the overdue answer is still missing. This only polls, so that forked children, which
 * share the connection, see the answer too. */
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

/* Waits for input. A signal does not extend the time limit. */
static bool is_readable(int fd, long seconds) {
    struct pollfd wanted = {.fd = fd, .events = POLLIN};
    for (long until = monotonic_seconds() + seconds, left = seconds; left >= 0;
         left = until - monotonic_seconds()) {
        int ready = poll(&wanted, 1, (int)left * 1000);
        if (ready >= 0 || errno != EINTR) return ready > 0;
    }
    return false;
}

static bool send_message(struct connection *connection, const char *id, const char *method,
                         const struct text *params) {
    struct text line = {.failed = params->failed};
    text_add(&line, MESSAGE, id, method, text_of(params));
    size_t sent = 0;
    while (!line.failed && connection->fd >= 0 && sent < line.size) {
        ssize_t count = send(connection->fd, line.data + sent, line.size - sent, MSG_NOSIGNAL);
        if (count < 0 && errno != EINTR) break;
        if (count > 0) sent += (size_t)count;
    }
    bool is_sent = !line.failed && sent == line.size;
    text_free(&line);
    if (!is_sent && connection->fd >= 0) fail(connection, "the daemon could not be reached", NULL);
    return is_sent;
}

static bool next_message(struct connection *connection, json *message) {
    struct text *unread = &connection->unread;
    if (connection->taken) {
        memmove(unread->data, unread->data + connection->taken, unread->size - connection->taken);
        unread->size -= connection->taken;
        connection->taken = 0;
    }
    const char *end = unread->size ? memchr(unread->data, '\n', unread->size) : NULL;
    while (!end) {
        char block[BLOCK_BYTES];
        if (connection->fd < 0) return false;
        if (!is_readable(connection->fd, SILENCE_SECONDS)) return fail_silent(connection);
        ssize_t count = recv(connection->fd, block, sizeof block, MSG_DONTWAIT);
        if (count < 0 && (errno == EINTR || errno == EAGAIN)) continue;
        if (count <= 0) return fail(connection, "the daemon closed the connection", NULL);
        text_append(unread, block, (size_t)count);
        if (unread->failed || unread->size > MAX_MESSAGE_BYTES)
            return fail(connection, "the daemon's answer is too large", NULL);
        end = memchr(unread->data + unread->size - count, '\n', (size_t)count);
    }
    connection->taken = (size_t)(end - unread->data) + 1;
    *message = json_parse(unread->data, connection->taken);
    if (!message->at) return fail(connection, REASON_NOT_UNDERSTOOD, NULL);
    return true;
}

json connection_call(struct connection *connection, const char *method, const struct text *params) {
    json message = {0};
    bool is_open = send_message(connection, "\"id\":1,", method, params);
    while (is_open && !json_get(message, "id").at) is_open = next_message(connection, &message);
    json result = is_open ? json_get(message, "result") : (json){0};
    if (is_open && !result.at) {
        char *error_text = json_string(json_get(json_get(message, "error"), "message"));
        fail(connection, "the daemon refused: %s", error_text ? error_text : "it gave no reason");
        free(error_text);
    }
    return result;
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

/* Returns a path that the caller frees, or NULL if there is no socket. Where the path in the cache
 * folder is too long for a socket, that is a symlink to one. */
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

static bool open_socket(struct connection *connection, const char *path) {
    int error = ENOENT;
    if (path) {
        connection->fd = connect_to(path, !was_queue_full);
        error = connection->fd < 0 ? errno : 0;
    }
    was_queue_full = error == EAGAIN;
    connection->is_absent = error == ECONNREFUSED || error == ENOENT;
    if (connection->is_absent) return fail(connection, "no daemon was running", NULL);
    if (error == EAGAIN) return fail(connection, REASON_SILENT, NULL);
    if (error) return fail(connection, "the daemon could not be reached: %s", strerror(error));
    /* The answers name files that the app will load. */
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (getsockopt(connection->fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) || peer.uid != geteuid())
        return fail(connection, "the socket %s is served by another user", path);
    if (!is_private(text_of(&connection->root)))
        return fail(connection, "%s is open to other users", text_of(&connection->root));
    if (!is_private(path)) return fail(connection, "%s is open to other users", path);
    return true;
}

bool connection_locate(struct connection *connection) {
    if (connection->root.size || add_cache_folder(&connection->root)) return true;
    return fail(connection, "this user has no home folder for the cache; " NO_STORE_HINT, NULL);
}

bool connection_open(struct connection *connection) {
    connection->is_absent = false;
    if (is_still_silent()) return fail(connection, REASON_SILENT, NULL);
    if (!connection_locate(connection)) return false;
    char *path = socket_path(text_of(&connection->root));
    bool is_open = open_socket(connection, path);
    free(path);
    struct text reason = {0};
    if (!is_open && is_unusable(text_of(&connection->root), &reason)) {
        connection->is_absent = false;
        fail(connection, "%s; " NO_STORE_HINT, text_of(&reason));
    }
    text_free(&reason);
    if (!is_open) return false;
    struct text hello = {0};
    text_add(&hello, "\"protocol\":%d,\"token\":%u", (long long)PROTOCOL_VERSION, holds_token());
    is_open = connection_call(connection, "hello", &hello).at;
    text_free(&hello);
    return is_open;
}

void connection_close(struct connection *connection) {
    hang_up(connection);
    text_free(&connection->root);
    text_free(&connection->problem);
    text_free(&connection->unread);
}

/* Leaves a notification in the journal, which a daemon reads later. */
static void append_to_journal(struct connection *connection, const char *method,
                              const struct text *params) {
    const char *root = text_of(&connection->root);
    int fd =
        is_ours_to_write(root) ? open_in(root, JOURNAL_FILE, O_WRONLY | O_APPEND | O_CREAT) : -1;
    if (fd < 0) {
        log_line("ignored: the journal in %q cannot be written", root);
        return;
    }
    struct text line = {.failed = params->failed};
    text_add(&line, MESSAGE, "", method, text_of(params));
    bool has_room = !line.failed && lseek(fd, 0, SEEK_END) < MAX_JOURNAL_BYTES;
    if (has_room && !write_within_limit(fd, line.data, line.size))
        log_errno("the journal cannot be written");
    text_free(&line);
    close(fd);
}

void connection_notify(struct connection *connection, const char *method,
                       const struct text *params) {
    if (send_message(connection, "", method, params)) return;
    if (connection_locate(connection)) append_to_journal(connection, method, params);
}

static enum launch launch(struct connection *connection) {
    text_free(&connection->problem);
    return launch_daemon(text_of(&connection->root), listens, &connection->problem);
}

bool connection_start(struct connection *connection) {
    return launch(connection) != LAUNCH_FAILED;
}

bool connection_start_and_open(struct connection *connection) {
    /* A start that fails is found out by the next round. So is a lock that was held by a process
     * that started nothing. */
    for (int round = 0; round < START_ROUNDS; round++) {
        enum launch outcome = launch(connection);
        if (outcome == LAUNCH_FAILED) return false;
        bool has_ended = outcome == LAUNCH_NEEDLESS || launch_await(text_of(&connection->root));
        if (connection_open(connection) || !connection->is_absent) return connection->fd >= 0;
        if (!has_ended) return fail(connection, "the daemon is taking too long to start", NULL);
    }
    return fail(connection, "the daemon could not be started; run `ortcache doctor`", NULL);
}
