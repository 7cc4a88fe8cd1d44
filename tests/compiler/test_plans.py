"""The plans for providers that no test machine has."""

import os

import pytest

from ortcache.compiler.ask import Ask, Provider, Runtime, short_id
from ortcache.compiler.options import Bypass
from ortcache.compiler.plan import make_plan
from ortcache.config.names import BUILT_IN, SUFFIX
from ortcache.store.records import Model

RUNTIME = Runtime("1.30.0", "onnxruntime-gpu", "build", "/nowhere/onnxruntime", BUILT_IN)


def plan(*names, entries=(), env=(), **options):
    providers = (Provider(name + SUFFIX, {} if i else options) for i, name in enumerate(names))
    ask = Ask("python", dict(env), providers=tuple(providers), config_entries=dict(entries))
    return make_plan(ask, RUNTIME, quantize=False)


@pytest.mark.parametrize(
    ("names", "kinds"),
    [
        (["CUDA", "CPU"], "graph"),
        (["Dml"], "graph"),
        (["Tensorrt", "CUDA"], "context folder"),
        (["NvTensorRTRTX"], "context"),
        (["QNN"], "context"),
        (["VitisAI"], "context"),
        (["CoreML"], "folder"),
        (["MIGraphX"], "folder"),
    ],
)
def test_kinds(names, kinds):
    made = plan(*names)
    assert (" ".join(made.description.kinds), made.is_slow) == (kinds, kinds != "graph")
    assert made.id != plan("CPU").id


def test_tensorrt():
    made = plan(
        "Tensorrt", trt_fp16_enable="1", trt_engine_cache_path="/own", user_compute_stream="7"
    )
    assert made.id == plan("Tensorrt", trt_fp16_enable="1").id != plan("Tensorrt").id
    loaded = made.load_options(made.kinds[0], "/a")["provider_options"][0]
    assert loaded == {"trt_fp16_enable": "1", "user_compute_stream": "7"}
    way = next(made.kinds[0].save_options(made.for_worker().source_options(), "/a"))
    assert way["provider_options"][0]["trt_ep_context_file_path"] == f"/a{os.sep}model.onnx"
    assert "/own" not in str(made.source_options())
    assert "/own" in str(made.source_options(own_cache=True))


def test_tensorrts_variables_count_only_without_options():
    env = {"ORT_TENSORRT_FP16_ENABLE": "1", "ORT_TENSORRT_CACHE_PATH": "/own"}
    assert plan("Tensorrt", env=env).id == plan("Tensorrt", trt_fp16_enable="True").id
    assert plan("Tensorrt", env=env, device_id="0").id == plan("Tensorrt", device_id="0").id


@pytest.mark.parametrize(
    ("name", "option"),
    [
        *(("MIGraphX", f"migraphx_external_{one}") for one in ("alloc", "free", "empty_cache")),
        *(("WebGpu", one) for one in ("webgpuDevice", "webgpuInstance", "dawnProcTable")),
        *((one, "user_compute_stream") for one in ("CUDA", "NvTensorRTRTX", "QNN")),
        ("NvTensorRTRTX", "user_aux_stream_array"),
        ("NvTensorRTRTX", "nv_runtime_cache_path"),
        ("Tensorrt", "trt_timing_cache_path"),
    ],
)
def test_what_reaches_the_load_and_neither_the_key_nor_a_worker(name, option):
    made = plan(name, **{option: "140737488355000"})
    assert made.id == plan(name).id
    assert option not in str(made.for_worker().source_options())
    assert option in str(made.load_options(made.kinds[0], "/a"))


def test_both_spellings_of_a_switch_are_one():
    off = plan("Tensorrt", trt_dump_subgraphs="false", trt_fp16_enable="true")
    assert off.id == plan("Tensorrt", trt_dump_subgraphs="False", trt_fp16_enable="True").id


@pytest.mark.parametrize(
    ("entry", "value", "shapes"),
    [
        ("session.load_model_format", "ONNX", False),
        ("session.use_ort_model_bytes_directly", "1", False),
        ("ep.dynamic.workload_type", "Efficient", False),
        ("ep.context_enable", "0", False),
        ("ep.cuda.use_tf32", "0", True),
        ("session.max_shape_override", "x:[8]", True),
        ("session.gqa_value_layout", "1", True),
        ("session.function_expansion_node_limit", "9", True),
    ],
)
def test_config_entries(entry, value, shapes):
    made = plan("CUDA", entries={entry: value})
    assert (made.id != plan("CUDA").id) == shapes
    assert made.load_options(made.kinds[0], "/a")["config_entries"][entry] == value


def test_migraphx_is_lent_no_folder_since_it_may_misname_its_files():
    assert (plan("MIGraphX").folder_kind, plan("Tensorrt").folder_kind.name) == (None, "folder")
    places = ("/a/m.onnx", "/b/m.onnx", "/b/n.onnx")
    keys = [plan("MIGraphX").keys(Model(at, (), True, "s", "w", "m", "l"))[0] for at in places]
    assert keys[0] == keys[1] != keys[2]


def test_a_cache_folder_belongs_to_one_content_under_one_name():
    made = plan("CoreML", ModelCacheDirectory="/own")
    assert made.load_options(made.kinds[0], "/a")["provider_options"][0] == {
        "ModelCacheDirectory": f"/a{os.sep}cache"
    }
    models = [Model(path, (), True, "s", "w", "m", layout) for path, layout in ("aa", "ab", "ba")]
    assert len({made.keys(model) for model in models}) == 3


def test_a_plugin_is_known_by_its_library(tmp_path):
    def plugin(content):
        (tmp_path / "plugin.so").write_bytes(content)
        provider = Provider("NewEP", library=str(tmp_path / "plugin.so"))
        return make_plan(Ask(providers=(provider,)), RUNTIME, quantize=False)

    assert plugin(b"1").description.kinds == ("context", "graph")
    assert plugin(b"1").id != plugin(b"22").id
    assert str(tmp_path) not in str(plugin(b"1").facts)


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (["Xnnpack"], {}),
        (["VitisAI"], {"config_file": "vaip.json"}),
        (["QNN"], {"some_queue": "140737488355000"}),
        (["OpenVINO", "QNN"], {}),
        (["Tensorrt"], {"trt_int8_calibration_table_name": "table"}),
        (["OpenVINO"], {"load_config": '{"CPU": {"CACHE_DIR": "/own"}}'}),
    ],
)
def test_bypasses(names, options):
    with pytest.raises(Bypass, match=next(iter(options), names[0])):
        plan(*names, **options)


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("CUDA", "gpu_mem_limit"),
        ("CUDA", "cudnn_conv_use_max_workspace"),
        ("MIGraphX", "migraphx_mem_limit"),
    ],
)
def test_a_limit_on_memory_reaches_the_worker_and_not_the_key(name, option):
    made = plan(name, **{option: "140737488355000"})
    assert made.id == plan(name).id
    assert option in str(made.for_worker().source_options())


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("CUDA", "enable_cuda_graph"),
        ("Tensorrt", "trt_cuda_graph_enable"),
        ("NvTensorRTRTX", "enable_cuda_graph"),
    ],
)
def test_capturing_runs_is_a_load_option_and_the_keys_of_0_2_are_still_found(name, option):
    made = plan(name, **{option: "1"})
    assert (made.id, option in str(made.for_worker().source_options())) == (plan(name).id, False)
    assert option in str(made.load_options(made.kinds[0], "/a"))
    assert made.previous_id == short_id(made.facts | made.toolchain | {f"{name}.{option}": "1"})


@pytest.mark.parametrize(
    ("name", "fixed", "free"),
    [("CoreML", False, False), ("OpenVINO", False, True), ("Tensorrt", True, True)],
)
def test_whose_cache_folder_is_lent_as_a_copy(name, fixed, free):
    grows = plan(name).description.grows
    assert (grows(has_free_dimensions=False), grows(has_free_dimensions=True)) == (fixed, free)
