"""An app that dies in its first run on an artifact is spared that artifact at its next start."""

import platform
import re
import signal
import sys

import onnxruntime as ort
import pytest

import ortcache
from ortcache.daemon.crashes import judge
from tests.support import systems
from tests.support.awkward import parse
from tests.support.graphs import observe, plain, rand, save
from tests.support.harness import cli, run

# Before that, an app that has been reaped has died of an unknown cause.
TELLS_THE_CAUSE = [int(part) for part in re.findall(r"\d+", platform.release())[:2]] >= [6, 15]
# It runs for as long as its input says.
LOOP = """g(float[1,32] x, int64 n) => (float[1,32] y) { y = Loop(n, "", x) <
    body = b(int64 i, bool c, float[1,32] a) => (bool d, float[1,32] e) {
    d = Identity(c) e = MatMul(a, w) }> }"""
APP = """import os, sys, threading, time, numpy as np, ortcache
path, number, how = sys.argv[1], int(sys.argv[2]), sys.argv[3]
if how == "with few descriptors":
    import onnxruntime, resource
    resource.setrlimit(resource.RLIMIT_NOFILE, (20, 20))
session = ortcache.session(path)
assert session.ortcache.state == "hit"
feed = {"x": np.ones((1, 32), "f"), "n": np.array(1)}
if how == "later run":
    session.run(None, feed)
elif how == "forked" and (child := os.fork()):
    os._exit(os.waitpid(child, 0)[1] != number)
elif how == "with the daemon":
    daemon = ortcache._resolvers.connection.call("status")["daemon"]["pid"]

def end():
    before = time.process_time()
    while time.process_time() < before + 0.2:
        time.sleep(0.01)
    if how == "with the daemon":
        os.kill(daemon, 9)
    os.kill(os.getpid(), number)

threading.Thread(target=end).start()
feed["n"] = np.array(1 << 60)
if how == "binding":
    binding = session.io_binding()
    [binding.bind_cpu_input(*item) for item in feed.items()], binding.bind_output("y")
    session.run_with_iobinding(binding)
session.run(None, feed)"""


@pytest.fixture
def path(cache, path):
    cli("build", save(parse(LOOP, w=rand(0)), path))
    return path


def die(path, number, how=""):
    run(
        sys.executable,
        "-W",
        "ignore",
        "-c",
        APP,
        path,
        int(number),
        how,
        code=0 if how == "forked" else -number,
    )


@pytest.mark.parametrize(
    "how", ["run", "binding", "forked", "with the daemon", "with few descriptors"]
)
@systems.signals
def test_later_starts_get_a_plain_session_and_the_reason(cache, path, how):
    die(path, signal.SIGSEGV, how)
    for _ in ("at once", "after a restart"):
        found = ortcache.session(path, wait=True).ortcache
        assert (found.state, "in its first run on the artifact" in found.reason) == ("failed", True)
        assert cache.state(path) == "failed"
        assert "SIGSEGV" in found.reason or how == "with the daemon" or not TELLS_THE_CAUSE
        cache.stop()
    assert "crashed: an app" in cache.history(path)
    cli("build", path)
    assert (ortcache.lookup(path).state, cache.counter("builds")) == ("hit", 1)


@systems.signals
def test_a_crash_in_a_later_run_is_not_blamed_on_the_artifact(cache, path):
    die(path, signal.SIGSEGV, "later run")
    assert ortcache.lookup(path).state == "hit"


@pytest.mark.parametrize(
    ("call", "hold_up", "steps"),
    [
        ("mkdir", "plain(name), at_exit.set()", 1 << 60),
        ("mkdir", "plain(name), at_exit.set(), time.sleep(0.3)", 1 << 60),
        ("mkdir", "at_exit.set(), time.sleep(0.3), plain(name)", 1 << 60),
        ("rmdir", "at_exit.set(), time.sleep(1 << 20)", 1),
    ],
    ids=["in the run", "after the mkdir", "before the mkdir", "before the rmdir"],
)
def test_an_exit_beside_a_first_run_in_the_background_is_no_death(
    cache, path, call, hold_up, steps
):
    code = f"""import sys, threading, time, numpy as np, ortcache
from ortcache._bookkeeping import holds
session, at_exit, plain = ortcache.session(sys.argv[1]), threading.Event(), holds.{call}
holds.{call} = lambda name: plain(name) if at_exit.is_set() else ({hold_up})
feed = {{"x": np.ones((1, 32), "f"), "n": np.array({steps})}}
threading.Thread(target=session.run, args=(None, feed), daemon=True).start()
at_exit.wait()
sys.exit(3)"""
    run(sys.executable, "-c", code, path, code=None)
    assert ortcache.lookup(path).state == "hit"


@pytest.mark.parametrize(("number", "how"), [(9, ""), (signal.SIGTERM, "forked")])
@systems.signals
def test_a_kill_does_not_switch_the_cache_off(cache, path, number, how):
    die(path, number, how)
    found = ortcache.lookup(path)
    assert found.state == "hit" or (not TELLS_THE_CAUSE and "an app died" in found.reason)


def test_runs_cost_nothing_once_each_session_has_run(cache, models):
    code = """import sys, numpy as np, onnxruntime as ort, ortcache
native = ort.capi._pybind_state.InferenceSession
before = dict(vars(native))
session = ortcache.session(sys.argv[1], wait=True)
assert dict(vars(native)) != before
session.run(None, {"x": np.ones((1, 32), "f"), "n": np.array(1)})
assert dict(vars(native)) == before"""
    run(sys.executable, "-c", code, save(parse(LOOP, w=rand(0)), models / "loop.onnx"))
    assert not list((cache.root / "first-runs-v1").iterdir())


def test_a_first_run_that_raises_leaves_no_mark(cache, models):
    source = save(parse("g(float[2,32] x) => (float[2,32] y) { y = Relu(x) }"), models / "r.onnx")
    session = ortcache.session(source, wait=True)
    with pytest.raises(ort.capi._pybind_state.InvalidArgument):
        session.run(None, {"x": rand(0, 3, 3)})
    assert not list((cache.root / "first-runs-v1").iterdir())
    assert observe(session) == plain(source)


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        (-signal.SIGSEGV, "app crashed"),
        (128 + signal.SIGILL, "app crashed"),
        (-signal.SIGTERM, None),
        (0, None),
        (1, "app died"),
        (None, "app died"),
    ],
)
@systems.signals
def test_what_an_exit_code_means(code, kind):
    assert (judge(code) or [None])[0] == kind
