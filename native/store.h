/* Serves a session from this user's store: through the daemon, or from a ready record if no daemon
 * runs. client/_resolvers/daemon.py, records.py and loans.py are the reference for each step.
 */
#pragma once

#include "request.h"

/* Returns true if the app now has its session, or the request has its `refusal`. Otherwise the app
 * is to load its own model, and the request says why and what is to follow. */
bool store_serve(struct request *request);
