/* Decides whether an entry of a bundle or of a ready record serves a request.
 *
 * A fact is one name and value of a cache key. The daemon has written into the entry the facts that
 * it requires, and the rules that say which may differ. So no caching policy is in this file: it
 * collects the app's facts by those rules, compares them, and derives the options for the load.
 * client/_common/facts.py does the same, and tests/native/test_matcher.py compares the two.
 *
 * An `ask` is the app's configuration as docs/reference/protocol.md defines it.
 */
#pragma once

#include "map.h"

#define PROVIDER_SUFFIX "ExecutionProvider"
#define CPU_PROVIDER "CPU" PROVIDER_SUFFIX
#define AZURE_PROVIDER "Azure" PROVIDER_SUFFIX
#define LEVEL "graph_optimization_level"

struct mismatch {
    /* Whether an option differs. Otherwise only the toolchain does. */
    bool is_of_options;
    /* Whether nothing differs but the CPU's instruction sets. */
    bool is_of_cpu_flags;
    /* How many facts are in only one of the two sets. */
    size_t count;
    struct text reason;
};

/* If the entry does not serve the ask, this fills `mismatch`, unless that is NULL. */
bool entry_serves(json entry, json ask, struct mismatch *mismatch);

/* Adds, as JSON, the options with which this app is to load an entry that serves it. */
void add_load_options(struct text *text, json entry, json ask);

/* Takes the next provider that ORT would not skip off `rest`, which is part of the ask's list. */
bool next_usable_provider(json ask, json *rest, json *provider);

/* Sets `prefix` to the start of the names of a provider's facts, such as "CUDA.". */
void set_provider_prefix(struct text *prefix, json provider);
