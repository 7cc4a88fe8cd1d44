/* Starts the daemon, and decides when a failed start is tried again. See launch.h. */
#include "launch.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "constants.h"
#include "files.h"
#include "paths.h"

#define FAILED "the daemon could not be started, at the last try: "

/* After a failed start, no native app tries again for RETRY_SECONDS. Each process also doubles the
 * pause between its own tries, up to this many times. */
enum { MAX_DOUBLINGS = 4 };

/* Variables with which an app tunes or traces itself. They would apply to every later build. */
static const char *const apps_own_variables[] = {APPS_OWN_PREFIXES};
/* These would point the daemon's interpreter at the app's packages, or are set anew. */
static const char *const replaced_variables[] = {
    "PYTHONPATH=", "PYTHONHOME=", "ORTCACHE_DAEMON_PYTHON=", "ORTCACHE_DIR=", "ORTCACHE_CONFIG=",
};

static atomic_long next_try_at;
static atomic_int failed_tries;

/* Returns the seconds since a start last began or reported an error, or -1 if there is no log. */
static long age_of_log(const char *root) {
    struct stat found;
    int fd = open_in(root, START_LOG, O_RDONLY);
    if (fd < 0) return -1;
    long age = fstat(fd, &found) ? -1 : labs(time(NULL) - found.st_mtime);
    close(fd);
    return age;
}

/* Adds the last line of start.log, if it has one. */
static void read_last_failure(const char *root, struct text *failure) {
    struct text log = {0};
    read_end(root, START_LOG, &log);
    while (log.size && strchr(" \t\r\n", log.data[log.size - 1])) text_cut(&log, log.size - 1);
    const char *line = strrchr(text_of(&log), '\n');
    text_add(failure, "%s", line ? line + 1 : text_of(&log));
    text_free(&log);
}

static bool is_program(const char *path) {
    struct stat found;
    return stat(path, &found) == 0 && S_ISREG(found.st_mode) && access(path, X_OK) == 0;
}

static bool find_on_path(const char *name, struct text *path) {
    for (const char *at = variable("PATH") ? variable("PATH") : "/bin:/usr/bin"; *at;) {
        size_t length = strcspn(at, ":");
        text_cut(path, 0);
        text_append(path, at, length);
        text_add(path, "/%s", name);
        if (length && is_program(text_of(path))) return true;
        at += length + (at[length] == ':');
    }
    return false;
}

/* Returns the daemon's variables, as an array that the caller frees. The strings are not copied.
 * `config` may be NULL. */
static char **daemon_environment(char *folder, char *config) {
    size_t count = 0, copied = 0;
    while (environ && environ[count]) count++;
    char **variables = (char **)calloc(count + 3, sizeof *variables);
    if (!variables) return NULL;
    for (size_t i = 0; i < count; i++) {
        if (!has_any_prefix(environ[i], apps_own_variables, COUNT(apps_own_variables)) &&
            !has_any_prefix(environ[i], replaced_variables, COUNT(replaced_variables)))
            variables[copied++] = environ[i];
    }
    variables[copied] = folder;
    variables[copied + 1] = config;
    return variables;
}

/* Runs a program in a session of its own, with default signals and only these descriptors, and
 * waits for it. Returns an error number. */
static int run_detached(char *const *words, char *const *variables, int input, int errors) {
    posix_spawn_file_actions_t streams;
    posix_spawnattr_t attributes;
    sigset_t none, all;
    sigemptyset(&none);
    sigfillset(&all);
    int error = posix_spawn_file_actions_init(&streams);
    if (error) return error;
    pid_t child = 0;
    error = posix_spawnattr_init(&attributes);
    if (!error) {
        posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK |
                                                  POSIX_SPAWN_SETSIGDEF);
        posix_spawnattr_setsigmask(&attributes, &none);
        posix_spawnattr_setsigdefault(&attributes, &all);
        bool ok =
            !posix_spawn_file_actions_adddup2(&streams, input, STDIN_FILENO) &&
            !posix_spawn_file_actions_adddup2(&streams, errors, STDERR_FILENO) &&
            !posix_spawn_file_actions_addopen(&streams, STDOUT_FILENO, "/dev/null", O_RDWR, 0);
#if defined(__GLIBC__) && __GLIBC_MINOR__ >= 34
        ok = ok && !posix_spawn_file_actions_addclosefrom_np(&streams, STDERR_FILENO + 1);
#endif
        error =
            ok ? posix_spawn(&child, words[0], &streams, &attributes, words, variables) : ENOMEM;
        posix_spawnattr_destroy(&attributes);
    }
    posix_spawn_file_actions_destroy(&streams);
    while (!error && waitpid(child, NULL, 0) < 0 && errno == EINTR) continue;
    return error;
}

/* Starts the daemon, and returns 0 or an error number. `program` is an interpreter, or else the
 * `ortcache` command. */
static int spawn(const char *root, const char *program, bool is_python, int folder_lock,
                 const struct text *last_failure) {
    /* The shell ends at once. Its subshell is left as an orphan, and keeps the lock as descriptor 3
     * until the command has ended. It gives a reason for a command that fails without one. */
    static char script[] = "exec 3<&0 </dev/null; ("
                           "said=$(\"$@\" 2>&1 >/dev/null 3<&-) || "
                           "printf '%s\\n' \"${said:-it ended while starting}\" >&2) &";
    char *name = (char *)program;
    char *as_module[] = {"/bin/sh", "-c", script, "sh", name, "-P", "-m", "ortcache.daemon", NULL};
    char *as_command[] = {"/bin/sh", "-c", script, "sh", name, "daemon", "run", "--detach", NULL};
    char **shell = is_python ? as_module : as_command;
    struct text folder = {0}, config = {0}, file = {0}, line = {0};
    text_add(&folder, "ORTCACHE_DIR=%s", root);
    if (add_config_file(&file)) text_add(&config, "ORTCACHE_CONFIG=%s", text_of(&file));
    char **variables = folder.failed ? NULL : daemon_environment(folder.data, config.data);
    int log = open_in(root, START_LOG, O_WRONLY | O_CREAT | O_TRUNC), error = log < 0 ? errno : 0;
    /* The last reason stays in the log, so that no app waits for a start that is likely to fail. */
    if (last_failure->size) text_add(&line, "%s\n", text_of(last_failure));
    if (!error && !write_within_limit(log, text_of(&line), line.size)) error = ENOSPC;
    if (!error) error = variables ? run_detached(shell, variables, folder_lock, log) : ENOMEM;
    if (log >= 0) close(log);
    free((void *)variables);
    text_free(&folder);
    text_free(&config);
    text_free(&file);
    text_free(&line);
    return error;
}

/* Adds the reason to `problem` if the start fails at once. */
static void start(const char *root, int folder_lock, const struct text *last_failure,
                  struct text *problem) {
    const char *python = variable(DAEMON_PYTHON_VARIABLE), *name = python ? python : "ortcache";
    struct text found = {0};
    bool has_folder = strchr(name, '/') != NULL;
    if (has_folder && !is_program(name)) {
        text_add(problem, FAILED "%s, which " DAEMON_PYTHON_VARIABLE " names, cannot be run", name);
    } else if (!has_folder && !find_on_path(name, &found)) {
        text_add(problem, FAILED "there is no `%s` on PATH", name);
    } else {
        int error = spawn(root, has_folder ? name : text_of(&found), python != NULL, folder_lock,
                          last_failure);
        if (error) text_add(problem, FAILED "%s", strerror(error));
    }
    text_free(&found);
}

static bool is_retry_due(const char *root) {
    if (monotonic_seconds() < next_try_at || age_of_log(root) < RETRY_SECONDS) return false;
    if (failed_tries < MAX_DOUBLINGS) failed_tries++;
    next_try_at = monotonic_seconds() + (RETRY_SECONDS << failed_tries);
    return true;
}

/* On a file system without locks, the age of the log has to tell whether a start is under way. */
static bool take_turn(const char *root, int folder) {
    if (flock(folder, LOCK_EX | LOCK_NB) == 0) return true;
    if (errno == EWOULDBLOCK) return false;
    long age = age_of_log(root);
    return age < 0 || age >= RETRY_SECONDS;
}

enum launch launch_daemon(const char *root, bool (*listens)(const char *root),
                          struct text *problem) {
    int folder = make_folder(root) ? open_in(root, ".", O_RDONLY) : -1;
    if (folder < 0) {
        text_add(problem, FAILED "%s: %s", root, strerror(errno));
        return LAUNCH_FAILED;
    }
    bool has_turn = take_turn(root, folder), is_needless = listens(root);
    struct text failure = {0};
    if (!is_needless) read_last_failure(root, &failure);
    if (!failure.size) failed_tries = 0;
    if (has_turn && !is_needless && (!failure.size || is_retry_due(root)))
        start(root, folder, &failure, problem);
    close(folder);
    if (failure.size && !problem->size) text_add(problem, FAILED "%s", text_of(&failure));
    text_free(&failure);
    if (is_needless) return LAUNCH_NEEDLESS;
    return problem->size ? LAUNCH_FAILED : LAUNCH_PENDING;
}

bool launch_await(const char *root) {
    static atomic_bool has_given_up;
    int folder = open_in(root, ".", O_RDONLY);
    if (folder < 0) return true;
    /* A start that hangs costs its time limit once, and not again for each session and each app. */
    long age = age_of_log(root),
         deadline = monotonic_seconds() + START_SECONDS - (age > 0 ? age : 0);
    bool is_locked;
    for (;;) {
        is_locked = flock(folder, LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
        if (!is_locked || has_given_up || monotonic_seconds() >= deadline) break;
        poll(NULL, 0, POLL_MILLISECONDS);
    }
    /* Closing would not unlock it if another thread has forked meanwhile. */
    flock(folder, LOCK_UN);
    close(folder);
    has_given_up = is_locked;
    return !is_locked;
}
