/* The one mutex that guards this library's shared state. It is never held during a load, a run or a
 * wait. */
#pragma once

#include <stdbool.h>

void lock(void);
void unlock(void);

/* Gives up after a second, since a signal handler may have interrupted the thread that holds it. */
bool lock_at_exit(void);
