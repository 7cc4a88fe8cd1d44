/* The bookkeeping that lasts for as long as a session from the cache does.
 *
 * A hold is a lock on one byte of the store's holds file, and keeps gc from deleting the artifact.
 * A crash marker is a folder that exists during the load and the first run. If the process dies
 * then, the daemon finds the marker and suspects the artifact. docs/protocol.md specifies both, and
 * client/_bookkeeping/ has the Python counterparts.
 */
#pragma once

#include "answer.h"
#include "ort.h"

struct hold;

/* Returns the byte of the holds file that this process locks to show that it is alive. */
unsigned long long holds_token(void);

/* Holds the artifact, and creates the crash marker for its load. Returns NULL if memory runs out.
 */
struct hold *hold_begin(const struct answer *hit);

/* Removes the marker. The hold lasts until the session is released, or ends now if that is 0. */
void hold_loaded(struct hold *hold, word session);

/* Makes the app's call of a function that runs or releases a session, or reads its metadata. */
word holds_call(const struct runtime *runtime, int position, const word *arguments);

/* Takes the holds again in a forked child. The caller holds the library's mutex. */
void holds_after_fork(void);
