"""A caller that has asked to wait outlasts a slow daemon, and one that has not does not."""

from concurrent.futures import ThreadPoolExecutor

import ortcache
from ortcache._resolvers import connection, launch
from tests.support.harness import cli, until

# Holds the daemon at the import of its main module, with the lock taken, while "closed" exists.
SLOW_START = """import os, sys, time
def hold(event, arguments):
    if event == "import" and arguments[0] == "ortcache.daemon.engine":
        while os.path.exists(os.path.dirname(__file__) + "/closed"):
            time.sleep(0.01)
if "ortcache.daemon" in sys.orig_argv:
    sys.addaudithook(hold)
"""
# Likewise holds each look at a model, which sends no heartbeat.
SLOW_ANSWER = """import os, sys, time
stat = os.stat
def slow(path, *args, **kwargs):
    while str(path).endswith("model.onnx") and os.access(os.path.dirname(__file__) + "/closed", 0):
        time.sleep(0.01)
    return stat(path, *args, **kwargs)
if "ortcache.daemon" in sys.orig_argv:
    os.stat = slow
"""


def test_an_explicit_wait_outlasts_a_slow_start(cache, path, customize, monkeypatch):
    (closed := customize(SLOW_START) / "closed").touch()
    monkeypatch.setattr(launch, "START_SECONDS", 0.1)
    with ThreadPoolExecutor() as pool:
        try:
            waiting = pool.submit(ortcache.session, path, wait=True)
            until(cache.pid)
            assert "did not answer within 0.1 s" in ortcache.lookup(path).reason
            assert not waiting.done()
        finally:
            closed.unlink()
        assert waiting.result().ortcache.state == "hit"
    assert cache.counter("builds") == 1


def test_an_explicit_wait_outlasts_a_slow_answer(cache, path, customize, monkeypatch):
    closed = customize(SLOW_ANSWER) / "closed"
    cli("build", path)
    closed.touch()
    silences, is_running = [], connection._is_running

    def release_after_a_silence():
        silences.append(True)
        closed.unlink(missing_ok=True)
        return is_running()

    monkeypatch.setattr(connection, "_is_running", release_after_a_silence)
    try:
        assert ortcache.session(path, wait=True).ortcache.state == "hit"
    finally:
        closed.unlink(missing_ok=True)
    assert silences
