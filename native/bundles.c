/* Goes through the bundles' entries for one request. See bundles.h. */
#include "bundles.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "bundle_format.h"
#include "bundle_index.h"
#include "facts.h"
#include "files.h"
#include "log.h"
#include "paths.h"
#include "toolchain.h"

/* How near an entry came to serving. Of all that did not serve, the nearest gives the reason.
 * One that is MATCHING is damaged, does not load, or is slower than the model. */
enum nearness { ABSENT, UNREADABLE, OTHER_CONTENT, OTHER_OPTIONS, OTHER_TOOLCHAIN, MATCHING };

struct search {
    const struct bundle_request *request;
    struct contents contents;
    struct content *model;
    /* The bundle that is being searched. */
    const char *folder;
    /* Only the first entry is loaded before it is checked. */
    bool has_loaded;
    /* Portable entries are tried in a second pass, since an exact one loads faster. */
    bool is_portable_pass, has_seen_portable;
    double nearest;
    struct text *problem;
};

/* The model and then its data files, in the order of an entry's list "source". */
struct sources {
    struct content **files;
    size_t count;
};

/* Notes why an entry does not serve. Returns false, for the caller to return. */
static bool unfit(struct search *search, double nearness, const char *format, ...) {
    if (nearness <= search->nearest) return false;
    search->nearest = nearness;
    text_set(search->problem, "the bundle %s did not serve: ", search->folder);
    va_list values;
    va_start(values, format);
    text_add_list(search->problem, format, values);
    va_end(values);
    return false;
}

static bool content_differs(struct search *search, const struct content *file) {
    bool is_data = file != search->model;
    return unfit(search, OTHER_CONTENT,
                 "the content of the model%s%s differs from what was exported",
                 is_data ? "'s data file " : "", is_data ? file->path : "");
}

/* Returns the data file that an item of "source" describes, or NULL after noting why not. */
static struct content *find_data(struct search *search, json described) {
    const char *model = search->request->path;
    if (!model) {
        unfit(search, OTHER_CONTENT, REASON_BYTES_WITH_DATA);
        return NULL;
    }
    scoped_string location = json_string(json_get(described, "location"));
    scoped_text path = {0};
    if (location && location[0] != '/')
        text_append(&path, model, (size_t)(base_name(model) - model));
    text_add(&path, "%s", location ? location : "");
    struct content *file = content_of_file(&search->contents, text_of(&path));
    if (file && is_beside(file->path, model)) return file;
    unfit(search, OTHER_CONTENT, "the model's data file %s %s", text_of(&path),
          file ? "leads out of its folder" : "is missing");
    return NULL;
}

/* The caller frees `sources->files`, also on failure. */
static bool find_sources(struct search *search, json entry, struct sources *sources) {
    for (json rest = json_get(entry, "source"), described; json_next(&rest, NULL, &described);) {
        struct content *file = sources->count ? find_data(search, described) : search->model;
        size_t size = (sources->count + 1) * sizeof(struct content *);
        struct content **grown =
            file ? (struct content **)realloc((void *)sources->files, size) : NULL;
        if (!grown) return false;
        sources->files = grown;
        sources->files[sources->count++] = file;
    }
    return sources->count > 0;
}

/* Compares the sizes and samples, which is quick, or else the digests. */
static bool has_content(struct search *search, json entry, struct sources sources, bool is_hashed) {
    json rest = json_get(entry, "source"), described;
    scoped_text problem = {0};
    for (size_t i = 0; i < sources.count && json_next(&rest, NULL, &described); i++) {
        struct content *file = sources.files[i];
        if (json_count(json_get(described, "size")) != file->size)
            return content_differs(search, file);
        bool is_same = is_hashed ? content_matches(file, json_get(described, "sha256"))
                                 : json_is_string(json_get(described, "sample"),
                                                  content_sample(file, SAMPLES, SAMPLE_BYTES).hex);
        if (content_has_problem(file, &problem))
            return unfit(search, OTHER_CONTENT, "%s", text_of(&problem));
        if (!is_same) return content_differs(search, file);
    }
    return true;
}

static bool is_portable(json entry) {
    return json_is(json_get(entry, "portable"), "true");
}

static bool has_conditions(struct search *search, json entry) {
    json recipe = json_get(entry, "recipe");
    /* A native app cannot ask for a recipe, and one that quantizes gives other results. */
    if (json_is_set(recipe) && !json_is(json_get(recipe, "quantizes"), "false")) {
        scoped_string name = json_string(json_get(recipe, "name"));
        return unfit(search, OTHER_OPTIONS, "the options differ: recipe is not set, and was %s",
                     name ? name : "");
    }
    struct mismatch mismatch = {0};
    bool serves = entry_serves(entry, search->request->ask, &mismatch);
    /* The fewer facts differ, the nearer it is. */
    double bonus = mismatch.count ? 0.5 / (double)mismatch.count : 0;
    if (mismatch.is_of_cpu_flags && !is_portable(entry) &&
        !is_for_accelerator(json_get(entry, "rules")))
        text_add(&mismatch.reason, REASON_NOT_PORTABLE);
    if (!serves)
        unfit(search, (mismatch.is_of_options ? OTHER_OPTIONS : OTHER_TOOLCHAIN) + bonus, "%s",
              text_of(&mismatch.reason));
    text_free(&mismatch.reason);
    if (serves && json_is(json_get(entry, "slower"), "true"))
        return unfit(search, MATCHING, REASON_BUNDLE_SLOWER);
    return serves;
}

/* Starts hashing the model. The graph is checked now, since ORT would complain of a damaged one on
 * standard error. */
static bool begin_checks(struct search *search, json entry, struct sources sources) {
    scoped_text problem = {0};
    if (!bundle_check_sizes(search->folder, entry, &problem))
        return unfit(search, MATCHING, "%s", text_of(&problem));
    for (size_t i = 0; i < sources.count; i++) content_request(&search->contents, sources.files[i]);
    contents_start(&search->contents);
    return bundle_check_graph(search->folder, entry, &problem) ||
           unfit(search, MATCHING, "%s", text_of(&problem));
}

static bool finish_checks(struct search *search, json entry, struct sources sources) {
    scoped_text problem = {0};
    bool is_intact = bundle_check_files(search->folder, entry, &problem);
    contents_wait(&search->contents);
    return has_content(search, entry, sources, true) &&
           (is_intact || unfit(search, MATCHING, "%s", text_of(&problem)));
}

static bool load_and_check(struct search *search, json entry, struct sources sources) {
    const struct bundle_request *request = search->request;
    if (search->has_loaded && !finish_checks(search, entry, sources)) return false;
    search->has_loaded = true;
    scoped_string graph = json_string(json_get(entry, "graph"));
    scoped_string added_metadata = json_string(json_get(entry, "added_metadata"));
    scoped_text path = {0};
    scoped_text options = {0};
    scoped_text error = {0};
    if (graph) text_add(&path, "%s/%s", search->folder, graph);
    add_load_options(&options, entry, request->ask);
    bool is_loaded = request->load(request->context, text_of(&path), text_as_json(&options),
                                   added_metadata, &error);
    /* This always follows the load, to notice a change during it. If the model differs, that is a
     * better reason than an error in the load. */
    bool is_valid = finish_checks(search, entry, sources);
    if (is_loaded && !is_valid) request->discard(request->context);
    if (is_valid && !is_loaded)
        unfit(search, MATCHING, "its entry did not load: %s", text_of(&error));
    return is_loaded && is_valid;
}

/* Returns whether the app now has its session. */
static bool try_entry(struct search *search, const char *name) {
    scoped_text buffer = {0};
    scoped_text problem = {0};
    json entry = bundle_read_entry(search->folder, name, &buffer, &problem);
    if (!entry.at) return unfit(search, UNREADABLE, "%s", text_of(&problem));
    search->has_seen_portable |= is_portable(entry);
    if (is_portable(entry) != search->is_portable_pass) return false;
    struct sources sources = {0};
    bool serves = find_sources(search, entry, &sources) &&
                  has_content(search, entry, sources, false) && has_conditions(search, entry) &&
                  begin_checks(search, entry, sources) && load_and_check(search, entry, sources);
    free((void *)sources.files);
    return serves;
}

/* A clue is a column of the bundle's index: a digest of a file's name, samples or whole content.
 * This returns an empty one if a file cannot be read. `line` is the index line of an entry, which
 * lists the data files. */
static struct digest compute_clue(struct search *search, enum clue which, const char *line) {
    if (which == MODEL_PROBE) return clue_of_probes(&search->model, 1);
    if (which == MODEL_HASH) return clue_of_hashes(&search->contents, &search->model, 1);
    scoped_text buffer = {0};
    scoped_text problem = {0};
    json entry = bundle_read_entry(search->folder, line_entry_name(line), &buffer, &problem);
    struct sources sources = {0};
    struct digest clue = {{0}};
    if (find_sources(search, entry, &sources))
        clue = which == DATA_PROBE
                   ? clue_of_probes(sources.files + 1, sources.count - 1)
                   : clue_of_hashes(&search->contents, sources.files + 1, sources.count - 1);
    free((void *)sources.files);
    return clue;
}

/* Tries the lines that have this clue of a name, or with `has_name` false, all the others. */
static bool try_lines(struct search *search, struct lines lines, struct digest name,
                      bool has_name) {
    for (size_t i = 0; i < lines.count; i++)
        if (line_has_clue(lines.at[i], MODEL_NAME, name) == has_name &&
            try_entry(search, line_entry_name(lines.at[i])))
            return true;
    return false;
}

/* Narrows the lines down to the model's, and tries their entries. A clue is computed only while the
 * lines are of several contents. */
static bool try_indexed(struct search *search, struct lines lines) {
    const char *path = search->request->path;
    struct digest name = clue_of_name(path ? base_name(path) : ""), tried_name = {{0}};
    bool has_hashed = false;
    for (enum clue which = MODEL_PROBE; which < MODEL_NAME; which++) {
        bool is_hash = which == MODEL_HASH || which == DATA_HASH;
        if (lines_are_of_one_content(lines)) break;
        if (is_hash && lines_are_all_slower(lines)) {
            lines.count = 1; /* None of them would be served, and one is enough to say why. */
            break;
        }
        /* The entry that was exported by this name can load while the model is being hashed. */
        if (is_hash && !has_hashed && lines_have_one_named(lines, name)) {
            if (try_lines(search, lines, name, true)) return true;
            tried_name = name;
        }
        has_hashed |= is_hash;
        struct digest clue = compute_clue(search, which, lines.at[0]);
        if (!clue.hex[0]) break;
        lines = lines_with_clue(lines, which, clue);
        if (!lines.count) return content_differs(search, search->model);
    }
    /* An empty `tried_name` excludes no line. */
    return try_lines(search, lines, tried_name, false);
}

/* Tries the entries that the index lacks, as after an export by release 0.2.0. */
static bool try_unindexed(struct search *search, const struct bundle_index *index) {
    scoped_text folder = {0};
    scoped_text start = {0};
    text_add(&folder, "%s/" BUNDLE_ENTRIES, search->folder);
    text_add(&start, "%u-", (unsigned long long)search->model->size);
    DIR *listing = opendir(text_of(&folder));
    if (!listing)
        return errno != ENOENT &&
               unfit(search, UNREADABLE, BUNDLE_ENTRIES " cannot be read: %s", strerror(errno));
    bool is_served = false;
    for (const struct dirent *file; (file = readdir(listing));) {
        is_served = starts_with(file->d_name, text_of(&start)) &&
                    ends_with(file->d_name, ".json") && !index_has(index, file->d_name) &&
                    try_entry(search, file->d_name);
        if (is_served) break;
    }
    closedir(listing);
    return is_served;
}

static bool try_bundle(struct search *search) {
    scoped_text problem = {0};
    unfit(search, ABSENT, "it has no entry for a model of this content");
    if (!bundle_check_marker(search->folder, &problem))
        return unfit(search, UNREADABLE, "%s", text_of(&problem));
    struct bundle_index index = {0};
    index_read(&index, search->folder, search->model->size);
    bool is_served = try_indexed(search, index.lines) || try_unindexed(search, &index);
    index_free(&index);
    return is_served;
}

/* `named` is the list in ORTCACHE_BUNDLE. */
static bool try_bundles(struct search *search, const char *named, struct text *bundle) {
    scoped_text one = {0};
    while (text_next_part(&one, &named, ":")) {
        scoped_text folder = {0};
        if (!one.size || !add_absolute_with_home(&folder, text_of(&one))) continue;
        search->folder = text_of(&folder);
        if (!try_bundle(search)) continue;
        text_set(bundle, "%s", search->folder);
        return true;
    }
    return false;
}

bool bundles_serve(const struct bundle_request *request, struct text *bundle,
                   struct text *problem) {
    const char *named = variable(BUNDLE_VARIABLE);
    if (!named || (request->path && !is_regular_file(request->path))) return false;
    struct search search = {.request = request, .nearest = -1, .problem = problem};
    search.model = request->path ? content_of_file(&search.contents, request->path)
                                 : content_of_bytes(&search.contents, request->bytes.data,
                                                    request->bytes.size);
    bool is_served = search.model && try_bundles(&search, named, bundle);
    search.is_portable_pass = true;
    if (!is_served && search.has_seen_portable) is_served = try_bundles(&search, named, bundle);
    contents_free(&search.contents);
    if (is_served) text_free(problem);
    log_line("from a bundle: %s", is_served ? "hit" : "no answer");
    return is_served;
}
