/* The one mutex that guards this library's shared state. It is never held during a load, a run or a
 * wait. */
#pragma once

#include <stdbool.h>

void lock(void);
bool try_lock(void);
void unlock(void);
