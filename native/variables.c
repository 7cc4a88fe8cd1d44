/* Collects the app's variables, and its search path for libraries. See variables.h. */
#include "variables.h"

#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "constants.h"
#include "files.h"

/* Returns the program's DT_RPATH or DT_RUNPATH, or NULL. */
static const char *linked_path(ElfW(Sxword) tag) {
    const struct link_map *program = _r_debug.r_map;
    const ElfW(Dyn) *wanted = NULL;
    ElfW(Addr) strings = 0;
    for (const ElfW(Dyn) *entry = program ? program->l_ld : NULL; entry && entry->d_tag; entry++) {
        if (entry->d_tag == tag) wanted = entry;
        if (entry->d_tag == DT_STRTAB) strings = entry->d_un.d_ptr;
    }
    if (!wanted || !strings) return NULL;
    /* The loader has relocated this address, unless the section is read-only. */
    if (strings < program->l_addr) strings += program->l_addr;
    return (const char *)strings + wanted->d_un.d_val;
}

/* Adds one folder of a search path as it is seen from another program and working folder. */
static void add_folder(struct text *path, const char *folder) {
    size_t origin = starts_with(folder, "$ORIGIN")     ? strlen("$ORIGIN")
                    : starts_with(folder, "${ORIGIN}") ? strlen("${ORIGIN}")
                                                       : 0;
    scoped_string program = origin ? realpath("/proc/self/exe", NULL) : NULL;
    if (program) {
        add_folder_of(path, program);
        text_add(path, "%s", folder + origin);
    } else if (*folder && *folder != '$') {
        add_in_working_folder(path, folder);
    } else {
        text_add(path, "%s", folder);
    }
}

static void add_folders(struct text *path, const char *folders) {
    if (!folders || !*folders) return;
    scoped_text folder = {0};
    if (path->size) text_add(path, ":");
    while (text_next_part(&folder, &folders, ":")) {
        add_folder(path, text_of(&folder));
        if (folders) text_add(path, ":");
    }
    if (folder.failed) path->failed = true;
}

/* This is the loader's order. */
static void add_library_path(struct text *path, const char *given) {
    const char *after = linked_path(DT_RUNPATH);
    if (!after) add_folders(path, linked_path(DT_RPATH));
    add_folders(path, given);
    add_folders(path, after);
}

void describe_variables(struct text *ask, bool has_accelerator) {
    static const char *const prefixes[] = {BUILD_VARIABLE_PREFIXES};
    scoped_text path = {0};
    if (has_accelerator) add_library_path(&path, getenv(LIBRARY_PATH));
    if (path.failed) ask->failed = true;
    text_add(ask, ",\"env\":{");
    if (path.size) text_add(ask, "\"" LIBRARY_PATH "\":%q", text_of(&path));
    for (char **at = environ; at && *at; at++) {
        const char *equals = strchr(*at, '=');
        if (!equals || !has_any_prefix(*at, prefixes, COUNT(prefixes))) continue;
        if (path.size && starts_with(*at, LIBRARY_PATH "=")) continue;
        scoped_string name = strndup(*at, (size_t)(equals - *at));
        text_separate(ask);
        text_add(ask, "%q:%q", name, equals + 1);
    }
    text_add(ask, "}");
}
