/* Keeps a process from running out of memory mappings, as client/_call.py does and explains. */
#pragma once

#include <stdbool.h>

bool are_mappings_scarce(void);
