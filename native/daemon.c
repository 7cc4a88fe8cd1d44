/* Connects a request to the daemon, and names its files. See daemon.h. */
#include "daemon.h"

#include "files.h"
#include "option_files.h"

bool connect_to_daemon(struct request *request) {
    struct connection *connection = &request->connection;
    if (connection->fd >= 0 || connection_open(connection)) return true;
    return connection->is_absent && request->has_provider && connection_start_and_open(connection);
}

bool bypass_for_connection(struct request *request) {
    return bypass(request, text_of(&request->connection.problem));
}

/* "sees" has the signature of each file that the daemon will open, since a path may lead to another
 * file in a container. */
void add_model_params(const struct request *request, struct text *params) {
    const char *path = text_of(&request->model.path);
    json ask = text_as_json(&request->ask);
    scoped_map files = {0};
    map_set(&files, request->runtime->library, "");
    find_option_files(ask, &files);
    for (json rest = json_get(ask, "providers"), one; json_next(&rest, NULL, &one);) {
        scoped_string plugin = json_string(json_get(one, "library"));
        if (plugin && plugin[0] == '/') map_set(&files, plugin, "");
    }
    text_add(params, "\"path\":%q,\"ask\":%s,\"sees\":{", path, text_of(&request->ask));
    FOR_EACH_PAIR(file, &files) {
        text_add(params, "%q:", file->name);
        add_signature(params, file->name);
        text_add(params, ",");
    }
    text_add(params, "%q:%s}", path, text_of(&request->model.signature));
    if (files.failed) params->failed = true;
}
