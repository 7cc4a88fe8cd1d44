"""The first app after a boot, and default sessions, which cause only the work that pays."""

import json
import os
import shutil
import sys

import onnxruntime as ort
import pytest

import ortcache
from ortcache._resolvers import launch
from ortcache.store.paths import StorePaths
from tests.support.graphs import layers, observe, plain, save, seeded, slow
from tests.support.harness import cli, cli_json, until


@pytest.fixture
def starts(monkeypatch):
    """How the daemon would have been started: a session waited for it, or did not."""
    seen = []

    def waited(root, listens, wait):
        seen.append("waited")
        raise ortcache._common.protocol.Unreachable("it is not started in this test")

    monkeypatch.setattr(launch, "start_daemon", waited)
    monkeypatch.setattr(launch, "start_in_background", lambda *_: seen.append("unwaited"))
    return seen


def options(entries=(), **attributes):
    made = ortcache.SessionOptions()
    for name, value in attributes.items():
        setattr(made, name, value)
    for name in entries:
        made.add_session_config_entry(name, "1")
    return made


def test_a_stored_model_hits_with_no_daemon_which_then_learns_of_it(cache, models):
    cli("build", path := save(layers(0, 1), models / "m.onnx"))
    cache.stop()
    session = ortcache.session(path)
    assert (session.ortcache.state, observe(session)) == ("hit", plain(path))
    assert cli_json("status")["daemon"]["running"]
    assert (cache.counter("hits"), cli_json("ls")["hits"]) == (1, 1)
    assert cache.call("gc", max_size=0)["spared"] == 1


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_record_serves_what_the_daemon_would_and_in_the_same_way(
    cache, path, starts, monkeypatch
):
    basic = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    ways = [
        {},
        {"providers": ["CUDAExecutionProvider", "CPUExecutionProvider"]},
        {"providers": ort.get_available_providers()},
        {"providers": [("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]},
        {"sess_options": options(["session.intra_op.allow_spinning"], intra_op_num_threads=1)},
        {"sess_options": options(graph_optimization_level=basic)},
        {"sess_options": options(["session.disable_prepacking"])},
        {"sess_options": options(["session.future"])},
        {"disabled_optimizers": ["ConstantFolding"]},
    ]
    cli("build", path)
    cache.stop()
    alone = [ortcache.session(path, **way).ortcache for way in ways]
    assert [found.state == "hit" for found in alone] == [True] * 5 + [False] * 4
    with monkeypatch.context() as patch:
        patch.setenv("ORT_SOMETHING_NEW", "1")
        assert ortcache.session(path).ortcache.state != "hit"
    assert set(starts) == {"unwaited"}
    cli("daemon", "start")
    for way, found in zip(ways[:5], alone, strict=False):
        told = ortcache.lookup(path, **way)
        assert (told.artifact, told.load_options) == (found.artifact, found.load_options)


@pytest.mark.parametrize("what", ["model", "tensor", "graph", "cpu", "record"])
def test_anything_that_differs_is_a_miss_that_does_not_wait(cache, models, starts, what):
    cli("build", path := save(layers(0), models / "m.onnx"))
    cache.stop()
    (record,) = cache.root.glob("ready-v1/*")
    if what == "model":
        before = path.stat()
        os.utime(save(layers(1), path), ns=(before.st_atime_ns, before.st_mtime_ns))
    elif what == "cpu":
        changed = json.loads(record.read_text())
        changed["entries"][0]["toolchain"]["toolchain.cpu"] = "another"
        record.write_text(json.dumps(changed))
    else:
        glob = {"tensor": "tensors-v1/*.tensor", "graph": "tensors-v1/*.onnx", "record": "ready*/*"}
        (file := next(cache.root.glob(glob[what]))).chmod(0o600)
        file.write_bytes(bytes(file.stat().st_size))
    session = ortcache.session(path)
    assert (session.ortcache.artifact, observe(session), starts) == (
        None,
        plain(path),
        ["unwaited"],
    )


def test_the_daemon_is_asked_about_a_store_that_was_copied_or_an_app_that_died(
    cache, make_cache, path
):
    key = cache.call("build", path=str(path), wait=True)["key"]
    cache.stop()
    shutil.copytree(cache.root, (copy := make_cache("copy")).root)
    with copy.current():
        assert ortcache.session(path).ortcache.artifact.is_relative_to(copy.root)
    (cache.root / "first-runs-v1" / f"{key}.{1 << 40}.0").mkdir()
    assert "an app died" in ortcache.session(path).ortcache.reason
    cache.stop()
    assert ortcache.session(path).ortcache.state != "hit"


def test_a_miss_with_no_daemon_is_built_all_the_same(cache, models):
    path = save(slow(0), models / "m.onnx")
    assert ortcache.session(path).ortcache.state == "building"
    cache.await_build(path, 1)
    assert ortcache.session(path).ortcache.state == "hit"
    assert cache.status()["miss_reasons"] == {"new": 1}


def test_a_start_that_failed_unseen_is_the_next_sessions_reason(cache, path):
    cache.configure("build.jobs = 'many'")
    ortcache.session(path)
    launch.await_start(str(cache.root))
    found = ortcache.session(path).ortcache
    assert (found.state, "build.jobs" in found.reason) == ("bypassed", True)


def test_a_store_whose_first_daemon_failed_is_not_worth_waiting_for(cache, path, starts):
    StorePaths().create()
    ortcache.session(path)
    assert starts == ["unwaited"]


def test_a_default_session_has_nothing_read_or_built_that_would_not_pay(cache, models):
    cli("daemon", "start")
    paths = [save(seeded(seed), models / f"{seed}.onnx") for seed in range(5)]
    for path in paths:
        found = ortcache.session(path).ortcache
        assert (found.state, "build.min_saving" in found.reason) == ("bypassed", True)
    status = cache.status()
    assert (status["totals"], status["miss_reasons"]) == ({"bypassed": 5}, {"small": 5})
    assert (status["counters"]["hashed_bytes"], cache.workers()) == (0, [])
    assert "build.min_saving" in cli("explain", paths[0]).stdout

    # These are explicit.
    assert ortcache.session(paths[0], wait=False).ortcache.state == "building"
    assert ortcache.lookup(paths[1]).state == "building"
    until(lambda: cache.counter("builds") == 2)
    assert ortcache.session(paths[0]).ortcache.state == "hit"
    paths[2].unlink()
    until(lambda: not cache.model(paths[2]))
    cache.configure("build.min_saving = 0")
    cache.status()
    assert ortcache.session(paths[3]).ortcache.state == "building"
    cache.await_build(paths[3], 3)


def test_a_loop_over_tiny_models_builds_nothing_and_misses_no_hit(cache, models):
    cli("build", built := save(seeded(0), models / "built.onnx"))
    for seed in range(1, 21):
        assert ortcache.session(save(seeded(seed), models / f"{seed}.onnx")).ortcache.reason
    assert (cache.status()["miss_reasons"], cache.counter("builds")) == ({"small": 20}, 1)
    assert ortcache.session(built).ortcache.state == "hit"


@pytest.mark.parametrize("written", ["9e-3", "0.000_9", "'1 ms'"])
def test_only_the_daemon_reads_min_saving(cache, models, written):
    cache.configure(f"build = {{ min_saving = {written} }}")
    path = save(slow(0), models / "m.onnx")
    assert ortcache.session(path).ortcache.state == "building"
    cache.await_build(path, 1)


def test_a_copy_of_a_slow_model_hits_at_once(cache, models):
    cli("build", path := save(slow(0), models / "m.onnx"))
    assert ortcache.session(shutil.copy(path, models / "copy.onnx")).ortcache.state == "hit"


def test_what_the_client_passes_by_is_counted_and_starts_no_daemon(cache, path):
    code = "import sys, onnxruntime as o; o.InferenceSession(open(sys.argv[1], 'rb').read())"
    off = {"ORTCACHE_BYTES": "0"}
    for count in (1, 2):
        cli("run", "--", sys.executable, "-c", code, path, env=off)
        status = cli_json("status")
        assert (status["miss_reasons"], status["daemon"]["running"]) == (
            {"bypassed": count},
            count > 1,
        )
        cli("daemon", "start")
