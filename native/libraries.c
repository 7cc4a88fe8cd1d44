/* Finds and identifies the libraries of an accelerator. See libraries.h. */
#include "libraries.h"

#include <dirent.h>
#include <fnmatch.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "constants.h"
#include "facts.h"
#include "files.h"
#include "hashes.h"
#include "option_files.h"

/* This is how the note with the build id starts in an ELF file. */
#define BUILD_ID_NOTE "\3\0\0\0GNU"
enum { BUILD_ID_BYTES = 16, DIGEST_BYTES = 8 };

/* In each table the paths or patterns are the names. */
struct search {
    struct map patterns, exact_names;
    /* The libraries of plugins, which are identified by their content, and their real paths. */
    struct map of_plugins, real_of_plugins;
    /* All others, which are identified by their size. The first of each file name counts. */
    struct map others;
};

static void add_in_folder(struct map *paths, const char *folder, const char *name) {
    scoped_text path = {0};
    text_add(&path, "%s/%s", folder, name);
    map_set(paths, text_of(&path), "");
}

static void add_matching(struct map *paths, const char *folder,
                         bool (*matches)(const char *name, const struct search *search),
                         const struct search *search) {
    DIR *listing = opendir(folder);
    if (!listing) return;
    for (const struct dirent *file; (file = readdir(listing));)
        if (matches(file->d_name, search)) add_in_folder(paths, folder, file->d_name);
    closedir(listing);
}

static void add_real_paths(struct map *real_paths, const struct map *paths) {
    if (paths->failed) real_paths->failed = true;
    FOR_EACH_PAIR(path, paths) {
        scoped_string real = realpath(path->name, NULL);
        map_set(real_paths, real ? real : path->name, "");
    }
}

/* onnxruntime's core is left out, since its build information identifies it, and so is ortcache. */
static bool is_core(const char *name) {
    static const char *const prefixes[] = {CORE_LIBRARY_PREFIXES};
    return has_any_prefix(name, prefixes, COUNT(prefixes));
}

static bool is_of_sdk(const char *name, const struct search *search) {
    (void)search;
    return is_library(name) && !is_core(name);
}

static bool is_of_wheel(const char *name, const struct search *search) {
    (void)search;
    return (is_library(name) || strstr(name, ".so")) && !is_core(name);
}

static bool is_provider(const char *name, const struct search *search) {
    (void)search;
    return starts_with(name, "libonnxruntime_providers_");
}

static bool is_of_vendor(const char *name, const struct search *search) {
    FOR_EACH_PAIR(pattern, &search->patterns) {
        if (fnmatch(pattern->name, name, FNM_PERIOD) == 0) return true;
    }
    return map_get(&search->exact_names, name) != NULL;
}

/* A library that is named by its path brings those beside it along. Any other is searched for. */
static void add_named(struct search *search, const char *library) {
    if (library[0] != '/') {
        if (strstr(library, ".so")) map_set(&search->exact_names, library, "");
        return;
    }
    scoped_text folder = {0};
    scoped_map beside = {0};
    add_folder_of(&folder, library);
    add_matching(&beside, text_of(&folder), is_of_sdk, search);
    map_set(&search->of_plugins, library, "");
    if (beside.count <= MAX_SDK_LIBRARIES) map_set_all(&search->of_plugins, "", &beside);
}

static void find_of_providers(struct search *search, json ask) {
    for (json rest = json_get(ask, "providers"), one; next_usable_provider(ask, &rest, &one);) {
        scoped_string plugin = json_string(json_get(one, "library"));
        scoped_map options = {0};
        if (plugin) add_named(search, plugin);
        map_read(&options, "", json_get(one, "options"));
        FOR_EACH_PAIR(option, &options) {
            if (is_library(option->value)) add_named(search, option->value);
        }
    }
    add_real_paths(&search->real_of_plugins, &search->of_plugins);
}

static void search_folder(struct search *search, const char *folder) {
    scoped_map found = {0};
    add_matching(&found, folder, is_of_vendor, search);
    add_real_paths(&search->others, &found);
}

static void search_path_variable(struct search *search, const char *value) {
    scoped_text folder = {0};
    while (text_next_part(&folder, &value, ":"))
        if (text_of(&folder)[0] == '/') search_folder(search, text_of(&folder));
}

/* The folders are searched in the loader's order. */
static void find_others(struct search *search, json ask, const char *library, const char *folder) {
    static const char *const system_folders[] = {LIBRARY_FOLDERS};
    scoped_text path = {0};
    text_set(&path, "%s/capi", folder);
    add_matching(&search->others, text_of(&path), is_of_wheel, search);
    text_cut(&path, 0);
    add_folder_of(&path, library);
    add_matching(&search->others, text_of(&path), is_provider, search);
    search_folder(search, text_of(&path));

    scoped_map variables = {0};
    map_read(&variables, "", json_get(ask, "env"));
    map_merge(&variables);
    search_path_variable(search, map_get(&variables, LIBRARY_PATH));
    FOR_EACH_PAIR(one, &variables) {
        if (strcmp(one->name, LIBRARY_PATH) != 0) search_path_variable(search, one->value);
    }
    text_cut(&path, 0);
    add_folder_of(&path, folder);
    search_folder(search, text_of(&path));
    for (size_t i = 0; i < COUNT(system_folders); i++) {
        glob_t found = {0};
        if (glob(system_folders[i], 0, NULL, &found) == 0)
            for (size_t n = 0; n < found.gl_pathc; n++) search_folder(search, found.gl_pathv[n]);
        globfree(&found);
    }
}

/* Identifies a library by its size, its build id and two samples. An SDK is too large to hash. */
static void set_build(struct text *text, const char *library) {
    struct stat found = {0};
    int fd = open_to_read(library);
    text_set(text, "missing");
    if (fd < 0) return;
    fstat(fd, &found);
    struct blake2b hash = blake2b_begin(DIGEST_BYTES);
    char block[LIBRARY_SAMPLE_BYTES];
    off_t last = found.st_size > LIBRARY_SAMPLE_BYTES ? found.st_size - LIBRARY_SAMPLE_BYTES : 0;
    const off_t offsets[] = {0, found.st_size / 2, last};
    for (size_t i = 0; i < COUNT(offsets); i++) {
        ssize_t count = pread(fd, block, sizeof block, offsets[i]);
        const char *start = block, *end = block + (count > 0 ? count : 0);
        /* Installers rewrite search paths elsewhere in the head of an ELF file. */
        if (i == 0 && !(count >= 2 && memcmp(block, "MZ", 2) == 0)) {
            const char *note =
                memmem(block, (size_t)(end - block), BUILD_ID_NOTE, sizeof BUILD_ID_NOTE);
            start = note ? note + sizeof BUILD_ID_NOTE : end;
            if (end - start > BUILD_ID_BYTES) end = start + BUILD_ID_BYTES;
        }
        blake2b_add(&hash, start, (size_t)(end - start));
    }
    close(fd);
    text_set(text, "%d bytes, %s", (long long)found.st_size, blake2b_end(&hash).hex);
}

static void set_release(struct text *text, const char *path) {
    struct stat found;
    if (stat(path, &found) != 0 || !S_ISREG(found.st_mode))
        text_set(text, "installed");
    else if (has_extension(path, ".dll"))
        set_build(text, path);
    else
        text_set(text, "%d bytes", (long long)found.st_size);
}

void add_library_facts(struct map *facts, json ask, const char *library, const char *folder,
                       json patterns) {
    struct search search = {0};
    for (json one; !search.patterns.failed && json_next(&patterns, NULL, &one);) {
        scoped_string pattern = json_string(one);
        if (pattern && (strstr(pattern, ".so") || ends_with(pattern, "-info")))
            map_append(&search.patterns, pattern, "");
    }
    find_of_providers(&search, ask);
    find_others(&search, ask, library, folder);

    scoped_map releases = {0};
    scoped_map builds = {0};
    scoped_text value = {0};
    FOR_EACH_PAIR(path, &search.others) {
        const char *name = base_name(path->name);
        if (map_get(&search.real_of_plugins, path->name) || map_get(&releases, name)) continue;
        set_release(&value, path->name);
        map_set(&releases, name, text_of(&value));
    }
    FOR_EACH_PAIR(path, &search.of_plugins) {
        set_build(&value, path->name);
        map_append(&builds, base_name(path->name), text_of(&value));
    }
    map_merge(&releases);
    map_merge(&builds);
    map_set_all(facts, "library.", &releases);
    map_set_all(facts, "library.", &builds);

    struct map *tables[] = {&search.patterns, &search.exact_names, &search.of_plugins,
                            &search.real_of_plugins, &search.others};
    for (size_t i = 0; i < COUNT(tables); i++) {
        if (tables[i]->failed) facts->failed = true;
        map_free(tables[i]);
    }
}
