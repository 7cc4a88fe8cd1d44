/* The log of the client's decisions and errors. See log.h. */
#include "log.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "constants.h"
#include "files.h"

static void add_time_and_process(struct text *line) {
    struct timespec now;
    struct tm parts;
    char seconds[32] = "";
    clock_gettime(CLOCK_REALTIME, &now);
    if (gmtime_r(&now.tv_sec, &parts))
        (void)strftime(seconds, sizeof seconds, "%Y-%m-%dT%H:%M:%S", &parts);
    long long milliseconds = now.tv_nsec / 1000000;
    text_add(line, "%s.%d%d%dZ ortcache[%d] ", seconds, milliseconds / 100, milliseconds / 10 % 10,
             milliseconds % 10, (long long)getpid());
}

void log_line(const char *format, ...) {
    const char *file = variable(LOG_VARIABLE);
    if (!file) return;
    int saved_errno = errno;
    struct text line = {0};
    add_time_and_process(&line);
    va_list arguments;
    va_start(arguments, format);
    text_add_list(&line, format, arguments);
    va_end(arguments);
    text_add(&line, "\n");
    bool is_standard_error = strcmp(file, "-") == 0;
    int flags = O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NONBLOCK;
    int fd = is_standard_error ? STDERR_FILENO : open(file, flags, 0600);
    if (fd >= 0 && !line.failed) write_within_limit(fd, line.data, line.size);
    if (fd >= 0 && !is_standard_error) close(fd);
    text_free(&line);
    errno = saved_errno;
}

void log_errno(const char *what) {
    log_line("ignored: %s: %s", what, strerror(errno));
}
