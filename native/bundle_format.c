/* Reads a bundle's marker and entries, and checks an entry's files. See bundle_format.h. */
#include "bundle_format.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "files.h"

#define BYTE_ORDER_MARK "\xEF\xBB\xBF"

bool bundle_read_text(const char *path, struct text *text) {
    if (!read_start(path, MAX_BUNDLE_TEXT_BYTES, text)) return false;
    size_t kept = 0;
    for (size_t i = 0; i < text->size; i++)
        if (text->data[i] != '\r' || i + 1 == text->size || text->data[i + 1] != '\n')
            text->data[kept++] = text->data[i];
    text_cut(text, kept);
    return true;
}

/* Reads a JSON file that has a member "format". */
static json read_document(const char *folder, const char *name, struct text *buffer,
                          struct text *problem) {
    scoped_text path = {0};
    text_add(&path, "%s/%s", folder, name);
    if (!bundle_read_text(text_of(&path), buffer)) {
        const char *cause = strerror(errno);
        struct stat found;
        bool is_folder = stat(folder, &found) == 0 && S_ISDIR(found.st_mode);
        text_set(problem, "%s cannot be read: %s", is_folder ? name : "it", cause);
        return (json){0};
    }
    size_t skipped = starts_with(text_of(buffer), BYTE_ORDER_MARK) ? strlen(BYTE_ORDER_MARK) : 0;
    json document = json_parse(text_of(buffer) + skipped, buffer->size - skipped);
    json format = json_get(document, "format");
    if (!json_is_number(format)) {
        text_set(problem, "%s is damaged", name);
    } else if (json_number(format) > BUNDLE_FORMAT) {
        text_set(problem, "it has the later format ");
        text_add_json(problem, format);
        text_add(problem, ", and this ortcache reads up to %d", (long long)BUNDLE_FORMAT);
    } else {
        return document;
    }
    return (json){0};
}

bool bundle_check_marker(const char *folder, struct text *problem) {
    scoped_text path = {0};
    scoped_text buffer = {0};
    text_add(&path, "%s/" BUNDLE_MARKER, folder);
    if (is_regular_file(text_of(&path)) || access(folder, X_OK) != 0)
        return read_document(folder, BUNDLE_MARKER, &buffer, problem).at;
    text_set(problem, "it is no bundle, since it has no " BUNDLE_MARKER);
    return false;
}

/* Whether the value is a relative path that leads to something below its folder. */
static bool stays_inside(json value) {
    scoped_string name = json_string(value);
    if (!name || strpbrk(name, "\\:")) return false;
    for (char *rest = name, *part; (part = strsep(&rest, "/"));)
        if (!*part || strcmp(part, ".") == 0 || strcmp(part, "..") == 0) return false;
    return true;
}

/* Returns what the entry says of its graph's file, or an absent value if any file lies outside. */
static json find_graph(json entry) {
    scoped_string graph = json_string(json_get(entry, "graph"));
    json found = {0};
    for (json rest = json_get(entry, "files"), name, file; json_next(&rest, &name, &file);) {
        if (!stays_inside(name)) return (json){0};
        if (graph && json_is_string(name, graph)) found = file;
    }
    return found;
}

json bundle_read_entry(const char *folder, const char *name, struct text *buffer,
                       struct text *problem) {
    scoped_text in_bundle = {0};
    scoped_text right_name = {0};
    text_add(&in_bundle, BUNDLE_ENTRIES "/%s", name);
    json entry = read_document(folder, text_of(&in_bundle), buffer, problem);
    if (!entry.at) return entry;
    text_add_json(&right_name, json_get(json_first(json_get(entry, "source")), "size"));
    text_add(&right_name, "-%s.json",
             digest_start(sha256_of(buffer->data, buffer->size), ENTRY_NAME_DIGITS).hex);
    if (strcmp(name, text_of(&right_name)) == 0 && find_graph(entry).at) return entry;
    text_set(problem, "%s is damaged", text_of(&in_bundle));
    return (json){0};
}

static void add_with_commas(struct text *text, unsigned long long number) {
    if (number < 1000) {
        text_add(text, "%u", number);
    } else {
        add_with_commas(text, number / 1000);
        text_add(text, ",%u%u%u", number / 100 % 10, number / 10 % 10, number % 10);
    }
}

/* Whether it is a JSON file that differs from its description only in its line ends. */
static bool has_other_line_ends(const char *path, json file) {
    scoped_text text = {0};
    return ends_with(path, ".json") && bundle_read_text(path, &text) &&
           json_is_string(json_first(json_get(file, "sha256")),
                          sha256_of(text.data, text.size).hex);
}

bool bundle_check_sizes(const char *folder, json entry, struct text *problem) {
    for (json rest = json_get(entry, "files"), key, file; json_next(&rest, &key, &file);) {
        scoped_string name = json_string(key);
        scoped_text path = {0};
        struct stat found;
        if (name) text_add(&path, "%s/%s", folder, name);
        /* ORT would block on a FIFO. */
        if (stat(text_of(&path), &found) != 0 || !S_ISREG(found.st_mode)) {
            text_set(problem, "its file %s is missing", base_name(text_of(&path)));
            return false;
        }
        unsigned long long size = json_count(json_get(file, "size"));
        if ((unsigned long long)found.st_size == size || has_other_line_ends(text_of(&path), file))
            continue;
        text_set(problem, "its file %s has ", name);
        add_with_commas(problem, (unsigned long long)found.st_size);
        text_add(problem, " of ");
        add_with_commas(problem, size);
        text_add(problem, " bytes");
        return false;
    }
    return true;
}

static bool check_digests(const char *folder, json key, json file, struct text *problem) {
    scoped_string name = json_string(key);
    scoped_text path = {0};
    struct contents contents = {0};
    if (name) text_add(&path, "%s/%s", folder, name);
    struct content *content = content_of_file(&contents, text_of(&path));
    if (content) content_request(&contents, content);
    contents_wait(&contents);
    text_set(problem, "its file %s does not match its SHA-256", name ? name : "");
    bool is_intact = content && !content_has_problem(content, problem) &&
                     content_matches(content, json_get(file, "sha256"));
    contents_free(&contents);
    return is_intact || has_other_line_ends(text_of(&path), file);
}

bool bundle_check_graph(const char *folder, json entry, struct text *problem) {
    json file = find_graph(entry);
    return json_count(json_get(file, "size")) > HASHED_BYTES ||
           check_digests(folder, json_get(entry, "graph"), file, problem);
}

bool bundle_check_files(const char *folder, json entry, struct text *problem) {
    double total = 0;
    for (json rest = json_get(entry, "files"), name, file; json_next(&rest, &name, &file);)
        total += json_number(json_get(file, "size"));
    if (total > HASHED_BYTES) return bundle_check_graph(folder, entry, problem);
    for (json rest = json_get(entry, "files"), name, file; json_next(&rest, &name, &file);)
        if (!check_digests(folder, name, file, problem)) return false;
    return true;
}

static bool is_below(const char *real_path, const char *folder) {
    scoped_string real_folder = realpath(folder, NULL);
    if (!real_folder || !starts_with(real_path, real_folder)) return false;
    return !real_folder[1] || real_path[strlen(real_folder)] == '/';
}

bool is_beside(const char *data, const char *model) {
    scoped_string real_data = realpath(data, NULL);
    scoped_string target = realpath(model, NULL);
    scoped_text own_folder = {0};
    scoped_text targets_folder = {0};
    if (!real_data || !target) return false;
    add_folder_of(&own_folder, model);
    add_folder_of(&targets_folder, target);
    return is_below(real_data, text_of(&own_folder)) ||
           is_below(real_data, text_of(&targets_folder));
}
