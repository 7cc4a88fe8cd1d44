/* The function tables that apps get: copies of onnxruntime's, with our functions at some positions.
 *
 * A function cannot tell from its arguments which library it was called for, so each of a few
 * libraries in one process has a slot with its own set of functions.
 */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "files.h"
#include "holds.h"
#include "intercept.h"
#include "lock.h"
#include "objects.h"
#include "options.h"
#include "ortcache.h"
#include "report.h"
#include "session.h"

#define EXPORTED __attribute__((visibility("default")))
#define EACH_SLOT(X) X(0) X(1) X(2) X(3)
enum { SLOTS = 4 };

struct OrtApiBase {
    const table_entry *(*GetApi)(uint32_t version);
    const char *(*GetVersionString)(void);
};

static struct slot {
    struct OrtApiBase ours, theirs;
    const table_entry *their_table;
    struct runtime runtime;
    table_entry table[TABLE_CAPACITY];
} slots[SLOTS];
static atomic_int slots_used;

static word dispatch(const struct runtime *runtime, int position, const word *arguments) {
#define AS_CASE(S, name, position) case name:
#define AS_APPEND(S, name, position) \
    case name: \
        return options_append(runtime, &(struct append_call){name, NULL, #name, arguments});
    switch (position) {
        APPENDING_CALLS(AS_APPEND, 0)
        V2_STRUCT_CALLS(AS_CASE, 0)
        return v2_struct_call(runtime, position, arguments);
    case CreateSession:
    case CreateSessionFromArray:
    case CreateSessionWithPrepackedWeightsContainer:
    case CreateSessionFromArrayWithPrepackedWeightsContainer:
        return session_create(runtime, position, arguments);
    case Run:
    case RunWithBinding:
    case ReleaseSession:
    case SessionGetModelMetadata:
    case ModelMetadataGetCustomMetadataMapKeys:
    case ReleaseModelMetadata:
        return holds_call(runtime, position, arguments);
    default:
        return options_call(runtime, position, arguments);
    }
}

/* Makes the first argument opaque if it is session options, and returns ORT's own function. */
__attribute__((noinline)) static table_entry before_unknown(int slot, int position, word first) {
    if (position != GetMemPatternEnabled && position != GetSessionExecutionMode)
        options_touched(first, "a function that is newer than ortcache's list");
    return slots[slot].runtime.real[position];
}

/* Reports, once for each process, why the app gets onnxruntime's own table. None of its sessions
 * is seen after that. */
static void pass_through(const char *format, long long number) {
    static atomic_flag was_reported = ATOMIC_FLAG_INIT;
    struct text reason = {0};
    text_add(&reason, format, number);
    if (!atomic_flag_test_and_set(&was_reported)) report(NULL, "bypassed", text_of(&reason), NULL);
    text_free(&reason);
}

static const table_entry *table_for(const struct slot *slot, uint32_t version) {
    const table_entry *theirs = slot->theirs.GetApi(version);
    if (!theirs) return NULL;
    if (version <= NEWEST_API && theirs == slot->their_table) return slot->table;
    pass_through("the app uses version %d of the C API, which ortcache does not know", version);
    return theirs;
}

// clang-format off
/* These macros define, for each slot S, one small function for each intercepted position. */
#define WORDS word a, word b, word c, word d, word e, word f, word g, word h
/* An unknown function may take more words, and floating-point numbers in their own registers. */
#define ANYTHING WORDS, word i, word j, word k, word l, word m, word n, \
    double p, double q, double r, double s, double t, double u, double v, double w
#define DEFINE_KNOWN(S, name, position) \
    static word name##_##S(WORDS) { \
        return dispatch(&slots[S].runtime, position, (const word[]){a, b, c, d, e, f, g, h}); \
    }
#define DEFINE_UNKNOWN(S, position) \
    static word unknown_##S##_##position(ANYTHING) { \
        return ((word (*)(ANYTHING))before_unknown(S, position, a))( \
            a, b, c, d, e, f, g, h, i, j, k, l, m, n, p, q, r, s, t, u, v, w); \
    }
#define TEN(X, S, tens) \
    X(S, tens##0) X(S, tens##1) X(S, tens##2) X(S, tens##3) X(S, tens##4) \
    X(S, tens##5) X(S, tens##6) X(S, tens##7) X(S, tens##8) X(S, tens##9)
/* These are the positions from FIRST_UNKNOWN up to TABLE_CAPACITY. */
#define UNKNOWN_CALLS(X, S) \
    TEN(X, S, 39) TEN(X, S, 40) TEN(X, S, 41) TEN(X, S, 42) TEN(X, S, 43) TEN(X, S, 44) \
    TEN(X, S, 45) TEN(X, S, 46) TEN(X, S, 47) TEN(X, S, 48) TEN(X, S, 49) TEN(X, S, 50) \
    TEN(X, S, 51)
#define DEFINE_SLOT(S) \
    WRAPPED_CALLS(DEFINE_KNOWN, S) \
    UNKNOWN_CALLS(DEFINE_UNKNOWN, S) \
    static const table_entry *get_api_##S(uint32_t version) { return table_for(&slots[S], version); }
EACH_SLOT(DEFINE_SLOT)

#define LIST_KNOWN(S, name, position) [position] = (table_entry)name##_##S,
#define LIST_UNKNOWN(S, position) [position] = (table_entry)unknown_##S##_##position,
#define LIST_SLOT(S) {WRAPPED_CALLS(LIST_KNOWN, S) UNKNOWN_CALLS(LIST_UNKNOWN, S)},
#define LIST_GET_API(S) get_api_##S,
static const table_entry ours[SLOTS][TABLE_CAPACITY] = {EACH_SLOT(LIST_SLOT)};
static const table_entry *(*const get_apis[SLOTS])(uint32_t) = {EACH_SLOT(LIST_GET_API)};
// clang-format on

/* A table does not say how long it is, so this counts the entries up to the end of its segment.
 * What lies beyond the table's end is copied too, and never called. */
static size_t readable_entries(const table_entry *table) {
    struct object object;
    if (!object_at((word)table, &object)) return 0;
    const elf_segment *segment = object_segment(&object, PT_LOAD, (word)table);
    size_t count =
        (object.base + segment->p_vaddr + segment->p_memsz - (word)table) / sizeof *table;
    return count < TABLE_CAPACITY ? count : TABLE_CAPACITY;
}

/* Returns the file that a worker can load to get this onnxruntime, or NULL. */
static char *library_of(const struct OrtApiBase *base) {
    struct object object;
    bool is_library =
        object_at((word)base, &object) && object.path[0] && object_exports(&object, ENTRY_POINT);
    const char *path = is_library ? object.path : secure_getenv("ORTCACHE_LIBRARY");
    return path ? realpath(path, NULL) : NULL;
}

/* Whether the table is derived from one of ours. A library that wraps onnxruntime, such as a
 * tracer, exports OrtGetApiBase too, and the calls that it forwards reach the cache already. */
static bool forwards_to_us(const table_entry *table) {
    for (int slot = 0; slot < slots_used; slot++)
        for (int position = 0; position < GetBuildInfoString; position++)
            if (ours[slot][position] && table[position] == ours[slot][position]) return true;
    return false;
}

/* Returns our base for this library, if it has one already. It needs no lock, since a slot is
 * complete before `slots_used` counts it. The functions are compared too, because a library that
 * was unloaded may have left its addresses to another. */
static const struct OrtApiBase *wrapped(const struct OrtApiBase *base, const table_entry *table) {
    for (struct slot *slot = slots; slot < slots + slots_used; slot++) {
        if (slot->theirs.GetApi == base->GetApi && slot->their_table == table &&
            memcmp(slot->runtime.real, table, GetBuildInfoString * sizeof *table) == 0)
            return &slot->ours;
    }
    return NULL;
}

EXPORTED const struct OrtApiBase *ortcache_wrap(const struct OrtApiBase *base) {
    bool is_ours = (word)base >= (word)slots && (word)base < (word)(slots + SLOTS);
    bool is_64_bit = sizeof(word) == sizeof(int64_t);
    if (!base || is_ours || !is_64_bit) return base;
    const char *version = base->GetVersionString();
    long release = starts_with(version, "1.") ? strtol(version + 2, NULL, 10) : 0;
    const table_entry *table = release >= OLDEST_RELEASE ? base->GetApi(OLDEST_RELEASE) : NULL;
    const struct OrtApiBase *found = table ? wrapped(base, table) : NULL;
    if (found) return found;
    if (table && forwards_to_us(table)) return base;
    size_t count = table ? readable_entries(table) : 0;
    if (count <= SessionOptionsAppendExecutionProvider_OpenVINO_V2) {
        pass_through("its onnxruntime is older than 1.%d, or is none that ortcache knows",
                     OLDEST_RELEASE);
        return base;
    }
    char *library = library_of(base);
    intercept_providers((word)base);
    lock();
    found = wrapped(base, table);
    if (!found && slots_used < SLOTS) {
        struct slot *slot = &slots[slots_used];
        slot->theirs = *base;
        slot->their_table = table;
        slot->ours = (struct OrtApiBase){get_apis[slots_used], base->GetVersionString};
        slot->runtime =
            (struct runtime){.version = version, .release = (int)release, .library = library};
        for (size_t i = 0; i < count; i++) {
            slot->runtime.real[i] = table[i];
            slot->table[i] = table[i] && ours[slots_used][i] ? ours[slots_used][i] : table[i];
        }
        found = &slot->ours;
        library = NULL;
        slots_used++;
    }
    unlock();
    free(library);
    if (!found) pass_through("the process has more than %d libraries of onnxruntime", SLOTS);
    return found ? found : base;
}
