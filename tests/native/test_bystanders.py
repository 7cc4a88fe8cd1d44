"""A program that never loads onnxruntime behaves under `ortcache run` exactly as under `env`."""

import shlex

import pytest

from ortcache._common import paths
from ortcache.cli import preload
from tests.support import native
from tests.support.harness import ORTCACHE, cli, cli_json, program, run
from tests.support.native import SHARED, compile_text, same_as_under_env

HELLO = '#include <stdio.h>\nint main(void) { return puts("hello") < 0; }'
STATIC_STORAGE = """static __thread char own[100000] __attribute__((tls_model("initial-exec")));
char *storage(void) { return own; }"""
SMALL_STACK = """#include <pthread.h>
static void *nothing(void *given) { return given; }
int main(void) {
    pthread_attr_t small;
    pthread_t thread;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 1 << 17);
    return pthread_create(&thread, &small, nothing, 0);
}"""
THROWS = """#include <cstdio>
#include <stdexcept>
#include <thread>
int main() {
    std::thread([] {
        try { throw std::runtime_error("caught"); } catch (std::exception &e) { puts(e.what()); }
    }).join();
}"""
OVERFLOWS = """#include <stdlib.h>
#ifdef OWN
const char *__asan_default_options(void) { return "exitcode=41"; }
#endif
int main(int count, char **words) { return ((volatile char *)malloc(1))[count]; }"""
# As release 0.2.0's `ortcache env` left it.
OLD_VARIABLES = {"LD_AUDIT": f"{paths.NATIVE}/libortcache_audit.so"}


@pytest.fixture
def storage(tmp_path):
    return compile_text(tmp_path / "libstorage.so", STATIC_STORAGE, *SHARED)


def test_jemalloc(cache, tmp_path):
    jemalloc = native.installed("jemalloc", "lib/libjemalloc.so.2")
    assert same_as_under_env("ls", "/", env={"LD_PRELOAD": str(jemalloc)}).returncode == 0
    flags = ("-Wl,--no-as-needed,--allow-shlib-undefined", f"-Wl,-rpath,{jemalloc.parent}")
    app = compile_text(tmp_path / "app", HELLO, *flags, jemalloc)
    assert same_as_under_env(app).stdout == "hello\n"


def test_a_library_that_replaces_dl_iterate_phdr(cache, tmp_path):
    text = """#define _GNU_SOURCE
#include <dlfcn.h>
static int (*real)(void *, void *);
__attribute__((constructor)) static void find(void) { real = dlsym(RTLD_NEXT, "dl_iterate_phdr"); }
int dl_iterate_phdr(void *callback, void *data) { return real(callback, data); }"""
    shim = compile_text(tmp_path / "libshim.so", text, *SHARED)
    app = compile_text(tmp_path / "app", HELLO, "-Wl,--no-as-needed", shim)
    assert same_as_under_env(app).stdout == "hello\n"


def test_much_static_thread_storage(cache, tmp_path, storage):
    app = compile_text(tmp_path / "app", HELLO, "-Wl,--no-as-needed", storage)
    assert same_as_under_env(app).stdout == "hello\n"
    assert same_as_under_env("sh", "-c", 'ldd -r "$0" > /dev/null', app).returncode == 0
    assert same_as_under_env(compile_text(tmp_path / "small", SMALL_STACK)).returncode == 0


@pytest.mark.parametrize("sanitizer", ["address", "thread", "leak", "undefined"])
def test_sanitizers(cache, tmp_path, sanitizer):
    # Older sanitizers fail at random if the kernel randomizes many bits of each address.
    fixed_addresses = ("setarch", "-R") * (not run("setarch", "-R", "true", code=None).returncode)
    app = compile_text(tmp_path / "app", THROWS, f"-fsanitize={sanitizer}", compiler="c++")
    assert same_as_under_env(*fixed_addresses, app).stdout == "caught\n"


@pytest.mark.parametrize("linking", [(), ("-static-libasan",)], ids=["shared", "static"])
def test_address_sanitizer_keeps_its_options(cache, tmp_path, linking):
    for own, options, code in (("-UOWN", "", 1), ("-DOWN", "", 41), ("-DOWN", "exitcode=42", 42)):
        app = compile_text(tmp_path / "app", OVERFLOWS, "-fsanitize=address", own, *linking)
        done = cli("run", "--", "env", f"ASAN_OPTIONS={options}", app, code=code)
        assert "heap-buffer-overflow" in done.stderr


def test_gdb_and_valgrind(cache, tmp_path):
    app = compile_text(tmp_path / "app", OVERFLOWS, "-g")
    steps = ("-ex", "break main", "-ex", "run", "-ex", "print count")
    gdb = same_as_under_env(
        "sh", "-c", '"$@" | tail -1', "sh", program("gdb"), "-batch", *steps, app
    )
    assert gdb.stdout == "$1 = 1\n"
    valgrind = cli("run", "--", program("valgrind"), "-q", "--error-exitcode=9", app, code=9)
    assert "Invalid read of size 1" in valgrind.stderr


def test_a_probe_finds_no_onnxruntime_and_dlerror_is_untouched(cache, tmp_path):
    plugin = compile_text(tmp_path / "plugin.so", "int plugin;", *SHARED)
    text = """#include <dlfcn.h>
#include <stdio.h>
extern void *OrtGetApiBase(void) __attribute__((weak));
extern void *OrtSessionOptionsAppendExecutionProvider_CUDA(void) __attribute__((weak));
int main(int count, char **words) {
    printf("%p %p %p\\n", OrtGetApiBase, OrtSessionOptionsAppendExecutionProvider_CUDA, dlerror());
    void *handles[] = {RTLD_DEFAULT, RTLD_NEXT, dlopen(0, RTLD_NOW), dlopen(words[1], RTLD_NOW)};
    printf("%p\\n", dlerror());
    for (int i = 0; i < 4; i++) {
        printf("%p ", dlsym(handles[i], "OrtGetApiBase"));
        puts(dlerror());
    }
}"""
    shown = same_as_under_env(compile_text(tmp_path / "app", text), plugin).stdout
    assert (shown.count("(nil)"), shown.count("undefined symbol")) == (8, 4)


def test_the_users_own_preloaded_libraries_keep_their_order(cache, tmp_path):
    text = """#include <dlfcn.h>
#include <stdio.h>
int puts(const char *text) {
    printf("%s ", NAME);
    return ((int (*)(const char *))dlsym(RTLD_NEXT, "puts"))(text);
}"""
    one, two = (
        compile_text(tmp_path / f"{name}.so", text, *SHARED, f'-DNAME="{name}"') for name in "ab"
    )
    app, env = compile_text(tmp_path / "app", HELLO), {"LD_PRELOAD": f"{two} {one}"}
    assert same_as_under_env(app, env=env).stdout == "b a hello\n"
    shown = cli("run", "--", "printenv", "LD_PRELOAD", env=env).stdout
    assert shown == f"{two} {one}:{preload.library()}\n"


def test_nested_runs_preload_once_and_python_only_not_at_all(cache, tmp_path):
    own = compile_text(tmp_path / "own.so", "int own;", *SHARED)
    script = f'eval "$({shlex.quote(ORTCACHE)} env)"; "$0" run -- "$0" run "$@" printenv LD_PRELOAD'
    for given, flag, expected in (
        (own, "--", f"{own}:{preload.library()}\n"),
        (own, "--python-only", f"{own}\n"),
        ("", "--python-only", ""),
    ):
        done = run("sh", "-c", script, ORTCACHE, flag, env={"LD_PRELOAD": str(given)}, code=None)
        assert (done.stdout, done.stderr) == (expected, "")


def test_the_preloaded_library_needs_nothing_that_another_libc_may_lack():
    shown = run("readelf", "--dynamic", "--segments", "--version-info", preload.library()).stdout
    assert [word for word in ("NEEDED", "GLIBC_", "TLS") if word in shown] == []


def test_the_variables_of_release_0_2_0_keep_working(cache, tmp_path, storage):
    app = compile_text(tmp_path / "app", HELLO, "-Wl,--no-as-needed", storage)
    # Not `cat`, which crashes now and then under jemalloc by itself.
    (script := tmp_path / "script").write_text('#!/bin/sh -e\nhead /proc/$$/comm; echo "$0" "$@"')
    (nested := tmp_path / "nested").write_text(f"#!{script} option\n")
    script.chmod(0o755), nested.chmod(0o755)
    jemalloc = {"LD_PRELOAD": str(native.installed("jemalloc", "lib/libjemalloc.so.2"))}
    for command, env in (
        ([app], {}),
        ([script, "a b", script], {}),
        (["sh", "-c", 'ldd -r "$0" > /dev/null', app], {}),
        (["printenv", "GLIBC_TUNABLES"], {"GLIBC_TUNABLES": "glibc.malloc.check=0"}),
        (["ls", "/"], jemalloc),
        ([nested, "argument"], jemalloc),
    ):
        plain, old = run(*command, env=env), run(*command, env=env | OLD_VARIABLES)
        assert (old.stdout, old.stderr) == (plain.stdout, "")
    assert cli_json("env", env=OLD_VARIABLES)["LD_AUDIT"] == ""
    assert "LD_AUDIT" not in cli("run", "--", "env", env=OLD_VARIABLES).stdout


def test_other_audit_modules_stay(cache, tmp_path):
    text = "unsigned la_version(unsigned version) { return version; }"
    other = compile_text(tmp_path / "other.so", text, *SHARED)
    for given in (other, f"{OLD_VARIABLES['LD_AUDIT']}:{other}"):
        done = cli("run", "--", "printenv", "LD_AUDIT", env={"LD_AUDIT": str(given)})
        assert (done.stdout, done.stderr) == (f"{other}\n", "")
