/* Puts hooks in the place of the functions that an onnxruntime library exports.
 *
 * The hook for OrtGetApiBase returns ortcache's table. The hooks for the functions
 * OrtSessionOptionsAppendExecutionProvider_* record that the options got a provider. Each function
 * is redirected in two places:
 *
 * 1. In the library's symbol table, for everything that looks it up later: dlsym, lazy binding, and
 *    libraries that are yet to be loaded.
 * 2. In the relocations that the loader has already applied.
 *
 * The loader thus still decides which library each caller gets, so symbol versions, RTLD_LOCAL,
 * RTLD_DEEPBIND and RTLD_NEXT work as they do without ortcache.
 */
#include "intercept.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "files.h"
#include "lock.h"
#include "objects.h"
#include "options.h"
#include "ortcache.h"

/* A library exports between two and about ten of these functions. */
enum { HOOKS = 64 };

static struct hook {
    exported_function real;
    const char *name;
    const elf_symbol *symbol;
} hooks[HOOKS];

static bool is_code(word address) {
    struct object object;
    return object_at(address, &object) && object_segment(&object, PT_LOAD, address)->p_flags & PF_X;
}

/* An OrtApiBase is two function pointers. A stub of the same name may return anything. */
static bool is_api_base(word address) {
    struct object object;
    const word *functions = (const word *)address;
    return address % sizeof address == 0 && object_at(address, &object) &&
           object_segment(&object, PT_LOAD, (word)&functions[1]) && is_code(functions[0]) &&
           is_code(functions[1]);
}

static word call(const struct hook *hook, word a, word b, word c, word d, word e, word f) {
    if (strcmp(hook->name, ENTRY_POINT) != 0) {
        const word arguments[] = {a, b, c, d, e, f};
        return options_append(NULL, &(struct append_call){0, hook->real, hook->name, arguments});
    }
    word base = hook->real(a, b, c, d, e, f);
    return is_api_base(base) ? (word)ortcache_wrap((const struct OrtApiBase *)base) : base;
}

// clang-format off
/* A function cannot tell which hook it was called as, so these macros define one for each. */
#define EIGHT(X, n) X(n, 0) X(n, 1) X(n, 2) X(n, 3) X(n, 4) X(n, 5) X(n, 6) X(n, 7)
#define EACH_HOOK(X) \
    EIGHT(X, 0) EIGHT(X, 1) EIGHT(X, 2) EIGHT(X, 3) EIGHT(X, 4) EIGHT(X, 5) EIGHT(X, 6) EIGHT(X, 7)
#define DEFINE(n, m) \
    static word hook_##n##m(word a, word b, word c, word d, word e, word f) { \
        return call(&hooks[8 * (n) + (m)], a, b, c, d, e, f); \
    }
#define LIST(n, m) hook_##n##m,
EACH_HOOK(DEFINE)
static const exported_function hook_functions[HOOKS] = {EACH_HOOK(LIST)};
// clang-format on

static word address_of(const struct hook *hook) {
    return (word)hook_functions[hook - hooks];
}

/* A hook is free again once its library has been unloaded. */
static bool is_in_use(const struct hook *hook) {
    struct object object;
    return hook->symbol && object_at((word)&hook->symbol->st_value, &object) &&
           object.base + hook->symbol->st_value == address_of(hook);
}

/* Returns the protection that the loader has given the page with this address. */
static int protection_of(const struct object *object, word address, word page) {
    const elf_segment *segment = object_segment(object, PT_LOAD, address);
    if (!segment) return PROT_NONE;
    /* The loader makes a page read-only after relocation if PT_GNU_RELRO covers its last byte. */
    if (object_segment(object, PT_GNU_RELRO, address | (page - 1))) return PROT_READ;
    return PROT_READ | (segment->p_flags & PF_W ? PROT_WRITE : 0) |
           (segment->p_flags & PF_X ? PROT_EXEC : 0);
}

static bool overwrite(const struct object *object, void *place, word value) {
    word page = (word)sysconf(_SC_PAGESIZE), start = (word)place - (word)place % page;
    size_t length = (word)place + sizeof value - start;
    int protection = protection_of(object, (word)place, page);
    bool is_protected = !(protection & PROT_WRITE);
    if (protection == PROT_NONE) return false;
    /* Some linkers put the symbol table in the segment with the code. That page stays executable,
     * since a system that forbids this would also forbid making it executable again. */
    // NOLINTNEXTLINE(clang-analyzer-security.MmapWriteExec)
    if (is_protected && mprotect((void *)start, length, protection | PROT_WRITE)) return false;
    memcpy(place, &value, sizeof value);
    if (is_protected) mprotect((void *)start, length, protection);
    return true;
}

static bool rebind_table(const struct object *object, const struct hook *hook,
                         const ElfW(Rela) * table, size_t first, size_t bytes) {
    const elf_symbol *symbols = object_table(object, DT_SYMTAB);
    const char *names = object_table(object, DT_STRTAB);
    for (size_t i = first; table && symbols && names && i < bytes / sizeof *table; i++) {
        size_t index = ELF64_R_SYM(table[i].r_info);
        if (!index || strcmp(names + symbols[index].st_name, hook->name) != 0) continue;
        void *place = (void *)(object->base + table[i].r_offset);
        /* Otherwise it is bound to another onnxruntime, or not bound yet. */
        bool is_bound = memcmp(place, (const void *)&hook->real, sizeof hook->real) == 0;
        if (is_bound && !overwrite(object, place, address_of(hook))) return false;
    }
    return true;
}

/* This is a callback of dl_iterate_phdr, and returns nonzero on failure. */
static int rebind_object(struct dl_phdr_info *info, size_t size, void *hook) {
    (void)size;
    struct object object = object_from(info);
    /* The first DT_RELACOUNT relocations, which are nearly all, name no symbol. */
    return !rebind_table(&object, hook, object_table(&object, DT_RELA),
                         object_value(&object, DT_RELACOUNT), object_value(&object, DT_RELASZ)) ||
           !rebind_table(&object, hook, object_table(&object, DT_JMPREL), 0,
                         object_value(&object, DT_PLTRELSZ));
}

static bool redirect(const struct object *library, elf_symbol *symbol, const char *name) {
    struct hook *hook = hooks;
    while (hook < hooks + HOOKS && is_in_use(hook)) hook++;
    if (hook == hooks + HOOKS) return false;
    *hook = (struct hook){(exported_function)(library->base + symbol->st_value), name, symbol};
    return overwrite(library, &symbol->st_value, address_of(hook) - library->base) &&
           dl_iterate_phdr(rebind_object, hook) == 0;
}

/* Returns whether all exported functions whose names start with the prefix are now redirected. */
static bool redirect_all(const struct object *library, const char *prefix, bool is_whole_name) {
    elf_symbol *symbols = object_table(library, DT_SYMTAB);
    const char *names = object_table(library, DT_STRTAB);
    for (size_t i = 0, count = object_symbol_count(library); i < count; i++) {
        const char *name = names + symbols[i].st_name;
        bool matches = is_whole_name ? strcmp(name, prefix) == 0 : starts_with(name, prefix);
        if (!matches || !is_defined_function(&symbols[i])) continue;
        bool is_redirected = !object_segment(library, PT_LOAD, library->base + symbols[i].st_value);
        if (!is_redirected && !redirect(library, &symbols[i], name)) return false;
    }
    return true;
}

void intercept_providers(uintptr_t address) {
    struct object library;
    if (!object_at(address, &library)) return;
    lock();
    redirect_all(&library, APPEND_PROVIDER, false);
    unlock();
}

__attribute__((visibility("default"))) void ortcache_intercept(uintptr_t address) {
    struct object library;
    if (!object_at(address, &library)) return;
    lock();
    /* The entry point comes last, so that no session is cached if a provider could be added unseen.
     */
    if (redirect_all(&library, APPEND_PROVIDER, false)) redirect_all(&library, ENTRY_POINT, true);
    unlock();
}

__attribute__((visibility("default"))) void ortcache_exported_call(uintptr_t options,
                                                                   const char *name) {
    options_touched(options, name);
}
