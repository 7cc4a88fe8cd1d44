"""Native apps with a bundle: in an image, under damage, and beside the Python client."""

import json
import os
import shutil
import sys

import pytest

from ortcache._common import bundle_format, paths
from ortcache._resolvers import bundles
from tests.bundles.test_serving import flip
from tests.native.clients import CLIENTS
from tests.support import native, systems
from tests.support.graphs import external, layers, save, seeded
from tests.support.harness import ORTCACHE, ROOT, cli, cli_json, program, run, tool
from tests.support.image import run_in_image, with_libraries

WHEEL = "native-apps"
PRINTS_ENTRIES = """#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
int open(const char *path, int flags, int mode) {
    if (strstr(path, "/entries/")) puts(path);
    return syscall(SYS_openat, -100, path, flags, mode);
}
int open64(const char *path, int flags, int mode) __attribute__((alias("open")));"""


def only(bundle):
    """The variables of an app that has this bundle, and no store."""
    return {paths.BUNDLE: str(bundle), "ORTCACHE_DIR": f"{os.devnull}/cache"}


def node_app(folder):
    command = native.node_command(save(external(layers(1, 2, 3)), folder / "model.onnx"))
    modules = native.installed("node", "node_modules")
    libraries = with_libraries(program("node"), *modules.glob("**/linux/x64/*.node"))
    # Debian's Node reads some of its own modules from files.
    return command[2:], [*libraries, modules, "/usr/share/nodejs"], {"NODE_PATH": str(modules)}


def sherpa_app(folder):
    package = native.installed(WHEEL, "lib/*/site-packages/sherpa_onnx")
    flags = (f"-I{package}/include", f"-L{package}/lib", f"-Wl,-rpath,{package}/lib")
    source = ROOT / "tests/native/speak.c"
    app = native.compile_c(folder / "app", source, *flags, "-lsherpa-onnx-c-api")
    return (app, *native.sherpa_command(folder)[3:]), with_libraries(app), {}


def cpp_app(folder):
    source = ROOT / "tests/native/linked.cc"
    app = native.compile_c(folder / "app", source, *native.linked_with_ort(), compiler="c++")
    return (app, save(layers(1, 2, 3), folder / "model.onnx")), with_libraries(app), {}


@systems.namespaces
@pytest.mark.parametrize("prepare", [node_app, sherpa_app, cpp_app])
def test_a_hit_in_an_image_with_only_the_library(cache, models, tmp_path, prepare):
    """The bundle is made as the manual says: from one run of the app, and then `export`."""
    command, places, env = prepare(models)
    cli("run", "--wait", "--", *command, env=env)
    cli("export", tmp_path / "bundle", models)
    cache.stop()
    (tmp_path / "library").mkdir()
    for name in ("libortcache.so", "libortcache_preload.so"):
        shutil.copy(f"{cli_json('env', '--native-dir')}/{name}", tmp_path / "library")
    places = [*places, models, f"{tmp_path}/bundle=/bundle", f"{tmp_path}/library=/ortcache"]
    ours = {"LD_PRELOAD": "/ortcache/libortcache_preload.so", paths.BUNDLE: "/bundle"}
    done = run_in_image(tmp_path, places, *command, **env, **ours, ORTCACHE_LOG="-")
    assert done.stdout == run(*command, env=env).stdout
    logged = [line.partition("] ")[2] for line in done.stderr.splitlines() if "ortcache[" in line]
    assert [line.partition(" ")[0] for line in logged] == ["request", "from", "hit"], done.stderr
    done = run_in_image(tmp_path, places, "/usr/bin/python3", code=1)
    assert "FileNotFoundError" in done.stderr


def test_a_hit_starts_no_process_and_writes_nothing(cache, path, tmp_path):
    cli("export", tmp_path / "bundle", path, "--python", native.library())
    cache.stop()
    shutil.rmtree(cache.root)
    app = native.compile_c(tmp_path / "app", ROOT / "tests/native/app.c")
    steps = (f"library={native.library()}", f"path={path}", f"bytes={path}")
    env = {paths.BUNDLE: str(tmp_path / "bundle")}
    cli("run", "--require-hit", "--", app, *steps, env=env)
    assert not cache.root.exists()


def both(apps, folder, *sessions, **env):
    """Return "hit" or the bundle's problem for each session, which the clients must agree on."""
    found = {}
    for client in CLIENTS:
        variables = only(folder / "bundle") | {paths.BYTES: "0"} | env
        loads, reported = apps.outcomes(client, folder, sessions, variables)
        assert loads == ["loaded"] * len(sessions)
        lines = map(json.loads, (folder / "report").read_text().splitlines())
        found[client] = [line.get("unbundled") or line["state"] for line in lines]
        found[f"{client} reasons"] = reported
    assert found["c"] == found["python"] and found["c reasons"] == found["python reasons"]
    return [one.partition(" did not serve: ")[2] or one for one in found["c"]]


@pytest.mark.parametrize("exporter", CLIENTS)
def test_one_entry_serves_both_clients_and_bytes(apps, cache, path, tmp_path, exporter):
    save(layers(*range(70)), path)  # more than one piece
    user = native.library(WHEEL) if exporter == "c" else tool(WHEEL)
    cli("export", tmp_path / "bundle", path, "--python", user)
    sessions = (f"path={path}", f"bytes={path}")
    assert both(apps, tmp_path, *sessions) == ["hit"] * 2
    for one in (native.library(WHEEL), tool(WHEEL)):
        assert "would hit 1 here" in cli("verify", tmp_path / "bundle", "--python", one).stdout
    said = cli("verify", tmp_path / "bundle", "--python", native.library()).stdout
    assert "would hit 0 here" in said and "the toolchain differs" in said
    for at in (100_003, path.stat().st_size // 7 + 3, -100_003):  # the second is in a sample
        flip(path, at)
        differs = "the content of the model differs from what was exported"
        assert both(apps, tmp_path, *sessions) == [differs] * 2
        flip(path, at)


def test_data_files(apps, cache, path, tmp_path):
    cli("export", tmp_path / "bundle", save(external(layers(1, 2)), path), "--python", tool(WHEEL))
    data, session = path.with_name("model.data"), f"path={path}"
    shutil.copy(data, tmp_path)  # ORT looks for the data of bytes in the working folder
    assert both(apps, tmp_path, session, f"bytes={path}") == ["hit", bundles.BYTES_WITH_DATA]
    flip(data, 100_003)
    assert both(apps, tmp_path, session) == [
        f"the content of the model's data file {data} differs from what was exported"
    ]
    data.unlink()
    data.symlink_to(tmp_path / "model.data")
    assert apps.outcomes("c", tmp_path, [session], only(tmp_path / "bundle"))[0] == ["error"]


def test_any_file_may_be_missing_cut_or_damaged(apps, cache, path, tmp_path):
    bundle, session = tmp_path / "bundle", f"path={path}"
    cli("export", bundle, save(layers(1), path), "--python", tool(WHEEL))
    for file in sorted(one for one in bundle.rglob("[!.]*") if one.is_file()):
        before = file.read_bytes()
        for damage in (lambda f: flip(f, 12), lambda f: os.truncate(f, 7), os.unlink):
            damage(file)
            assert (both(apps, tmp_path, session) == ["hit"]) == (file.parent.name == "index"), file
            file.write_bytes(before)
    (marker := bundle / bundle_format.MARKER).write_text('{"format": 2}')
    assert "the later format 2" in both(apps, tmp_path, session)[0]
    marker.write_text('\ufeff{"format": 1}\r\n')
    named = f"absent::{path}:{tmp_path}/models:./bundle/"
    assert both(apps, tmp_path, session, ORTCACHE_BUNDLE=named) == ["hit"]
    assert "cannot be read" in both(apps, tmp_path, session, ORTCACHE_BUNDLE="absent")[0]


def test_a_fifo_in_a_bundle_blocks_no_app(app, cache, path, tmp_path):
    bundle = tmp_path / "bundle"
    cli("export", bundle, save(layers(1), path), "--python", native.library())
    for file in [one for one in bundle.rglob("[!.]*") if one.is_file()]:
        before = file.read_bytes()
        file.unlink()
        os.mkfifo(file)
        assert (app.states(f"path={path}", env=only(bundle)) == ["hit"]) == ("index" in file.parts)
        file.unlink()
        file.write_bytes(before)


def test_options_and_variables(app, apps, cache, path, tmp_path):
    cli("run", "--wait", "--", *app.command("level=1", "dimension=n=2", f"path={path}"))
    cli("export", tmp_path / "bundle", path, "--python", tool(WHEEL))
    env, session = only(tmp_path / "bundle"), f"path={path}"
    free = ("cores=1", "entry=session.intra_op.allow_spinning=0", "container", "clone")
    assert app.states("level=1", "dimension=n=2", *free, session, env=env) == ["hit"]
    for steps, cause in (
        (["level=1", "dimension=n=3"], "dimension.n is 3, and was 2"),
        (["level=1", "dimension=n=2", "save=saved.onnx"], "call.SetOptimizedModelFilePath is used"),
        ([], "the toolchain differs: the runtime is onnxruntime 1.24"),
    ):
        assert cause in app(*steps, session, env=env)[0][1]
    assert both(apps, tmp_path, session, ORT_DYLIB_PATH="/x", CUDA_MODE="1") == ["hit"]
    assert "variable.ORT_NEW is sha256:" in both(apps, tmp_path, session, ORT_NEW="secret")[0]


@pytest.mark.parametrize("form", [lambda made: made, external], ids=["inline", "external"])
def test_fine_tunes_are_told_apart_by_the_index_or_without_it(apps, cache, models, tmp_path, form):
    files = [save(form(seeded(n)), models / str(n) / f"{n % 3}.onnx") for n in range(5)]
    cli("export", tmp_path / "bundle", *files[:-1], "--python", tool(WHEEL))
    files[1] = files[1].rename(files[1].with_name("2.onnx"))
    sessions = [f"path={file}" for file in files]
    assert [one == "hit" for one in both(apps, tmp_path, *sessions)] == [True] * 4 + [False]
    counter = native.compile_text(tmp_path / "count.so", PRINTS_ENTRIES, *native.SHARED)
    env = only(tmp_path / "bundle") | {"LD_PRELOAD": f"{apps.env['LD_PRELOAD']}:{counter}"}
    for session in sessions:
        assert len(set(apps.outcomes("c", tmp_path, [session], env)[0]) - {"loaded"}) <= 3
    assert len(set(apps.outcomes("c", tmp_path, sessions[:4], env)[0])) == 5
    shutil.rmtree(tmp_path / "bundle/index")
    states = apps.states("c", tmp_path, sessions, only(tmp_path / "bundle"))
    assert [state == "hit" for state, _ in states] == [True] * 4 + [False]


def test_export_covers_the_options_of_an_app_that_passes_bytes(app, cache, path, tmp_path):
    """The model is too quick for a copy, so only its size is known of that run."""
    cache.configure("[build]\nmin_saving = 100")
    steps = ("level=1", f"bytes={path}")
    python = """import sys, onnxruntime as o
(options := o.SessionOptions()).add_free_dimension_override_by_name("n", 2)
o.InferenceSession(open(sys.argv[1], "rb").read(), options)"""
    commands = (app.command(*steps), (sys.executable, "-c", python, path))
    for command in commands:
        cli("run", "--wait", "--", *command)
    cli("export", tmp_path / "bundle", path)
    for command in commands:
        cli("run", "--require-hit", "--", *command, env=only(tmp_path / "bundle"))


def test_threads_and_forks_with_a_large_model(app, cache, path, tmp_path):
    cli("export", tmp_path / "bundle", save(layers(*range(8)), path), "--python", native.library())
    steps = ("cores=1", f"threads={path}", f"fork={path}")
    assert app.states(*steps, env=only(tmp_path / "bundle")) == ["hit"] * 13


def test_a_static_onnxruntime_needs_no_library_for_a_bundle(cache, path, tmp_path):
    """The program brings ORT's entry point in an object of its own, as a static build would."""
    cli("export", tmp_path / "bundle", path, "--python", native.library())
    text = (ROOT / "examples/embed/embed.c").read_text()
    text = text.replace(
        "    const OrtApi *ort", "    static OrtApiBase own;\n    const OrtApi *ort"
    )
    text = text.replace("wrap(OrtGetApiBase())", "wrap((own = *OrtGetApiBase(), &own))")
    flags = (*cli_json("env", "--cflags"), *native.linked_with_ort())
    app = native.compile_text(tmp_path / "app", text, *flags)
    command = (ORTCACHE, "run", "--summary", "--python-only", "--", app, path)
    assert "set ORTCACHE_LIBRARY" in run(*command).stderr
    assert "from the bundle" in run(*command, env=only(tmp_path / "bundle")).stderr
