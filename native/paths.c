/* Normalizes paths, and finds and checks the cache folder. See paths.h. */
#include "paths.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "constants.h"
#include "files.h"

enum { PASSWD_BYTES = 16384 };

/* Adds a user's home folder. An empty name means the current user. */
static bool add_home(struct text *text, const char *user) {
    const char *home = *user ? NULL : secure_getenv("HOME");
    char *buffer = home ? NULL : malloc(PASSWD_BYTES);
    struct passwd account, *found = NULL;
    if (buffer && *user) getpwnam_r(user, &account, buffer, PASSWD_BYTES, &found);
    if (buffer && !*user) getpwuid_r(getuid(), &account, buffer, PASSWD_BYTES, &found);
    if (found) home = found->pw_dir;
    if (home) text_add(text, "%s", home);
    free(buffer);
    return home != NULL;
}

/* Expands a leading ~ or ~user. As in Python, it stays as it is if there is no such home. */
static void add_expanded(struct text *text, const char *path) {
    if (path[0] == '~') {
        const char *rest = strchrnul(path, '/');
        char *user = strndup(path + 1, (size_t)(rest - path - 1));
        bool is_found = user && add_home(text, user);
        free(user);
        if (is_found) path = rest;
        while (is_found && text->size && text->data[text->size - 1] == '/')
            text_cut(text, text->size - 1);
    }
    text_add(text, "%s", *path || text->size ? path : "/");
}

/* Removes the last component. The root folder is left as an empty text. */
static void go_up(struct text *path) {
    const char *start = text_of(path), *slash = strrchr(start, '/');
    text_cut(path, slash ? (size_t)(slash - start) : 0);
}

static void resolve_links(struct text *path) {
    char *real = realpath(text_of(path), NULL);
    if (!real) return;
    text_cut(path, 0);
    text_add(path, "%s", real[1] ? real : "");
    free(real);
}

/* Removes ".", ".." and repeated slashes from an absolute path, which it overwrites. Symbolic
 * links are kept unless the path has a "..", which could otherwise lead to another folder. */
static void normalize(struct text *text, char *path) {
    size_t length = strlen(path);
    bool goes_up = strstr(path, "/../") || (length >= 3 && strcmp(path + length - 3, "/..") == 0);
    /* POSIX gives exactly two leading slashes a meaning of their own, and Python keeps them. */
    if (!goes_up && strspn(path, "/") == 2) text_add(text, "/");
    for (char *rest = path, *name; (name = strsep(&rest, "/"));) {
        if (strcmp(name, "..") == 0) {
            go_up(text);
        } else if (*name && strcmp(name, ".") != 0) {
            text_add(text, "/%s", name);
            if (goes_up && rest) resolve_links(text);
        }
    }
    if (!text->size) text_add(text, "/");
}

bool add_absolute(struct text *text, const char *path) {
    struct text joined = {0};
    add_in_working_folder(&joined, path);
    bool is_joined = joined.data && !joined.failed;
    if (is_joined) normalize(text, joined.data);
    text_free(&joined);
    return is_joined && !text->failed;
}

bool add_absolute_with_home(struct text *text, const char *path) {
    scoped_text expanded = {0};
    add_expanded(&expanded, path);
    return !expanded.failed && add_absolute(text, text_of(&expanded));
}

/* Adds the value of a variable, or else the default, with a leading ~ expanded. */
static void add_variable(struct text *text, const char *name, const char *default_value) {
    const char *value = variable(name);
    add_expanded(text, value ? value : default_value);
}

/* Several machines may share a home. The first one to use the folder names itself in it, and each
 * of the others then uses a folder of its own beside it. */
static void add_machine_suffix(struct text *root) {
    struct utsname machine;
    struct text found = {0}, ours = {0};
    if (read_end(text_of(root), MACHINE_FILE, &found) && uname(&machine) == 0) {
        text_add(&ours, "%s\n%s\n", machine.nodename, text_of(root));
        if (found.size != ours.size || strcmp(text_of(&found), text_of(&ours)) != 0)
            text_add(root, "-%s", machine.nodename);
    }
    text_free(&found);
    text_free(&ours);
}

bool add_cache_folder(struct text *text) {
    struct text default_folder = {0}, chosen = {0};
    const char *cache_home = variable("XDG_CACHE_HOME");
    if (!cache_home) cache_home = "~/.cache";
    bool has_slash = cache_home[strlen(cache_home) - 1] == '/';
    text_add(&default_folder, "%s%sortcache", cache_home, has_slash ? "" : "/");
    add_variable(&chosen, "ORTCACHE_DIR", text_of(&default_folder));
    bool is_found = !default_folder.failed && !chosen.failed &&
                    !starts_with(text_of(&chosen), "~/") && add_absolute(text, text_of(&chosen));
    if (is_found) add_machine_suffix(text);
    text_free(&default_folder);
    text_free(&chosen);
    return is_found && !text->failed;
}

bool add_config_file(struct text *text) {
    struct text default_file = {0}, chosen = {0};
    add_variable(&default_file, "XDG_CONFIG_HOME", "~/.config");
    /* A user without a home folder has the settings below the root folder. */
    if (starts_with(text_of(&default_file), "~/")) {
        text_cut(&default_file, 0);
        text_add(&default_file, "/.config");
    }
    text_add(&default_file, "/ortcache/config.toml");
    add_variable(&chosen, "ORTCACHE_CONFIG", text_of(&default_file));
    bool is_found = !default_file.failed && !chosen.failed && add_absolute(text, text_of(&chosen));
    text_free(&default_file);
    text_free(&chosen);
    return is_found;
}

bool has_default_settings(void) {
    struct text file = {0};
    struct stat found;
    bool is_absent = add_config_file(&file) && lstat(text_of(&file), &found) != 0;
    text_free(&file);
    return is_absent;
}

bool is_unusable(const char *root, struct text *reason) {
    struct text existing = {0};
    struct stat found = {0};
    text_add(&existing, "%s", root);
    while (stat(existing.size ? text_of(&existing) : "/", &found) && existing.size)
        go_up(&existing);
    const char *nearest = existing.size ? text_of(&existing) : "/";
    bool exists = strcmp(nearest, root) == 0, is_usable = false;
    if (exists && found.st_uid != geteuid())
        text_add(reason, "the cache %s belongs to user %u, and each user needs their own", root,
                 (unsigned long long)found.st_uid);
    else if (!S_ISDIR(found.st_mode))
        text_add(reason, "the cache %s cannot be made, since %s is no folder", root, nearest);
    else if (faccessat(AT_FDCWD, nearest, W_OK, AT_EACCESS) == 0)
        is_usable = true;
    else if (exists)
        text_add(reason, "the cache %s is read-only", root);
    else
        text_add(reason, "the cache %s cannot be made, since %s is read-only to this user", root,
                 nearest);
    text_free(&existing);
    return !is_usable;
}

static bool make_with_parents(const char *path, mode_t mode) {
    if (mkdir(path, mode) == 0 || errno == EEXIST) return true;
    if (errno != ENOENT) return false;
    struct text parent = {0};
    text_add(&parent, "%s", path);
    go_up(&parent);
    bool has_parent = parent.size && make_with_parents(text_of(&parent), 0777);
    text_free(&parent);
    return has_parent && (mkdir(path, mode) == 0 || errno == EEXIST);
}

bool make_folder(const char *path) {
    return make_with_parents(path, 0700);
}

static bool may_precede_a_daemon(const char *name, const char *config) {
    const char *const names[] = {".", "..", MACHINE_FILE, NAMES_BEFORE_A_DAEMON};
    for (size_t i = 0; i < COUNT(names); i++)
        if (strcmp(name, names[i]) == 0) return true;
    const char *slash = strrchr(config, '/');
    return slash && strcmp(name, slash + 1) == 0;
}

static bool is_empty_enough(const char *root) {
    DIR *folder = opendir(root);
    if (!folder) return false;
    struct text config = {0};
    add_config_file(&config);
    const struct dirent *one = readdir(folder);
    while (one && may_precede_a_daemon(one->d_name, text_of(&config))) one = readdir(folder);
    bool is_empty = !one;
    closedir(folder);
    text_free(&config);
    return is_empty;
}

static bool has_file(const char *root, const char *name) {
    struct text path = {0};
    text_add(&path, "%s/%s", root, name);
    bool exists = access(text_of(&path), F_OK) == 0;
    text_free(&path);
    return exists;
}

static bool is_home(const char *root) {
    struct text home = {0};
    add_expanded(&home, "~");
    bool is_same = strcmp(text_of(&home), root) == 0;
    text_free(&home);
    return is_same;
}

bool is_ours_to_write(const char *root) {
    struct stat found;
    if (!make_folder(root) || stat(root, &found)) return false;
    if (is_empty_enough(root))
        return !is_home(root) && found.st_uid == geteuid() &&
               !(found.st_mode & (S_IWGRP | S_IWOTH));
    /* A daemon that is just starting writes the tag before anything else. */
    return (has_file(root, LOCK_FILE) || has_file(root, "CACHEDIR.TAG")) && is_private(root);
}
