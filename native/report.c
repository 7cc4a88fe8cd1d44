/* Appends lines to the report files of `ortcache run`. See report.h. */
#include "report.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "constants.h"
#include "files.h"
#include "log.h"

void report(const char *path, const char *state, const char *reason, const struct text *more) {
    log_line(reason ? "%s %q: %q" : "%s %q", state, path ? path : "a model", reason);
    const char *named = variable(REPORT_VARIABLE);
    char *files = named ? strdup(named) : NULL, *rest = NULL;
    if (!files) return;
    struct text line = {0};
    /* These are defaults. If `more` repeats a member, the reader takes the later value. */
    text_add(&line, "{\"session\":true,\"saved\":null,\"miss\":null,\"ask\":null,");
    text_add(&line, "\"path\":%q,\"state\":%q,\"reason\":%q%s}\n", path, state, reason,
             more ? text_of(more) : "");
    for (char *file = strtok_r(files, ":", &rest); file; file = strtok_r(NULL, ":", &rest)) {
        int fd = line.failed ? -1 : open(file, O_WRONLY | O_APPEND | O_CLOEXEC);
        if (fd < 0) {
            log_errno("the report file cannot be opened");
            continue;
        }
        /* The line is written in one call, so that processes need no lock. */
        write_within_limit(fd, line.data, line.size);
        close(fd);
    }
    text_free(&line);
    free(files);
}
