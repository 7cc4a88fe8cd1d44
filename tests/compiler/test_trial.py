"""An artifact is run before it is published."""

import json
import math
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ortcache
from ortcache.workers import trial
from tests.support import systems
from tests.support.awkward import folded_in_a_branch, parse
from tests.support.graphs import observe, plain, rand, save
from tests.support.harness import cli

# Acts on the worker that tries the artifact, for as many builds as there are files named "fault*".
SABOTAGE = """
import glob, json, os, signal, sys

class Input:
    def readline(self):
        line = sys.__stdin__.readline()
        job, here = json.loads(line or "{}"), os.path.dirname(__file__)
        with open(here + "/jobs", "a") as log:
            log.write(line)
        faults = glob.glob(here + "/fault*")
        if faults and f"{os.sep}artifact{os.sep}" in job.get("model", ""):
            self.fault = open(faults[0]).read()
            os.unlink(faults[0])
            if self.fault == "wrong":
                with open(os.path.dirname(job["model"]) + "/weights.bin", "r+b") as data:
                    size = data.seek(0, 2)
                    data.seek(0)
                    data.write(bytes(size))
        if job.get("task") == "compare" and vars(self).pop("fault", "") == "crash":
            os._exit(-0x3FFFFFFB) if os.name == "nt" else os.kill(os.getpid(), signal.SIGSEGV)
        return line

if sys.orig_argv[-1].endswith("session.py"):
    sys.stdin = Input()
"""


@pytest.fixture
def sabotage(tmp_path, monkeypatch):
    folder = tmp_path / "sabotage"
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(SABOTAGE)
    monkeypatch.setenv("PYTHONPATH", str(folder))

    def arm(fault, times):
        for number in range(times):
            (folder / f"fault{number}").write_text(fault)
        return folder / "jobs"

    return arm


def one_branch_has_the_weight(arm):
    made = folded_in_a_branch()
    if arm == "else":
        first, second = made.graph.node[0].attribute
        first.name, second.name = second.name, first.name
    return made


@pytest.mark.parametrize(
    ("fault", "arm"), [("crash", "then"), ("wrong", "then"), ("wrong", "else")]
)
def test_a_crash_or_a_difference_means_the_next_way(cache, path, sabotage, fault, arm):
    jobs = sabotage(fault, 1)
    session = ortcache.session(save(one_branch_has_the_weight(arm), path), wait=True)
    assert (session.ortcache.state, observe(session)) == ("hit", plain(path))
    assert jobs.read_text().count("optimized_model_filepath") == 2
    assert b"prepacked" not in session.ortcache.artifact.read_bytes()
    assert "tried: it gave the model's results" in cli("explain", path).stdout


@pytest.mark.parametrize(
    ("fault", "words"),
    [("crash", "access violation" if systems.WINDOWS else "SIGSEGV"), ("wrong", "'y' differs")],
)
def test_and_at_last_a_failure_that_says_so(cache, path, sabotage, fault, words):
    sabotage(fault, 3)
    session = ortcache.session(path, wait=True)
    assert (session.ortcache.state, observe(session)) == ("failed", plain(path))
    assert "failed its trial run" in session.ortcache.reason
    assert words in session.ortcache.reason
    assert (cache.folders(), cache.counter("build_failures")) == ([], 1)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (
            "g(float[N] x) => (float[77] y) { s = Constant<value_ints=[77]>() y = Reshape(x, s) }",
            "reshape",
        ),
        ("g(bfloat16[2] x) => (float[2] y) { y = Cast<to=1>(x) }", "bfloat16"),
    ],
)
def test_a_model_that_takes_none_of_our_inputs_is_published_untried(cache, path, text, why):
    assert ortcache.lookup(save(parse(text), path), wait=True).state == "hit"
    cache.stop()
    said = cli("explain", path).stdout
    assert "untried: no input that ortcache can make runs on the model" in said
    assert why in said


HOSTILE = {
    "endless for some inputs": """g(float[1] x) => (float[1] y) {
        zero = Constant<value_floats=[0.0]>() go = Equal(x, zero) no = Constant<value_ints=[0]>()
        again = Squeeze(go, no) y = Loop("", again, x) <body = b(int64 i, bool c, float[1] a)
        => (bool d, float[1] e) { d = Identity(c) e = Sin(a) }> }""",
    "a terabyte for some inputs": """g(float[1] x) => (float y) {
        tiny = Constant<value_floats=[4e-12]>() a = Abs(x) b = Add(a, tiny) c = Reciprocal(b)
        n = Cast<to=7>(c) z = ConstantOfShape(n) y = ReduceSum<keepdims=0>(z) }""",
    "a division by zero for some inputs": """g(float[1] x) => (int64[1] y) {
        n = Cast<to=7>(x) y = Div(n, n) }""",
    "one random bit": "g(float[1] x) => (float[1] y) { p = Sigmoid(x) y = Bernoulli(p) }",
    "a random shape": """g(float[32] x) => (int64[1,N] y) {
        r = RandomNormalLike(x) z = Relu(r) y = NonZero(z) }""",
    "only multiples of 32": """g(float[N] x) => (float[M,32] y) {
        s = Constant<value_ints=[-1,32]>() y = Reshape(x, s) }""",
}


@pytest.mark.parametrize("text", HOSTILE.values(), ids=HOSTILE)
def test_what_our_inputs_do_to_the_source_is_no_failure(cache, path, text):
    found = ortcache.lookup(save(parse(text), path), wait=True)
    assert found.state == "hit", found.reason
    said = cli("explain", path).stdout
    is_random = "Bernoulli" in text or "Random" in text
    assert " tried: " in said or (is_random and "untried: it ran, but" in said)


def test_a_long_reason_keeps_its_cause(cache, path):
    names = [f"a_long_name_for_input_{i}" for i in range(60)]
    head = ", ".join(f"float[1] {name}" for name in names)
    save(parse(f"g({head}) => (float[1] y) {{ y = Relu({', '.join(names)}) }}"), path)
    with pytest.raises(Exception, match="INVALID_GRAPH") as refusal:
        ort.InferenceSession(path)
    assert len(str(refusal.value)) > 1000
    assert ortcache.lookup(path, wait=True).reason.endswith(str(refusal.value).strip()[-100:])


@systems.links
def test_two_data_files_with_one_textual_path(cache, models):
    made = parse("g(float[1,32] x) => (float[1,32] y) { h = MatMul(x, a) y = MatMul(h, b) }")
    for name, location in (("a", "w.data"), ("b", "link/../w.data")):
        weight = made.graph.initializer.add(name=name, data_type=1, dims=[32, 32], data_location=1)
        weight.external_data.add(key="location", value=location)
    (models / "sub/deep").mkdir(parents=True)
    (models / "link").symlink_to("sub/deep")
    files = {"w.data": rand(0).tobytes(), "sub/w.data": rand(1).tobytes()}
    path = save((made, files), models / "model.onnx")
    session = ortcache.session(path, wait=True)
    assert (session.ortcache.state, observe(session)) == ("hit", plain(path))
    made.graph.initializer[1].external_data[0].value = "../models/sub/w.data"
    made.graph.node[1].op_type = "Gemm"
    onnx.save(made, path)
    session = ortcache.session(path, wait=True)
    assert (session.ortcache.state, observe(session)) == ("hit", plain(path))


class Replay:
    """A session that gives these results in turn, as a provider that is not here might."""

    def __init__(self, *results):
        self.results = list(results)

    def get_inputs(self):
        return []

    def get_outputs(self):
        return [SimpleNamespace(name="y")]

    def run(self, *_):
        return [np.float32(self.results.pop(0) if self.results[1:] else self.results[0])]


@pytest.mark.parametrize(
    ("source", "artifact", "random", "rounding", "agrees"),
    [
        ([[1, 2]], [[1, 2]], False, 0, True),
        ([[0.0]], [[-0.0]], False, 0, False),
        ([[1, math.nan]], [[1, math.nan]], False, 0, True),
        ([[1, 2]], [[1, 2.0000003]], False, 0, False),
        ([[1, 2]], [[[1, 2]]], False, 0, False),
        ([[1, 2], [1, 2.001]], [[1.002, 2]], False, 0, True),
        ([[1, 2], [1, 2.001]], [[1.1, 2]], False, 0, False),
        ([[1, 2], [1, 2.001]], [[1, math.nan]], False, 0, False),
        ([[1, 2]], [[1, 2.001]], False, 2**-9, True),
        ([[1, 2]], [[1, 2.1]], False, 2**-9, False),
        ([[1], [0]], [[5]], True, 0, True),
        ([[1]], [[0], [0], [1]], True, 0, True),
        ([[1]], [[0]], True, 0, False),
    ],
)
def test_how_close_results_must_be(source, artifact, random, rounding, agrees):
    job = {"case": (1, False, "ones"), "seconds": 60, "random": random, "limit_memory": False}
    seen = trial.observe(Replay(*source), SimpleNamespace(), job)
    verdict = trial.compare(
        Replay(*artifact), SimpleNamespace(), job | seen | {"rounding": rounding}
    )
    assert (verdict is None) == agrees


@pytest.mark.parametrize(
    ("with_garbage", "artifact", "agrees"),
    [
        ([[1, 1e13], [1, -1e13]], [1, 7], True),
        ([[1, math.nan], [1, 0]], [1, 7], True),
        ([[1, 1e13], [1, -1e13]], [2, 7], False),
        ([[1, 0], [1, 0]], [1, 7], False),
        ([[1.0000001, 0], [1, 0]], [5, 0], False),
    ],
)
def test_only_the_values_that_garbage_changes_are_excused(with_garbage, artifact, agrees):
    job = {"case": (1, False, "ones"), "seconds": 60, "random": False, "rounding": 0}
    job |= trial.observe(Replay([1, 0]), SimpleNamespace(), job) | {"seconds": 60}
    fills = []
    job["results"] = trial.find_undefined(
        Replay(*with_garbage), SimpleNamespace(), job, fills.append
    )
    assert fills == [0x55, None, 0xD5, None]
    assert (trial.compare(Replay(artifact), SimpleNamespace(), job) is None) == agrees


@pytest.mark.parametrize(
    "text",
    [
        "g(float[8] x) => (float[8] y) { y = RandomNormalLike(x) }",
        "g(float[0] x) => (float[0] y) { y = Neg(x) }",
        "g(float[1] x) => (seq(float[N]) y) { y = SequenceEmpty() }",
    ],
    ids=["random", "empty", "no tensor"],
)
def test_a_trial_that_compared_nothing_has_not_passed(cache, path, text):
    assert ortcache.lookup(save(parse(text), path), wait=True).state == "hit"
    assert "untried: it ran, but" in cli("explain", path).stdout


@systems.limits
def test_a_build_stops_once_its_output_exceeds_the_cap(cache, path, sabotage):
    cache.configure("store.max_size = '5M'")
    jobs = sabotage("none", 0)
    text = "g(float[1] x) => (float[1] y) { i = Cast<to=7>(x) c = Expand(v, n) y = Gather(c, i) }"
    save(parse(text, v=np.float32([1]), n=np.int64([10_000_000])), path)
    assert "exceeds store.max_size (5 MB)" in cli("build", path, code=1).stderr
    limits = [json.loads(line).get("max_file_bytes") for line in jobs.read_text().splitlines()]
    assert 5e6 < max(filter(None, limits)) < 5.1e6
