/* Turns the calls that add a provider into descriptions, and back. See providers.h. */
#include "providers.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "devices.h"
#include "facts.h"
#include "files.h"
#include "option_files.h"
#include "pairs.h"

#define EXPORTED(provider) APPEND_PROVIDER "_" provider
#define UNLISTED "a provider that onnxruntime does not list"

void list_available_providers(const struct runtime *runtime, struct map *names) {
    char **list = NULL;
    int count = 0;
    if (!ort_succeeded(runtime, ORT(runtime, GetAvailableProviders, (word)&list, (word)&count)))
        return;
    for (int i = 0; i < count; i++) map_set(names, list[i], "");
    ort_succeeded(runtime, ORT(runtime, ReleaseAvailableProviders, (word)list, (word)count));
}

/* Gives the provider the name under which ORT lists it. The names for adding one may lack the
 * suffix and differ in case, as "WebGPU" does from "WebGpuExecutionProvider". */
static bool set_name(const struct runtime *runtime, struct provider *provider, const char *given) {
    scoped_map available = {0};
    scoped_text wanted = {0};
    list_available_providers(runtime, &available);
    add_lower_case(&wanted, given);
    if (!ends_with(given, PROVIDER_SUFFIX)) add_lower_case(&wanted, PROVIDER_SUFFIX);
    FOR_EACH_PAIR(listed, &available) {
        scoped_text lower = {0};
        add_lower_case(&lower, listed->name);
        if (strcmp(text_of(&lower), text_of(&wanted)) == 0)
            text_set(&provider->name, "%s", listed->name);
    }
    return provider->name.size > 0;
}

/* Each of the next functions fills in the options, and returns the provider's short name. It
 * returns NULL if the call cannot be described. */

static const char *read_exported(const struct runtime *runtime, const struct append_call *call,
                                 struct provider *provider) {
    const char *short_name = call->name + strlen(EXPORTED(""));
    if (!starts_with(call->name, EXPORTED(""))) return NULL;
    if (strcmp(short_name, "OpenVINO") == 0) {
        provider->position = SessionOptionsAppendExecutionProvider_OpenVINO_V2;
        return read_openvino_options(runtime, call->arguments[0], &provider->options) ? short_name
                                                                                      : NULL;
    }
    if (strcmp(short_name, "Tensorrt") == 0) {
        provider->position = SessionOptionsAppendExecutionProvider_TensorRT_V2;
    } else if (strcmp(short_name, "MIGraphX") == 0) {
        provider->position = SessionOptionsAppendExecutionProvider;
    } else if (strcmp(short_name, "CPU") == 0 || strcmp(short_name, "CUDA") == 0) {
        provider->exported = call->exported;
        provider->exported_argument = call->arguments[1];
    } else {
        return NULL;
    }
    if (strcmp(short_name, "CPU") != 0) set_device_id(&provider->options, (int)call->arguments[1]);
    return short_name;
}

static const char *read_call(const struct runtime *runtime, const struct append_call *call,
                             struct provider *provider) {
    const word *arguments = call->arguments;
    struct map *options = &provider->options;
    provider->position = call->position;
    switch (call->position) {
    case SessionOptionsAppendExecutionProvider:
        read_pairs(options, arguments + 2);
        return (const char *)arguments[1];
    case SessionOptionsAppendExecutionProvider_OpenVINO_V2:
        read_pairs(options, arguments + 1);
        return "OpenVINO";
    case SessionOptionsAppendExecutionProvider_VitisAI:
        read_pairs(options, arguments + 1);
        return "VitisAI";
    case SessionOptionsAppendExecutionProvider_CUDA_V2:
        return read_v2_struct(runtime, call->position, arguments[1], options) ? "CUDA" : NULL;
    case SessionOptionsAppendExecutionProvider_TensorRT_V2:
        return read_v2_struct(runtime, call->position, arguments[1], options) ? "Tensorrt" : NULL;
    case SessionOptionsAppendExecutionProvider_CUDA:
        provider->cuda = *(const struct cuda_struct *)arguments[1];
        read_cuda_struct(&provider->cuda, options);
        return "CUDA";
    case SessionOptionsAppendExecutionProvider_TensorRT:
        provider->position = SessionOptionsAppendExecutionProvider_TensorRT_V2;
        read_tensorrt_struct((const struct tensorrt_struct *)arguments[1], options);
        return "Tensorrt";
    case SessionOptionsAppendExecutionProvider_OpenVINO:
        provider->position = SessionOptionsAppendExecutionProvider_OpenVINO_V2;
        return read_openvino_options(runtime, arguments[0], options) ? "OpenVINO" : NULL;
    case SessionOptionsAppendExecutionProvider_MIGraphX:
        provider->position = SessionOptionsAppendExecutionProvider;
        return read_migraphx_struct(runtime, (const struct migraphx_struct *)arguments[1], options)
                   ? "MIGraphX"
                   : NULL;
    default:
        return NULL;
    }
}

/* The arguments are (options, env, devices, device count, keys, values, option count). */
static const char *describe_with_devices(const struct runtime *runtime, const word *arguments,
                                         struct provider *provider) {
    provider->position = SessionOptionsAppendExecutionProvider_V2;
    provider->env = arguments[1];
    if (!arguments[3] || arguments[3] > MAX_DEVICES) return "a provider with that many devices";
    provider->device_count = arguments[3];
    memcpy(provider->devices, (const word *)arguments[2], provider->device_count * sizeof(word));
    read_pairs(&provider->options, arguments + 4);
    const char *name = (const char *)ORT(runtime, EpDevice_EpName, provider->devices[0]);
    bool is_plugin = add_devices(runtime, provider->env, provider->devices, provider->device_count,
                                 &provider->extra_json);
    if (is_plugin) text_set(&provider->name, "%s", name);
    return is_plugin || set_name(runtime, provider, name) ? NULL : UNLISTED;
}

const char *provider_describe(const struct runtime *runtime, const struct append_call *call,
                              struct provider *provider) {
    if (call->position == SessionOptionsAppendExecutionProvider_V2)
        return describe_with_devices(runtime, call->arguments, provider);
    const char *name = call->exported ? read_exported(runtime, call, provider)
                                      : read_call(runtime, call, provider);
    if (!name) return call->name;
    text_set(&provider->given_name, "%s", name);
    return set_name(runtime, provider, name) ? NULL : UNLISTED;
}

const char *name_in_call(const struct runtime *runtime, const struct append_call *call) {
    const word *arguments = call->arguments;
    if (call->exported) return call->name;
    if (call->position == SessionOptionsAppendExecutionProvider && arguments[1])
        return (const char *)arguments[1];
    const word *devices = (const word *)arguments[2];
    if (call->position == SessionOptionsAppendExecutionProvider_V2 && devices && arguments[3] &&
        devices[0])
        return (const char *)ORT(runtime, EpDevice_EpName, devices[0]);
    return call->name;
}

struct provider provider_copy(const struct provider *provider) {
    struct provider copy = *provider;
    copy.name = text_copy(&provider->name);
    copy.extra_json = text_copy(&provider->extra_json);
    copy.given_name = text_copy(&provider->given_name);
    copy.options = (struct map){0};
    map_set_all(&copy.options, "", &provider->options);
    return copy;
}

void provider_free(struct provider *provider) {
    text_free(&provider->name);
    text_free(&provider->extra_json);
    text_free(&provider->given_name);
    map_free(&provider->options);
}

bool is_accelerator(const struct provider *provider) {
    const char *name = text_of(&provider->name);
    return strcmp(name, CPU_PROVIDER) != 0 && strcmp(name, AZURE_PROVIDER) != 0;
}

/* The paths of input files are made absolute, since the daemon runs in another folder. */
void provider_write(const struct provider *provider, struct text *ask) {
    scoped_map options = {0};
    map_set_all(&options, "", &provider->options);
    FOR_EACH_PAIR(option, &provider->options) {
        /* The system searches for a library elsewhere than in the working folder. */
        if (!names_input_file(option->name) || is_library(option->value) ||
            !is_regular_file(option->value))
            continue;
        scoped_text path = {0};
        add_in_working_folder(&path, option->value);
        map_set(&options, option->name, path.failed ? NULL : text_of(&path));
    }
    if (provider->name.failed || provider->extra_json.failed) ask->failed = true;
    text_separate(ask);
    text_add(ask, "{\"name\":%q%s,\"options\":", text_of(&provider->name),
             text_of(&provider->extra_json));
    map_write(&options, ask);
    text_add(ask, "}");
}

static bool append_with_pairs(const struct runtime *runtime, const struct provider *provider,
                              word options, const struct map *chosen) {
    struct pairs pairs;
    if (!write_pairs(&pairs, chosen)) return false;
    word keys = (word)pairs.keys, values = (word)pairs.values, status;
    int position = provider->position;
    if (position == SessionOptionsAppendExecutionProvider)
        status = ORT(runtime, position, options, (word)text_of(&provider->given_name), keys, values,
                     pairs.count);
    else if (position == SessionOptionsAppendExecutionProvider_V2)
        status = ORT(runtime, position, options, provider->env, (word)provider->devices,
                     provider->device_count, keys, values, pairs.count);
    else
        status = ORT(runtime, position, options, keys, values, pairs.count);
    return ort_succeeded(runtime, status);
}

bool provider_append(const struct runtime *runtime, const struct provider *provider, word options,
                     const struct map *chosen) {
    int position = provider->position;
    if (position == SessionOptionsAppendExecutionProvider_CUDA_V2 ||
        position == SessionOptionsAppendExecutionProvider_TensorRT_V2)
        return append_v2_struct(runtime, position, options, chosen);
    if (!provider->exported && position != SessionOptionsAppendExecutionProvider_CUDA)
        return append_with_pairs(runtime, provider, options, chosen);
    /* The CPU's and CUDA's options never change for a hit, so the app's own call is repeated. */
    if (!map_equal(chosen, &provider->options)) return false;
    return ort_succeeded(runtime,
                         provider->exported
                             ? provider->exported(options, provider->exported_argument, 0, 0, 0, 0)
                             : ORT(runtime, position, options, (word)&provider->cuda));
}
