/* The bookkeeping that lasts for as long as a session from the cache does.
 *
 * A hold is a lock on one byte of the store's holds file, and keeps gc from deleting the artifact.
 * A crash marker is a folder that exists during the load and the first run. If the process dies
 * then, the daemon finds the marker and suspects the artifact. docs/reference/protocol.md specifies
 * both, and client/_bookkeeping/ has the Python counterparts.
 */
#pragma once

#include "answer.h"
#include "ort.h"

struct hold;

/* Returns the byte of the holds file that this process locks to show that it is alive. */
unsigned long long holds_token(void);

enum { MAX_HELD_FOLDERS = 2 };

/* Any of these may be NULL. */
struct hold_request {
    const char *holds_file, *folders[MAX_HELD_FOLDERS];
    /* For an artifact in the store: the folder of crash markers, and the artifact's key. */
    const char *marks, *key;
    /* Metadata keys with this prefix are hidden from the app. */
    const char *added_metadata;
};

/* Holds the folders, and creates the crash marker for a load. `is_locked` is set if there are
 * folders and all were locked. Returns NULL if memory runs out. */
struct hold *hold_begin(const struct hold_request *wanted, bool *is_locked);

/* Removes the marker. The hold lasts until the session is released, or ends now if that is 0. */
void hold_loaded(struct hold *hold, word session);

/* Whether a process has died while it had a crash marker for this hit's artifact. */
bool holds_show_crash(const struct answer *hit);

/* Makes the app's call of a function that runs or releases a session, or reads its metadata. */
word holds_call(const struct runtime *runtime, int position, const word *arguments);

/* Takes the holds again in a forked child. The caller holds the library's mutex. */
void holds_after_fork(void);
