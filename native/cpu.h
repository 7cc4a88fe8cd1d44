/* The instruction sets of the CPU on which this process runs, as in client/_host/linux_cpu.py. */
#pragma once

#include "text.h"

/* Adds the architecture and the flags, in the kernel's names. */
void add_cpu_features(struct text *text);
