/* Records the calls on session options. See options.h.
 *
 * A call is either described, as a member of the protocol's `ask`, or opaque. The daemon bypasses a
 * request that has an opaque call. client/_ort/options.py and client/_ort/describing.py do the same
 * for Python.
 */
#include "options.h"

#include <stdlib.h>
#include <string.h>

#include "constants.h"
#include "custom_ops.h"
#include "devices.h"
#include "facts.h"
#include "files.h"
#include "lock.h"

#define UNSEEN_CALL "a call on options that ortcache did not see"

/* These parts of a record are members of the `ask`, as JSON without the outer brackets. If a key is
 * repeated, the last value counts, as it does for ORT. */
enum table { ATTRIBUTES, ENTRIES, DIMENSIONS, DENOTATIONS, CUSTOM_OPS, OPAQUE, TABLES };
/* The other values of a record's `policy` are those of OrtExecutionProviderDevicePolicy. */
enum { NO_POLICY = -1, POLICY_BY_DELEGATE = -2 };

struct record {
    struct record *next;
    const struct runtime *runtime;
    word options;
    struct text tables[TABLES];
    struct provider_list list;
    /* In lower case, the names of the providers, or of their functions, that ORT has refused. */
    struct text refused;
    /* How ORT is to choose providers if the app adds none. */
    int policy;
    /* A custom-operator library is being registered. Its own calls on the options are not recorded,
     * because it makes the same ones in a worker. */
    bool is_registering;
};

static struct record *records;

/* Returns the list's pointer to the record of these options. It points to NULL if there is none. */
static struct record **find_record(word options) {
    struct record **at = &records;
    while (*at && (*at)->options != options) at = &(*at)->next;
    return at;
}

/* Returns the record to which a call on these options is to be added, or NULL. */
static struct record *recording(word options) {
    struct record *record = *find_record(options);
    return record && !record->is_registering ? record : NULL;
}

static void drop_record(word options) {
    lock();
    struct record **at = find_record(options), *record = *at;
    if (record) *at = record->next;
    unlock();
    if (!record) return;
    if (record->list.options_without)
        ORT(record->runtime, ReleaseSessionOptions, record->list.options_without);
    for (size_t i = 0; i < record->list.count; i++) provider_free(&record->list.providers[i]);
    for (int table = 0; table < TABLES; table++) text_free(&record->tables[table]);
    text_free(&record->refused);
    free(record);
}

word options_clone(const struct runtime *runtime, word options) {
    word clone = 0;
    word status = options ? ORT(runtime, CloneSessionOptions, options, (word)&clone)
                          : ORT(runtime, CreateSessionOptions, (word)&clone);
    return ort_succeeded(runtime, status) ? clone : 0;
}

static void note_opaque(struct record *record, const char *call) {
    if (!record->tables[OPAQUE].size) text_add(&record->tables[OPAQUE], "%q", call);
}

static struct provider_list copy_of_list(const struct provider_list *list) {
    struct provider_list copy = *list;
    for (size_t i = 0; i < list->count; i++) copy.providers[i] = provider_copy(&list->providers[i]);
    return copy;
}

/* Starts a record for new options, which are a clone of `original` unless that is 0. If memory runs
 * out there is no record, and the options then bypass the cache. */
static void start_record(const struct runtime *runtime, word options, word original) {
    drop_record(options);
    struct record *record = calloc(1, sizeof *record);
    if (!record) return;
    lock();
    const struct record *source = original ? *find_record(original) : NULL;
    *record = (struct record){
        .next = records, .runtime = runtime, .options = options, .policy = NO_POLICY};
    if (source) {
        for (int table = 0; table < TABLES; table++)
            record->tables[table] = text_copy(&source->tables[table]);
        record->policy = source->policy;
        record->refused = text_copy(&source->refused);
        record->list = copy_of_list(&source->list);
        if (source->list.options_without)
            record->list.options_without = options_clone(runtime, source->list.options_without);
    } else if (original) {
        note_opaque(record, UNSEEN_CALL);
    }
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
    case SessionOptionsSetEpSelectionPolicy:
        record->policy = (int)arguments[1];
        break;
    case SessionOptionsSetEpSelectionPolicyDelegate:
        record->policy = POLICY_BY_DELEGATE;
        break;
    default:
        break;
    }
}

/* Records a call that has succeeded, and repeats it on the clone without providers. */
static void note_and_repeat(const struct runtime *runtime, int position, const word *arguments) {
    word clone = 0;
    lock();
    struct record *record = recording(arguments[0]);
    if (record) {
        note(record, position, arguments);
        if (record->runtime != runtime) note_opaque(record, "a call through another onnxruntime");
        if (!record->tables[OPAQUE].size) clone = record->list.options_without;
    }
    unlock();
    if (clone && !ort_succeeded(runtime, ORT(runtime, position, clone, arguments[1], arguments[2])))
        options_touched(arguments[0], "a call that could not be repeated");
}

static word register_library(const struct runtime *runtime, int position, const word *arguments) {
    scoped_text path = {0};
    bool has_path = custom_ops_note((const char *)arguments[1], &path);
    lock();
    struct record *record = recording(arguments[0]);
    if (record) record->is_registering = true;
    unlock();
    word status = ort_call(runtime, position, arguments);
    if (!record) return status;
    lock();
    record->is_registering = false;
    if (status) {
        /* A library that could be loaded may have changed the options before it failed. */
        if (is_regular_file(text_of(&path)))
            note_opaque(record, "a library that failed to register");
    } else if (!has_path) {
        note_opaque(record, "RegisterCustomOpsLibrary with a bare name");
    } else {
        text_separate(&record->tables[CUSTOM_OPS]);
        text_add(&record->tables[CUSTOM_OPS], "%q", text_of(&path));
    }
    unlock();
    /* The clone always gets the V2 function, with which it owns its handle of the library. */
    if (!status) note_and_repeat(runtime, RegisterCustomOpsLibrary_V2, arguments);
    return status;
}

word options_call(const struct runtime *runtime, int position, const word *arguments) {
    if (position == RegisterCustomOpsLibrary || position == RegisterCustomOpsLibrary_V2)
        return register_library(runtime, position, arguments);
    if (position == ReleaseSessionOptions) drop_record(arguments[0]);
    word status = ort_call(runtime, position, arguments);
    if (status || position == ReleaseSessionOptions) return status;
    if (position == CloneSessionOptions)
        start_record(runtime, *(word *)arguments[1], arguments[0]);
    else if (position == CreateSessionOptions)
        start_record(runtime, *(word *)arguments[0], 0);
    else
        note_and_repeat(runtime, position, arguments);
    return 0;
}

/* Returns NULL, or else why a provider cannot be described as the next one in this list. */
static const char *check_as_next(const struct provider_list *list,
                                 const struct provider *provider) {
    if (list->count == MAX_PROVIDERS) return "a list of that many providers";
    for (const struct provider *one = list->providers; one < list->providers + list->count; one++) {
        if (strcmp(text_of(&one->name), text_of(&provider->name)) == 0)
            return "a provider that is added twice";
        if (strcmp(text_of(&one->name), CPU_PROVIDER) == 0 && is_accelerator(provider))
            return "a provider after the CPU";
    }
    return NULL;
}

/* ORT keeps the options of a provider that it refuses, as config entries. They then apply if the
 * same provider is added in another way, as a plugin for example. */
static void check_refused(struct record *record) {
    for (size_t i = 0; i < record->list.count; i++) {
        scoped_text name = {0};
        add_lower_case(&name, text_of(&record->list.providers[i].name));
        if (name.size > strlen(PROVIDER_SUFFIX))
            text_cut(&name, name.size - strlen(PROVIDER_SUFFIX));
        if (record->refused.failed || strstr(text_of(&record->refused), text_of(&name)))
            note_opaque(record, "a provider that another call failed to add");
    }
}

word options_append(const struct runtime *runtime, const struct append_call *call) {
    const word *given = call->arguments;
    lock();
    /* The app must not use the options in another thread meanwhile, so the record stays. */
    struct record *record = recording(given[0]);
    unlock();
    if (record && !runtime) runtime = record->runtime;
    if (record && !record->list.count) {
        if (record->list.options_without)
            ORT(record->runtime, ReleaseSessionOptions, record->list.options_without);
        record->list.options_without = options_clone(record->runtime, given[0]);
    }
    word status = call->exported
                      ? call->exported(given[0], given[1], given[2], given[3], given[4], given[5])
                      : ort_call(runtime, call->position, given);
    if (!record) return status;
    if (status) {
        const char *name = name_in_call(runtime, call);
        lock();
        add_lower_case(&record->refused, name);
        text_add(&record->refused, " ");
        check_refused(record);
        unlock();
        return status;
    }
    struct provider provider = {0};
    const char *opaque = record->runtime == runtime ? provider_describe(runtime, call, &provider)
                                                    : "a call through another onnxruntime";
    lock();
    if (!opaque) opaque = check_as_next(&record->list, &provider);
    if (opaque)
        note_opaque(record, opaque);
    else
        record->list.providers[record->list.count++] = provider;
    check_refused(record);
    unlock();
    if (opaque) provider_free(&provider);
    return 0;
}

void options_touched(word options, const char *call) {
    lock();
    struct record *record = recording(options);
    if (record) note_opaque(record, call);
    unlock();
}

void options_providers(word options, struct provider_list *list) {
    lock();
    const struct record *record = options ? *find_record(options) : NULL;
    if (record) *list = copy_of_list(&record->list);
    unlock();
}

/* Sets `problem` if one of the libraries in a record's table CUSTOM_OPS has changed. */
static void check_custom_ops(const struct text *table, struct text *problem) {
    scoped_text list = {0};
    text_add(&list, "[%s]", text_of(table));
    for (json rest = text_as_json(&list), one; json_next(&rest, NULL, &one);) {
        scoped_string path = json_string(one);
        if (path && custom_ops_changed(path)) text_set(problem, REASON_LIBRARY_CHANGED, path);
    }
}

/* Adds the providers, and returns whether there is an accelerator among them. */
static bool describe_providers(struct provider_list *list, struct text *ask) {
    bool has_accelerator = false;
    for (size_t i = 0; i < list->count; i++) {
        if (i == 0) text_add(ask, ",\"providers\":[");
        provider_write(&list->providers[i], ask);
        has_accelerator |= is_accelerator(&list->providers[i]);
        provider_free(&list->providers[i]);
    }
    if (list->count) text_add(ask, "]");
    return has_accelerator;
}

bool options_describe(const struct runtime *runtime, word env, word options, struct text *ask,
                      struct text *problem) {
    static const char *const formats[] = {
        [ATTRIBUTES] = ",\"session_options\":{%s}", [ENTRIES] = ",\"config_entries\":{%s}",
        [DIMENSIONS] = ",\"dimensions\":{%s}",      [DENOTATIONS] = ",\"denotations\":{%s}",
        [CUSTOM_OPS] = ",\"custom_ops\":[%s]",      [OPAQUE] = ",\"opaque\":[%s]",
    };
    if (!options) return false;
    /* This works on a copy, so that no file is touched under the lock. */
    struct record copy = {.policy = NO_POLICY};
    lock();
    const struct record *record = *find_record(options);
    if (record && record->runtime == runtime) {
        for (int table = 0; table < TABLES; table++)
            copy.tables[table] = text_copy(&record->tables[table]);
        copy.list = copy_of_list(&record->list);
        copy.policy = record->policy;
    } else {
        note_opaque(&copy, UNSEEN_CALL);
    }
    unlock();
    /* ORT ignores a policy once a provider has been added. */
    if (copy.policy != NO_POLICY && !copy.list.count &&
        (copy.policy < 0 || !policy_chooses_only_cpu(runtime, env, copy.policy)))
        note_opaque(&copy, "a selection policy that may choose another provider than the CPU");
    check_custom_ops(&copy.tables[CUSTOM_OPS], problem);
    bool has_provider = describe_providers(&copy.list, ask) && !copy.tables[OPAQUE].size;
    for (int table = 0; table < TABLES; table++) {
        if (copy.tables[table].failed) ask->failed = true;
        if (copy.tables[table].size) text_add(ask, formats[table], text_of(&copy.tables[table]));
        text_free(&copy.tables[table]);
    }
    return has_provider;
}
