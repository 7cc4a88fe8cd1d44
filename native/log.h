/* Appends to the file that ORTCACHE_LOG names, as client/_common/log.py does.
 *
 * No option's value and no variable may be passed, since those can be secrets. */
#pragma once

/* The format is that of text_add. Give a path or a reason as %q, which keeps it on one line. */
void log_line(const char *format, ...);

/* Logs an error that the client goes on after, with the text for errno. */
void log_errno(const char *what);
