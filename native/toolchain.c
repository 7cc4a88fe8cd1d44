/* Collects the facts of the toolchain. See toolchain.h. */
#include "toolchain.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "constants.h"
#include "cpu.h"
#include "facts.h"
#include "files.h"
#include "hardware.h"
#include "libraries.h"

#define PACKAGE_INFO "build_and_package_info.py"
#define WORD_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-"
enum { MAX_INFO_BYTES = 64 << 10 };

bool is_for_accelerator(json rules) {
    json drivers = json_get(rules, "drivers"), name, driver;
    return json_next(&drivers, &name, &driver);
}

/* A library in a wheel has the Python package's name and folder, as in workers/c_api.py. */
static void locate(const char *library, struct text *package, struct text *folder) {
    scoped_text own_folder = {0};
    scoped_text file = {0};
    scoped_text info = {0};
    add_folder_of(&own_folder, library);
    text_add(&file, "%s/" PACKAGE_INFO, text_of(&own_folder));
    read_start(text_of(&file), MAX_INFO_BYTES, &info);
    const char *line = strstr(text_of(&info), "package_name");
    const char *quote = line ? strpbrk(line, "'\"") : NULL;
    if (quote) text_append(package, quote + 1, strspn(quote + 1, WORD_CHARACTERS));
    if (package->size)
        add_folder_of(folder, text_of(&own_folder));
    else
        text_add(folder, "%s", text_of(&own_folder));
}

/* Adds the drivers of a plugin's devices. One that calls itself the CPU may use any accelerator. */
static void add_drivers(struct map *facts, const char *prefix, json devices) {
    scoped_map known = {0};
    scoped_map drivers = {0};
    list_accelerators(&known);
    FOR_EACH_PAIR(accelerator, &known) {
        map_append(&drivers, "any", accelerator->value);
        for (json rest = devices, ids; json_next(&rest, NULL, &ids);) {
            json vendor = {0}, device = {0};
            char start[32];
            if (json_next(&ids, NULL, &vendor)) json_next(&ids, NULL, &device);
            (void)snprintf(start, sizeof start, "0x%04x:0x%04x", (unsigned)json_count(vendor),
                           (unsigned)json_count(device));
            if (starts_with(accelerator->value, start))
                map_append(&drivers, "own", accelerator->value);
        }
    }
    map_merge(&drivers);
    const char *found = map_get(&drivers, map_get(&drivers, "own") ? "own" : "any");
    map_set_under(facts, prefix, "driver", found ? found : "");
}

static void add_all_accelerators(struct map *facts) {
    scoped_map known = {0};
    scoped_text list = {0};
    list_accelerators(&known);
    FOR_EACH_PAIR(one, &known) text_add(&list, list.size ? ", %s" : "%s", one->value);
    map_set(facts, "devices", text_of(&list));
}

/* `driver` numbers the provider's GPUs, and is empty if it has none. */
static void add_hardware(struct map *facts, json provider, const char *driver) {
    scoped_text prefix = {0};
    scoped_text gpu = {0};
    set_provider_prefix(&prefix, provider);
    map_read(facts, text_of(&prefix), json_get(provider, "about"));
    json devices = json_get(provider, "devices");
    scoped_string given = json_string(json_get(json_get(provider, "options"), "device_id"));
    const char *number = given ? given : "0";
    bool is_number = *number && !number[strspn(number, "0123456789")];
    if (json_first(devices).at)
        add_drivers(facts, text_of(&prefix), devices);
    else if (is_number && add_gpu(&gpu, driver, strtol(number, NULL, 10)))
        map_set_under(facts, text_of(&prefix), "gpu", text_of(&gpu));
    else
        add_all_accelerators(facts);
}

void add_toolchain_facts(struct map *facts, json ask, json rules) {
    json runtime = json_get(ask, "runtime");
    scoped_string library = json_string(json_get(runtime, "library"));
    scoped_string version = json_string(json_get(runtime, "version"));
    scoped_string build = json_string(json_get(runtime, "build"));
    scoped_text package = {0};
    scoped_text folder = {0};
    scoped_text cpu = {0};
    scoped_map found = {0};
    if (library) locate(library, &package, &folder);
    text_add(&package, "%s %s", package.size ? "" : "onnxruntime", version ? version : "");
    add_cpu_features(&cpu);
    map_set(&found, "onnxruntime", text_of(&package));
    map_set(&found, "build", build);
    map_set(&found, "cpu", text_of(&cpu));
    if (library && is_for_accelerator(rules))
        add_library_facts(&found, ask, library, text_of(&folder), json_get(rules, "libraries"));
    for (json rest = json_get(ask, "providers"), one; next_usable_provider(ask, &rest, &one);) {
        scoped_string name = json_string(json_get(one, "name"));
        json drivers = json_get(rules, "drivers");
        scoped_string driver = name ? json_string(json_get(drivers, name)) : NULL;
        if (driver) add_hardware(&found, one, driver);
    }
    map_set_all(facts, TOOLCHAIN_PREFIX, &found);
}
