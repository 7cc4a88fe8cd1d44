/* Redirects onnxruntime's exported functions. Our other libraries call those of these functions
 * that start with ortcache_, which are not part of the public interface. */
#pragma once

#include <stdint.h>

/* Routes the exported functions of the onnxruntime that contains this address through ortcache.
 * That library has been relocated, and none of its code has run yet. */
void ortcache_intercept(uintptr_t address);

/* For an app that embeds ortcache: does the same for only the functions that add a provider. */
void intercept_providers(uintptr_t address);

/* Records a call of an exported function on session options. Release 0.2.0's audit module calls
 * this, in a process that was started before the upgrade and loads onnxruntime after it. */
void ortcache_exported_call(uintptr_t options, const char *name);
