/* The call from the preloaded library into libortcache. It is no part of the public interface. */
#pragma once

#include <stdint.h>

/* Routes the exported functions of the onnxruntime that contains this address through ortcache.
 * That library has been relocated, and none of its code has run yet. */
void ortcache_intercept(uintptr_t address);
