/* Serves a session from the bundles that ORTCACHE_BUNDLE names, with no process, socket or write.
 *
 * A copied file has another stat, so the model is identified by its hash. Hashing takes about as
 * long as a hit, so the likeliest entry is loaded meanwhile, and dropped if the hashes then differ.
 * client/_resolvers/bundles.py does the same, and gives the same reasons.
 */
#pragma once

#include "copies.h"

struct bundle_request {
    /* The model's absolute path, or NULL if it was passed as `bytes`. */
    const char *path;
    struct bytes bytes;
    json ask;

    /* Creates a session from an entry's graph. Returns false after setting `error`. */
    bool (*load)(void *context, const char *graph, json load_options, const char *added_metadata,
                 struct text *error);
    /* Releases that session, because its entry has turned out not to serve. */
    void (*discard)(void *context);
    void *context;
};

/* Returns true, and sets `bundle` to its folder, if the last session that was loaded may be used.
 * Otherwise `problem` says why the nearest entry did not serve, or stays empty if there is no
 * bundle or no model. */
bool bundles_serve(const struct bundle_request *request, struct text *bundle, struct text *problem);
