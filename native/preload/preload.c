/* The library that `ortcache run` names in LD_PRELOAD. It notices when a process loads onnxruntime,
 * and only then loads libortcache, which does all the work.
 *
 * The start-up code that the linker puts into every shared library calls __gmon_start__, a hook for
 * gprof, if any object defines it. So defining it gives us a call from each library after it has
 * been relocated, and before its constructors or those of its dependents run.
 *
 * Interposing OrtGetApiBase and dlsym was rejected. A program that probes for onnxruntime with a
 * weak reference would find it where there is none, RTLD_DEEPBIND would go past us, and we could
 * not see exported functions that a later onnxruntime adds.
 *
 * Every process loads this library, so it has no thread-local storage, allocates nothing and
 * replaces no function of libc. It is linked without libc and so needs no symbol versions, which
 * lets programs with an older glibc or with musl load it too.
 */
#include <dlfcn.h>
#include <limits.h>
#include <string.h>

#include "../intercept.h"
#include "../objects.h"

#define LIBRARY "libortcache.so"

/* Before glibc 2.34 these are in libdl, which a program may lack. */
#pragma weak dlopen
#pragma weak dlsym
#pragma weak dlerror
/* This one came with glibc 2.35. */
#pragma weak _dl_find_object

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the toolchain's names
extern void __asan_init(void) __attribute__((weak));
#pragma weak _r_debug
// NOLINTNEXTLINE(misc-use-internal-linkage): other libraries call it
__attribute__((visibility("default"))) void __gmon_start__(void);
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

/* Our entry in the loader's list and its path, for as long as that is hidden. */
static struct link_map *hidden_entry;
static char *hidden_path;

/* AddressSanitizer ends the program unless its runtime is the first library that has a name, so
 * that no other can replace malloc. We replace nothing, so we go without a name until the program
 * starts. Exporting __asan_default_options would not do, since a program's own definition overrides
 * it.
 *
 * The linker's `-z initfirst` makes this run before the sanitizer and libc are initialized. */
__attribute__((constructor)) static void hide_from_address_sanitizer(void) {
#ifdef __GLIBC__
    if (!__asan_init || !&_r_debug) return;
    for (struct link_map *entry = _r_debug.r_map; entry; entry = entry->l_next) {
        if (entry->l_ld != _DYNAMIC) continue;
        hidden_entry = entry;
        hidden_path = entry->l_name;
        entry->l_name = "";
    }
#endif
}

static void restore_name(void) {
    if (hidden_entry) hidden_entry->l_name = hidden_path;
    hidden_entry = NULL;
}

/* Opens the libortcache that the app embeds, or else the one beside this library. */
static void *open_library(void) {
    void *embedded = dlopen(LIBRARY, RTLD_NOW | RTLD_NOLOAD);
    struct object own;
    if (embedded || !object_at((uintptr_t)&hidden_path, &own)) return embedded;
    const char *own_path = hidden_path ? hidden_path : own.path, *slash = strrchr(own_path, '/');
    size_t length = slash ? (size_t)(slash + 1 - own_path) : 0;
    char path[PATH_MAX];
    if (!slash || length + sizeof LIBRARY > sizeof path) return NULL;
    memcpy(path, own_path, length);
    memcpy(path + length, LIBRARY, sizeof LIBRARY);
    return dlopen(path, RTLD_NOW);
}

/* As object_at, but where possible without dl_iterate_phdr. A program may have replaced that with
 * a function that does not work before its constructors have run. */
static bool calling_object(uintptr_t caller, struct object *object) {
#ifdef DLFO_STRUCT_HAS_EH_DBASE /* defined by the headers that declare _dl_find_object */
    struct dl_find_object found;
    if (_dl_find_object && _dl_find_object((void *)caller, &found) == 0) {
        const struct link_map *entry = found.dlfo_link_map;
        const ElfW(Ehdr) *header = found.dlfo_map_start;
        *object = (struct object){.path = entry->l_name, .base = entry->l_addr};
        if (!entry->l_name[0]) return true;
        /* A library begins with its ELF header, and nearly always its program headers follow. */
        if (header->e_ident[EI_MAG1] == ELFMAG1 && header->e_phoff == sizeof *header) {
            object->segments = (const elf_segment *)(header + 1);
            object->segment_count = header->e_phnum;
            return true;
        }
    }
#endif
    return object_at(caller, object);
}

void __gmon_start__(void) {
    uintptr_t caller = (uintptr_t)__builtin_return_address(0);
    struct object object;
    if (!calling_object(caller, &object)) return;
    if (!object.path[0]) {
        /* This is the main program, whose call comes after the sanitizer's check. */
        restore_name();
    } else if (object_exports(&object, ENTRY_POINT) && dlopen && dlsym && dlerror) {
        void *library = open_library();
        __typeof__(ortcache_intercept) *intercept =
            library ? dlsym(library, "ortcache_intercept") : NULL;
        if (intercept) intercept(caller);
        /* The app runs without the cache then, and must not find our error. */
        if (!intercept) dlerror();
    }
}
