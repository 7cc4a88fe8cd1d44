"""Default sessions get only what measures better than the source, and the figures are truthful."""

import sys
import time

import pytest

import ortcache
from ortcache._ort import loader
from tests.support import costs, systems
from tests.support.graphs import biases, layers, observe, plain, save, seeded
from tests.support.harness import app, cli, cli_json, run

LOAD = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1])"


@pytest.fixture
def measures(cache, tmp_path, monkeypatch):
    def set_seconds(**seconds):
        cache.configure("build.min_saving = 0")
        monkeypatch.setenv("PYTHONPATH", str(costs.fake(tmp_path, **seconds)))
        cli("daemon", "start")

    return set_seconds


def default_session(path):
    session = ortcache.session(path)
    assert observe(session) == plain(path)
    return session.ortcache


@pytest.mark.parametrize(("source_seconds", "options_help"), [(0.5, True), (2, False)])
def test_what_gains_nothing_is_not_kept_or_built_again(
    cache, path, measures, monkeypatch, source_seconds, options_help
):
    measures(plain=1, source=source_seconds, artifact=0.5 if options_help else 2)
    cli("run", "--wait", "--", sys.executable, "-c", LOAD, path)
    cli("daemon", "restart")
    used, load = [], loader.Loader.load_source
    monkeypatch.setattr(
        loader.Loader, "load_source", lambda *a, **k: (used.append(a[2]), load(*a, **k))
    )
    found = default_session(path)
    assert (found.state, "a plain session 1 s of CPU" in found.reason) == ("bypassed", True)
    assert ("session.prepack.enable_parallel" in str(used)) == options_help
    assert (cache.folders(), cache.staged(), cache.counter("builds")) == ([], [], 1)
    assert found.reason in cli("explain", path).stdout
    assert f"skipped  {path}" in cli("status").stdout
    assert ortcache.session(path, wait=True).ortcache.state == "hit"
    assert default_session(path).state == ("hit" if options_help else "bypassed")


def test_a_slower_artifact_serves_only_those_who_insist(cache, path, measures):
    measures(plain=1, source=1, artifact=2.5)
    for _ in ("built", "measured again"):
        assert "slower than the model" in cli("build", path).stdout
    assert "default sessions load the model itself" in cache.model(path)["reason"]
    assert "loads more slowly" in default_session(path).reason
    assert ortcache.session(path, wait=False).ortcache.state == "hit"
    assert "the artifact 2.5 s of CPU" in cli("explain", path).stdout
    measured = cli_json("explain", path)["recipes"][0]["measured"]
    assert (measured["verdict"], measured["artifact"]["cpu_seconds"]) == ("slower", 2.5)
    cache.stop()
    assert default_session(path).state != "hit"


def test_a_busy_machine_does_not_turn_time_saved_into_a_loss(cache, path, measures, monkeypatch):
    measures(plain=1, source=1, artifact=0.1)
    cli("build", path)
    cpu_before = time.thread_time()
    with monkeypatch.context() as patch:
        patch.setattr(loader.Loader, "_set", waiting_for_a_core(loader.Loader._set))
        assert ortcache.session(path).ortcache.state == "hit"
    saved = cache.status()["seconds_saved"]
    assert 1 - (time.thread_time() - cpu_before) - 0.2 <= saved <= 1
    # Earlier clients go by the clock.
    cache.call("loaded", path=str(path), key=cli_json("ls")["key"], saved=-5.0)
    assert cache.status()["seconds_saved"] == saved


def test_one_slow_plain_load_does_not_inflate_the_time_saved(cache, path, measures):
    measures(plain=3, source=1, artifact=0.1)
    cli("build", path)
    assert cli_json("ls")["plain_seconds"] == 1


def waiting_for_a_core(function):
    return lambda *arguments, **more: (time.sleep(0.4), function(*arguments, **more))


def test_models_that_are_skipped_do_not_lower_the_hit_rate(cache, path, models):
    cache.configure("build.min_saving = '1h'")
    cli("build", path)
    quick = save(seeded(1, width=64), models / "quick.onnx")
    for model in (path, quick, quick):
        ortcache.session(model)
    status, shown = cache.status(), cli("status").stdout
    assert (status["counters"]["misses"], status["miss_reasons"]) == (2, {"small": 2})
    assert (status["totals"], status["skipped_models"]) == ({"ready": 1, "bypassed": 1}, 1)
    assert "1 of 1 lookup (100%)" in shown
    assert "skipped   2 small" in shown
    assert "1 ready, 1 skipped" in shown
    assert "misses" not in shown


def test_the_setting_for_prepacked_weights(cache, path):
    """Packed, these weights are too large a share of the model to be stored by default."""
    save(layers(1, 2, 3), path)
    for setting, is_packed in (
        ("auto", False),
        ("Always", True),
        ("never", False),
        ("auto", False),
    ):
        cache.configure(f"build.prepacked_weights = '{setting}'")
        cli("build", path)
        found = ortcache.session(path, wait=True).ortcache
        assert (b"prepacked" in found.artifact.read_bytes()) == is_packed
    assert cache.counter("builds") == 3
    cache.configure("build.prepacked_weights = 'often'")
    assert "always" in cli("build", path, code=1).stderr


COUNT_MAPPINGS = """import ctypes, json, mmap, sys, ortcache
count = lambda: len(open("/proc/self/maps").readlines())
pages = int(open("/proc/sys/vm/max_map_count").read()) * int(sys.argv[2]) // 100
ortcache.lookup(sys.argv[1])
area = mmap.mmap(-1, (pages + 1) * mmap.PAGESIZE)
start, libc = ctypes.addressof(ctypes.c_char.from_buffer(area)), ctypes.CDLL(None)
for page in range(0, pages, 2):
    libc.mprotect(ctypes.c_void_p(start + page * mmap.PAGESIZE), mmap.PAGESIZE, mmap.PROT_READ)
before, session = count(), ortcache.session(sys.argv[1], wait=True)
print(json.dumps([session.ortcache.state, session.ortcache.reason, count() - before]))"""


@systems.mappings
def test_many_small_tensors_take_few_mappings(cache, path):
    save(biases(500, width=192), path)
    assert observe(ortcache.session(path, wait=True)) == plain(path)
    state, _, mappings = app(sys.executable, COUNT_MAPPINGS, path, 0)
    assert (state, mappings < 250) == ("hit", True)


@systems.mappings
@pytest.mark.parametrize(("percent", "expected"), [(30, "hit"), (80, "bypassed")])
def test_a_process_near_its_limit_of_mappings(cache, path, percent, expected):
    cli("build", path)
    state, reason, _ = app(sys.executable, COUNT_MAPPINGS, path, percent)
    assert (state, "limit of memory mappings" in str(reason)) == (expected, expected != "hit")


@pytest.mark.parametrize("flags", [["--summary"], ["--python-only", "--summary", "--"]])
def test_a_summary_imports_neither_typer_nor_the_daemon(flags):
    command = (sys.executable, "-X", "importtime", "-m", "ortcache.cli", "run", *flags)
    imported = run(*command, sys.executable, "-c", "pass").stderr
    assert "no session was seen" in imported
    assert not [name for name in ("typer", "rich", "ortcache.daemon") if f" {name}" in imported]
