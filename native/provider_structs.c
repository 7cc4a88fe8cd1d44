/* Turns the vendors' structs into provider options. See provider_structs.h. */
#include "provider_structs.h"

#include <stdlib.h>
#include <string.h>

#include "files.h"
#include "lock.h"
#include "pairs.h"

#define OPENVINO_ENTRIES "ep.openvinoexecutionprovider."
enum {
    /* From this minor release on, ORT can list the config entries of session options. */
    FIRST_WITH_ENTRY_LIST = 23,
    /* The layout of MIGraphX's struct has changed with several releases up to this one. */
    FIRST_WITH_MIGRAPHX_LAYOUT = 24,
    DEFAULT_PARTITION_ITERATIONS = 1000,
};

/* ---- Structs with a public layout ---- */

static void set_number(struct map *options, const char *name, int value, int default_value) {
    scoped_text text = {0};
    text_add(&text, "%d", (long long)value);
    if (value != default_value) map_set(options, name, text_of(&text));
}

static void set_size(struct map *options, const char *name, size_t value, size_t default_value) {
    scoped_text text = {0};
    text_add(&text, "%u", (unsigned long long)value);
    if (value != default_value) map_set(options, name, text_of(&text));
}

static void set_switch(struct map *options, const char *name, int value) {
    if (value) map_set(options, name, "True");
}

static void set_string(struct map *options, const char *name, const char *value) {
    if (value && *value) map_set(options, name, value);
}

/* This is set even if it is 0. With no option at all, the daemon would take TensorRT's environment
 * variables for its options, and the C API ignores those. */
void set_device_id(struct map *options, int device_id) {
    scoped_text text = {0};
    text_add(&text, "%d", (long long)device_id);
    map_set(options, "device_id", text_of(&text));
}

static void set_stream(struct map *options, int has_stream, void *stream) {
    if (!has_stream) return;
    map_set(options, "has_user_compute_stream", "1");
    set_size(options, "user_compute_stream", (size_t)stream, 0);
}

static void set_arena_strategy(struct map *options, const char *name, int strategy) {
    if (strategy == 1) map_set(options, name, "kSameAsRequested");
}

/* The fields that are left out matter only to a running session, which gets the struct itself. */
void read_cuda_struct(const struct cuda_struct *given, struct map *options) {
    set_device_id(options, given->device_id);
    set_stream(options, given->has_user_compute_stream, given->user_compute_stream);
    set_size(options, "gpu_mem_limit", given->gpu_mem_limit, SIZE_MAX);
    set_arena_strategy(options, "arena_extend_strategy", given->arena_extend_strategy);
    if (given->cudnn_conv_algo_search)
        map_set(options, "cudnn_conv_algo_search",
                given->cudnn_conv_algo_search == 1 ? "HEURISTIC" : "DEFAULT");
}

void read_tensorrt_struct(const struct tensorrt_struct *given, struct map *options) {
#define FIELD(name) options, #name, given->name
    set_device_id(options, given->device_id);
    set_stream(options, given->has_user_compute_stream, given->user_compute_stream);
    set_number(FIELD(trt_max_partition_iterations), DEFAULT_PARTITION_ITERATIONS);
    set_number(FIELD(trt_min_subgraph_size), 1);
    set_size(FIELD(trt_max_workspace_size), 0);
    set_switch(FIELD(trt_fp16_enable));
    set_switch(FIELD(trt_int8_enable));
    set_string(FIELD(trt_int8_calibration_table_name));
    set_switch(FIELD(trt_int8_use_native_calibration_table));
    set_switch(FIELD(trt_dla_enable));
    set_number(FIELD(trt_dla_core), 0);
    set_switch(FIELD(trt_dump_subgraphs));
    set_switch(FIELD(trt_engine_cache_enable));
    set_string(FIELD(trt_engine_cache_path));
    set_switch(FIELD(trt_engine_decryption_enable));
    set_string(FIELD(trt_engine_decryption_lib_path));
    set_switch(FIELD(trt_force_sequential_engine_build));
}

/* ORT itself ignores the fields that are left out. */
bool read_migraphx_struct(const struct runtime *runtime, const struct migraphx_struct *given,
                          struct map *options) {
    if (runtime->release < FIRST_WITH_MIGRAPHX_LAYOUT || !given) return false;
    set_device_id(options, given->device_id);
    set_switch(FIELD(migraphx_fp16_enable));
    set_switch(FIELD(migraphx_fp8_enable));
    set_switch(FIELD(migraphx_int8_enable));
    set_string(FIELD(migraphx_int8_calibration_table_name));
    set_switch(FIELD(migraphx_exhaustive_tune));
    set_size(FIELD(migraphx_mem_limit), SIZE_MAX);
    set_arena_strategy(FIELD(migraphx_arena_extend_strategy));
    return true;
}

/* Releases convert OrtOpenVINOProviderOptions in different ways, so this reads the result, which
 * ORT keeps as config entries. */
bool read_openvino_options(const struct runtime *runtime, word session_options,
                           struct map *options) {
    word listed = 0;
    if (runtime->release < FIRST_WITH_ENTRY_LIST ||
        !ort_succeeded(
            runtime, ORT(runtime, GetSessionOptionsConfigEntries, session_options, (word)&listed)))
        return false;
    scoped_map entries = {0};
    read_key_value_pairs(runtime, &entries, listed);
    ORT(runtime, ReleaseKeyValuePairs, listed);
    FOR_EACH_PAIR(entry, &entries) {
        if (starts_with(entry->name, OPENVINO_ENTRIES))
            set_string(options, entry->name + strlen(OPENVINO_ENTRIES), entry->value);
    }
    return !entries.failed && options->count > 0;
}

/* ---- V2 structs ----
 *
 * ORT can print such a struct, but leaves some fields out and spells values in its own way. So the
 * options of the app's last update are recorded, which is all that ORT keeps of its updates. Some
 * apps also write to fields, as onnxruntime-node does. That shows in the printed form.
 */

/* For both providers, these functions follow the one that appends the struct in ORT's table. */
enum { CREATE = 1, UPDATE, PRINT, RELEASE };

static struct v2_record {
    struct v2_record *next;
    word address;
    struct map options;
} *v2_records;

static struct v2_record **find_record(word address) {
    struct v2_record **at = &v2_records;
    while (*at && (*at)->address != address) at = &(*at)->next;
    return at;
}

static void drop_record(word address) {
    lock();
    struct v2_record **at = find_record(address), *record = *at;
    if (record) *at = record->next;
    unlock();
    if (record) map_free(&record->options);
    free(record);
}

static void start_record(word address) {
    drop_record(address);
    struct v2_record *record = calloc(1, sizeof *record);
    if (!record) return;
    lock();
    *record = (struct v2_record){.next = v2_records, .address = address};
    v2_records = record;
    unlock();
}

word v2_struct_call(const struct runtime *runtime, int position, const word *arguments) {
    if (position == ReleaseCUDAProviderOptions || position == ReleaseTensorRTProviderOptions) {
        drop_record(arguments[0]);
        return ort_call(runtime, position, arguments);
    }
    word status = ort_call(runtime, position, arguments);
    if (status) return status;
    if (position == CreateCUDAProviderOptions || position == CreateTensorRTProviderOptions) {
        start_record(*(word *)arguments[0]);
        return 0;
    }
    lock();
    struct v2_record *record = *find_record(arguments[0]);
    if (record) {
        map_free(&record->options);
        read_pairs(&record->options, arguments + 1);
    }
    unlock();
    return 0;
}

/* Returns a new struct with these options, or 0. */
static word create_struct(const struct runtime *runtime, int append_position,
                          const struct map *options) {
    struct pairs pairs;
    word made = 0;
    if (!write_pairs(&pairs, options) ||
        !ort_succeeded(runtime, ORT(runtime, append_position + CREATE, (word)&made)))
        return 0;
    if (ort_succeeded(runtime, ORT(runtime, append_position + UPDATE, made, (word)pairs.keys,
                                   (word)pairs.values, pairs.count)))
        return made;
    ORT(runtime, append_position + RELEASE, made);
    return 0;
}

/* ORT prints the fields as "name=value;name=value". */
static void read_fields(const struct runtime *runtime, int append_position, word given,
                        struct map *fields) {
    word allocator = 0;
    char *printed = NULL;
    if (!given ||
        !ort_succeeded(runtime, ORT(runtime, GetAllocatorWithDefaultOptions, (word)&allocator)) ||
        !ort_succeeded(runtime,
                       ORT(runtime, append_position + PRINT, given, allocator, (word)&printed))) {
        fields->failed = true;
        return;
    }
    for (char *rest = printed, *value; (value = strsep(&rest, ";"));) {
        const char *name = strsep(&value, "=");
        map_set(fields, name, value ? value : "");
    }
    ort_succeeded(runtime, ORT(runtime, AllocatorFree, allocator, (word)printed));
}

static void read_fields_for(const struct runtime *runtime, int append_position,
                            const struct map *options, struct map *fields) {
    word made = create_struct(runtime, append_position, options);
    read_fields(runtime, append_position, made, fields);
    if (made) ORT(runtime, append_position + RELEASE, made);
}

bool read_v2_struct(const struct runtime *runtime, int append_position, word given,
                    struct map *options) {
    lock();
    const struct v2_record *record = *find_record(given);
    if (record) map_set_all(options, "", &record->options);
    unlock();
    if (!record) return false;
    scoped_map actual = {0};
    scoped_map expected = {0};
    scoped_map repeated = {0};
    read_fields(runtime, append_position, given, &actual);
    read_fields_for(runtime, append_position, options, &expected);
    FOR_EACH_PAIR(field, &actual) {
        const char *value = map_get(&expected, field->name);
        if (!value || strcmp(value, field->value) != 0 || strcmp(field->name, "device_id") == 0)
            map_set(options, field->name, field->value);
    }
    /* The description counts only if it leads to the same struct again. */
    read_fields_for(runtime, append_position, options, &repeated);
    return !expected.failed && map_equal(&actual, &repeated);
}

bool append_v2_struct(const struct runtime *runtime, int append_position, word session_options,
                      const struct map *options) {
    word made = create_struct(runtime, append_position, options);
    if (!made) return false;
    word status = ORT(runtime, append_position, session_options, made);
    ORT(runtime, append_position + RELEASE, made);
    return ort_succeeded(runtime, status);
}
