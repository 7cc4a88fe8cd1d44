"""Each way in which a native app adds a provider or custom operators, with the real providers."""

import json
import os
import re
import shutil
import subprocess
import sys
from glob import glob

import pytest
from onnx.helper import make_node as node

from ortcache._common import paths
from ortcache.compiler.ask import parse
from ortcache.compiler.plan import make_plan
from tests.native.test_bundles import only
from tests.providers.test_lending import blobs
from tests.providers.test_option_files import operators, shifted, with_domain  # noqa: F401
from tests.providers.test_option_files import served as served_in_python
from tests.support import graphs, native, nvidia
from tests.support.graphs import save, seeded
from tests.support.harness import ORTCACHE, ROOT, cli, run, tool, until
from tests.support.native import plugin_steps
from tests.support.providers import provider

EXPORTED = "exported=OrtSessionOptionsAppendExecutionProvider_"


@pytest.fixture(scope="module")
def plain_app(tmp_path_factory):
    """``app.c`` without the sanitizers, under which the vendors' compilers do not run."""
    return native.compile_c(tmp_path_factory.mktemp("app") / "app", ROOT / "tests/native/app.c")


def sessions(*command, **how):
    """As ``native.served``, for a provider that warns of other things when it compiles."""
    done = cli("run", "--summary", "--wait", "--", *command, **how)
    assert done.stdout == run(*command, **how).stdout != ""
    return native.sessions_in(done.stderr)


def states(*command, **how):
    return [state for state, _ in sessions(*command, **how)]


@pytest.mark.parametrize("name", ["qnn", "webgpu"])
def test_a_plugin_shares_its_artifact_and_bundle_with_python(
    plain_app, cache, path, tmp_path, name
):
    cache.configure("[build]\nmin_saving = 0")
    chosen, library = provider(name), native.library("plugins")
    start = (plain_app, f"library={library}", *plugin_steps(chosen))
    command = (*start, "cores=1", "clone", f"path={save(seeded(0, k='v'), path)}")
    assert states(*command, env=chosen.env) == ["built"]
    assert states(*command, env=chosen.env) == ["hit"]
    chosen.hit(path, wait=None)
    assert cache.counter("builds") == 1

    cli("export", tmp_path / "bundle", path, "--no-apps", *chosen.way(), env=chosen.env)
    env = chosen.env | only(tmp_path / "bundle")
    assert states(*command, f"bytes={path}", env=env) == ["hit"] * 2
    assert "would hit 1" in cli("verify", tmp_path / "bundle", "--python", library, env=env).stdout
    other = (*start[:-1], "option=enable_htp_fp16_precision=0", start[-1], f"path={path}")
    assert "enable_htp_fp16_precision is 0" in sessions(*other, env=env)[0][1]


def test_a_command_builds_for_a_plugin_beside_the_library(plain_app, cache, path):
    qnn, library = provider("qnn"), native.library("plugins")
    cli("build", path, *qnn.way(), "--python", library)
    command = (plain_app, f"library={library}", *plugin_steps(qnn), f"path={path}")
    assert states(*command) == ["hit"]


def test_the_options_of_a_refused_call_stay_with_its_provider(plain_app, cache, path):
    """ORT has no QNN built in, but the plugin later reads the options that it was given."""
    qnn, library = provider("qnn"), native.library("plugins")
    cli("build", path, *qnn.way(), "--python", library)
    start, session = (plain_app, f"library={library}"), f"path={path}"
    refused, plugin = (
        ("option=htp_arch=73", "option=soc_model=60", "provider=QNN"),
        plugin_steps(qnn),
    )
    for steps in ((*refused, "clone", *plugin), (*plugin, *refused)):
        ((state, said),) = sessions(*start, *steps, session)
        assert (state, "another call failed to add" in said) == ("bypassed", True)
    assert states(*start, "provider=SNPE", *plugin, session) == ["hit"]


def test_a_plugin_in_the_apps_own_library_folder(plain_app, cache, path, tmp_path):
    webgpu, folder = provider("webgpu"), tmp_path / "lib"
    folder.mkdir()
    library = shutil.copy(native.library("plugins"), folder)
    plugin = shutil.copy(native.plugin_library(webgpu.name), folder)
    command = (plain_app, f"library={library}", f"plugin={webgpu.name}={plugin}", f"path={path}")
    cache.configure("[build]\nmin_saving = 0")
    states(*command, env=webgpu.env)
    cli("export", tmp_path / "bundle", path)
    said = cli("verify", tmp_path / "bundle", "--python", library).stdout
    assert "only a run of the app can tell" in " ".join(said.split())
    shutil.copy(f"{cli('env', '--native-dir').stdout.strip()}/libortcache.so", folder)
    assert states(*command, env=webgpu.env | only(tmp_path / "bundle")) == ["hit"]


def test_a_policy_matters_only_if_it_can_choose_another_provider(app, plain_app, cache, path):
    session, library = f"path={path}", native.library("plugins")
    webgpu = provider("webgpu")
    for env in ({}, webgpu.env):
        cli("build", path, "--python", library, env=env)
    for steps in (
        *([f"policy={number}"] for number in (0, 3, 5)),
        ["policy=5", "clone", "plugin=CPUExecutionProvider"],
        ["call=419", "call=420"],
    ):
        assert app.states(*steps, session, ort="plugins") == ["hit"], steps
    start = (plain_app, f"library={library}", f"register=x={native.plugin_library(webgpu.name)}")
    ((state, said),) = sessions(*start, "policy=5", session, env=webgpu.env)
    assert (state, "selection policy" in said) == ("bypassed", True)
    for steps in ([], ["policy=5", f"{EXPORTED}CPU"]):
        assert states(*start, *steps, session, env=webgpu.env) == ["hit"]


def test_openvinos_struct_and_exported_function(app, cache, path, tmp_path):
    steps = (f"old_openvino=struct={tmp_path}/own", f"{EXPORTED}CPU", f"path={path}")
    done = cli("run", "--summary", "--", *app.command(*steps, ort="openvino"))
    assert native.sessions_in(done.stderr)[0][0] == "built" and not (tmp_path / "own").exists()
    assert app.states("old_openvino=exported", steps[-1], ort="openvino") == ["hit"]
    assert done.stdout == run(*app.command(*steps, ort="openvino")).stdout
    ((state, said),) = app(f"{EXPORTED}CPU", "openvino", steps[-1], ort="openvino")
    assert (state, "a provider after the CPU" in said) == ("bypassed", True)


def test_a_folder_is_lent_after_a_miss(app, cache, path, tmp_path):
    """No build succeeds within this time limit. OpenVINO's own cache would serve old weights."""
    cache.configure("[build]\ntimeout = 0.001")

    def command(*steps):
        return app.command(f"openvino={tmp_path}/own", f"path={path}", *steps, ort="openvino")

    def session():
        done = cli("run", "--summary", "--", *command())
        assert done.stdout == run(*app.command("openvino", f"path={path}", ort="openvino")).stdout
        return native.sessions_in(done.stderr)[0][1]

    assert "lent a cache folder" in session()
    filled = blobs(cache)
    session()
    assert (len(filled), blobs(cache)) == (1, filled), "it compiled again"
    for blob in filled:
        os.truncate(blob, 100)
    session()
    save(seeded(1), path)
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([ORTCACHE, "run", "--", *map(str, command("wait"))], **pipes) as live:
        live.stdout.readline()
        cli("gc", "--max-size", "1")
        assert len(blobs(cache)) == 1
        live.stdin.write(b".")
    until(lambda: cli("gc", "--max-size", "1") and not blobs(cache))
    assert not (tmp_path / "own").exists()


def test_custom_operators(app, cache, shifted, tmp_path):  # noqa: F811
    one, two = (operators(tmp_path / f"{number}.so", number) for number in (1, 2))
    session, how = f"path={shifted}", {"ort": "native-apps"}
    assert app.states("operators=./1.so", session, **how) == ["building"]
    assert app.states(f"old_operators={one}", "clone", session, **how) == ["hit"]
    assert served_in_python(sys.executable, shifted, one) == "hit"
    assert cache.counter("builds") == 1
    cli("export", tmp_path / "bundle", shifted)
    env = only(tmp_path / "bundle")
    assert app.states(f"operators={one}", session, env=env, **how) == ["hit"]
    assert "custom_ops.1" in app(f"operators={two}", session, env=env, **how)[0][1]
    env = {"LD_LIBRARY_PATH": str(tmp_path)}
    assert "with a bare name" in app("operators=1.so", session, env=env, **how)[0][1]
    shutil.copy(one, first := tmp_path / "first.so")
    replaced = app.command(f"operators={first}", f"rename={two}={first}", session, **how)
    assert "has changed since" in cli("run", "--summary", "--", *replaced).stderr


def test_the_loader_reuses_a_library_by_its_relative_name(app, cache, shifted, tmp_path):  # noqa: F811
    for number in (1, 2):
        (tmp_path / str(number)).mkdir()
        operators(tmp_path / str(number) / "ops.so", number)
    first = (f"folder={tmp_path}/1", "old_operators=./ops.so", f"library={native.library()}")
    steps = (*first, "folder=../2", "operators=./ops.so", f"path={shifted}")
    assert "has changed since" in app(*steps)[0][1]


def test_custom_operators_survive_new_provider_options(app, cache, path, tmp_path):
    """The app's own cache folder is dropped, so the provider is added again to other options."""
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Shift", ["h"], ["y"], domain="test")]
    save(with_domain(graphs.model(nodes, [graphs.tensor("w", graphs.rand(0))]), "test"), path)
    library = operators(tmp_path / "operators.so", 1)
    steps = (f"openvino={tmp_path}/own", f"old_operators={library}", f"path={path}")
    assert app.states(*steps, ort="openvino") == ["built"]


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    """The variables with which onnxruntime-gpu's providers start."""
    return {"LD_LIBRARY_PATH": str(nvidia.write_libraries(tmp_path_factory.mktemp("nvidia")))}


def test_every_way_to_add_cuda_leads_to_pythons_artifact(app, cache, gpu, path):
    """The stand-ins compute nothing, so this shows that the sessions are described and loaded."""
    python = """import sys, onnxruntime as o
o.InferenceSession(sys.argv[1], providers=["CUDAExecutionProvider", "CPUExecutionProvider"])"""
    session, how = f"path={path}", {"ort": "gpu", "env": gpu}
    cli("build", path, "-p", "cuda", "--python", nvidia.gpu_library(), env=gpu)
    cli("run", "--require-hit", "--", tool("gpu"), "-c", python, path, env=gpu)
    for steps in (
        ["cuda=v2"],
        ["option=gpu_mem_limit=1000000000", "option=enable_cuda_graph=0", "cuda=node"],
        ["cuda=stream", "clone"],
        ["cuda=struct", "plugin=CPUExecutionProvider"],
        [f"{EXPORTED}CUDA", f"{EXPORTED}CPU"],
    ):
        assert app.states(*steps, session, **how) == ["hit"], steps
    assert cache.counter("builds") == 1
    shaping = ("option=use_tf32=0", "cuda=v2", session)
    assert [app.states(*shaping, **how) for _ in range(2)] == [["building"], ["hit"]]
    ((state, said),) = app("cuda=own", session, **how)
    assert (state, "Provider_CUDA_V2" in said) == ("bypassed", True)


def test_the_worker_finds_vendor_libraries_where_the_app_does(plain_app, cache, gpu, path):
    folder, steps = gpu["LD_LIBRARY_PATH"], (f"library={nvidia.gpu_library()}", "cuda=v2")
    parent, name = os.path.split(folder)
    relative = {"env": {"LD_LIBRARY_PATH": name}, "cwd": parent}
    cache.configure("[build]\nmin_saving = 0")
    assert states(plain_app, *steps, f"path={save(seeded(0), path)}", **relative) == ["building"]
    assert states(plain_app, *steps, f"path={path}", **relative) == ["hit"]
    for seed, tags in enumerate(("--enable-new-dtags", "--disable-new-dtags"), 1):
        flags = (f"-Wl,{tags},-rpath,$ORIGIN/{name},--no-as-needed", *glob(f"{folder}/*.so*[0-9]"))
        linked = native.compile_c(f"{parent}/app{seed}", ROOT / "tests/native/app.c", *flags)
        command = (linked, *steps, f"path={save(seeded(seed), path)}")
        assert [states(*command) for _ in range(2)] == [["building"], ["hit"]]
    python = "import sys, onnxruntime as o; o.InferenceSession(sys.argv[1], providers=sys.argv[2:])"
    command = (tool("gpu"), "-c", python, save(seeded(3), path), "CUDAExecutionProvider")
    cli("run", "--wait", "--", *command, **relative)
    cli("run", "--require-hit", "--", *command, **relative)


def tensorrt_options(done):
    """The options that the real provider has logged as it started."""
    (line,) = re.findall(r"TensorRT provider options: (.*)", done.stderr)
    return dict(pair.split(": ") for pair in re.sub(r"\x1b\[m", "", line).split(", "))


PYTHONS = {"trt_fp16_enable": "True", "trt_min_subgraph_size": "5"}
PYTHONS |= {"trt_max_workspace_size": str(1 << 32)}
OPTIONS = [f"option={name}={value}" for name, value in PYTHONS.items()]


@pytest.mark.parametrize(
    "steps, pythons",
    [
        (["tensorrt=struct", "cuda=struct"], PYTHONS),
        ([*OPTIONS, "option=trt_engine_cache_path=own", "tensorrt=stream", "cuda=node"], PYTHONS),
        (["tensorrt=node", f"{EXPORTED}CUDA", f"{EXPORTED}CPU"], {}),
        ([f"{EXPORTED}Tensorrt", "cuda=stream", "cores=1", "clone"], {}),
    ],
    ids=["struct", "V2", "node", "exported"],
)
def test_tensorrt_gets_the_apps_options_and_a_lent_folder(
    app, cache, gpu, path, tmp_path, steps, pythons
):
    """The model has no node, and the build fails, since the stand-in of TensorRT cannot compile."""
    save(graphs.model([], (), [graphs.value("x")], [graphs.value("x")]), path)
    command = app.command("timed", "verbose", *steps, f"path={path}", ort="gpu")
    # The C API ignores this variable, unlike Python's.
    env = gpu | {"ORT_TENSORRT_INT8_ENABLE": "1"}
    ours = tensorrt_options(cli("run", "--", *command, env=env, cwd=tmp_path))
    assert not (tmp_path / "own").exists()
    plain = tensorrt_options(run(*command, env=env, cwd=tmp_path))
    changed = {name: value for name, value in ours.items() if plain[name] != value}
    assert changed.pop("trt_cache_path").startswith(str(cache.root))
    assert changed.pop("trt_global_cache_path").startswith(str(cache.root))
    assert changed in ({}, {"trt_engine_cache_enable": "1"})

    # A session of bytes that may not be stored reports its configuration.
    (report := tmp_path / "report").touch()
    env = gpu | {paths.REPORT: str(report), paths.BYTES: "0"}
    cli("run", "--", *command[:-1], f"bytes={path}", env=env, cwd=tmp_path)
    ask = json.loads(report.read_text())["ask"]
    names = ("TensorrtExecutionProvider", "CUDAExecutionProvider")
    in_python = [{"name": names[0], "options": pythons}, {"name": names[1]}]
    plans = [
        make_plan(parsed := parse(one), parsed.runtime, quantize=False, gpus=lambda _: ["a"] * 2)
        for one in (ask, ask | {"providers": in_python})
    ]
    assert plans[0].facts == plans[1].facts
