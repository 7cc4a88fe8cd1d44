/* Identifies the libraries that an accelerator's artifact depends on: onnxruntime's own, those of
 * its plugins, and those of the vendor's SDK. This is `_libraries` of toolchain_facts.py. */
#pragma once

#include "map.h"

/* `library` is the app's onnxruntime, and `folder` is its Python package's folder or else its own.
 * `patterns` is a JSON list of globs for the names of the vendor's libraries. */
void add_library_facts(struct map *facts, json ask, const char *library, const char *folder,
                       json patterns);
