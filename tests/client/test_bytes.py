"""Models that are passed as bytes."""

import os
import sys
from pathlib import Path

import onnx
import onnxruntime as ort
import pytest
from google.protobuf.message import DecodeError

import ortcache
from ortcache._bookkeeping import reports
from ortcache._ort import describing
from ortcache._resolvers import copies, launch
from tests.support.graphs import external, layers, observe, plain, save, seeded, slow
from tests.support.harness import cli, cli_json, until
from tests.support.systems import WINDOWS


@pytest.fixture
def stored(cache, monkeypatch):
    monkeypatch.setenv("ORTCACHE_BYTES", "1")
    return lambda: sorted(cache.root.glob("bytes-v1/*"))


def state(made, **how):
    session = ortcache.session(made.SerializeToString(), **how)
    assert observe(session) == plain(made)
    return session.ortcache.state


def test_nothing_is_stored_unless_that_is_asked_for(cache, path):
    assert "ORTCACHE_BYTES=1" in ortcache.session(path.read_bytes(), wait=True).ortcache.reason
    code = (
        "import sys, onnxruntime as o; o.InferenceSession(open(sys.argv[1], 'rb').read(), wait=9)"
    )
    command = ("run", "--summary", "--", sys.executable, "-c", code, path)
    assert "bypassed" in cli(*command, env={"ORTCACHE_BYTES": "off"}).stderr
    assert not (cache.root / "bytes-v1").exists()
    assert [cli(*command).stderr.split()[1] for _ in range(2)] == ["built", "hit"]


def test_only_a_slow_model_gets_a_copy(cache, stored):
    assert (state(seeded(0)), stored()) == ("bypassed", [])
    assert state(slow(0)) == "building"
    until(lambda: cache.counter("builds"))
    session = ortcache.session(slow(0).SerializeToString())
    assert (session.ortcache.state, len(stored())) == ("hit", 1)
    session.set_providers(["CPUExecutionProvider"])
    assert observe(session) == plain(slow(0))
    cache.stop()
    assert state(slow(0)) == "hit"


def test_any_number_of_models_that_differ_in_one_byte_hit(cache, stored):
    for _ in range(2):
        for number in range(10):
            weights = (made := seeded(0)).graph.initializer[0]
            weights.raw_data = bytes([number]) + weights.raw_data[1:]
            assert state(made, wait=True) == "hit"
    assert len({file.name.rpartition("-")[0] for file in stored()}) == 1
    assert (len(stored()), cache.counter("builds")) == (10, 10)


@pytest.mark.parametrize("place", [0, 300_000, -1])
def test_copies_are_compared_to_their_ends(cache, stored, place):
    (folder := cache.root / "bytes-v1").mkdir(parents=True)
    model = bytes(700_001)
    for number in range(1, 4):
        (other := bytearray(model))[place] = number
        (folder / f"{copies._stem(model)}{number}.onnx").write_bytes(other)
    assert copies.find(str(cache.root), model) is None
    (same := folder / f"{copies._stem(model)}9.onnx").write_bytes(model)
    assert copies.find(str(cache.root), model)[0] == str(same)


def test_invalid_bytes_say_nothing_of_others_with_their_size_and_sample(cache, stored):
    good = seeded(0).SerializeToString()
    bad = next(
        changed
        for at in range(1, 20)
        if not is_model(changed := good[:at] + b"\xff" + good[at + 1 :])
    )
    assert copies._stem(bad) == copies._stem(good)
    assert ortcache.lookup(bad, wait=True).state == "failed"
    until(lambda: cli("gc") and not stored())
    assert ("not a complete model" in ortcache.lookup(bad).reason, stored()) == (True, [])
    assert state(seeded(0), wait=True) == "hit"


def is_model(data):
    try:
        onnx.load_from_string(data)
    except DecodeError:
        return False
    return True


@pytest.mark.parametrize("wait", [None, False])
@pytest.mark.parametrize("settings", [None, "build.min_saving = 1e-3"])
def test_a_cpu_session_does_not_wait_for_the_daemon(cache, stored, monkeypatch, wait, settings):
    started = []
    monkeypatch.setattr(launch, "start_daemon", lambda *_: started.append("waited"))
    monkeypatch.setattr(launch, "start_in_background", lambda *_: started.append("unwaited"))
    if settings:
        cache.configure(settings)
    assert (state(slow(0), wait=wait), len(stored()), started) == ("building", 1, ["unwaited"])


def test_the_first_session_of_all_starts_a_daemon_that_builds_it(cache, stored):
    assert (cache.root.exists(), state(slow(0), wait=False)) == (False, "building")
    until(lambda: cache.listens() and cache.counter("builds"))
    assert state(slow(0)) == "hit"


def test_without_a_daemon_what_may_be_refused_gets_no_copy(cache, stored, monkeypatch):
    monkeypatch.setattr(launch, "start_in_background", lambda *_: None)
    data, options = slow(0).SerializeToString(), ort.SessionOptions()
    with pytest.warns(UserWarning, match="cannot tell what was set"):
        monkeypatch.setattr(reports, "warn_once", reports.warn)
        session = ortcache.session(data, options, wait=False)
    assert (session.ortcache.reason, stored()) == (copies.UNJUDGED, [])


def test_the_daemon_deletes_a_copy_that_its_settings_forbid(cache, stored):
    cache.configure("store.max_size = '5k'")
    assert state(slow(0), wait=False) == "building"
    until(lambda: not stored())


def test_an_evicted_model_is_not_written_in_vain(cache, stored):
    cache.configure("build.min_saving = 0")
    assert state(seeded(0), wait=True) == "hit"
    (copy,) = stored()
    artifact_size = cache.status()["store"]["bytes"]
    until(lambda: cli("gc", "--max-size", "1") and not stored())
    # The only room in the store now goes to a pinned model, which nothing may displace.
    cli("pin", other := save(layers(1, 2, 3), cache.root.parent / "other.onnx"))
    cli("build", other)
    cap = cache.status()["store"]["bytes"] + artifact_size // 2
    cache.configure(f"build.min_saving = 0\nstore.max_size = {cap}")
    cli("gc")
    reason = ortcache.session(seeded(0).SerializeToString()).ortcache.reason
    assert ("was evicted" in reason, stored()) == (True, [])

    cache.configure("build.min_saving = 0")
    cli("gc")
    assert (state(seeded(0)), stored()) == ("building", [copy])
    until(lambda: cache.counter("builds") == 3)
    assert state(seeded(0)) == "hit"


def test_a_damaged_copy_is_not_believed(cache, stored):
    assert state(seeded(0), wait=True) == "hit"
    save(seeded(1), stored()[0])
    assert state(seeded(0), wait=True) == "hit"


def start_daemon(cache, monkeypatch, *, through_symlink):
    """The app may reach the daemon's cache folder by another path."""
    cli("daemon", "start")
    if through_symlink:
        (link := cache.root.with_name("link")).symlink_to(cache.root)
        monkeypatch.setenv("ORTCACHE_DIR", str(link))


SPELLINGS = pytest.mark.parametrize("through_symlink", [False] if WINDOWS else [False, True])


@SPELLINGS
def test_it_is_never_pushed(cache, stored, tmp_path, monkeypatch, through_symlink):
    cache.configure(f"[remote]\nurl = 'file://{tmp_path}/shared'\nupload = true")
    start_daemon(cache, monkeypatch, through_symlink=through_symlink)
    assert state(seeded(0), wait=True) == "hit"
    copy = next(Path(os.environ["ORTCACHE_DIR"]).glob("bytes-v1/*"))
    assert "never shared" in cli("push", copy, code=1).stderr
    cache.stop()
    assert not (tmp_path / "shared").exists()


@SPELLINGS
def test_a_copy_stays_while_it_has_an_artifact(cache, stored, monkeypatch, through_symlink):
    start_daemon(cache, monkeypatch, through_symlink=through_symlink)
    assert state(seeded(0), wait=True) == "hit"
    os.utime(copy := stored()[0], (0, 0))
    cli("gc")
    assert copy.exists()
    cli("rm", copy)
    assert not stored()


def test_an_evicted_copy_returns_only_if_it_fits_beside_its_artifact(cache, stored):
    assert state(seeded(0), wait=True) == "hit"
    (copy,) = stored()
    params = {"ask": describing.describe(None, None, None, {}), "name": copy.name}
    params["size"], artifact_size = copy.stat().st_size, cache.status()["store"]["bytes"]
    until(lambda: cli("gc", "--max-size", "1") and not stored())
    cli("pin", other := save(seeded(1), cache.root.parent / "other.onnx"))
    cli("build", other)
    cap = cache.status()["store"]["bytes"] + artifact_size + params["size"] // 2
    cache.configure(f"store.max_size = {cap}")
    cli("gc")
    # A session with another provider asks before its load, and so sends no load time.
    assert "was evicted" in cache.call("keep", **params)["reason"]
    assert cache.call("keep", **params, wait=True)["reason"] is None


@pytest.mark.parametrize("command", ["gc", "rm", "clear"])
def test_the_copy_goes_with_its_artifact(cache, stored, command):
    assert state(layers(1), wait=True) == "hit"
    assert cli_json("status")["overhead_bytes"] > stored()[0].stat().st_size
    more = {"gc": ["--max-size", "1"], "rm": stored(), "clear": ["--yes"]}[command]
    until(lambda: cli(command, *more) and not stored())


def test_what_cannot_be_served_gets_no_copy(cache, stored):
    (options := ortcache.SessionOptions()).add_session_config_entry("of.a.later.release", "1")
    assert state(seeded(0), sess_options=options, wait=True) == "bypassed"
    cache.configure("[store]\nmax_size = '5k'")
    cli("gc")
    assert "max_size" in ortcache.lookup(seeded(0).SerializeToString()).reason
    assert not stored()
    for data in (b"", b"no model at all"):
        with pytest.raises(Exception) as ours:
            ortcache.session(data, wait=True)
        with pytest.raises(ours.type):
            ort.InferenceSession(data)


def test_data_beside_the_working_folder_is_left_to_ort(cache, stored, path, monkeypatch):
    monkeypatch.chdir(save(external(seeded(0)), path).parent)
    options = ortcache.SessionOptions()
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", os.getcwd()
    )
    session = ortcache.session(path.read_bytes(), options, wait=True)
    assert (session.ortcache.state, observe(session)) == ("bypassed", plain(path))
    assert ortcache.lookup(path.read_bytes(), wait=True).state == "failed"
    until(lambda: cli("gc") and not stored())
    assert ("external data" in ortcache.lookup(path.read_bytes()).reason, stored()) == (True, [])
