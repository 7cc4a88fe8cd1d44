/* The connection to the daemon, which lasts for the creation of one session.
 *
 * docs/reference/protocol.md describes the messages. client/_resolvers/connection.py is the Python
 * counterpart.
 */
#pragma once

#include "json.h"
#include "text.h"

#define REASON_NOT_UNDERSTOOD "the daemon's answer is not understood"

struct connection {
    /* The cache folder. */
    struct text root;
    int fd;
    /* Why the last step failed, and whether that is only because no daemon is running. */
    struct text problem;
    bool is_absent;
    /* The bytes that have arrived, and how many of them belong to messages that were returned. */
    struct text unread;
    size_t taken;
};

/* Start with CONNECTION_CLOSED, and end with connection_close whatever connection_open returns. */
#define CONNECTION_CLOSED ((struct connection){.fd = -1})
bool connection_open(struct connection *connection);
void connection_close(struct connection *connection);

/* Sets `root` without connecting. Returns false if this user has no cache folder. */
bool connection_locate(struct connection *connection);

/* Returns the result, which is valid until the next call. It is absent on failure. */
json connection_call(struct connection *connection, const char *method, const struct text *params);

/* Sends a notification. Without an open connection it goes into the journal, for a later daemon. */
void connection_notify(struct connection *connection, const char *method,
                       const struct text *params);

/* The rest is for a connection whose `is_absent` is set. */

/* Starts a daemon in the background. Returns false if that is known to fail. */
bool connection_start(struct connection *connection);

/* Starts a daemon, waits for it, and opens the connection. */
bool connection_start_and_open(struct connection *connection);
