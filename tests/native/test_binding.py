"""However an app binds to onnxruntime, it gets the same library as without ortcache, and hits."""

import pytest

from ortcache._common import paths
from tests.support import native
from tests.support.harness import ROOT, cli, program, run
from tests.support.native import SHARED, compile_c, compile_text, library, served, states

SESSION = ROOT / "tests/native/session.c"
# host MODEL PLUGIN...: has each plugin create a session.
HOST = """#include <dlfcn.h>
#include <stdio.h>
int main(int count, char **words) {
    for (int i = 2; i < count; i++) {
        void *plugin = dlopen(words[i], MODE);
        if (!plugin || dlerror()) return 7;
        if (((int (*)(char *))dlsym(plugin, "create_session"))(words[1])) return 8;
        printf("%s\\n", dlsym(RTLD_DEFAULT, "OrtGetApiBase") ? "global" : "local");
    }
}"""
# Forwards to the next onnxruntime through a copy of its table.
TRACER = """#include <dlfcn.h>
#include <onnxruntime_c_api.h>
#include <stdio.h>
static const OrtApiBase *next;
static const OrtApi *real;
static OrtApi table;
static OrtStatus *create(const OrtEnv *e, const char *p, const OrtSessionOptions *o,
                         OrtSession **s) {
    puts("traced");
    return real->CreateSession(e, p, o, s);
}
static const OrtApi *get(uint32_t version) {
    table = *(real = next->GetApi(version));
    table.CreateSession = create;
    return &table;
}
const OrtApiBase *OrtGetApiBase(void) {
    static OrtApiBase base;
    next = ((const OrtApiBase *(*)(void))dlsym(RTLD_NEXT, "OrtGetApiBase"))();
    base = (OrtApiBase){get, next->GetVersionString};
    return &base;
}"""
DLSYM_INTERPOSER = """#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
void *dlsym(void *handle, const char *name) {
    if (strcmp(name, "OrtGetApiBase") == 0) puts("looked up");
    void *(*next)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
    return next(handle, name);
}"""


@pytest.fixture
def model(cache, path):
    cli("build", path, "--python", library())
    return path


def host(folder, mode):
    return compile_text(folder / "host", HOST, f"-DMODE={mode}")


def test_linked_programs(model, tmp_path):
    for flags in (
        ["-Wl,-z,lazy"],
        ["-DEARLY", "-fno-plt", "-Wl,-z,now,-z,relro"],
        ["-fno-pie", "-no-pie", "-Wl,--hash-style=sysv"],
    ):
        app = compile_c(tmp_path / "app", SESSION, *flags, *native.linked_with_ort())
        assert states(app, model) == ["hit"], flags


def test_plugins(model, tmp_path):
    plugin = compile_c(
        tmp_path / "plugin.so", SESSION, "-DEARLY", *SHARED, *native.linked_with_ort()
    )
    for mode in ("RTLD_LAZY", "RTLD_NOW|RTLD_GLOBAL", "RTLD_NOW|RTLD_DEEPBIND"):
        assert states(host(tmp_path, mode), model, plugin) == ["hit"], mode


def test_each_plugin_gets_the_version_that_it_was_linked_with(model, tmp_path):
    other = library("onnxruntime-1.22")
    cli("build", model, "--python", other)
    first = compile_c(tmp_path / "first.so", SESSION, *SHARED, *native.linked_with_ort())
    # Both have one soname, so the copy gets another, as in a wheel that auditwheel has repaired.
    renamed = other.read_bytes().replace(b"libonnxruntime.so.1\0", b"libonnxrenamed.so.1\0")
    (copy := tmp_path / "libonnxrenamed.so.1").write_bytes(renamed)
    second = compile_c(tmp_path / "second.so", SESSION, *SHARED, copy, f"-Wl,-rpath,{tmp_path}")
    command = (host(tmp_path, "RTLD_NOW|RTLD_GLOBAL"), model, first, second)
    assert [line[:4] for line in run(*command).stdout.split()[::2]] == ["1.24", "1.22"]
    assert states(*command) == ["hit"] * 2


def test_other_interposers(model, tmp_path):
    tracer = compile_text(tmp_path / "tracer.so", TRACER, *SHARED)
    app = compile_c(tmp_path / "app", SESSION, *native.linked_with_ort())
    assert "traced" in run(app, model, env={"LD_PRELOAD": str(tracer)}).stdout
    assert states(app, model, env={"LD_PRELOAD": str(tracer)}) == ["hit"]
    env = {"LD_PRELOAD": str(compile_text(tmp_path / "dlsym.so", DLSYM_INTERPOSER, *SHARED))}
    app = compile_c(tmp_path / "app", ROOT / "tests/native/app.c")
    assert states(app, f"library={library()}", f"path={model}", env=env) == ["hit"]


def test_an_exported_function_that_adds_a_provider_is_always_seen(cache, path, tmp_path):
    """A copy of onnxruntime exports its function for the CPU under a name that we cannot know."""
    # These two names have the same hash, so the library's hash table stays valid.
    old, new = (f"OrtSessionOptionsAppendExecutionProvider_{name}" for name in ("CPU", "COv"))
    renamed = library("onnxruntime-1.22").read_bytes().replace(old.encode(), new.encode())
    (copy := tmp_path / "libonnxruntime.so.1").write_bytes(renamed)
    linking = (f"-DPROVIDER={new}", copy, f"-Wl,-rpath,{tmp_path}")
    plugin = compile_c(tmp_path / "plugin.so", SESSION, *SHARED, "-fno-plt", *linking)
    for command in (
        (compile_c(tmp_path / "app", SESSION, "-Wl,-z,lazy", *linking), path),
        (host(tmp_path, "RTLD_NOW|RTLD_DEEPBIND"), path, plugin),
    ):
        ((state, said),) = served(*command)
        assert state == "bypassed" and new in said


def test_a_library_that_is_loaded_many_times(cache, tmp_path):
    """The hooks of an unloaded library are used again, and a library is found by either hash."""
    text = 'const char *OrtGetApiBase(void) { return "a stub, whose result must be left alone"; }'
    loads = """#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
int main(int count, char **words) {
    for (int i = 0; i < 200; i++) {
        Dl_info found;
        void *library = dlopen(words[1 + i % 2], RTLD_NOW);
        void *(*function)(void) = dlsym(library, "OrtGetApiBase");
        if (!function() || !dladdr(function, &found)) return 1;
        if (!strstr(found.dli_fname, "libortcache.so")) return 2;
        dlclose(library);
    }
}"""
    libraries = [
        compile_text(tmp_path / style, text, *SHARED, f"-Wl,--hash-style={style}")
        for style in ("gnu", "sysv")
    ]
    cli("run", "--", compile_text(tmp_path / "app", loads), *libraries)


def test_under_gdb_and_with_the_variables_of_release_0_2_0(cache, model, tmp_path):
    app = compile_c(tmp_path / "app", SESSION, *native.linked_with_ort())
    cli("run", "--require-hit", "--", program("gdb"), "-batch", "-ex", "run", "--args", app, model)
    assert not run(app, model, env={"LD_AUDIT": f"{paths.NATIVE}/libortcache_audit.so"}).stderr
    assert cache.counter("hits") == 2
