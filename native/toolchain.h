/* What an artifact depends on in this process: onnxruntime, other libraries, the CPU and devices.
 *
 * client/_common/toolchain_facts.py is the reference for each fact, and explains it.
 */
#pragma once

#include "map.h"

/* `rules` are those of an entry, and name the libraries and drivers that count. */
void add_toolchain_facts(struct map *facts, json ask, json rules);

bool is_for_accelerator(json rules);
