/* Describes ORT's devices (OrtEpDevice), through which an app chooses a plugin provider.
 *
 * client/_ort/plugins.py gives the same description.
 */
#pragma once

#include "ort.h"
#include "text.h"

/* Adds the members of a provider's description that concern these devices, each after a comma.
 * Returns whether the provider was registered from a library. */
bool add_devices(const struct runtime *runtime, word env, const word *chosen, size_t count,
                 struct text *members);

/* Whether an OrtExecutionProviderDevicePolicy has nothing to choose but ORT's own CPU provider. */
bool policy_chooses_only_cpu(const struct runtime *runtime, word env, int policy);
