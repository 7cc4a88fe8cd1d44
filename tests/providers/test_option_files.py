"""Options that name a file: custom-operator libraries, and a provider's configuration."""

import json
import shutil
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

from ortcache._common.protocol import names_input_file
from ortcache.compiler.targets import Targets
from ortcache.config.reading import LiveSettings
from tests.support import graphs, providers
from tests.support.harness import ORTCACHE, app, cli, run, tool
from tests.support.native import compile_text

# One operator, which adds ADDEND to its input.
OPERATOR = """#include "onnxruntime_cxx_api.h"
struct Kernel {
    void Compute(OrtKernelContext *given) {
        Ort::KernelContext context(given);
        auto shape = context.GetInput(0).GetTensorTypeAndShapeInfo();
        auto *out = context.GetOutput(0, shape.GetShape()).GetTensorMutableData<float>();
        for (size_t i = 0; i < shape.GetElementCount(); i++)
            out[i] = context.GetInput(0).GetTensorData<float>()[i] + ADDEND;
    }
};
struct Shift : Ort::CustomOpBase<Shift, Kernel> {
    void *CreateKernel(const OrtApi &, const OrtKernelInfo *) const { return new Kernel; }
    const char *GetName() const { return "Shift"; }
    size_t GetInputTypeCount() const { return 1; }
    size_t GetOutputTypeCount() const { return 1; }
    auto GetInputType(size_t) const { return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT; }
    auto GetOutputType(size_t) const { return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT; }
};
extern "C" OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
    Ort::InitApi(base->GetApi(ORT_API_VERSION));
    static Shift shift;
    auto *domain = new Ort::CustomOpDomain("test");
    domain->Add(&shift);
    Ort::UnownedSessionOptions(options).Add(*domain);
    return nullptr;
}"""
APP = """import json, os, sys, numpy as np, onnxruntime as o
options = o.SessionOptions()
options.register_custom_ops_library(sys.argv[2])
exec(sys.argv[3])
session = o.InferenceSession(sys.argv[1], options, **more)
(x,) = session.get_inputs()
value = np.array(["Abc"]) if "string" in x.type else np.ones(x.shape, "f")
found = getattr(session, "ortcache", None)
result = session.run(None, {"x": value})[0].tolist()
print(json.dumps([found and (found.reason or "hit"), result]))"""


def served(python, model, library, code="more = {'wait': True}", **options):
    """Return the reason or "hit", after checking the result against a plain session's."""
    _, plain = app(python, APP, model, library, "more = {}", **options)
    done = run(ORTCACHE, "run", "--", python, "-c", APP, model, library, code, **options)
    reason, result = json.loads(done.stdout)
    assert result == plain
    return reason


def with_domain(model, domain):
    model.opset_import.append(helper.make_opsetid(domain, 1))
    return model


def test_onnxruntime_extensions(cache, models, path):
    python = tool("extensions")
    code = "import json, onnxruntime_extensions as e; print(json.dumps(e.get_library_path()))"
    library = app(python, code)
    text = [graphs.value(name, (1,), onnx.TensorProto.STRING) for name in "xy"]
    node = helper.make_node("StringUpper", ["x"], ["y"], domain="ai.onnx.contrib")
    upper = with_domain(graphs.model([node], (), text[:1], text[1:]), "ai.onnx.contrib")
    for model in (path, graphs.save(upper, models / "upper.onnx")):
        assert served(python, model, library) == "hit"
    assert cache.counter("builds") == 2


@pytest.fixture
def shifted(models):
    """A model with a custom operator, once on a constant and once on its input."""
    nodes = [
        helper.make_node("Shift", ["w"], ["folded"], domain="test"),
        helper.make_node("Add", ["x", "folded"], ["sum"]),
        helper.make_node("Shift", ["sum"], ["y"], domain="test"),
    ]
    model = graphs.model(nodes, [graphs.tensor("w", np.ones((2, 32), "f"))])
    return graphs.save(with_domain(model, "test"), models / "shifted.onnx")


def operators(target, addend):
    flags = ("-shared", "-fPIC", "-DORT_API_MANUAL_INIT", f"-DADDEND={addend}")
    return compile_text(target, OPERATOR, *flags, compiler="c++")


def test_a_library_counts_by_its_content(cache, shifted, tmp_path):
    one, two = (operators(tmp_path / f"{number}.so", number) for number in (1, 2))
    shutil.copy(one, library := tmp_path / "operators.so")
    assert served(sys.executable, shifted, library) == "hit"
    moved = "more = {'wait': True}; os.chdir('/')"
    assert served(sys.executable, shifted, "./1.so", moved, cwd=tmp_path) == "hit"
    assert cache.counter("builds") == 1

    # Neither a ready record nor a bundle serves another library.
    assert "with custom_ops.1=" in cli("export", tmp_path / "bundle", shifted).stdout
    bundled = {"ORTCACHE_BUNDLE": str(tmp_path / "bundle"), "ORTCACHE_DIR": str(library / "none")}
    assert served(sys.executable, shifted, one, "more = {}", env=bundled) == "hit"
    assert "custom_ops.1" in served(sys.executable, shifted, two, "more = {}", env=bundled)
    cache.stop()
    assert served(sys.executable, shifted, library, "more = {}") == "hit"
    cache.stop()
    shutil.copy(two, library)
    assert served(sys.executable, shifted, library, "more = {}") != "hit"
    assert (served(sys.executable, shifted, library), cache.counter("builds")) == ("hit", 2)

    replace = f"more = {{'wait': True}}; os.replace({str(one)!r}, sys.argv[2])"
    assert "has changed since" in served(sys.executable, shifted, library, replace)


def test_the_loader_reuses_a_library_by_its_relative_name(cache, shifted, tmp_path):
    for number in (1, 2):
        (tmp_path / str(number)).mkdir()
        operators(tmp_path / str(number) / "operators.so", number)
    code = """import os, sys, numpy, onnxruntime as o
kept = []
for folder in ("1", "../2"):
    os.chdir(folder)
    options = o.SessionOptions()
    options.register_custom_ops_library("./operators.so")
    kept.append(o.InferenceSession(sys.argv[1], options))
    print(kept[-1].run(None, {"x": numpy.zeros((2, 32), "f")})[0][0, 0])"""
    cache.configure("[build]\nmin_saving = 0")
    command = (sys.executable, "-c", code, shifted)
    for _ in range(2):
        done = cli("run", "--wait", "--summary", "--", *command, cwd=tmp_path)
        assert done.stdout == run(*command, cwd=tmp_path).stdout
    assert "has changed since" in done.stderr


def test_a_providers_file_counts_by_its_content(cache, path, tmp_path):
    """WebGPU stands in for VitisAI, which needs an NPU. It accepts the option, and ignores it."""
    webgpu = providers.provider("webgpu")
    code = """import json, sys, onnxruntime as o, onnxruntime_ep_webgpu as plugin, ortcache
o.register_execution_provider_library("webgpu", plugin.get_library_path())
options = ortcache.SessionOptions()
devices = [one for one in o.get_ep_devices() if one.ep_name == "WebGpuExecutionProvider"]
options.add_provider_for_devices(devices[:1], {"config_file": sys.argv[2]})
print(json.dumps(ortcache.session(sys.argv[1], options, wait=True).ortcache.reason or "hit"))"""
    cli("daemon", "start")

    def builds(name, content):
        (tmp_path / name).write_text(content)
        assert app(webgpu.python, code, path, name, cwd=tmp_path, env=webgpu.env) == "hit"
        return cache.counter("builds")

    assert [builds("a.json", "1"), builds("b.json", "1"), builds("a.json", "2")] == [1, 1, 2]
    assert "cannot cover" in app(webgpu.python, code, path, "absent.json", env=webgpu.env)


def test_the_plans_of_providers_that_cannot_run_here(tmp_path):
    targets, file = Targets(LiveSettings(str(tmp_path / "none")), lambda _: None), tmp_path / "f"

    def target(provider, option, content):
        file.write_text(content)
        name = f"{provider}ExecutionProvider"
        runtime = {"version": "1.24.0", "package": "", "build": "", "folder": str(tmp_path)}
        ask = {"runtime": runtime | {"providers": [name]}}
        ask["providers"] = [{"name": name, "options": {option: str(file)}}]
        assert targets.known(ask) is None
        return targets.make(ask, None)

    for option in ("config_file", "xclbin"):
        first, other, again = (target("VitisAI", option, text).plan.id for text in ("1", "22", "1"))
        assert first == again != other
    assert target("OpenVINO", "load_config", "{}").plan
    assert "cannot cover" in target("OpenVINO", "load_config", '{"CACHE_DIR": "x"}').refusal[1]


@pytest.mark.parametrize(
    ("option", "is_input"),
    [
        *((name, True) for name in ("config_file", "xclbin", "load_config", "tablePath")),
        *((name, False) for name in ("profiling_file_path", "dump_file", "cache_path", "log_file")),
        *((name, False) for name in ("backend_path", "cache_dir", "device_type")),
    ],
)
def test_which_options_name_an_input(option, is_input):
    assert names_input_file(option) == is_input
