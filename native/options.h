/* Records the calls on each OrtSessionOptions, because ORT's C API cannot read options back. */
#pragma once

#include "providers.h"

/* Makes the app's call of a function that creates, changes or releases options. */
word options_call(const struct runtime *runtime, int position, const word *arguments);

/* Makes the app's call of a function that adds a provider. For one that the library exports,
 * `runtime` is NULL. */
word options_append(const struct runtime *runtime, const struct append_call *call);

/* Records a call that may have changed the options in any way. Does nothing if the word is not the
 * address of known options. */
void options_touched(word options, const char *call);

/* Adds the options to a request. Returns whether they name an accelerator and have no opaque call.
 * Sets `problem` if one of their custom-operator libraries has changed. */
bool options_describe(const struct runtime *runtime, word env, word options, struct text *ask,
                      struct text *problem);

enum { MAX_PROVIDERS = 4 };

/* What it takes to make options like the app's, but with other provider options. */
struct provider_list {
    /* A clone that has got every call except those that add a provider, since ORT cannot remove
     * one. It is 0 if there is no provider, or if cloning failed. */
    word options_without;
    struct provider providers[MAX_PROVIDERS];
    size_t count;
};

/* Copies the options' providers. The caller frees each, and does not own `options_without`. */
void options_providers(word options, struct provider_list *list);

/* Returns a clone of the options, or new options if they are 0. Returns 0 on failure. */
word options_clone(const struct runtime *runtime, word options);
