/* Records the calls on each OrtSessionOptions, because ORT's C API cannot read options back. */
#pragma once

#include "json.h"
#include "ort.h"
#include "text.h"

/* Makes the app's call of a function that creates, changes or releases options. */
word options_call(const struct runtime *runtime, int position, const word *arguments);

/* Records a call that may have changed the options in any way. Does nothing if the word is not the
 * address of known options. */
void options_touched(word options, const char *call);

/* Adds the options to a request. Returns whether they name a provider other than the CPU. */
bool options_describe(const struct runtime *runtime, word options, struct text *ask);

/* Returns a clone of the app's options with a hit's changes applied, or 0 on failure. The caller
 * releases it. */
word options_for_load(const struct runtime *runtime, word options, json load_options);
