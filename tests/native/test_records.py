"""Native apps while no daemon runs, as after a boot. None comes up, so each hit is a record's."""

import json
import os
import shutil

import pytest

from ortcache._bookkeeping import holds
from ortcache._common import paths
from tests.native.clients import CLIENTS
from tests.support import native
from tests.support.graphs import external, layers, save, seeded
from tests.support.harness import cli, cli_json, run, tool, until

PYTHON_APP = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1])"
NO_DAEMON = {paths.DAEMON_PYTHON: shutil.which("true")}


@pytest.fixture
def states(apps, cache, tmp_path):
    def of_sessions(*sessions, client="c", **env):
        found = apps.states(client, tmp_path, sessions, cache.env | NO_DAEMON | env)
        until(lambda: not paths.is_locked(str(cache.root)))
        return [state for state, _ in found]

    return of_sessions


@pytest.mark.parametrize("builder", CLIENTS)
def test_one_record_serves_both_clients(apps, cache, states, path, tmp_path, builder):
    sessions = (f"path={path}", f"bytes={path}")
    cli("daemon", "start")
    until(lambda: states(*sessions, client=builder) == ["hit"] * 2)
    until(lambda: len(os.listdir(cache.root / paths.READY)) == 2)
    hits = cache.counter("hits")
    cache.stop()
    for client in CLIENTS:
        assert states(*sessions, client=client) == ["hit"] * 2
    cli("daemon", "start")
    assert cli_json("status")["counters"]["hits"] == hits + 4


def test_a_record_serves_only_what_the_daemon_would(cache, states, path, tmp_path):
    cli("build", save(external(layers(1)), path), "--python", tool("native-apps"))
    cli("run", "--require-hit", "--", tool("native-apps"), "-c", PYTHON_APP, path)
    cache.stop()
    session, (record,) = f"path={path}", (cache.root / paths.READY).iterdir()
    assert states(session, ORT_DYLIB_PATH="/x") == ["hit"]
    assert states(session, ORT_NEW="1") == ["building"]
    text = record.read_text()
    for change in ({"version": "0.2.0"}, {"store": [1, 2, 2]}, {"path": "/x"}, {"model": []}):
        record.write_text(json.dumps(json.loads(text) | change))
        assert states(session) == ["building"], change
    record.write_text(text)

    # A marker counts as a crash unless its process still runs, as this one does.
    reply = json.loads(text)["entries"][0]["reply"]
    holds.join(reply["holds"])
    for token, expected in ((holds.token(), "hit"), (holds.token() + 1, "building")):
        os.mkdir(marker := f"{reply['marks']}/{reply['key']}.{token}.0")
        assert states(session) == [expected]
        os.rmdir(marker)

    cache.root.chmod(0o777)
    assert states(session) != ["hit"]
    cache.root.chmod(0o700)
    assert states(session) == ["hit"]
    save(external(layers(2)), tmp_path / "newer/model.onnx")
    shutil.copy2(tmp_path / "newer/model.data", path.parent)
    assert states(session) == ["building"]


def test_a_hit_is_right_is_checked_and_starts_the_daemon(app, cache, path):
    steps = ("level=1", f"path={save(seeded(1), path)}")
    app(*steps), app(*steps)
    cache.stop()
    done = cli("run", "--summary", "--", *app.command(*steps), env={"ORTCACHE_LOG": "-"})
    assert done.stdout == run(*app.command(*steps)).stdout
    assert "from the ready records: hit" in done.stderr
    until(cache.listens)
    cache.stop()
    for file in cache.root.rglob("*model-*.onnx"):
        file.write_bytes(b"damaged")
    done = cli("run", "--summary", "--", *app.command(*steps))
    assert done.stdout == run(*app.command(*steps)).stdout
    assert native.sessions_in(done.stderr)[0][0] != "hit"
    until(cache.listens)
