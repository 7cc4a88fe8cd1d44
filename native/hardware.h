/* Describes the accelerators, as client/_host/linux_procfs.py and gpu.py do. */
#pragma once

#include "map.h"

/* Adds each GPU and NPU with its driver's version as a value, without loading any driver. */
void list_accelerators(struct map *found);

/* Adds the model and the driver's version of the GPU to which "cuda" or "hip" gives this number.
 * Returns false if there is none. This initializes that driver, as the app's provider will. */
bool add_gpu(struct text *text, const char *driver, long number);
