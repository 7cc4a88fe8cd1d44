/* Records the calls on session options, and derives the options for loading a hit. See options.h.
 *
 * A call is either described, as a member of the protocol's `ask`, or opaque. The daemon bypasses a
 * request that has an opaque call. client/_ort/options.py and client/_ort/describing.py do the same
 * for Python.
 */
#include "options.h"

#include <stdlib.h>
#include <string.h>

#include "lock.h"

#define SUFFIX "ExecutionProvider"
#define EXPORTED_CPU "OrtSessionOptionsAppendExecutionProvider_CPU"

/* The parts of a record. All before APPENDED_AS are members of the `ask`, as JSON without the outer
 * brackets. If a key is repeated, the last value counts, as it does for ORT. APPENDED_AS is the
 * provider's name as the app gave it. */
enum table { ATTRIBUTES, ENTRIES, DIMENSIONS, DENOTATIONS, PROVIDERS, OPAQUE, APPENDED_AS, TABLES };
enum {
    MAX_PROVIDER_OPTIONS = 256,
    /* The memory flags lie within this many bytes from the start of an OrtSessionOptions. */
    FLAGS_WITHIN_BYTES = 256,
    /* From this minor release on, ORT plans the reuse of buffers quickly. */
    FIRST_QUICK_PLANNER = 32,
};

struct record {
    struct record *next;
    const struct runtime *runtime;
    word options;
    struct text tables[TABLES];
    /* A hit needs other provider options, and ORT cannot remove a provider. So this clone of the
     * options gets every call except the one that appends it. */
    word without_provider;
    /* The position of the function that appended a provider other than the CPU, or 0. */
    int appended_by;
    bool has_cpu;
};

static struct record *records;

/* Returns the list's pointer to the record of these options. It points to NULL if there is none. */
static struct record **find_record(word options) {
    struct record **at = &records;
    while (*at && (*at)->options != options) at = &(*at)->next;
    return at;
}

static void drop_record(word options) {
    lock();
    struct record **at = find_record(options), *record = *at;
    if (record) *at = record->next;
    unlock();
    if (!record) return;
    if (record->without_provider)
        ORT(record->runtime, ReleaseSessionOptions, record->without_provider);
    for (int table = 0; table < TABLES; table++) text_free(&record->tables[table]);
    free(record);
}

/* Returns a clone of the options, or new options if they are 0. Returns 0 on failure. */
static word clone_of(const struct runtime *runtime, word options) {
    word clone = 0;
    word status = options ? ORT(runtime, CloneSessionOptions, options, (word)&clone)
                          : ORT(runtime, CreateSessionOptions, (word)&clone);
    return ort_succeeded(runtime, status) ? clone : 0;
}

static void note_opaque(struct record *record, const char *call) {
    if (!record->tables[OPAQUE].size) text_add(&record->tables[OPAQUE], "%q", call);
}

/* Starts a record for new options, which are a clone of `original` unless that is 0. If memory runs
 * out there is no record, and the options then bypass the cache. */
static void start_record(const struct runtime *runtime, word options, word original) {
    drop_record(options);
    struct record *record = calloc(1, sizeof *record);
    if (!record) return;
    lock();
    const struct record *source = original ? *find_record(original) : NULL;
    if (source) {
        *record = *source;
        for (int table = 0; table < TABLES; table++) {
            record->tables[table] = (struct text){.failed = source->tables[table].failed};
            text_add(&record->tables[table], "%s", text_of(&source->tables[table]));
        }
        if (source->without_provider)
            record->without_provider = clone_of(runtime, source->without_provider);
    } else if (original) {
        note_opaque(record, "a call on options that ortcache did not see");
    }
    record->runtime = runtime;
    record->options = options;
    record->next = records;
    records = record;
    unlock();
}

/* Starts a member of a JSON object, and returns the text to which its value is to be added. */
static struct text *member(struct record *record, enum table table, const char *name) {
    struct text *text = &record->tables[table];
    text_separate(text);
    text_add(text, "%q:", name);
    return text;
}

static void note_number(struct record *record, const char *name, word value) {
    text_add(member(record, ATTRIBUTES, name), "%d", (long long)(int)value);
}

static void note_switch(struct record *record, const char *name, bool is_on) {
    text_add(member(record, ATTRIBUTES, name), is_on ? "true" : "false");
}

static void note_dimension(struct record *record, enum table table, const word *arguments) {
    const char *name = (const char *)arguments[1];
    long long size = (long long)arguments[2];
    /* Each member ends with a comma here, so that the size 1 does not match the size 12. */
    struct text known = {0}, with_any_size = {0}, with_this_size = {0};
    text_add(&known, "%s,", text_of(&record->tables[table]));
    text_add(&with_any_size, "%q:", name);
    text_add(&with_this_size, "%q:%d,", name, size);
    if (known.failed || with_this_size.failed) record->tables[table].failed = true;
    if (strstr(text_of(&known), text_of(&with_any_size)) &&
        !strstr(text_of(&known), text_of(&with_this_size)))
        note_opaque(record, "a dimension with two sizes");
    text_add(member(record, table, name), "%d", size);
    text_free(&known);
    text_free(&with_any_size);
    text_free(&with_this_size);
}

/* `keys_values_count` are the three arguments that give the provider's options. */
static void note_provider(struct record *record, int position, const char *name,
                          const word *keys_values_count) {
    const char *const *keys = (const char *const *)keys_values_count[0];
    const char *const *values = (const char *const *)keys_values_count[1];
    size_t count = keys_values_count[2];
    if (!record->appended_by && (strcmp(name, "CPU") == 0 || strcmp(name, "CPU" SUFFIX) == 0)) {
        record->has_cpu = true;
        return;
    }
    if (record->appended_by || record->has_cpu) note_opaque(record, "a second provider");
    if (record->appended_by) return;
    record->appended_by = position;
    text_add(&record->tables[APPENDED_AS], "%s", name);
    struct text full = {0}, *text = &record->tables[PROVIDERS];
    text_add(&full, "%s%s", strcmp(name, "WebGPU") == 0 ? "WebGpu" : name,
             strstr(name, SUFFIX) ? "" : SUFFIX);
    text_add(text, "{\"name\":%q,\"options\":{", text_of(&full));
    text_free(&full);
    for (size_t i = 0; i < count; i++) {
        text_separate(text);
        text_add(text, "%q:%q", keys[i], values[i]);
    }
    text_add(text, "}}");
}

/* Records one successful call. The calls that are left out matter only to a running session, and a
 * clone of the options keeps their effect. */
static void note(struct record *record, int position, const word *arguments) {
#define AS_OPAQUE(S, name, position) \
    case name: \
        note_opaque(record, #name); \
        break;
    switch (position) {
        OPAQUE_CALLS(AS_OPAQUE, 0)
    case SetSessionGraphOptimizationLevel:
        note_number(record, "graph_optimization_level", arguments[1]);
        break;
    case SetSessionExecutionMode:
        note_number(record, "execution_mode", arguments[1]);
        break;
    case EnableCpuMemArena:
    case DisableCpuMemArena:
        note_switch(record, "enable_cpu_mem_arena", position == EnableCpuMemArena);
        break;
    case SetDeterministicCompute:
        /* The default is left out, as in Python, so that both clients share artifacts. */
        if ((uint8_t)arguments[1] || strstr(text_of(&record->tables[ATTRIBUTES]), "deterministic"))
            note_switch(record, "use_deterministic_compute", (uint8_t)arguments[1]);
        break;
    case AddSessionConfigEntry:
        text_add(member(record, ENTRIES, (const char *)arguments[1]), "%q",
                 (const char *)arguments[2]);
        break;
    case AddFreeDimensionOverride:
        note_dimension(record, DENOTATIONS, arguments);
        break;
    case AddFreeDimensionOverrideByName:
        note_dimension(record, DIMENSIONS, arguments);
        break;
    case SessionOptionsAppendExecutionProvider:
        note_provider(record, position, (const char *)arguments[1], arguments + 2);
        break;
    case SessionOptionsAppendExecutionProvider_OpenVINO_V2:
        note_provider(record, position, "OpenVINO", arguments + 1);
        break;
    default:
        break;
    }
}

/* Makes a call that changes options, records it, and repeats it on the clone without a provider. */
static word change(const struct runtime *runtime, int position, const word *arguments) {
    bool appends = position == SessionOptionsAppendExecutionProvider ||
                   position == SessionOptionsAppendExecutionProvider_OpenVINO_V2;
    word before = appends && arguments[0] ? clone_of(runtime, arguments[0]) : 0, clone = 0;
    word status = ort_call(runtime, position, arguments);
    lock();
    struct record *record = status ? NULL : *find_record(arguments[0]);
    if (record) {
        note(record, position, arguments);
        if (record->runtime != runtime) note_opaque(record, "a call through another onnxruntime");
        if (!record->tables[OPAQUE].size && !appends) clone = record->without_provider;
        if (appends && !record->without_provider) {
            record->without_provider = before;
            before = 0;
        }
    }
    unlock();
    if (before) ORT(runtime, ReleaseSessionOptions, before);
    if (clone && !ort_succeeded(runtime, ORT(runtime, position, clone, arguments[1], arguments[2])))
        options_touched(arguments[0], "a call that could not be repeated");
    return status;
}

word options_call(const struct runtime *runtime, int position, const word *arguments) {
    if (position == ReleaseSessionOptions) {
        drop_record(arguments[0]);
        return ort_call(runtime, position, arguments);
    }
    if (position != CreateSessionOptions && position != CloneSessionOptions)
        return change(runtime, position, arguments);
    word status = ort_call(runtime, position, arguments);
    if (status) return status;
    if (position == CloneSessionOptions)
        start_record(runtime, *(word *)arguments[1], arguments[0]);
    else
        start_record(runtime, *(word *)arguments[0], 0);
    return 0;
}

void options_touched(word options, const char *call) {
    lock();
    struct record *record = *find_record(options);
    /* ORT adds the CPU provider anyway. */
    if (record && !record->appended_by && strcmp(call, EXPORTED_CPU) == 0)
        record->has_cpu = true;
    else if (record)
        note_opaque(record, call);
    unlock();
}

bool options_describe(const struct runtime *runtime, word options, struct text *ask) {
    static const char *const formats[] = {
        [ATTRIBUTES] = ",\"session_options\":{%s}", [ENTRIES] = ",\"config_entries\":{%s}",
        [DIMENSIONS] = ",\"dimensions\":{%s}",      [DENOTATIONS] = ",\"denotations\":{%s}",
        [PROVIDERS] = ",\"providers\":[%s]",        [OPAQUE] = ",\"opaque\":[%s]",
    };
    if (!options) return false;
    lock();
    const struct record *record = *find_record(options);
    bool is_known = record && record->runtime == runtime;
    for (int table = 0; is_known && table < APPENDED_AS; table++) {
        if (record->tables[table].failed) ask->failed = true;
        if (record->tables[table].size)
            text_add(ask, formats[table], text_of(&record->tables[table]));
    }
    bool has_provider = is_known && record->appended_by && !record->tables[OPAQUE].size;
    unlock();
    if (!is_known)
        text_add(ask, formats[OPAQUE], "\"a call on options that ortcache did not see\"");
    return has_provider;
}

/* Up to 1.31 most of a hit can be ORT planning to reuse buffers, and its C API has no switch for
 * that. In those releases the flag lies between two that have one, which shows where it is: turning
 * off its neighbours in a probe changes the bytes 1, 1, 1 to 0, 1, 0. */
static void skip_reuse_planning(const struct runtime *runtime, word options) {
    word probe = runtime->release < FIRST_QUICK_PLANNER ? clone_of(runtime, 0) : 0;
    if (!probe) return;
    unsigned char before[FLAGS_WITHIN_BYTES];
    const unsigned char *after = (const unsigned char *)probe;
    memcpy(before, after, sizeof before);
    ort_succeeded(runtime, ORT(runtime, DisableMemPattern, probe));
    ort_succeeded(runtime, ORT(runtime, DisableCpuMemArena, probe));
    for (size_t at = 0; at + 3 <= sizeof before; at++)
        if (memcmp(before + at, "\1\1\1", 3) == 0 && memcmp(after + at, "\0\1\0", 3) == 0)
            ((unsigned char *)options)[at + 1] = 0;
    ORT(runtime, ReleaseSessionOptions, probe);
}

/* Applies the attributes that a hit changes. The app's own values are in the clone already. */
static bool apply_attributes(const struct runtime *runtime, word options, json given) {
    bool ok = true;
    for (json name, value; ok && json_next(&given, &name, &value);) {
        if (json_is(name, "\"graph_optimization_level\"")) {
            double level = json_number(value);
            ok = level >= 0 && level < 100 &&
                 ort_succeeded(
                     runtime, ORT(runtime, SetSessionGraphOptimizationLevel, options, (word)level));
        } else if (json_is(name, "\"enable_mem_reuse\"") && json_is(value, "false")) {
            skip_reuse_planning(runtime, options);
        }
    }
    return ok;
}

static bool apply_entries(const struct runtime *runtime, word options, json given) {
    bool ok = true;
    for (json name, value; ok && json_next(&given, &name, &value);) {
        char *key = json_string(name), *text = json_string(value);
        int is_there = 0;
        /* ORT warns of an entry that is set twice. */
        ok = key && text &&
             ort_succeeded(runtime, ORT(runtime, HasSessionConfigEntry, options, (word)key,
                                        (word)&is_there)) &&
             (is_there || ort_succeeded(runtime, ORT(runtime, AddSessionConfigEntry, options,
                                                     (word)key, (word)text)));
        free(key);
        free(text);
    }
    return ok;
}

static bool append_provider(const struct runtime *runtime, word options, int position,
                            const char *name, json all_options) {
    char *keys[MAX_PROVIDER_OPTIONS], *values[MAX_PROVIDER_OPTIONS];
    size_t count = 0;
    json given;
    bool ok = json_next(&all_options, NULL, &given);
    for (json key, value; ok && json_next(&given, &key, &value); count++) {
        keys[count] = json_string(key);
        values[count] = json_string(value);
        ok = keys[count] && values[count] && count + 1 < MAX_PROVIDER_OPTIONS;
    }
    if (ok && position == SessionOptionsAppendExecutionProvider)
        ok = ort_succeeded(
            runtime, ORT(runtime, position, options, (word)name, (word)keys, (word)values, count));
    else if (ok)
        ok = ort_succeeded(runtime,
                           ORT(runtime, position, options, (word)keys, (word)values, count));
    for (size_t i = 0; i < count; i++) {
        free(keys[i]);
        free(values[i]);
    }
    return ok;
}

word options_for_load(const struct runtime *runtime, word options, json load_options) {
    struct text name = {0};
    lock();
    const struct record *record = options ? *find_record(options) : NULL;
    int position = record ? record->appended_by : 0;
    word base = position ? record->without_provider : options;
    if (position) text_add(&name, "%s", text_of(&record->tables[APPENDED_AS]));
    unlock();
    json providers = json_get(load_options, "providers"), first = {0};
    json_next(&providers, NULL, &first);
    /* If ORT accepted a provider that it does not list as available, the daemon has answered for
     * the CPU. That answer does not fit these options. */
    bool is_for_cpu = json_is(first, "\"CPU" SUFFIX "\"");
    bool fits = position ? !is_for_cpu && base : is_for_cpu;
    word chosen = fits ? clone_of(runtime, base) : 0;
    bool ok = chosen &&
              apply_attributes(runtime, chosen, json_get(load_options, "session_options")) &&
              apply_entries(runtime, chosen, json_get(load_options, "config_entries")) &&
              (!position || append_provider(runtime, chosen, position, text_of(&name),
                                            json_get(load_options, "provider_options")));
    text_free(&name);
    if (chosen && !ok) ORT(runtime, ReleaseSessionOptions, chosen);
    return ok ? chosen : 0;
}
