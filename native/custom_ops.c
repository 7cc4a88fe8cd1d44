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
    /* The loader knows a library by the name that it was given, also in another working folder. */
    if (!map_get(&first_signatures, given)) map_set(&first_signatures, given, text_of(&signature));
    const char *of_name = map_get(&first_signatures, given);
    if (!of_name || strcmp(of_name, text_of(&signature)) != 0)
        map_set(&first_signatures, text_of(path), "changed");
    else if (!map_get(&first_signatures, text_of(path)))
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
