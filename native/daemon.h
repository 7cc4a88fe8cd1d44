/* The connection to the daemon, which lasts for the creation of one session.
 *
 * docs/protocol.md describes the messages. client/connection.py is the Python counterpart.
 */
#pragma once

#include "json.h"
#include "text.h"

struct link {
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

/* Start with LINK_CLOSED, and end with link_close whatever link_open returns. */
#define LINK_CLOSED ((struct link){.fd = -1})
bool link_open(struct link *link);
void link_close(struct link *link);

/* Returns the result, which is valid until the next call. It is absent on failure. */
json link_call(struct link *link, const char *method, const struct text *params);
void link_notify(struct link *link, const char *method, const struct text *params);

/* The rest is for a link whose `is_absent` is set. */

/* Leaves a notification in the journal, which the next daemon reads. */
void link_notify_later(struct link *link, const char *method, const struct text *params);

/* Starts a daemon in the background. Returns false if that is known to fail. */
bool link_start(struct link *link);

/* Starts a daemon, waits for it, and opens the link. */
bool link_start_and_open(struct link *link);
