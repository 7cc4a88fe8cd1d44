/* What follows a miss: telling the daemon, starting it, and storing a model that came as bytes.
 *
 * The daemon decides what is built. While none runs, this applies the default of build.min_saving,
 * from constants.h. `plain_seconds` is the CPU time that loading the source took.
 */
#pragma once

#include "request.h"

/* Does the request's follow-up, which may change its state and reason. */
void conclude_miss(struct request *request, double plain_seconds);

/* Stores a copy of the bytes if the daemon allows that. `plain_seconds` is NULL if they have not
 * been loaded yet. */
bool store_bytes_if_allowed(struct request *request, const double *plain_seconds);
