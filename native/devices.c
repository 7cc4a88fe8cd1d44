/* Asks ORT about its devices. See devices.h. */
#include "devices.h"

#include <stdio.h>
#include <string.h>

#include "facts.h"
#include "files.h"
#include "pairs.h"

/* OrtHardwareDeviceType, and the first values of OrtExecutionProviderDevicePolicy. */
enum device_type { TYPE_CPU, TYPE_GPU, TYPE_NPU };
enum policy { POLICY_DEFAULT, PREFER_CPU, PREFER_NPU, PREFER_GPU };

struct devices {
    const word *at;
    size_t count;
};

static struct devices list_devices(const struct runtime *runtime, word env) {
    struct devices all = {0};
    if (ort_succeeded(runtime, ORT(runtime, GetEpDevices, env, (word)&all.at, (word)&all.count)))
        return all;
    return (struct devices){0};
}

static const char *provider_of(const struct runtime *runtime, word device) {
    return (const char *)ORT(runtime, EpDevice_EpName, device);
}

/* Calls one of the functions HardwareDevice_* that return a number. */
static uint32_t number_of(const struct runtime *runtime, int position, word device) {
    return (uint32_t)ORT(runtime, position, ORT(runtime, EpDevice_Device, device));
}

/* Returns the device's index among those of its provider. */
static unsigned long long ordinal_of(const struct runtime *runtime, word env, word device) {
    struct devices all = list_devices(runtime, env);
    unsigned long long ordinal = 0;
    for (size_t i = 0; i < all.count && all.at[i] != device; i++)
        ordinal += strcmp(provider_of(runtime, all.at[i]), provider_of(runtime, device)) == 0;
    return ordinal;
}

static void append_about(struct map *about, const struct map *metadata) {
    FOR_EACH_PAIR(entry, metadata) {
        scoped_text name = {0};
        add_lower_case(&name, entry->name);
        if (strcmp(entry->name, "model") == 0 || strstr(text_of(&name), "version"))
            map_append(about, entry->name, entry->value);
    }
}

/* Appends the plugin's versions and the device's model, without anything that says where it is. */
static void describe_device(const struct runtime *runtime, word device, struct map *about) {
    static const char *const type_names[] = {"CPU", "GPU", "NPU"};
    word hardware = ORT(runtime, EpDevice_Device, device);
    scoped_map of_provider = {0};
    scoped_map of_hardware = {0};
    read_key_value_pairs(runtime, &of_provider, ORT(runtime, EpDevice_EpMetadata, device));
    read_key_value_pairs(runtime, &of_hardware, ORT(runtime, HardwareDevice_Metadata, hardware));
    append_about(about, &of_provider);
    append_about(about, &of_hardware);

    uint32_t type = number_of(runtime, HardwareDevice_Type, device);
    const char *words[] = {type < COUNT(type_names) ? type_names[type] : "unknown",
                           (const char *)ORT(runtime, HardwareDevice_Vendor, hardware),
                           map_get(&of_hardware, "Description")};
    scoped_text model = {0};
    char ids[32];
    for (size_t i = 0; i < COUNT(words); i++)
        if (words[i] && *words[i]) text_add(&model, "%s ", words[i]);
    (void)snprintf(ids, sizeof ids, "0x%04x:0x%04x",
                   number_of(runtime, HardwareDevice_VendorId, device),
                   number_of(runtime, HardwareDevice_DeviceId, device));
    text_add(&model, "%s", ids);
    map_append(about, "model", text_of(&model));
}

bool add_devices(const struct runtime *runtime, word env, const word *chosen, size_t count,
                 struct text *members) {
    scoped_map metadata = {0};
    scoped_map about = {0};
    read_key_value_pairs(runtime, &metadata, ORT(runtime, EpDevice_EpMetadata, chosen[0]));
    const char *library = map_get(&metadata, "library_path");
    text_add(members, ",\"library\":%q,\"devices\":[", library);
    for (size_t i = 0; i < count; i++)
        text_add(members, "%s[%u,%u]", i ? "," : "",
                 (unsigned long long)number_of(runtime, HardwareDevice_VendorId, chosen[i]),
                 (unsigned long long)number_of(runtime, HardwareDevice_DeviceId, chosen[i]));
    text_add(members, "],\"ordinals\":[");
    for (size_t i = 0; i < count; i++) {
        text_add(members, "%s%u", i ? "," : "", ordinal_of(runtime, env, chosen[i]));
        describe_device(runtime, chosen[i], &about);
    }
    map_merge(&about);
    text_add(members, "],\"about\":");
    map_write(&about, members);
    return library != NULL;
}

/* Every policy also takes a provider for the CPU device. What one such as MAX_EFFICIENCY prefers
 * may change with the release, so it counts as preferring anything. */
static bool may_choose(int policy, uint32_t type) {
    if (type == TYPE_CPU || policy > PREFER_GPU) return true;
    return (policy == PREFER_GPU && type == TYPE_GPU) || (policy == PREFER_NPU && type == TYPE_NPU);
}

bool policy_chooses_only_cpu(const struct runtime *runtime, word env, int policy) {
    struct devices all = env ? list_devices(runtime, env) : (struct devices){0};
    for (size_t i = 0; i < all.count; i++)
        if (strcmp(provider_of(runtime, all.at[i]), CPU_PROVIDER) != 0 &&
            may_choose(policy, number_of(runtime, HardwareDevice_Type, all.at[i])))
            return false;
    return all.count > 0;
}
