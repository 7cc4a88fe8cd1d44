/* What the messages about one request to the daemon have in common. */
#pragma once

#include "request.h"

/* Connects to the daemon. A CPU session never waits for one to start, since that takes longer than
 * most loads. A session with another provider does. */
bool connect_to_daemon(struct request *request);

/* Records a bypass whose reason is the connection's last problem. Returns false. */
bool bypass_for_connection(struct request *request);

/* Adds the parameters that `lookup`, `peek` and `missed` have in common. */
void add_model_params(const struct request *request, struct text *params);
