/* Says how two sets of facts differ. See differences.h. */
#include "differences.h"

#include <string.h>

#include "constants.h"
#include "files.h"
#include "hashes.h"

#define VERSION_FACT TOOLCHAIN_PREFIX "onnxruntime"
#define DIGEST_PREFIX "sha256:"
enum {
    DIGEST_DIGITS = 16,
    MAX_READABLE_BYTES = 5,
    MAX_SHOWN_BYTES = 80,
    /* A value with more words than this is a list, such as the CPU's instruction sets. */
    MAX_PHRASE_WORDS = 6,
};

void set_without_secret(struct text *text, const char *value) {
    size_t length = strlen(value);
    text_cut(text, 0);
    add_lower_case(text, value);
    bool is_switch = strcmp(text_of(text), "true") == 0 || strcmp(text_of(text), "false") == 0;
    if (is_switch || (length <= MAX_READABLE_BYTES && strspn(value, "0123456789") == length))
        text_set(text, "%s", value);
    else
        text_set(text, DIGEST_PREFIX "%s",
                 digest_start(sha256_of(value, length), DIGEST_DIGITS).hex);
}

/* Reasons are logged, so a value that may be a secret is shown as its digest. */
static void set_shown(struct text *text, const char *name, const char *value) {
    static const char *const secret_words[] = {SECRET_WORDS};
    scoped_text lower = {0};
    add_lower_case(&lower, name);
    if (value && !starts_with(value, DIGEST_PREFIX) &&
        contains_any(text_of(&lower), secret_words, COUNT(secret_words)))
        set_without_secret(text, value);
    else
        text_set(text, "%s", value ? value : "not set");
}

/* Leaves out the middle of a long value. */
static void add_shortened(struct text *text, const char *value) {
    size_t length = strlen(value), head = MAX_SHOWN_BYTES / 3, tail = 2 * MAX_SHOWN_BYTES / 3 - 5;
    if (length > MAX_SHOWN_BYTES) {
        text_append(text, value, head);
        text_add(text, " ... ");
        value += length - tail;
    }
    text_add(text, "%s", value);
}

static void split_words(struct map *words, const char *value) {
    scoped_text word = {0};
    while (!words->failed && text_next_part(&word, &value, SPACES))
        if (word.size) map_set(words, text_of(&word), "");
}

static void add_words_only_in(struct text *change, const char *verb, const struct map *words,
                              const struct map *others) {
    scoped_text found = {0};
    FOR_EACH_PAIR(word, words) {
        if (!map_get(others, word->name)) text_add(&found, found.size ? " %s" : "%s", word->name);
    }
    if (!found.size) return;
    text_add(change, change->size ? " and %s " : "%s ", verb);
    add_shortened(change, text_of(&found));
}

static void add_change(struct text *reason, const char *name, const char *before,
                       const char *after) {
    scoped_text then = {0};
    scoped_text now = {0};
    scoped_text change = {0};
    scoped_map old_words = {0};
    scoped_map new_words = {0};
    set_shown(&then, name, before);
    set_shown(&now, name, after);
    split_words(&old_words, text_of(&then));
    split_words(&new_words, text_of(&now));
    if (old_words.count > MAX_PHRASE_WORDS && new_words.count > MAX_PHRASE_WORDS) {
        add_words_only_in(&change, "has", &new_words, &old_words);
        add_words_only_in(&change, "lacks", &old_words, &new_words);
    }
    if (!change.size) {
        text_add(&change, "is ");
        add_shortened(&change, text_of(&now));
        text_add(&change, ", and was ");
        add_shortened(&change, text_of(&then));
    }
    if (!strcmp(name, TOOLCHAIN_PREFIX "onnxruntime")) name = "the runtime";
    if (starts_with(name, TOOLCHAIN_PREFIX)) name += strlen(TOOLCHAIN_PREFIX);
    text_add(reason, "%s %s", name, text_of(&change));
}

/* Adds the names whose values are not in `others`, and returns how many there are. */
static size_t add_differing(struct map *names, const struct map *facts, const struct map *others) {
    size_t count = 0;
    FOR_EACH_PAIR(fact, facts) {
        const char *other = map_get(others, fact->name);
        if (other && strcmp(other, fact->value) == 0) continue;
        map_set(names, fact->name, "");
        count++;
    }
    return count;
}

void describe_differences(const struct map *before, const struct map *after,
                          struct mismatch *mismatch) {
    scoped_map names = {0};
    mismatch->count = add_differing(&names, after, before) + add_differing(&names, before, after);
    mismatch->is_of_options = names.count && !starts_with(names.pairs->name, TOOLCHAIN_PREFIX);
    text_set(&mismatch->reason,
             mismatch->is_of_options ? "the options differ: " : "the toolchain differs: ");
    /* Many other facts change along with one of these two, which is then the only one named. */
    const char *cause = mismatch->is_of_options ? "providers" : VERSION_FACT;
    size_t shown = 0;
    FOR_EACH_PAIR(one, &names) {
        if (shown == FACTS_SHOWN || (map_get(&names, cause) && strcmp(one->name, cause) != 0))
            continue;
        if (shown++) text_add(&mismatch->reason, "; ");
        add_change(&mismatch->reason, one->name, map_get(before, one->name),
                   map_get(after, one->name));
    }
    if (!shown) text_set(&mismatch->reason, "its facts could not be compared");
}
