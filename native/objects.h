/* Reads the ELF objects, the program and its libraries, that are loaded in this process.
 *
 * This is also part of the preloaded library, so it allocates nothing and keeps no state.
 */
#pragma once

#include <link.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The function that makes a library an onnxruntime, whatever its file is called. */
#define ENTRY_POINT "OrtGetApiBase"

typedef ElfW(Phdr) elf_segment;
typedef ElfW(Sym) elf_symbol;

struct object {
    /* The path is empty for the program itself. */
    const char *path;
    uintptr_t base;
    const elf_segment *segments;
    size_t segment_count;
};

struct object object_from(const struct dl_phdr_info *info);

/* Finds the object that contains the address. Returns false if there is none. */
bool object_at(uintptr_t address, struct object *found);

/* Returns the object's first segment of this type (PT_LOAD, say) that contains the address, or
 * NULL. */
const elf_segment *object_segment(const struct object *object, uint32_t type, uintptr_t address);

/* These return an entry of the dynamic section as a number or as an address, or 0 if it is absent.
 */
uintptr_t object_value(const struct object *object, intptr_t tag);
void *object_table(const struct object *object, intptr_t tag);

size_t object_symbol_count(const struct object *object);

/* Whether the object itself defines and exports this function. Unlike dlsym, this ignores the
 * object's dependencies, and leaves the state of dlerror alone. */
bool object_exports(const struct object *object, const char *function);
bool is_defined_function(const elf_symbol *symbol);
