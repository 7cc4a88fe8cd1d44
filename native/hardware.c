/* Reads /proc and /sys, and asks GPU drivers. See hardware.h. */
#include "hardware.h"

#include <dlfcn.h>
#include <glob.h>
#include <stdint.h>
#include <string.h>
#include <sys/utsname.h>

#include "constants.h"
#include "files.h"

enum { KERNEL_FILE_BYTES = 8192 };

/* Sets `line` to the first line of a kernel file, or to "" if the system lacks it. */
static void read_line(struct text *line, const char *folder, const char *name) {
    scoped_text path = {0};
    text_add(&path, "%s/%s", folder, name);
    text_cut(line, 0);
    read_start(text_of(&path), KERNEL_FILE_BYTES, line);
    text_cut(line, strcspn(text_of(line), "\n"));
}

/* Adds the paths as names, in the order of their bytes. glob's own order depends on the locale. */
static void find_sorted(struct map *paths, const char *pattern) {
    glob_t found = {0};
    if (glob(pattern, GLOB_NOSORT, NULL, &found) == 0)
        for (size_t i = 0; i < found.gl_pathc; i++) map_append(paths, found.gl_pathv[i], "");
    globfree(&found);
    map_merge(paths);
}

void list_accelerators(struct map *found) {
    struct utsname machine = {0};
    scoped_map devices = {0};
    scoped_map nvidia_gpus = {0};
    scoped_text line = {0};
    scoped_text text = {0};
    uname(&machine);
    find_sorted(&devices, "/sys/class/drm/renderD*");
    find_sorted(&devices, "/sys/class/accel/accel*");
    FOR_EACH_PAIR(device, &devices) {
        read_line(&line, device->name, "device/vendor");
        text_set(&text, "%s:", text_of(&line));
        read_line(&line, device->name, "device/device");
        text_add(&text, "%s ", text_of(&line));
        read_line(&line, device->name, "device/driver/module/version");
        text_add(&text, "%s", line.size ? text_of(&line) : machine.release);
        map_append(found, device->name, text_of(&text));
    }
    find_sorted(&nvidia_gpus, "/proc/driver/nvidia/gpus/*/information");
    FOR_EACH_PAIR(gpu, &nvidia_gpus) {
        /* The line is "Model:", white space, and the name. */
        read_line(&line, "", gpu->name);
        const char *model = text_of(&line) + strcspn(text_of(&line), SPACES);
        text_set(&text, "%s ", model + strspn(model, SPACES));
        read_line(&line, "/sys/module/nvidia", "version");
        text_add(&text, "%s", text_of(&line));
        map_append(found, gpu->name, text_of(&text));
    }
}

/* CUDA's and HIP's functions differ only in their names. They return 0 for success. */
struct driver {
    const char *name, *library, *module, *prefix;
};

static bool succeeds(void *library, const struct driver *driver, const char *name, uintptr_t a,
                     uintptr_t b, uintptr_t c) {
    scoped_text symbol = {0};
    text_add(&symbol, "%s%s", driver->prefix, name);
    int (*function)(uintptr_t, uintptr_t, uintptr_t) = dlsym(library, text_of(&symbol));
    if (!function) dlerror();
    return function && function(a, b, c) == 0;
}

bool add_gpu(struct text *text, const char *driver_name, long number) {
    static const struct driver drivers[] = {
        {"cuda", "libcuda.so.1", "/sys/module/nvidia", "cu"},
        {"hip", "libamdhip64.so", "/sys/module/amdgpu", "hip"},
    };
    const struct driver *driver = drivers;
    while (driver < drivers + COUNT(drivers) && strcmp(driver->name, driver_name) != 0) driver++;
    if (driver == drivers + COUNT(drivers)) return false;
    /* It stays loaded, since a driver that has been initialized cannot safely be unloaded. */
    void *library = dlopen(driver->library, RTLD_NOW);
    if (!library) dlerror();
    int version = 0, device = 0;
    char model[256] = "";
    if (!library || !succeeds(library, driver, "Init", 0, 0, 0) ||
        !succeeds(library, driver, "DeviceGet", (uintptr_t)&device, (uintptr_t)number, 0) ||
        !succeeds(library, driver, "DeviceGetName", (uintptr_t)model, sizeof model - 1,
                  (uintptr_t)device))
        return false;
    succeeds(library, driver, "DriverGetVersion", (uintptr_t)&version, 0, 0);
    scoped_text release = {0};
    read_line(&release, driver->module, "version");
    text_add(text, "%s, driver %d%s%s", model, (long long)version, release.size ? " " : "",
             text_of(&release));
    return true;
}
