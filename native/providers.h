/* Describes each call that adds an execution provider to session options, and can repeat it.
 *
 * ORT has many such calls: by name, by devices, with a struct for each vendor, and as exported
 * functions. All become a name with options, as a Python app gives them, so that both kinds of app
 * share artifacts.
 */
#pragma once

#include "map.h"
#include "ort.h"
#include "provider_structs.h"

enum { MAX_DEVICES = 8 };

/* A call that may add a provider. The first argument is the session options. */
struct append_call {
    /* Either the position of a function in ORT's table, or one that the library exports. */
    int position;
    exported_function exported;
    const char *name;
    const word *arguments;
};

struct provider {
    /* Such as "CUDAExecutionProvider". */
    struct text name;
    struct map options;
    /* Further members of its JSON object, each after a comma. */
    struct text extra_json;
    /* The call that adds it again, and what that needs besides the options. */
    int position;
    exported_function exported;
    word exported_argument;
    struct text given_name;
    word env, devices[MAX_DEVICES];
    size_t device_count;
    struct cuda_struct cuda;
};

/* Describes a call that has succeeded. Returns NULL, or else what cannot be described. Call
 * provider_free in either case. */
const char *provider_describe(const struct runtime *runtime, const struct append_call *call,
                              struct provider *provider);
/* Returns the provider's name as the call gives it, or else the function's name, which has it. */
const char *name_in_call(const struct runtime *runtime, const struct append_call *call);
struct provider provider_copy(const struct provider *provider);
void provider_free(struct provider *provider);

/* Whether it is one that can take nodes away from the CPU. */
bool is_accelerator(const struct provider *provider);

/* Adds the provider as an item of the protocol's list `providers`. */
void provider_write(const struct provider *provider, struct text *ask);

/* Adds the provider to other session options, with these provider options. */
bool provider_append(const struct runtime *runtime, const struct provider *provider, word options,
                     const struct map *chosen);

/* Adds the providers that are built into this onnxruntime, as names. */
void list_available_providers(const struct runtime *runtime, struct map *names);
