/* Describes the environment variables that a worker needs to build as the app would. */
#pragma once

#include "text.h"

/* Adds the request's member `env`. An accelerator's worker must find the app's vendor libraries, so
 * for one, LD_LIBRARY_PATH also gets the folders that are linked into the program as its rpath. */
void describe_variables(struct text *ask, bool has_accelerator);
