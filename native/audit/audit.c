/* This module serves shells and service units that still have release 0.2.0's LD_AUDIT, which names
 * it. Nothing sets that variable any more.
 *
 * If the file were missing, the loader would print an error in every process. An empty module would
 * not do either: as soon as LD_AUDIT is set, glibc leaves too little thread-local storage for
 * libraries such as jemalloc. So before any of the program is loaded, this module executes it again
 * with today's variables, which its children then inherit.
 */
#include <dlfcn.h>
#include <link.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <unistd.h>

#define AUDIT "LD_AUDIT="
#define PRELOAD "LD_PRELOAD="
#define PRELOAD_FILE "/libortcache_preload.so"

/* The kernel follows this many #! lines. */
enum { MAX_INTERPRETERS = 5 };

static bool has_name(const char *variable, const char *name) {
    return strncmp(variable, name, strlen(name)) == 0;
}

/* Removes a module from a variable's list, in place. Returns whether it was there. */
static bool remove_module(char *list, const char *module) {
    bool was_there = false;
    char *to = list;
    for (char *rest = list, *one; (one = strsep(&rest, ":"));) {
        bool is_module = strcmp(one, module) == 0;
        if (is_module) was_there = true;
        if (is_module || !*one) continue;
        if (to != list) *to++ = ':';
        size_t length = strlen(one);
        memmove(to, one, length);
        to += length;
    }
    *to = '\0';
    return was_there;
}

/* Returns LD_PRELOAD with the library beside this module added, or NULL to leave it unchanged. */
static char *with_preload(const char *list, const char *module) {
    const char *slash = strrchr(module, '/');
    char *variable = NULL;
    /* LD_PRELOAD cannot name a path with a space. */
    if (!slash || strchr(module, ' ') || strstr(list, PRELOAD_FILE)) return NULL;
    int length = asprintf(&variable, PRELOAD "%s%s%.*s" PRELOAD_FILE, list, *list ? ":" : "",
                          (int)(slash - module), module);
    return length > 0 ? variable : NULL;
}

/* Returns the arguments that `path` was executed with, or NULL if they are not known. For a script,
 * the kernel has put its interpreter and at most one option before them, and does so again for an
 * interpreter that is a script itself. */
static char **original_arguments(const char *path, int count, char **arguments) {
    struct stat running, named;
    if (stat("/proc/self/exe", &running) || stat(path, &named)) return NULL;
    if (running.st_dev == named.st_dev && running.st_ino == named.st_ino) return arguments;
    for (int i = 1; i < count && i <= 2 * MAX_INTERPRETERS; i++)
        if (strcmp(arguments[i], path) == 0) return arguments + i;
    return NULL;
}

__attribute__((constructor)) static void switch_to_preload(int count, char **given, char **old) {
    const char *path = (const char *)getauxval(AT_EXECFN), *preloaded = "";
    Dl_info own;
    /* There is no base if the loader was run by name, as by ldd. It has then taken arguments off.
     */
    char **arguments = path && getauxval(AT_BASE) ? original_arguments(path, count, given) : NULL;
    if (!arguments || !dladdr((const void *)PRELOAD_FILE, &own)) return;
    size_t size = 0;
    for (; old[size]; size++)
        if (has_name(old[size], PRELOAD)) preloaded = old[size] + strlen(PRELOAD);
    char **variables = (char **)calloc(size + 2, sizeof *variables), *audit = NULL;
    char *preload = with_preload(preloaded, own.dli_fname), **next = variables;
    for (size_t i = 0; variables && i < size; i++) {
        if (has_name(old[i], AUDIT)) {
            free(audit);
            audit = strdup(old[i]);
        } else if (!preload || !has_name(old[i], PRELOAD)) {
            *next++ = old[i];
        }
    }
    /* The emptied variable stays, so that `ortcache env` knows to clear it in the shell too. */
    if (audit && remove_module(audit + strlen(AUDIT), own.dli_fname)) {
        next[0] = audit;
        next[1] = preload;
        // NOLINTNEXTLINE(clang-analyzer-optin.taint.GenericTaint): it is this very program
        execve(path, arguments, variables);
    }
    free(audit);
    free(preload);
    free((void *)variables);
}

/* This is reached only if the program could not be executed again. On 0 the loader drops us
 * silently. */
__attribute__((visibility("default"))) unsigned la_version(unsigned version) {
    (void)version;
    return 0;
}
