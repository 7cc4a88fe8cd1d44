/* Keeps track of the custom-operator libraries that this process has registered.
 *
 * The key has a library's content as it is on disk. But a process may keep the code that it loaded
 * first, whatever becomes of the file, and must not get an artifact for newer code.
 */
#pragma once

#include "text.h"

/* Call this before a library is registered. Returns false for a bare name, which the system
 * searches for, and otherwise adds its absolute path. */
bool custom_ops_note(const char *given, struct text *path);

/* Whether the library's file differs from the one that this process first registered. */
bool custom_ops_changed(const char *path);
