/* Starts the daemon from an app, taking turns with client/_resolvers/launch.py.
 *
 * A start holds a lock on the cache folder until the daemon answers or has failed, so all apps
 * together run at most one start at a time. Its standard error goes to start.log, which a daemon
 * deletes once it listens. A line in that file is therefore the reason why the last start failed.
 */
#pragma once

#include "text.h"

enum launch {
    /* A start is under way: this call's, or another process's. */
    LAUNCH_PENDING,
    /* A daemon has begun to listen since the caller last looked. */
    LAUNCH_NEEDLESS,
    /* This start or the last one has failed. Another may be under way, but is not worth a wait. */
    LAUNCH_FAILED,
};

/* Starts a daemon in the background if one is due, and returns at once. The daemon is no child of
 * the app's. On LAUNCH_FAILED the reason has been added to `problem`. */
enum launch launch_daemon(const char *root, bool (*listens)(const char *root),
                          struct text *problem);

/* Returns once no start is under way. Returns false if that takes too long. */
bool launch_await(const char *root);
