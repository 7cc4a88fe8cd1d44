"""Fixtures: ``app.c`` and the C library, built with the sanitizers."""

import fcntl
import shutil

import pytest

from ortcache.cli import preload
from tests.support import native
from tests.support.harness import ROOT, program, run
from tests.support.native import SANITIZED, compile_c, library

# Leaks below these libraries are their own.
LEAKING = (
    "libonnxruntime",
    "libopenvino",
    "libtbb",
    "libQnn",
    "libHtp",
    "libcudart",
    "<unknown module>",
)


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "popen" in base.name else base) / "sanitized"
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "app").exists():
            flags = ("-D_GNU_SOURCE", "-fPIC", "-fvisibility=hidden", *SANITIZED)
            run(program("cc"), "-c", *flags, *native.CORE, cwd=folder)
            objects = list(folder.glob("*.o"))
            # Other test programs link the parts that they need from this archive.
            run("ar", "rcs", folder / "core.a", *objects)
            compile_c(folder / "libortcache.so", "-shared", *SANITIZED, *objects)
            # The preloaded library loads the libortcache.so that lies beside it.
            shutil.copy(preload.library(), folder)
            (folder / "leaks").write_text("".join(f"leak:{name}\n" for name in LEAKING))
            # The sanitizers bring in a C++ library, which must be new enough for conda's.
            newer = f"-Wl,--disable-new-dtags,-rpath,{library().parent}"
            compile_c(folder / "app", newer, *SANITIZED, ROOT / "tests/native/app.c")
    return folder


@pytest.fixture
def app(built, cache, tmp_path):
    """Runs the steps plainly and through the cache, and returns each session's line."""
    cache.configure("[build]\nmin_saving = 0")
    # Up to GCC 13, the sanitizer misreads a library's thread-local block if it happens to start 16
    # bytes into a page, and then crashes in its search for leaks. So it must not track them.
    leaks = f"LSAN_OPTIONS=suppressions={built}/leaks:print_suppressions=0:intercept_tls_get_addr=0"

    def command(*steps, ort="onnxruntime-cpp"):
        script = f'[ -z "$LD_PRELOAD" ] || export LD_PRELOAD={built}/{preload.NAME}; exec "$@"'
        return (
            "sh",
            "-c",
            script,
            "sh",
            "env",
            leaks,
            built / "app",
            f"library={library(ort)}",
            *steps,
        )

    def steps(*words, ort="onnxruntime-cpp", **how):
        return native.served(*command(*words, ort=ort), cwd=tmp_path, **how)

    steps.command = command
    steps.states = lambda *words, **how: [state for state, _ in steps(*words, **how)]
    return steps
