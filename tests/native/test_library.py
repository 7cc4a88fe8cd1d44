"""The C library, built with the address and undefined-behaviour sanitizers, under a C app."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import threading

import onnx
import pytest
from onnx.helper import make_node as node

import ortcache
from ortcache.workers import c_api
from tests.support import costs, native
from tests.support.apps import session_under
from tests.support.graphs import dense, layers, model, rand, save, seeded, slow, tensor, value
from tests.support.harness import ORTCACHE, ROOT, cli, cli_json, inside, run, tool, until
from tests.support.native import compile_c, library


def test_the_positions_are_those_of_the_header(tmp_path):
    ours = re.findall(r"X\(S, (\w+), (\d+)\)", (ROOT / "native/ort.h").read_text())
    pairs = [*ours, *(c_api.POSITIONS | c_api.PLUGIN_POSITIONS).items()]
    checks = (
        f'_Static_assert(offsetof(OrtApi, {n}) == {at} * sizeof(void *), "");' for n, at in pairs
    )
    (source := tmp_path / "check.c").write_text(
        "#include <stddef.h>\n#include <onnxruntime_c_api.h>\n" + "\n".join(checks)
    )
    compile_c(tmp_path / "check.o", "-c", source)
    text = run("cc", "-E", "-P", native.headers() / "onnxruntime_c_api.h").stdout
    members = text.partition("struct OrtApi {")[2].partition("\n};")[0].split(";")
    first_unknown = int(re.search(r"FIRST_UNKNOWN = (\d+)", (ROOT / "native/ort.h").read_text())[1])
    changing = {
        at for at, one in enumerate(members) if re.search(r"(?<!const )OrtSessionOptions ?\*", one)
    }
    assert len(ours) > 60 and len(changing) > 45 and len(members) > first_unknown
    assert {at for at in changing if at < first_unknown} <= {int(at) for _, at in ours}


def test_the_structs_are_those_of_the_header(tmp_path):
    text = (ROOT / "native/provider_structs.h").read_text()
    checks = ["#include <onnxruntime_c_api.h>", "#include <stddef.h>"]
    checks.append(structs := "\n".join(re.findall(r"^struct \w+ \{.*?^\};", text, re.S | re.M)))
    for vendor in ("CUDA", "TensorRT", "MIGraphX"):
        ours, theirs = f"struct {vendor.lower()}_struct", f"Ort{vendor}ProviderOptions"
        fields = re.findall(r"(\w+)[,;]", structs.partition(ours)[2].partition("}")[0])
        same = [f"offsetof({ours}, {name}) == offsetof({theirs}, {name})" for name in fields]
        same.append(f"sizeof({ours}) == sizeof({theirs})")
        checks += (f'_Static_assert({one}, "");' for one in same)
        assert len(fields) > 10
    native.compile_text(tmp_path / "check.o", "\n".join(checks), "-c")


@pytest.mark.parametrize("ort", ["onnxruntime-1.20", "onnxruntime-1.30", "native-apps"])
def test_a_wheels_library_shares_with_python(app, cache, path, ort):
    save(layers(1), path)
    assert app.states(f"path={path}", ort=ort) == ["building"]
    code = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1])"
    cli("run", "--require-hit", "--", tool(ort), "-c", code, path)
    steps = (
        "cores=1",
        "clone",
        f"path={path}",
        "container",
        f"bytes={path}",
        "null",
        f"path={path}",
    )
    assert app.states(*steps, ort=ort)[::2] == ["hit"] * 2
    assert app.states(*steps, ort=ort) == ["hit"] * 3
    assert app.states("provider=CPU", f"path={path}", ort=ort) == ["hit"]
    assert cache.counter("builds") == 1
    # Every function of its table must be within the part that is copied.
    count = """import ctypes, sys; from ortcache.workers.c_api import read
(library := ctypes.CDLL(sys.argv[1])).OrtGetApiBase.restype = ctypes.c_void_p
table = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(read(library.OrtGetApiBase(), 1)[0])(20)
lines = [line.split() for line in open("/proc/self/maps") if sys.argv[1] in line and "r-x" in line]
low, high = (int(end, 16) for end in lines[0][0].split("-"))
print([low <= (word or 0) < high for word in read(table, 520)].index(False))"""
    assert int(run(sys.executable, "-c", count, library(ort)).stdout) > 275


def test_what_python_built_is_checked_by_the_library(
    app, cache, make_cache, path, tmp_path, monkeypatch
):
    """Both must show one interface, or a download would be taken for damaged."""
    helper, float32 = onnx.helper, onnx.TensorProto.FLOAT
    nodes = [node("MatMul", ["x", "w"], ["y"]), node("SequenceConstruct", ["y", "y"], ["list"])]
    nodes += [node("Identity", ["word"], ["same"]), node("Optional", ["y"], ["maybe"])]
    nodes += [node("ZipMap", ["y"], ["maps"], domain="ai.onnx.ml", classlabels_int64s=range(32))]
    number = helper.make_tensor_type_proto(float32, ())
    kinds = {
        "maybe": helper.make_optional_type_proto(helper.make_tensor_type_proto(float32, ("n", 32))),
        "maps": helper.make_sequence_type_proto(helper.make_map_type_proto(7, number)),
    }
    outputs = [
        value("y", (None, 32)),
        helper.make_tensor_sequence_value_info("list", float32, None),
    ]
    outputs += [value("same", (), 8), *(helper.make_value_info(*one) for one in kinds.items())]
    inputs = [value("x", ("n", 32)), value("word", (), 8), value("w", (32, 32))]
    made = model(nodes, [tensor("w", rand(0))], inputs, outputs)
    made.opset_import.add(domain="ai.onnx.ml", version=1)
    helper.set_model_props(made, {"k": "é"})
    monkeypatch.setenv("ORTCACHE_REMOTE", f"file://{tmp_path}/shared")
    cli("push", save(made, path), "--python", tool("native-apps"))
    way = (path, "--python", library("native-apps"))
    cli("pull", *way, env=make_cache("pulls").env)
    cli("build", *way, env=(builds := make_cache("builds").env | {"ORTCACHE_REMOTE": ""}))
    assert " tried: " in cli("explain", path, env=builds).stdout


def test_options_are_in_the_key_or_applied_or_pass_through(app, cache, path, tmp_path):
    session = f"path={save(dense(x=value('x', ('n', 32))), path)}"
    shaping = (
        session,
        "level=1",
        session,
        "dimension=n=2",
        session,
        "entry=session.disable_prepacking=1",
        session,
    )
    app(*shaping)
    assert (app.states(*shaping), cache.counter("builds")) == (["hit"] * 4, 4)
    exported = "exported=OrtSessionOptionsAppendExecutionProvider_CPU"
    free = ("entry=session.prepack.enable_parallel=0", "profile=trace", "provider=Absent", exported)
    assert app.states(*free, session) == ["hit"]
    cli("run", "--require-hit", "--", *app.command("profile=ours", session), cwd=tmp_path)
    assert len(list(tmp_path.glob("ours*.json"))) == 1
    for steps, cause in (
        (["save=saved.onnx", "clone"], "SetOptimizedModelFilePath"),
        (["entry=of.a.later.release=1"], "of.a.later.release"),
        (["level=0"], "ORT_DISABLE_ALL"),
    ):
        ((state, said),) = app(*steps, session)
        assert state == "bypassed" and cause in said


def test_what_is_newer_than_the_library_passes_through(app, built, path, tmp_path):
    """A stand-in has onnxruntime's table, with a function more and for any version.

    It finds the real function by its offset, since ortcache redirects the exported symbol.
    """
    symbols = run("nm", "-D", library("onnxruntime-1.24")).stdout
    offset = re.search(r"(\w+) T OrtGetApiBase", symbols)[1]
    (source := tmp_path / "later.c").write_text(f"""#include <link.h>
#include <dlfcn.h>
#include <string.h>
static void *table[600];
static void *later(void *options, int *out) {{ return 0; }}
static const char *version(void) {{ return "1.40.0"; }}
static void *get(unsigned version) {{
    struct link_map *library = dlopen("{tmp_path}/real.so", RTLD_NOW);
    void *(**(*real)(void))(unsigned) = (void *)(library->l_addr + 0x{offset});
    if (!table[0]) memcpy(table, real()[0](24), 400 * sizeof *table);
    table[510] = later;
    return table;
}}
static void *base[] = {{get, version}};
void *OrtGetApiBase(void) {{ return base; }}
void *OrtSessionOptionsAppendExecutionProvider_Later(void *options) {{ return 0; }}""")
    (tmp_path / "real.so").symlink_to(library("onnxruntime-1.24"))
    later = f"library={compile_c(tmp_path / 'libonnxruntime.so', '-shared', '-fPIC', source)}"
    for steps, cause in (
        ([later, "call=510"], "newer than ortcache's list"),
        ([later, "exported=OrtSessionOptionsAppendExecutionProvider_Later"], "Provider_Later"),
        (["cores=1", "api=40", later], "version 40 of the C API"),
    ):
        ((state, said),) = app(*steps, f"path={path}")
        assert state == "bypassed" and cause in said


def test_two_libraries_in_one_process(app, cache, path):
    steps = (f"path={path}", f"library={library('onnxruntime-1.22')}", f"path={path}")
    app(*steps, ort="onnxruntime-1.30")
    assert (app.states(*steps, ort="onnxruntime-1.30"), cache.counter("builds")) == (["hit"] * 2, 2)


def test_openvino_never_serves_old_weights(app, cache, path, tmp_path):
    for seed, expected in ((0, "built"), (0, "hit"), (1, "built")):
        steps = (
            f"openvino={tmp_path}/own",
            "cores=1",
            "clone",
            f"path={save(seeded(seed, k='v'), path)}",
        )
        command = app.command(*steps, ort="openvino")
        done = cli("run", "--summary", "--", *command)
        assert done.stdout == run(*app.command("openvino", steps[-1], ort="openvino")).stdout
        assert done.stderr.split()[1] == expected and not (tmp_path / "own").exists()
    provider = [["OpenVINOExecutionProvider", {"device_type": "CPU"}]]
    assert session_under(tool("openvino"), path, provider)["state"] == "hit"
    assert app.states("openvino", f"bytes={path}", ort="openvino") == ["hit"]
    assert cache.counter("builds") == 2


def test_threads_forks_odd_names_and_closed_descriptors(app, cache, models, tmp_path):
    path = save(layers(1), models / os.fsdecode(b'a "b" \\ \xc3\xa9\xff\xf0\x9f\x98\x80.onnx'))
    steps = (
        "cores=1",
        f"path=./models/../models/{path.name}",
        "close",
        f"threads={path}",
        f"fork={path}",
    )
    app(*steps)
    assert app.states(*steps) == ["hit"] * 14
    assert not os.listdir(cache.root / "first-runs-v1")


def test_errors_are_orts_own(app, cache, models):
    (models / "broken.onnx").write_bytes(b"no model at all")
    steps = [f"{how}={models}/broken.onnx" for how in ("path", "bytes")] + ["path=absent.onnx"]
    assert "no session" in " ".join(app(*steps)[0])


def test_a_session_is_held_and_a_death_is_noticed(app, cache, path):
    app(f"path={path}")
    command = [
        ORTCACHE,
        "run",
        "--",
        *map(str, app.command(f"path={path}", "wait", "null", "wait")),
    ]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as live:
        live.stdout.readline()
        assert cli_json("gc", "--max-size", "1")["spared"] == 1
        threading.Timer(2, live.stdin.write, [b"."]).start()
        until(lambda: not cli_json("gc", "--max-size", "1")["bytes"])
        live.stdin.write(b".")
    # This one runs until it is ended.
    body = model([node("Identity", [a], [b]) for a, b in (("c", "d"), ("s", "t"))]).graph
    del body.input[:], body.output[:]
    body.input.extend([value("i", (), 7), value("c", (), 9), value("s")])
    body.output.extend([value("d", (), 9), value("t")])
    nodes = [
        node("ReduceMax", ["x"], ["most"], keepdims=0),
        node("Greater", ["most", "limit"], ["go"]),
    ]
    nodes.append(node("Loop", ["", "go", "x"], ["y"], body=body))
    cli(
        "build",
        save(model(nodes, [tensor("limit", rand(0)[0, 0] * 0 + 5)]), path),
        "--python",
        library(),
    )
    with subprocess.Popen(
        [ORTCACHE, "run", "--", *map(str, app.command(f"path={path}"))]
    ) as doomed:
        marks = cache.root / "first-runs-v1"
        until(lambda: any(name.endswith(".1") for name in os.listdir(marks)))
        doomed.send_signal(4)
    until(lambda: "SIGILL" in cache.history(path) or "died" in cache.history(path))


def test_with_no_daemon_one_is_started_for_later(app, cache, make_cache, models):
    path, long = save(slow(0), models / "slow.onnx"), make_cache("x" * 110)
    for store, how in ((cache, "path"), (long, "bytes")):
        # Without a daemon, bytes get a copy only under the default settings, which `long` has.
        command = app.command(f"{how}={path}")
        assert "building" in cli("run", "--summary", "--", *command, env=store.env).stderr
        until(lambda: cli_json("status", env=store.env)["counters"]["builds"])  # noqa: B023
        cli("run", "--require-hit", "--", *command, env=store.env)


def test_the_same_files_must_be_seen(app, cache, path, tmp_path):
    app(f"path={path}")
    (tmp_path / "empty").mkdir()
    other, command = save(seeded(1), tmp_path / "other.onnx"), app.command(f"path={path}")
    for mount, source in (((other, path), other), ((tmp_path / "empty", cache.folders()[0]), path)):
        done = inside([mount], ORTCACHE, "run", "--summary", "--", *command)
        assert "same file" in done.stderr
        assert done.stdout == run(*app.command(f"path={source}")).stdout


def test_a_daemon_that_misbehaves(app, cache, path):
    cli("build", path, "--python", library())
    hit = cache.call("peek", path=str(path), ask={"library": str(library())}, sees={})
    cache.stop()
    loaded = hit["load_options"]
    spoiled = [
        hit | {"artifact": str(cache.root / "daemon.lock")},
        hit | {"files": [[str(path), [1, 2, 3, 4, 5]]]},
        hit | {"files": []},
        hit | {"load_options": loaded | {"config_entries": {"a": 1}}},
        hit | {"load_options": loaded | {"session_options": {"graph_optimization_level": 1e9}}},
        {"state": 7},
    ]
    replies = [
        json.dumps({"id": 1, "result": one}, separators=",:").encode() + b"\n" for one in spoiled
    ]
    replies += [b'{"id":1,"error":{}}\n', b"[" * 100_000 + b"\n", b'{"id":1,"res', None]
    connections = []

    def answer(listener):
        for reply in replies:
            connections.append(connection := listener.accept()[0])
            with contextlib.suppress(OSError), connection.makefile("rb") as lines:
                lines.readline()
                connection.sendall(b'{"id":1,"result":{}}\n')
                lines.readline()
                if reply:
                    connection.sendall(reply)
                    connection.shutdown(socket.SHUT_WR)

    with socket.create_server(str(cache.root / "daemon.sock"), family=socket.AF_UNIX) as listener:
        (cache.root / "daemon.sock").chmod(0o600)
        threading.Thread(target=answer, args=[listener], daemon=True).start()
        command = app.command(*[f"path={path}"] * (len(replies) + 1))
        done = cli("run", "--summary", "--", *command)
    for connection in connections:
        connection.close()
    assert done.stdout == run(*command).stdout
    sessions = native.sessions_in(done.stderr)
    assert [state for state, _ in sessions] == ["bypassed"] * (len(replies) + 1)
    assert ["did not answer" in said for _, said in sessions[-3:]] == [False, True, True]


def test_bytes_are_one_copy_for_c_and_python(app, cache, path, monkeypatch):
    app(f"bytes={path}", ort="native-apps")
    monkeypatch.setenv("ORTCACHE_BYTES", "1")
    assert ortcache.lookup(path.read_bytes(), wait=True).state == "hit"
    assert len(os.listdir(cache.root / "bytes-v1")) == 1
    assert "ORTCACHE_BYTES" in app(f"bytes={path}", env={"ORTCACHE_BYTES": "off"})[0][1]


def test_a_model_that_gains_nothing_is_loaded_from_the_source(app, cache, path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(costs.fake(path.parent, plain=1, source=1, artifact=1)))
    cli("daemon", "start")
    assert app.states(f"path={path}") == ["building"]
    ((state, reason),) = app(f"path={path}")
    assert (state, "gains nothing" in reason, cache.folders()) == ("bypassed", True, [])


def test_an_app_near_its_limit_of_mappings_gets_a_plain_session(app, path):
    app(f"path={path}")
    ((state, reason),) = app("mappings=80", f"path={path}")
    assert (state, "limit of memory mappings" in reason) == ("bypassed", True)
    assert app.states("mappings=30", f"path={path}") == ["hit"]
