"""Unmodified programs under `ortcache run`, with the library as it is installed."""

import os
import re
import shutil
import sys

import pytest

import ortcache
from ortcache._common import paths
from tests.support import native
from tests.support.graphs import external, layers, save
from tests.support.harness import ORTCACHE, ROOT, cli, cli_json, program, run, until
from tests.support.native import compile_c, served, states


@pytest.fixture(autouse=True)
def _build_everything(cache):
    cache.configure("[build]\nmin_saving = 0")


def test_node(cache, path):
    command = native.node_command(save(external(layers(1)), path))
    assert [states(*command) for _ in range(2)] == [["building"], ["hit"]]
    save(external(layers(2)), path)
    assert states(*command) != ["hit"] or cache.counter("builds") == 2
    assert states(*command) == ["hit"]
    assert (cache.counter("builds"), cache.state(path)) == (2, "ready")
    assert "libonnxruntime.so" in cli("explain", path).stdout and str(path) in cli("ls").stdout
    assert "python-only" in served(*command, flags=["--python-only"])[0][1]


def test_sherpa_speaks(cache, models):
    command = native.sherpa_command(models)
    cli("run", "--wait", "--", *command)
    assert set(states(*command)) == {"hit"}


def test_genai_generates(cache, models):
    command = native.genai_command(models)
    cli("build", models, "--python", command[0])
    assert ("hit", str(models / "model.onnx")) in [(s, r.split()[0]) for s, r in served(*command)]


def test_cpp_with_and_without_a_plt(cache, path, tmp_path):
    source = ROOT / "tests/native/linked.cc"
    for flags, expected in (([], "building"), (["-fno-plt", "-Wl,-z,now"], "hit")):
        app = compile_c(tmp_path / "app", *flags, source, *native.linked_with_ort(), compiler="c++")
        assert states(app, path) == [expected]
    assert run(ORTCACHE, "doctor", app, code=None).stdout.count("ok       program") == 1


@pytest.mark.parametrize("tool", ["cmake", "cc"])
def test_embedding_as_the_docs_show(cache, path, tmp_path, tool):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/guides/native-apps.md").read_text(), re.S)
    (block,) = (one for one in blocks if re.search(f"^{tool} ", one, re.M))
    program("cmake"), program("pkg-config")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    shutil.copy(path, tmp_path / "model.onnx")
    env = {"ORT": str(native.library().parents[1])}
    env["PATH"] = os.pathsep.join([os.path.dirname(ORTCACHE), os.environ["PATH"]])
    assert run("bash", "-ec", block, cwd=tmp_path, env=env).stdout.endswith("inputs: 1\n")
    # It has started the daemon, and left it word of the miss.
    until(lambda: cli_json("status")["counters"]["builds"])
    command = (tmp_path / block.split()[-2], tmp_path / "model.onnx")
    run(*command)
    assert cache.counter("hits") == 1
    assert states(*command) == ["hit"]


def test_the_package_files_have_the_version_and_can_be_moved(tmp_path):
    moved = shutil.copytree(cli_json("env", "--native-dir"), tmp_path / "a b")
    said = run(
        program("pkg-config"), "--modversion", "ortcache", env={"PKG_CONFIG_PATH": str(moved)}
    )
    assert said.stdout.strip() == ortcache.__version__
    for version, code in ((f"{ortcache.__version__} EXACT", 0), ("0.1", 0), ("99", 1)):
        (tmp_path / "CMakeLists.txt").write_text(
            "cmake_minimum_required(VERSION 3.18)\nproject(app NONE)\n"
            + f"find_package(ortcache {version} REQUIRED)\n" * 2
        )
        places = ("-S", tmp_path, "-B", tmp_path / version, f"-DCMAKE_PREFIX_PATH={moved}")
        run(program("cmake"), *places, code=code)


@pytest.mark.parametrize("flags", [["--python-only"], []], ids=["alone", "preloaded"])
def test_an_embedding_app_may_use_the_exported_functions(cache, path, tmp_path, flags):
    function = "OrtSessionOptionsAppendExecutionProvider_OpenVINO"
    create = "    if (!status) status = ort->CreateSession(env"
    text = (ROOT / "examples/embed/embed.c").read_text()
    added = f'OrtStatus *{function}(void *, const char *);\nstatus = {function}(options, "CPU");\n'
    library = native.library("openvino")
    (tmp_path / "libonnxruntime.so.1").symlink_to(library)
    linking = (library, f"-Wl,-rpath,{library.parent}:{tmp_path}", *cli_json("env", "--cflags"))
    for shared in library.parent.glob("*.so*"):
        (tmp_path / shared.name).symlink_to(shared)
    app = native.compile_text(tmp_path / "app", text.replace(create, added + create), *linking)
    assert states(app, path, flags=flags) == ["built"]
    assert "OpenVINO" in cli("ls").stdout


def test_a_command_builds_for_a_library(cache, path):
    library = native.installed("node", "**/linux/x64/libonnxruntime.so*")
    cli("build", path, "--python", library)
    assert states(*native.node_command(path)) == ["hit"]


@pytest.mark.parametrize(
    "flags, text, cause",
    [
        (["-static"], "", "it is linked statically"),
        (["-pg"], "", "gprof"),
        ([], "ORT Build Info: ", "onnxruntime is linked into it statically"),
        (["-Wl,--dynamic-linker={}/ld-musl.so"], "", "musl"),
    ],
)
def test_what_is_out_of_reach_is_named(cache, tmp_path, flags, text, cause):
    with open("/proc/self/maps") as maps:
        (tmp_path / "ld-musl.so").symlink_to(re.search(r"/\S*/ld-\S+", maps.read())[0])
    (tmp_path / "main.c").write_text(f'const char *text = "{text}"; int main(void) {{ return 0; }}')
    app = compile_c(tmp_path / "app", tmp_path / "main.c", *(one.format(tmp_path) for one in flags))
    assert cause in cli("run", "--summary", "--", app, cwd=tmp_path).stderr
    assert cause in cli("doctor", app, code=1).stdout


@pytest.mark.parametrize("libc, cause", [("glibc 2.31", "has glibc 2.31"), (None, "musl")])
def test_a_system_that_is_out_of_reach(cache, libc, cause):
    code = f"import os; os.confstr = lambda _: {libc!r}; from ortcache.cli.main import main; main()"
    command = (sys.executable, "-c", code)
    done = run(*command, "run", "--summary", "--", "env")
    assert cause in done.stderr and "LD_PRELOAD" not in done.stdout
    assert cause in run(*command, "doctor").stdout


def test_the_file_name_of_the_library_does_not_matter(cache, path, tmp_path):
    renamed = shutil.copy(native.library("onnxruntime-1.30"), tmp_path / "engine")
    cli("build", path, "--python", renamed)
    app = compile_c(tmp_path / "app", ROOT / "tests/native/app.c")
    assert states(app, f"library={renamed}", f"path={path}") == ["hit"]


def test_node_with_jemalloc(cache, path):
    jemalloc = native.installed("jemalloc", "lib/libjemalloc.so.2")
    command, env = native.node_command(path), {"LD_PRELOAD": str(jemalloc)}
    assert [states(*command, env=env) for _ in range(2)] == [["building"], ["hit"]]


def test_it_needs_only_libc_and_exports_little():
    exports = {"": "ortcache_", "_preload": "__gmon_start__", "_audit": "la_version"}
    for suffix, exported in exports.items():
        file = f"{paths.NATIVE}/libortcache{suffix}.so"
        needed = re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "-d", file).stdout)
        assert [one for one in needed if not one.startswith(("libc.", "ld-"))] == []
        symbols = [line.split()[-2:] for line in run("nm", "-D", file).stdout.splitlines()]
        assert all(symbol.startswith(exported) for kind, symbol in symbols if kind in "TDB")
        used = {symbol.partition("@")[0] for _, symbol in symbols}
        assert used.isdisjoint(
            {"signal", "sigaction", "stdout", "stderr", "printf", "puts", "exit"}
        )
