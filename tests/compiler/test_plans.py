"""The plans for providers that no test machine has."""

import pytest

from ortcache.compiler.ask import Ask, Provider, Runtime
from ortcache.compiler.options import Bypass
from ortcache.compiler.plan import make_plan
from ortcache.config.names import BUILT_IN, SUFFIX
from ortcache.store.records import Model

RUNTIME = Runtime("1.30.0", "onnxruntime-gpu", "build", "/nowhere/onnxruntime", BUILT_IN)


def plan(*names, **options):
    providers = (Provider(name + SUFFIX, {} if i else options) for i, name in enumerate(names))
    return make_plan(Ask(python="python", providers=tuple(providers)), RUNTIME, quantize=False)


@pytest.mark.parametrize(
    ("names", "kind"),
    [
        (["CUDA", "CPU"], "graph"),
        (["Tensorrt", "CUDA"], "context"),
        (["NvTensorRTRTX"], "context"),
        (["QNN"], "context"),
        (["CoreML"], "folder"),
        (["MIGraphX"], "folder"),
    ],
)
def test_kinds(names, kind):
    made = plan(*names)
    assert (made.description.kinds, made.is_slow) == ((kind,), kind != "graph")
    assert made.id != plan("CPU").id


def test_tensorrt():
    made = plan(
        "Tensorrt", trt_fp16_enable="1", trt_engine_cache_path="/own", user_compute_stream="7"
    )
    assert made.id == plan("Tensorrt", trt_fp16_enable="1").id != plan("Tensorrt").id
    loaded = made.load_options(made.kinds[0], "/a")["provider_options"][0]
    assert loaded == {"trt_fp16_enable": "1", "user_compute_stream": "7"}
    built = next(made.kinds[0].ways(made.for_worker().source_options(), "/a"))["provider_options"][
        0
    ]
    assert (built["trt_ep_context_file_path"], "user_compute_stream" in built) == (
        "/a/model.onnx",
        False,
    )
    assert "/own" not in str(made.source_options())


def test_a_cache_folder_belongs_to_one_content_under_one_name():
    made = plan("CoreML", ModelCacheDirectory="/own")
    assert made.load_options(made.kinds[0], "/a")["provider_options"][0] == {
        "ModelCacheDirectory": "/a/cache"
    }
    models = [Model(path, (), True, "s", "w", "m", layout) for path, layout in ("aa", "ab", "ba")]
    assert len({made.keys(model) for model in models}) == 3


def test_a_plugin_is_known_by_its_library(tmp_path):
    def plugin(content):
        (tmp_path / "plugin.so").write_bytes(content)
        provider = Provider("NewEP", library=str(tmp_path / "plugin.so"))
        return make_plan(Ask(providers=(provider,)), RUNTIME, quantize=False)

    assert plugin(b"1").description.kinds == ("context",)
    assert plugin(b"1").id != plugin(b"22").id
    assert str(tmp_path) not in str(plugin(b"1").facts)


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (["VitisAI"], {}),
        (["OpenVINO", "QNN"], {}),
        (["Tensorrt"], {"trt_int8_calibration_table_name": "table"}),
        (["OpenVINO"], {"load_config": '{"CPU": {"CACHE_DIR": "/own"}}'}),
    ],
)
def test_bypasses(names, options):
    with pytest.raises(Bypass, match=next(iter(options), names[0])):
        plan(*names, **options)
