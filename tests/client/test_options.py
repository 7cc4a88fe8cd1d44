"""Each option enters the key, is applied at load, or bypasses the cache with a reason."""

import gc
import sys
import warnings
import weakref

import numpy as np
import onnxruntime as ort
import pytest

import ortcache
from tests.support import systems
from tests.support.graphs import dense, observe, plain, rand, save, seeded, value
from tests.support.harness import app

CPU = "CPUExecutionProvider"
LEVEL = ort.GraphOptimizationLevel


def options(*calls, **attributes):
    made = ortcache.SessionOptions()
    for name, *arguments in calls:
        getattr(made, name)(*arguments)
    for name, setting in attributes.items():
        setattr(made, name, setting)
    return made


def entry(key, text="1"):
    return ("add_session_config_entry", key, text)


def test_options_that_shape_the_artifact_enter_the_key(cache, path):
    x = value("x", ("batch", 32))
    x.type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    save(dense(x=x), path)
    ways = [
        {},
        {"sess_options": options(graph_optimization_level=LEVEL.ORT_ENABLE_BASIC)},
        {"sess_options": options(entry("session.disable_prepacking"))},
        {"sess_options": options(("add_free_dimension_override_by_name", "batch", 3))},
        {"sess_options": options(("add_free_dimension_override_by_denotation", "DATA_BATCH", 5))},
        {"disabled_optimizers": ["ConstantFolding"]},
    ]
    for way in ways:
        session = ortcache.session(path, wait=True, **way)
        assert session.ortcache.state == "hit"
        assert observe(session) == plain(path, **way)
    assert cache.counter("builds") == len(ways)
    assert "session.graph_optimization_level is 1, and was 99" in cache.history(path)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_options_that_only_matter_at_load_share_the_artifact(cache, path):
    ortcache.lookup(path, wait=True)
    on_device = options(("add_provider_for_devices", ort.get_ep_devices()[:1], {}))
    threads = options(
        entry("session.intra_op.allow_spinning", "0"), intra_op_num_threads=1, logid="a"
    )
    ways = [
        {"providers": ["CUDAExecutionProvider", CPU]},
        {"providers": ort.get_available_providers()},
        {"providers": [CPU], "provider_options": [{"arena_extend_strategy": "kSameAsRequested"}]},
        {"sess_options": on_device},
        {"sess_options": threads},
    ]
    for way in ways:
        session = ortcache.session(path, **way)
        assert session.ortcache.state == "hit", way
        assert session.get_providers() == ort.InferenceSession(path, **way).get_providers()
    really = session._sess.session_options
    assert (really.intra_op_num_threads, really.logid) == (1, "a")
    assert really.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert cache.counter("builds") == 1
    with pytest.warns(UserWarning, match="CUDAExecutionProvider' is not in available"):
        ortcache.session(path, **ways[0])


def test_what_cannot_be_cached_bypasses_with_its_reason(cache, path, tmp_path):
    other = ort.OrtValue.ortvalue_from_numpy(rand(5))
    saved = tmp_path / "saved.ort"
    ways = {
        "add_initializer": {"sess_options": options(("add_initializer", "w", other))},
        "session.future": {"sess_options": options(entry("session.future"))},
        "optimized_model_filepath": {"sess_options": options(optimized_model_filepath=str(saved))},
        "ORT_DISABLE_ALL": {
            "sess_options": options(graph_optimization_level=LEVEL.ORT_DISABLE_ALL)
        },
        "read_config_from_model": {"read_config_from_model": 1},
    }
    for word, way in ways.items():
        session = ortcache.session(path, wait=True, **way)
        assert (session.ortcache.state, word in session.ortcache.reason) == ("bypassed", True)
        assert observe(session) == plain(path, **way)
    assert (
        "not a known provider" in ortcache.lookup(path, providers=["NewExecutionProvider"]).reason
    )
    disguised = tmp_path / "disguised.onnx"
    disguised.write_bytes(saved.read_bytes())
    assert ortcache.lookup(disguised, wait=True).state == "bypassed"
    for source in (saved, path.read_bytes()):
        session = ortcache.session(source)
        assert (session.ortcache.state, observe(session)) == ("bypassed", plain(source))
    assert cache.counter("builds") == 0
    assert "bypassed: add_initializer" in cache.history(path)


def test_an_object_of_unknown_history_bypasses_with_one_warning(cache, path):
    code = """import json, sys, warnings, onnxruntime, ortcache
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    unknown = onnxruntime.SessionOptions()
    states = [ortcache.session(sys.argv[1], unknown).ortcache.state for _ in "ab"]
print(json.dumps([states, [(str(w.message), w.filename) for w in caught]]))"""
    states, ((message, filename),) = app(sys.executable, code, path)
    assert (states, filename) == (["bypassed"] * 2, "<string>")
    assert "ortcache.SessionOptions()" in message


def test_the_callers_options_stay_as_they_were_and_show_on_the_session(cache, path):
    mine = options(
        entry("session.disable_quant_qdq"), graph_optimization_level=LEVEL.ORT_ENABLE_EXTENDED
    )
    session = ortcache.session(path, mine, wait=True)
    for seen in (mine, session.get_session_options()):
        assert seen.graph_optimization_level == LEVEL.ORT_ENABLE_EXTENDED
        assert seen.get_session_config_entry("session.disable_quant_qdq") == "1"
        with pytest.raises(RuntimeError):
            seen.get_session_config_entry("session.prepack.enable_parallel")
        assert ortcache.lookup(path, seen).state == "hit"


@pytest.mark.parametrize("how", ["set_providers", "run-time fallback"])
def test_a_session_starts_again_from_the_source(cache, path, how):
    session = ortcache.session(path, wait=True)
    save(seeded(1), path)
    if how == "set_providers":
        session.set_providers([CPU])
    else:

        class Failing:
            def run(self, *arguments):
                raise ort.capi._pybind_state.EPFail("the device is lost")

            def is_webgpu_graph_capture_enabled(self):
                return False

        session._sess = Failing()
        session.run(None, {"x": np.zeros((2, 32), np.float32)})
    assert observe(session) == plain(seeded(1))
    assert session.get_session_options().graph_optimization_level == LEVEL.ORT_ENABLE_ALL


def test_wrong_arguments_raise_what_ort_raises(cache, path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(TypeError, match="Unable to load from type"):
            ortcache.session(5)
    # Windows takes such a step back as text, and so finds the model.
    stepped = [f"{path.parent}/absent/../{path.name}"] * (not systems.WINDOWS)
    for absent in (path.with_name("absent.onnx"), *stepped):
        with pytest.raises(Exception, match="NO_SUCHFILE"):
            ortcache.session(absent, wait=True)
    with pytest.raises(ValueError, match="same length"):
        ortcache.session(path, None, [CPU], [], enable_fallback=0)
    with pytest.raises(ValueError, match="wait must be"):
        ortcache.session(path, wait="yes")


def test_a_session_is_freed_as_soon_as_the_app_drops_it(cache, path):
    gc.disable()
    try:
        reference = weakref.ref(ortcache.session(path, wait=True))
        assert reference() is None
    finally:
        gc.enable()
