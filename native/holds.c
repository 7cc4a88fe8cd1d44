/* Holds, crash markers and hidden metadata for the sessions that the cache has a part in. See
 * holds.h.
 *
 * The static functions expect the library's mutex to be held, unless they take it themselves.
 */
#include "holds.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

#include "files.h"
#include "lock.h"
#include "log.h"

/* In the holds file, the bytes below this offset stand for artifacts, and the rest for processes.
 */
#define FIRST_PROCESS_BYTE (1ULL << 32)
enum {
    /* An artifact's byte is given by this many hexadecimal digits at the end of its folder's name.
     */
    BYTE_DIGITS = 8,
    /* The holds file is not kept open if that would leave the app fewer descriptors than this. */
    SPARE_DESCRIPTORS = 64,
};

struct hold {
    struct hold *next;
    /* The owner is an OrtSession, or an OrtModelMetadata that came from one. Metadata can outlive
     * its session, and locks no byte. */
    word owner;
    bool is_metadata, awaits_first_run;
    off_t bytes[MAX_HELD_FOLDERS];
    size_t byte_count;
    /* The path of the current crash marker, which is empty if there is none, and how it starts. */
    struct text marker, marker_prefix;
    /* Metadata keys with this prefix are hidden from the app. */
    struct text hidden_prefix;
};

static struct hold *holds;
/* Once this is 0, a run takes no lock. */
static atomic_int sessions_not_yet_run;
static unsigned long long token, marker_count;
static bool is_exiting;
/* All holds share one descriptor. The app may close it and reuse its number, so the file's identity
 * is checked before each use. */
static int holds_fd = -1;
static struct stat holds_file;

static unsigned long long own_token(void) {
    if (!token) {
        uint64_t random = 0;
        if (getrandom(&random, sizeof random, GRND_NONBLOCK) < 0)
            random = ((uint64_t)getpid() << 24) ^ (uint64_t)time(NULL);
        token = FIRST_PROCESS_BYTE + random % (1ULL << 48);
    }
    return token;
}

unsigned long long holds_token(void) {
    lock();
    unsigned long long found = own_token();
    unlock();
    return found;
}

static bool is_holds_file(const struct stat *found) {
    return found->st_dev == holds_file.st_dev && found->st_ino == holds_file.st_ino;
}

static bool is_fd_valid(void) {
    struct stat found;
    return holds_fd >= 0 && fstat(holds_fd, &found) == 0 && is_holds_file(&found);
}

static bool set_lock(off_t byte, short kind) {
    struct flock range = {.l_type = kind, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
    return is_fd_valid() && fcntl(holds_fd, F_SETLK, &range) == 0;
}

/* Locks the bytes of all artifacts in use and of this process. The app drops them all if it closes
 * the file, so they are locked again each time. */
static bool lock_all_bytes(void) {
    bool is_locked = set_lock((off_t)own_token(), F_RDLCK);
    for (const struct hold *hold = holds; hold; hold = hold->next)
        for (size_t i = 0; i < hold->byte_count; i++)
            is_locked &= set_lock(hold->bytes[i], F_RDLCK);
    return is_locked;
}

static void open_holds_file(const char *file) {
    struct stat found;
    if (is_fd_valid() && stat(file, &found) == 0 && is_holds_file(&found)) return;
    if (is_fd_valid()) close(holds_fd);
    holds_fd = above_standard_streams(open(file, O_RDONLY | O_CREAT | O_CLOEXEC, 0600));
    if (holds_fd < 0) log_errno("the file of holds cannot be opened");
    if (holds_fd < 0) return;
    if (holds_fd + SPARE_DESCRIPTORS >= sysconf(_SC_OPEN_MAX) || fstat(holds_fd, &holds_file)) {
        close(holds_fd);
        holds_fd = -1;
    }
}

/* The token is locked first, because a marker whose token is not locked means a crash. */
static void create_marker(struct hold *hold) {
    if (is_exiting || !hold->marker_prefix.size || hold->marker.size || !lock_all_bytes()) return;
    text_add(&hold->marker, "%s.%u.%u", text_of(&hold->marker_prefix), own_token(), marker_count++);
    if (mkdir(text_of(&hold->marker), 0700)) {
        log_errno("no crash marker can be made");
        text_free(&hold->marker);
    }
}

static void remove_marker(struct hold *hold) {
    if (hold->marker.size) rmdir(text_of(&hold->marker));
    text_free(&hold->marker);
}

static struct hold *find_hold(word owner, bool is_metadata) {
    struct hold *hold = owner ? holds : NULL;
    while (hold && (hold->owner != owner || hold->is_metadata != is_metadata)) hold = hold->next;
    return hold;
}

static bool is_held(off_t byte) {
    for (const struct hold *hold = holds; hold; hold = hold->next)
        for (size_t i = 0; i < hold->byte_count; i++)
            if (hold->bytes[i] == byte) return true;
    return false;
}

/* Frees the hold, and unlocks its bytes unless another session uses the same folders. */
static void release_hold(struct hold *hold) {
    if (!hold) return;
    struct hold **at = &holds;
    while (*at != hold) at = &(*at)->next;
    *at = hold->next;
    for (size_t i = 0; i < hold->byte_count; i++)
        if (!is_held(hold->bytes[i])) set_lock(hold->bytes[i], F_UNLCK);
    if (hold->awaits_first_run) sessions_not_yet_run--;
    remove_marker(hold);
    text_free(&hold->marker_prefix);
    text_free(&hold->hidden_prefix);
    free(hold);
}

static off_t byte_of(const char *folder) {
    size_t length = strlen(folder);
    if (length < BYTE_DIGITS) return 0;
    return (off_t)(strtoull(folder + length - BYTE_DIGITS, NULL, 16) % FIRST_PROCESS_BYTE);
}

struct hold *hold_begin(const struct hold_request *wanted, bool *is_locked) {
    struct hold *hold = calloc(1, sizeof *hold);
    if (!hold) return NULL;
    for (size_t i = 0; wanted->holds_file && i < MAX_HELD_FOLDERS; i++)
        if (wanted->folders[i]) hold->bytes[hold->byte_count++] = byte_of(wanted->folders[i]);
    if (wanted->marks) text_add(&hold->marker_prefix, "%s/%s", wanted->marks, wanted->key);
    if (wanted->added_metadata) text_add(&hold->hidden_prefix, "%s", wanted->added_metadata);
    hold->awaits_first_run = wanted->marks != NULL;
    lock();
    hold->next = holds;
    holds = hold;
    if (hold->awaits_first_run) sessions_not_yet_run++;
    if (wanted->holds_file && hold->byte_count) open_holds_file(wanted->holds_file);
    *is_locked = hold->byte_count && lock_all_bytes();
    create_marker(hold);
    unlock();
    return hold;
}

void hold_loaded(struct hold *hold, word session) {
    if (!hold) return;
    lock();
    remove_marker(hold);
    hold->owner = session;
    if (!session || !(hold->byte_count || hold->hidden_prefix.size)) release_hold(hold);
    unlock();
}

/* This uses the holds' own descriptor, since closing another would drop this process's locks. */
static bool is_alive(const char *holds_path, unsigned long long other_token) {
    struct flock range = {
        .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = (off_t)other_token, .l_len = 1};
    lock();
    open_holds_file(holds_path);
    bool is_locked =
        other_token == token ||
        (is_fd_valid() && fcntl(holds_fd, F_GETLK, &range) == 0 && range.l_type != F_UNLCK);
    unlock();
    return is_locked;
}

bool holds_show_crash(const struct answer *hit) {
    DIR *markers = opendir(hit->marks);
    if (!markers) return true;
    size_t length = strlen(hit->key);
    bool has_crashed = false;
    for (const struct dirent *marker; (marker = readdir(markers));) {
        has_crashed = starts_with(marker->d_name, hit->key) && marker->d_name[length] == '.' &&
                      !is_alive(hit->holds, strtoull(marker->d_name + length + 1, NULL, 10));
        if (has_crashed) break;
    }
    closedir(markers);
    return has_crashed;
}

/* A crash marker exists during each run, until one has succeeded. */
static word run_session(const struct runtime *runtime, int position, const word *arguments) {
    if (!sessions_not_yet_run) return ort_call(runtime, position, arguments);
    lock();
    struct hold *hold = find_hold(arguments[0], false);
    bool is_first = hold && hold->awaits_first_run;
    if (is_first) create_marker(hold);
    unlock();
    word status = ort_call(runtime, position, arguments);
    if (!is_first) return status;
    lock();
    hold = find_hold(arguments[0], false);
    if (hold) remove_marker(hold);
    if (hold && !status && hold->awaits_first_run) {
        hold->awaits_first_run = false;
        sessions_not_yet_run--;
    }
    unlock();
    return status;
}

static void track_metadata(word session, word metadata) {
    lock();
    const struct hold *hold = find_hold(session, false);
    struct hold *copy = hold && hold->hidden_prefix.size ? calloc(1, sizeof *copy) : NULL;
    if (copy) {
        *copy = (struct hold){.next = holds, .owner = metadata, .is_metadata = true};
        text_add(&copy->hidden_prefix, "%s", text_of(&hold->hidden_prefix));
        holds = copy;
    }
    unlock();
}

/* ORT adds entries to a model that it compiles, which a plain session would not show. The arguments
 * are those of ModelMetadataGetCustomMetadataMapKeys: (metadata, allocator, keys, count). */
static void hide_keys(const struct runtime *runtime, const word *arguments) {
    struct text prefix = {0};
    lock();
    const struct hold *hold = find_hold(arguments[0], true);
    if (hold) text_add(&prefix, "%s", text_of(&hold->hidden_prefix));
    unlock();
    char ***keys = (char ***)arguments[2];
    int64_t *count = (int64_t *)arguments[3], shown = 0;
    if (*text_of(&prefix) && *count) {
        for (int64_t i = 0; i < *count; i++) {
            if (starts_with((*keys)[i], text_of(&prefix)))
                ort_succeeded(runtime, ORT(runtime, AllocatorFree, arguments[1], (word)(*keys)[i]));
            else
                (*keys)[shown++] = (*keys)[i];
        }
        if (!shown) {
            ort_succeeded(runtime, ORT(runtime, AllocatorFree, arguments[1], (word)*keys));
            *keys = NULL;
        }
        *count = shown;
    }
    text_free(&prefix);
}

/* The hold outlasts the call, since a provider may write to its folder as the session ends. But it
 * loses its owner first, whose address another thread may get at once. */
static word release_owner(const struct runtime *runtime, int position, const word *arguments) {
    lock();
    struct hold *hold = find_hold(arguments[0], position == ReleaseModelMetadata);
    if (hold) hold->owner = 0;
    unlock();
    word status = ort_call(runtime, position, arguments);
    hold_loaded(hold, 0);
    return status;
}

word holds_call(const struct runtime *runtime, int position, const word *arguments) {
    if (position == Run || position == RunWithBinding)
        return run_session(runtime, position, arguments);
    if (position == ReleaseSession || position == ReleaseModelMetadata)
        return release_owner(runtime, position, arguments);
    word status = ort_call(runtime, position, arguments);
    if (!status && position == SessionGetModelMetadata)
        track_metadata(arguments[0], *(word *)arguments[1]);
    if (!status && position == ModelMetadataGetCustomMetadataMapKeys) hide_keys(runtime, arguments);
    return status;
}

/* A child inherits the sessions but not the locks. The existing markers stay its parent's. */
void holds_after_fork(void) {
    token = 0;
    for (struct hold *hold = holds; hold; hold = hold->next) text_cut(&hold->marker, 0);
    if (holds) lock_all_bytes();
}

/* Another thread may be in its first run as the process ends, which is not a crash. */
__attribute__((destructor)) static void remove_markers_at_exit(void) {
    if (!sessions_not_yet_run || !lock_at_exit()) return;
    is_exiting = true;
    for (struct hold *hold = holds; hold; hold = hold->next) remove_marker(hold);
    unlock();
}
