/* Derives the options with which an artifact is loaded from the app's own. */
#pragma once

#include "json.h"
#include "ort.h"

/* Returns a clone of the app's options with the changes in `load_options` applied, or 0 on failure.
 * The caller releases it. docs/reference/protocol.md specifies `load_options`. */
word options_for_load(const struct runtime *runtime, word options, json load_options);
