/* Turns a request into facts, and compares those with an entry's. See facts.h. */
#include "facts.h"

#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>

#include "constants.h"
#include "differences.h"
#include "files.h"
#include "option_files.h"
#include "toolchain.h"

#define CPU_FACT TOOLCHAIN_PREFIX "cpu"

static bool is_usable(json ask, json provider) {
    scoped_string name = json_string(json_get(provider, "name"));
    json available = json_get(json_get(ask, "runtime"), "providers");
    for (json one; name && json_next(&available, NULL, &one);)
        if (json_is_string(one, name)) return true;
    return json_is_set(json_get(provider, "library"));
}

bool next_usable_provider(json ask, json *rest, json *provider) {
    while (json_next(rest, NULL, provider))
        if (is_usable(ask, *provider)) return true;
    return false;
}

static bool is_named(json provider, const char *name) {
    return json_is_string(json_get(provider, "name"), name);
}

static void set_short_name(struct text *text, json provider) {
    scoped_string name = json_string(json_get(provider, "name"));
    text_set(text, "%s", name ? name : "");
    if (ends_with(text_of(text), PROVIDER_SUFFIX))
        text_cut(text, text->size - strlen(PROVIDER_SUFFIX));
}

void set_provider_prefix(struct text *prefix, json provider) {
    set_short_name(prefix, provider);
    text_add(prefix, ".");
}

/* Whether the string starts with one of the names in the table. */
static bool starts_with_any(const char *string, const struct map *prefixes) {
    FOR_EACH_PAIR(prefix, prefixes) {
        if (starts_with(string, prefix->name)) return true;
    }
    return false;
}

static void read_rule(struct map *prefixes, json entry, const char *rule) {
    json rest = json_get(json_get(entry, "rules"), rule);
    for (json one; !prefixes->failed && json_next(&rest, NULL, &one);) {
        scoped_string prefix = json_string(one);
        map_append(prefixes, prefix, "");
    }
}

/* The fact "providers": those that can be assigned nodes, which always include the CPU. */
static void add_provider_list(struct map *facts, json ask) {
    scoped_map names = {0};
    scoped_text name = {0};
    scoped_text list = {0};
    for (json rest = json_get(ask, "providers"), one; next_usable_provider(ask, &rest, &one);) {
        set_short_name(&name, one);
        if (!is_named(one, AZURE_PROVIDER)) map_set(&names, text_of(&name), "");
    }
    map_set(&names, "CPU", "");
    FOR_EACH_PAIR(one, &names) text_add(&list, list.size ? ", %s" : "%s", one->name);
    map_set(facts, "providers", names.failed || list.failed ? NULL : text_of(&list));
}

/* Normalizes an option's value, so that it compares equal across machines. */
static void set_portable_option(struct text *fact, const struct pair *option) {
    const char *value = option->value;
    text_cut(fact, 0);
    if (value[0] == '/' && is_library(value))
        text_add(fact, "%s", base_name(value));
    else if (strcmp(value, "true") == 0 || strcmp(value, "false") == 0)
        text_add(fact, value[0] == 't' ? "True" : "False");
    else if (!(value[0] == '/' && names_input_file(option->name) && add_file_digest(fact, value)))
        text_add(fact, "%s", value);
}

static void add_provider(struct map *facts, json ask, json provider) {
    scoped_text name = {0};
    scoped_text prefix = {0};
    scoped_text value = {0};
    set_short_name(&name, provider);
    if (!is_usable(ask, provider)) {
        map_set_under(facts, "absent.", text_of(&name), "named");
        return;
    }
    scoped_map options = {0};
    map_read(&options, "", json_get(provider, "options"));
    if (options.failed) facts->failed = true;
    set_provider_prefix(&prefix, provider);
    FOR_EACH_PAIR(option, &options) {
        set_portable_option(&value, option);
        map_set_under(facts, text_of(&prefix), option->name, text_of(&value));
    }
    if (value.failed) facts->failed = true;
    unsigned long long device_count = 0;
    for (json rest = json_get(provider, "devices"), one; json_next(&rest, NULL, &one);)
        device_count++;
    text_set(&value, "%u", device_count);
    if (device_count && !is_named(provider, CPU_PROVIDER) && !is_named(provider, AZURE_PROVIDER))
        map_set_under(facts, "devices.", text_of(&name), text_of(&value));
}

static void add_calls_and_libraries(struct map *facts, json ask) {
    for (json rest = json_get(ask, "opaque"), one; json_next(&rest, NULL, &one);) {
        scoped_string call = json_string(one);
        map_set_under(facts, "call.", call, "used");
    }
    unsigned long long number = 0;
    for (json rest = json_get(ask, "custom_ops"), one; json_next(&rest, NULL, &one);) {
        scoped_string library = json_string(one);
        scoped_text name = {0};
        scoped_text digest = {0};
        text_add(&name, "custom_ops.%u", ++number);
        bool is_read = library && add_file_digest(&digest, library);
        map_set(facts, text_of(&name), is_read ? text_of(&digest) : "missing");
    }
}

/* Reduces a list of absolute paths to the names of the files among them, since the libraries in its
 * folders are facts of the toolchain. Any other value is kept as it is. */
static void set_portable_variable(struct text *fact, const char *value) {
    scoped_text part = {0};
    text_cut(fact, 0);
    for (const char *rest = value; text_next_part(&part, &rest, ":");) {
        const char *path = text_of(&part);
        if (part.failed || (*path && *path != '/')) {
            text_set(fact, "%s", value);
            return;
        }
        if (is_regular_file(path)) text_add(fact, fact->size ? " %s" : "%s", base_name(path));
    }
}

static bool contains_any_name(const char *string, const struct map *parts) {
    FOR_EACH_PAIR(part, parts) {
        if (strstr(string, part->name)) return true;
    }
    return false;
}

static void add_variables(struct map *facts, json entry, json ask) {
    bool has_accelerator = is_for_accelerator(json_get(entry, "rules"));
    scoped_map variables = {0};
    scoped_text portable = {0};
    map_read(&variables, VARIABLE_PREFIX, json_get(ask, "env"));
    if (variables.failed) facts->failed = true;
    scoped_map free_parts = {0};
    scoped_text name = {0};
    read_rule(&free_parts, entry, "free_variables");
    FOR_EACH_PAIR(one, &variables) {
        text_set(&name, "%s=", one->name + strlen(VARIABLE_PREFIX));
        if (contains_any_name(text_of(&name), &free_parts)) continue;
        if (has_accelerator) set_portable_variable(&portable, one->value);
        map_set(facts, one->name, has_accelerator ? text_of(&portable) : one->value);
    }
    if (portable.failed) facts->failed = true;
}

/* Adds the facts of the request as an entry has them: without those that its rules leave free,
 * and with digests in the place of variables, which may be secrets. */
static void add_request_facts(struct map *facts, json entry, json ask) {
    scoped_map all = {0};
    add_provider_list(&all, ask);
    map_set(&all, "session." LEVEL, DEFAULT_LEVEL);
    add_calls_and_libraries(&all, ask);
    map_read(&all, "session.", json_get(ask, "session_options"));
    map_read(&all, "config.", json_get(ask, "config_entries"));
    map_read(&all, "dimension.", json_get(ask, "dimensions"));
    map_read(&all, "denotation.", json_get(ask, "denotations"));
    add_variables(&all, entry, ask);
    for (json rest = json_get(ask, "providers"), one; json_next(&rest, NULL, &one);)
        add_provider(&all, ask, one);

    scoped_map free_prefixes = {0};
    scoped_text text = {0};
    read_rule(&free_prefixes, entry, "free");
    FOR_EACH_PAIR(fact, &all) {
        text_set(&text, "%s=%s", fact->name, fact->value);
        if (starts_with_any(text_of(&text), &free_prefixes)) continue;
        bool is_variable = starts_with(fact->name, VARIABLE_PREFIX);
        if (is_variable) set_without_secret(&text, fact->value);
        map_set(facts, fact->name, is_variable ? text_of(&text) : fact->value);
    }
    if (all.failed || free_prefixes.failed || text.failed) facts->failed = true;
}

static bool are_same(const struct map *theirs, const struct map *ours, struct mismatch *mismatch) {
    if (map_equal(theirs, ours)) return true;
    if (mismatch) describe_differences(theirs, ours, mismatch);
    return false;
}

/* Removes the CPU's flags that start with one of these prefixes. */
static void drop_flags(struct map *toolchain, const struct map *ignored) {
    const char *cpu = map_get(toolchain, CPU_FACT);
    scoped_text kept = {0};
    scoped_text flag = {0};
    if (!text_next_part(&kept, &cpu, " ")) return;
    while (text_next_part(&flag, &cpu, " ")) {
        size_t length = flag.size;
        text_add(&flag, " ");
        if (starts_with_any(text_of(&flag), ignored)) continue;
        text_cut(&flag, length);
        text_add(&kept, " %s", text_of(&flag));
    }
    map_set(toolchain, CPU_FACT, kept.failed || flag.failed ? NULL : text_of(&kept));
}

/* Removes the kernel's release from the end of each item in the lists of devices. */
static void drop_kernel(struct map *toolchain, const char *release) {
    scoped_text ending = {0};
    text_add(&ending, " %s", release);
    if (ending.failed) return;
    FOR_EACH_PAIR(fact, toolchain) {
        for (char *at = fact->value; (at = strstr(at, text_of(&ending)));) {
            const char *after = at + ending.size;
            if (!*after || starts_with(after, ", "))
                memmove(at, after, strlen(after) + 1);
            else
                at++;
        }
    }
}

static bool has_toolchain(json entry, json ask, struct mismatch *mismatch) {
    scoped_map theirs = {0};
    scoped_map ours = {0};
    scoped_map ignored = {0};
    map_read(&theirs, "", json_get(entry, "toolchain"));
    add_toolchain_facts(&ours, ask, json_get(entry, "rules"));
    read_rule(&ignored, entry, "cpu");
    drop_flags(&theirs, &ignored);
    drop_flags(&ours, &ignored);
    scoped_string kernel = json_string(json_get(json_get(entry, "rules"), "kernel"));
    struct utsname machine;
    if (kernel && *kernel && uname(&machine) == 0) {
        drop_kernel(&theirs, kernel);
        drop_kernel(&ours, machine.release);
    }
    if (are_same(&theirs, &ours, mismatch)) return true;
    map_append(&ignored, "", "");
    drop_flags(&theirs, &ignored);
    drop_flags(&ours, &ignored);
    if (mismatch) mismatch->is_of_cpu_flags = map_equal(&theirs, &ours);
    return false;
}

bool entry_serves(json entry, json ask, struct mismatch *mismatch) {
    scoped_map theirs = {0};
    scoped_map ours = {0};
    map_read(&theirs, "", json_get(entry, "request"));
    add_request_facts(&ours, entry, ask);
    return are_same(&theirs, &ours, mismatch) && has_toolchain(entry, ask, mismatch);
}

static void add_provider_options(struct text *text, json provider, const struct map *dropped) {
    scoped_map given = {0};
    scoped_map kept = {0};
    scoped_text name = {0};
    map_read(&given, "", json_get(provider, "options"));
    FOR_EACH_PAIR(option, &given) {
        set_provider_prefix(&name, provider);
        text_add(&name, "%s", option->name);
        if (!starts_with_any(text_of(&name), dropped)) map_set(&kept, option->name, option->value);
    }
    if (given.failed || name.failed || dropped->failed) text->failed = true;
    text_separate(text);
    map_write(&kept, text);
}

/* The app's other attributes and config entries are left out, because the session is created from
 * a clone of its options. */
void add_load_options(struct text *text, json entry, json ask) {
    json stored = json_get(entry, "load_options");
    scoped_map attributes = {0};
    scoped_map given = {0};
    map_read(&attributes, "", json_get(stored, "session_options"));
    map_read(&given, "", json_get(ask, "session_options"));
    const char *arena = map_get(&given, "enable_cpu_mem_arena");
    const char *reuse = map_get(&attributes, "enable_mem_reuse");
    /* Artifacts are loaded without planned reuse only because the arena reuses memory too. */
    bool skips_reuse =
        reuse && strcmp(reuse, "False") == 0 && !(arena && strcmp(arena, "False") == 0);
    json level = json_get(json_get(stored, "session_options"), LEVEL);
    text_add(text, "{\"session_options\":{\"" LEVEL "\":");
    text_add_json(text, level);
    text_add(text, "%s},\"config_entries\":", skips_reuse ? ",\"enable_mem_reuse\":false" : "");
    text_add_json(text, json_get(stored, "config_entries"));

    scoped_map dropped = {0};
    scoped_text names = {0};
    read_rule(&dropped, entry, "dropped");
    text_add(text, ",\"provider_options\":[");
    for (json rest = json_get(ask, "providers"), one; next_usable_provider(ask, &rest, &one);) {
        add_provider_options(text, one, &dropped);
        text_separate(&names);
        text_add_json(&names, json_get(one, "name"));
    }
    text_add(text, "],\"providers\":[%s]}", text_of(&names));
    if (names.failed || given.failed) text->failed = true;
}
