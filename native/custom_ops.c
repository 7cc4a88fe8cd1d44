/* Remembers the signature of each custom-operator library. See custom_ops.h. */
#include "custom_ops.h"

#include <string.h>

#include "files.h"
#include "lock.h"
#include "map.h"

static struct map first_signatures;

bool custom_ops_note(const char *given, struct text *path) {
    if (!given || !strchr(given, '/')) return false;
    add_in_working_folder(path, given);
    if (!is_regular_file(text_of(path))) return true;
    scoped_text signature = {0};
    add_signature(&signature, text_of(path));
    lock();
    if (!map_get(&first_signatures, text_of(path)))
        map_set(&first_signatures, text_of(path), text_of(&signature));
    unlock();
    return true;
}

bool custom_ops_changed(const char *path) {
    scoped_text now = {0};
    add_signature(&now, path);
    lock();
    const char *first = map_get(&first_signatures, path);
    bool has_changed = !first || strcmp(first, text_of(&now)) != 0;
    unlock();
    return has_changed;
}
