/* Words the reason why an entry's facts do not serve an app, as client/_common/facts.py does. */
#pragma once

#include "facts.h"

/* `before` are the entry's facts, and `after` the app's. */
void describe_differences(const struct map *before, const struct map *after,
                          struct mismatch *mismatch);

/* Sets `text` to a digest of the value, unless that is a small number or a switch. */
void set_without_secret(struct text *text, const char *value);
