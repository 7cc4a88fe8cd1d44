/* Creates a session from the cache if it can, and otherwise from the app's own model. */
#pragma once

#include "ort.h"

/* Replaces the app's call of one of the four CreateSession functions, and returns its status. */
word session_create(const struct runtime *runtime, int position, const word *arguments);
