/* Applies a hit's load options to a clone of the app's session options. See load_options.h. */
#include "load_options.h"

#include <stdlib.h>
#include <string.h>

#include "facts.h"
#include "options.h"

enum {
    /* The memory flags lie within this many bytes from the start of an OrtSessionOptions. */
    FLAGS_WITHIN_BYTES = 256,
    /* From this minor release on, ORT plans the reuse of buffers quickly. */
    FIRST_QUICK_PLANNER = 32,
};

/* Up to 1.31 most of a hit can be ORT planning to reuse buffers, and its C API has no switch for
 * that. In those releases the flag lies between two that have one, which shows where it is: turning
 * off its neighbours in a probe changes the bytes 1, 1, 1 to 0, 1, 0. */
static void skip_reuse_planning(const struct runtime *runtime, word options) {
    word probe = runtime->release < FIRST_QUICK_PLANNER ? options_clone(runtime, 0) : 0;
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

/* Reads the options that the provider is to have. Returns false if they are for other providers. */
static bool read_provider_options(json load_options, const struct provider *provider,
                                  struct map *chosen) {
    json names = json_get(load_options, "providers");
    json all_options = json_get(load_options, "provider_options");
    for (json name, options;
         json_next(&names, NULL, &name) && json_next(&all_options, NULL, &options);) {
        if (!json_is_string(name, text_of(&provider->name))) continue;
        map_read(chosen, "", options);
        return true;
    }
    return false;
}

static bool names_accelerator(json load_options) {
    for (json rest = json_get(load_options, "providers"), name; json_next(&rest, NULL, &name);)
        if (!json_is_string(name, CPU_PROVIDER) && !json_is_string(name, AZURE_PROVIDER))
            return true;
    return false;
}

/* The providers are added again only if any of their options changes. */
static word derive(const struct runtime *runtime, word options, json load_options,
                   const struct provider_list *list, struct map *chosen) {
    bool has_changes = false, has_accelerator = false;
    for (size_t i = 0; i < list->count; i++) {
        if (!read_provider_options(load_options, &list->providers[i], &chosen[i])) return 0;
        has_changes |= !map_equal(&chosen[i], &list->providers[i].options);
        has_accelerator |= is_accelerator(&list->providers[i]);
    }
    if (has_accelerator != names_accelerator(load_options)) return 0;
    if (has_changes && !list->options_without) return 0;
    word made = options_clone(runtime, has_changes ? list->options_without : options);
    bool ok = made && apply_attributes(runtime, made, json_get(load_options, "session_options")) &&
              apply_entries(runtime, made, json_get(load_options, "config_entries"));
    for (size_t i = 0; ok && has_changes && i < list->count; i++)
        ok = provider_append(runtime, &list->providers[i], made, &chosen[i]);
    if (made && !ok) ORT(runtime, ReleaseSessionOptions, made);
    return ok ? made : 0;
}

word options_for_load(const struct runtime *runtime, word options, json load_options) {
    struct provider_list list = {0};
    struct map chosen[MAX_PROVIDERS] = {0};
    options_providers(options, &list);
    word made = load_options.at ? derive(runtime, options, load_options, &list, chosen) : 0;
    for (size_t i = 0; i < list.count; i++) {
        provider_free(&list.providers[i]);
        map_free(&chosen[i]);
    }
    return made;
}
