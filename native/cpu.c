/* Reads /proc/cpuinfo, or asks the CPU if an emulator shows the host's file. See cpu.h. */
#include "cpu.h"

#include <stdint.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/utsname.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "constants.h"
#include "files.h"
#include "map.h"

/* This covers the first core in /proc/cpuinfo. The kernel queries each core that is read. */
enum { CPUINFO_BYTES = 8192 };

/* Adds the flags on the line that has this start. Returns whether there is such a line. */
static bool add_listed(struct map *flags, const struct text *info, const char *start) {
    static const char *const prefixes[] = {CPU_FLAG_PREFIXES};
    const char *line = strstr(text_of(info), start);
    scoped_text words = {0};
    scoped_text flag = {0};
    if (line) text_append(&words, line + 1, strcspn(line + 1, "\n"));
    for (const char *rest = text_of(&words); text_next_part(&flag, &rest, ":" SPACES);)
        if (has_any_prefix(text_of(&flag), prefixes, COUNT(prefixes)))
            map_set(flags, text_of(&flag), "");
    if (words.failed || flag.failed) flags->failed = true;
    return line != NULL;
}

#ifdef __x86_64__
static void find_flags(struct map *flags, const struct text *info) {
    static const char *const names[] = {X86_FLAGS};
    static const int bits[] = {X86_FLAG_BITS};
    unsigned words[8] = {0};
    __get_cpuid_count(1, 0, &words[0], &words[1], &words[2], &words[3]);
    __get_cpuid_count(7, 0, &words[4], &words[5], &words[6], &words[7]);
    bool is_of_another_cpu = !add_listed(flags, info, "\nflags");
    scoped_map actual = {0};
    for (size_t i = 0; i < COUNT(names); i++) {
        if (words[bits[i] / 32] >> bits[i] % 32 & 1)
            map_set(&actual, names[i], "");
        else if (map_get(flags, names[i]))
            is_of_another_cpu = true;
    }
    if (!is_of_another_cpu) return;
    map_free(flags);
    map_set_all(flags, "", &actual);
}
#elif defined(__aarch64__)
static void find_flags(struct map *flags, const struct text *info) {
    static const char *const names[] = {ARM_FLAGS};
    static const int bits[] = {ARM_FLAG_BITS};
    if (add_listed(flags, info, "\nFeatures")) return;
    const uint64_t words[] = {getauxval(AT_HWCAP), getauxval(AT_HWCAP2)};
    for (size_t i = 0; i < COUNT(names); i++)
        if (words[bits[i] / 64] >> bits[i] % 64 & 1) map_set(flags, names[i], "");
}
#else
static void find_flags(struct map *flags, const struct text *info) {
    if (!add_listed(flags, info, "\nflags")) add_listed(flags, info, "\nFeatures");
}
#endif

void add_cpu_features(struct text *text) {
    struct utsname machine = {0};
    scoped_text info = {0};
    scoped_map flags = {0};
    uname(&machine);
    /* With this, the first line starts like the others. */
    text_add(&info, "\n");
    read_start("/proc/cpuinfo", CPUINFO_BYTES, &info);
    find_flags(&flags, &info);
    map_merge(&flags);
    text_add(text, "%s", machine.machine);
    FOR_EACH_PAIR(flag, &flags) text_add(text, " %s", flag->name);
    if (flags.failed) text->failed = true;
}
