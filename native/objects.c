/* Reads program headers, dynamic sections and symbol hash tables. See objects.h. */
#include "objects.h"

#include <string.h>

struct object object_from(const struct dl_phdr_info *info) {
    return (struct object){info->dlpi_name ? info->dlpi_name : "", info->dlpi_addr, info->dlpi_phdr,
                           info->dlpi_phnum};
}

const elf_segment *object_segment(const struct object *object, uint32_t type, uintptr_t address) {
    for (size_t i = 0; i < object->segment_count; i++) {
        const elf_segment *segment = &object->segments[i];
        if (segment->p_type == type && address - object->base - segment->p_vaddr < segment->p_memsz)
            return segment;
    }
    return NULL;
}

struct search {
    uintptr_t address;
    struct object *found;
};

static int contains_address(struct dl_phdr_info *info, size_t size, void *data) {
    (void)size;
    const struct search *search = data;
    *search->found = object_from(info);
    return object_segment(search->found, PT_LOAD, search->address) != NULL;
}

bool object_at(uintptr_t address, struct object *found) {
    struct search search = {address, found};
    return dl_iterate_phdr(contains_address, &search);
}

uintptr_t object_value(const struct object *object, intptr_t tag) {
    for (size_t i = 0; i < object->segment_count; i++) {
        if (object->segments[i].p_type != PT_DYNAMIC) continue;
        const ElfW(Dyn) *entry = (const ElfW(Dyn) *)(object->base + object->segments[i].p_vaddr);
        for (; entry->d_tag != DT_NULL; entry++)
            if (entry->d_tag == tag) return entry->d_un.d_val;
    }
    return 0;
}

void *object_table(const struct object *object, intptr_t tag) {
    uintptr_t address = object_value(object, tag);
    /* The loader has added the base already, unless the dynamic section is read-only. */
    return (void *)(address && address < object->base ? address + object->base : address);
}

/* DT_GNU_HASH. A bucket holds the index of its first symbol. `hashes` has a word for each symbol
 * from `first_symbol` on, whose lowest bit marks the last symbol of a bucket. */
struct gnu_table {
    uint32_t bucket_count, first_symbol;
    const uint32_t *buckets, *hashes;
};

static bool read_gnu_table(const struct object *object, struct gnu_table *table) {
    const uint32_t *header = object_table(object, DT_GNU_HASH);
    if (!header || !header[0]) return false;
    const uint32_t *buckets = header + 4 + header[2] * (sizeof(uintptr_t) / sizeof *header);
    *table = (struct gnu_table){header[0], header[1], buckets, buckets + header[0]};
    return true;
}

/* ELF records this number only in the hash tables. */
size_t object_symbol_count(const struct object *object) {
    struct gnu_table table;
    if (!read_gnu_table(object, &table)) {
        const uint32_t *classic = object_table(object, DT_HASH);
        return classic ? classic[1] : 0;
    }
    uint32_t last = 0;
    for (uint32_t i = 0; i < table.bucket_count; i++)
        if (table.buckets[i] > last) last = table.buckets[i];
    if (last < table.first_symbol) return 0;
    while (!(table.hashes[last - table.first_symbol] & 1)) last++;
    return (size_t)last + 1;
}

bool is_defined_function(const elf_symbol *symbol) {
    return symbol->st_shndx != SHN_UNDEF && ELF64_ST_TYPE(symbol->st_info) == STT_FUNC;
}

static bool is_function(const elf_symbol *symbol, const char *names, const char *function) {
    return is_defined_function(symbol) && strcmp(names + symbol->st_name, function) == 0;
}

bool object_exports(const struct object *object, const char *function) {
    const elf_symbol *symbols = object_table(object, DT_SYMTAB);
    const char *names = object_table(object, DT_STRTAB);
    struct gnu_table table;
    if (!symbols || !names) return false;
    if (!read_gnu_table(object, &table)) {
        for (size_t i = 0, count = object_symbol_count(object); i < count; i++)
            if (is_function(&symbols[i], names, function)) return true;
        return false;
    }
    uint32_t hash = 5381;
    for (const char *at = function; *at; at++) hash = hash * 33 + (unsigned char)*at;
    for (uint32_t i = table.buckets[hash % table.bucket_count]; i && i >= table.first_symbol; i++) {
        uint32_t stored = table.hashes[i - table.first_symbol];
        if ((stored | 1) == (hash | 1) && is_function(&symbols[i], names, function)) return true;
        if (stored & 1) break;
    }
    return false;
}
