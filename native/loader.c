/* Loads an artifact, or the source with other options. See loader.h. */
#include "loader.h"

#include "load_options.h"

bool load_begin(struct load *load, struct request *request, const struct hold_request *wanted) {
    bool is_locked = false;
    *load = (struct load){.request = request, .hold = hold_begin(wanted, &is_locked)};
    return is_locked;
}

bool load_file(struct load *load, const char *file, json load_options, struct text *error) {
    const struct runtime *runtime = load->request->runtime;
    const struct app_call *call = &load->request->call;
    word options = load->hold ? options_for_load(runtime, call->options, load_options) : 0;
    if (!options) {
        text_set(error, "its options cannot be applied");
        return false;
    }
    word path = (word)file, session = 0;
    if (call->container)
        load->status = ORT(runtime, CreateSessionWithPrepackedWeightsContainer, call->env, path,
                           options, call->container, (word)&session);
    else
        load->status = ORT(runtime, CreateSession, call->env, path, options, (word)&session);
    ORT(runtime, ReleaseSessionOptions, options);
    if (load->status)
        text_set(error, "%s", (const char *)ORT(runtime, GetErrorMessage, load->status));
    else
        load->session = session;
    return !load->status;
}

void load_accept(struct load *load) {
    hold_loaded(load->hold, load->session);
    *load->request->call.session = load->session;
}

void load_discard(struct load *load) {
    const struct runtime *runtime = load->request->runtime;
    if (load->session) ORT(runtime, ReleaseSession, load->session);
    if (load->status) ORT(runtime, ReleaseStatus, load->status);
    hold_loaded(load->hold, 0);
    *load = (struct load){.request = load->request};
}
