/* Reports each session to `ortcache run`, as client/_bookkeeping/reports.py does. */
#pragma once

#include "text.h"

/* Appends one line to each file in ORTCACHE_REPORT. `more` is NULL, or further JSON members that
 * each start with a comma. */
void report(const char *path, const char *state, const char *reason, const struct text *more);
