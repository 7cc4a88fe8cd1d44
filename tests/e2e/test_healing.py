"""No state stays wrong: each fault is noticed, mended and reported."""

import contextlib
import json
import os
import re
import shutil
import sqlite3
import sys
import sysconfig
import venv
from pathlib import Path

import psutil
import pytest

import ortcache
from ortcache.store import artifacts
from tests.daemon.test_server import exchange, request
from tests.support import systems
from tests.support.graphs import observe, plain, save, seeded
from tests.support.harness import ORTCACHE, cli, cli_json, freeze, run, until


def check_hit(path):
    session = ortcache.session(path, wait=True)
    assert (session.ortcache.reason, observe(session)) == (None, plain(path))


def mended():
    return " ".join(f["text"] for f in cli_json("doctor")["findings"] if f["check"] == "mended")


def edit_index(cache, statement):
    cache.stop()
    with contextlib.closing(sqlite3.connect(cache.root / "index.sqlite3")) as index, index:
        assert index.execute(statement).rowcount
    # Or the sessions would serve themselves, and never meet the index.
    cli("daemon", "start")


def test_metadata_that_is_not_utf8_spoils_no_twin(cache, models, path):
    made = seeded(0)
    made.doc_string = "cafX"
    (latin := models / "latin.onnx").write_bytes(
        made.SerializeToString().replace(b"cafX", b"caf\xe9")
    )
    cli("build", latin)
    check_hit(path)
    assert cache.counter("builds") == 1


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE models SET metadata = 'ffff' || substr(metadata, 5)",
        "UPDATE models SET weights = (SELECT max(weights) FROM models)",
        "UPDATE models SET metadata = 'ffff' || substr(metadata, 5), traits = '[]'",
        "UPDATE artifacts SET folder = (SELECT max(folder) FROM artifacts)",
        "UPDATE artifacts SET kind = 'context'",
        "UPDATE artifacts SET files = '{}'",
    ],
)
def test_a_row_that_disagrees_with_its_file(cache, models, statement):
    paths = [save(seeded(seed), models / f"{seed}.onnx") for seed in range(2)]
    cli("build", models)
    edit_index(cache, statement)
    for path in paths:
        check_hit(path)
    assert cache.counter("builds") == 2
    assert mended() or "mended" in cache.history(paths[0])


@pytest.mark.parametrize("table", ["asks", "plans", "probes"])
def test_a_remembered_document_that_makes_no_sense(cache, path, table):
    cli("build", path)
    edit_index(cache, f"""UPDATE {table} SET body = '{{"python": "/", "odd": 1}}'""")
    cli("build", save(seeded(1), path))
    cli("explain", path), cli("doctor")
    check_hit(path)


@pytest.mark.parametrize(
    ("when", "pattern", "damage"),
    [
        ("running", "}$", ""),
        ("stopped", "}$", ""),
        ("stopped", '"graph"', '"Xraph"'),
        ("stopped", r'"model-[^]]*],', ""),
    ],
)
def test_a_damaged_manifest(cache, path, when, pattern, damage):
    cli("build", path)
    if when == "stopped":
        cache.stop()
    manifest = cache.folders()[0] / "manifest.json"
    manifest.write_text(re.sub(pattern, damage, manifest.read_text()))
    check_hit(save(seeded(0, date="later"), path))
    assert (cache.counter("builds"), "manifest" in mended()) == (1, True)
    edit_index(cache, "DELETE FROM artifacts")
    assert cli_json("verify")["checked"] == 1


@pytest.mark.parametrize(
    ("damaged", "text"),
    [
        ("watched-v1.json", None),
        ("watched-v1.json", '{"/": [{"providers": [1]}]}'),
        ("*watched-v1.json", ""),
    ],
)
def test_a_damaged_list_of_watched_folders(cache, models, path, damaged, text):
    cli("watch", models)
    cache.stop()
    for file in cache.root.glob(damaged):
        file.unlink() if text is None else file.write_text(text)
    expected = [] if "*" in damaged else [str(models)]
    assert [root["path"] for root in cli_json("status")["watched"]] == expected
    check_hit(path)
    assert [root["path"] for root in cache.status()["watched"]] == expected
    assert "list of watched folders" in mended()
    assert "list of watched folders" in cli("status").stdout


def test_an_artifact_that_apps_cannot_load(cache, path):
    graph = ortcache.lookup(path, wait=True).artifact
    graph.chmod(0o600)
    graph.write_bytes(graph.read_bytes().replace(b"MatMul", b"MatMol"))
    manifest = json.loads((graph.parent / "manifest.json").read_text())
    manifest["files"][graph.name][1] = artifacts.checksum(graph)
    (graph.parent / "manifest.json").write_text(json.dumps(manifest))
    edit_index(cache, "DELETE FROM artifacts")
    assert "did not load" in ortcache.session(path, wait=True).ortcache.reason
    cache.await_build(path, 2)
    check_hit(path)
    assert "its artifact was unsound" in cache.history(path)


def test_one_that_passes_its_checks_again_is_kept(cache, path):
    found = cache.call("lookup", path=str(path), wait=True)
    cache.call("loaded", path=str(path), key=found["key"], error="out of device memory")
    until(lambda: "checked" in cache.history(path))
    assert (str(ortcache.lookup(path).artifact), cache.counter("builds")) == (found["artifact"], 1)


@pytest.mark.parametrize(
    "when", ["idle", pytest.param("compiling", marks=systems.unix("only its time-out ends it"))]
)
def test_a_stuck_worker(cache, path, gate, when):
    if when == "idle":
        gate.open()
        ortcache.lookup(path, wait=True)
        stuck = cache.workers()
        save(seeded(1), path)
    else:
        ortcache.lookup(path)
        stuck = [psutil.Process(gate.await_arrival())]
    for worker in stuck:
        # An idle worker may just be ending by itself.
        with contextlib.suppress(psutil.NoSuchProcess):
            freeze(worker)
    (gate.folder / "closed").unlink(missing_ok=True)
    until(lambda: ortcache.lookup(path).state == "hit")
    until(lambda: not set(stuck) & set(cache.workers()))
    assert when == "idle" or "stuck" in mended()


@systems.limits
def test_the_daemon_sheds_what_its_app_had_set(cache):
    limits = "ulimit -Sf 9999; ulimit -St 9999; ulimit -Ss 100000000"
    start = f"{limits}; exec nice taskset -c 0 {ORTCACHE} daemon start 7</"
    run("bash", "-c", start, env={"OMP_NUM_THREADS": "1"})
    daemon = psutil.Process(cache.pid())
    assert len(daemon.cpu_affinity()) >= len(psutil.Process().cpu_affinity())
    assert "OMP_NUM_THREADS" not in daemon.environ()
    assert "/" not in [os.readlink(link) for link in Path(f"/proc/{daemon.pid}/fd").iterdir()]
    assert cache.status()["daemon"]["problems"] == []
    assert (daemon.nice() > 0) == ("niceness" in cli("doctor").stdout)


@systems.limits
def test_an_app_whose_limits_would_cripple_it_starts_none(cache, path):
    code = "import sys, ortcache; print(ortcache.session(sys.argv[1], wait=True).ortcache.reason)"
    limited = ["bash", "-c", 'ulimit -f 0; exec "$@"', "-", sys.executable, "-c", code, path]
    assert "too low" in run(*limited).stdout
    check_hit(path)


@systems.unix("Windows deletes no program that runs")
def test_the_installation_that_started_the_daemon_vanishes(cache, path, tmp_path):
    venv.create(tmp_path / "tox", symlinks=True)
    site = next((tmp_path / "tox/lib").glob("*/site-packages"))
    (site / "ours.pth").write_text(
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    )
    run(tmp_path / "tox/bin/python", "-c", f"import ortcache; ortcache.lookup({str(path)!r})")
    shutil.rmtree(tmp_path / "tox")
    until(lambda: cache.pid() is None)
    check_hit(save(seeded(1), path))


# Makes the daemon's calls hang or fail while a file of that name is beside it.
TROUBLE = """
import os, sys, threading, time
here, stat, start = os.path.dirname(__file__), os.stat, threading.Thread.start

def hanging(path, *args, **kwargs):
    while os.sep + "hung" in str(path) and os.access(here + "/hang", os.F_OK):
        open(here + "/reached", "w").close()
        time.sleep(0.05)
    return stat(path, *args, **kwargs)

def refusing(self):
    if os.access(here + "/no threads", os.F_OK):
        raise RuntimeError("can't start new thread")
    start(self)

if "ortcache.daemon" in sys.orig_argv:
    os.stat, threading.Thread.start = hanging, refusing
"""


@pytest.fixture
def trouble(cache, tmp_path):
    (folder := tmp_path / "trouble").mkdir()
    (folder / "sitecustomize.py").write_text(TROUBLE)
    cli("daemon", "start", env={"PYTHONPATH": str(folder)})
    return folder


def check_goes_on(cache, path, hits):
    """Lookups, the index, gc and a clean stop."""
    assert ortcache.lookup(path).state == "hit"
    assert cli_json("status")["counters"]["hits"] == hits

    def written():
        with contextlib.closing(sqlite3.connect(cache.root / "index.sqlite3")) as index:
            return ("hits", hits) in index.execute("SELECT * FROM counters").fetchall()

    until(written)
    assert cli_json("gc", "--older-than", "1h")["removed"] == []
    cache.stop()
    assert (cache.root / "daemon.log").read_text().endswith("stopped\n")


def test_a_hung_mount(cache, models, tmp_path, trouble):
    hung = save(seeded(5), tmp_path / "hung/model.onnx")
    cli("watch", hung.parent, models)
    cli("build", hung)
    (trouble / "hang").touch()
    hung.touch()
    with cache.connect() as stuck:
        stuck.sendall(request("lookup", path=str(hung)) + b"\n")
        until((trouble / "reached").exists)
        cache.await_build(path := save(seeded(0), models / "model.onnx"), 2)
        check_goes_on(cache, path, hits=1)


def test_no_thread_can_start(cache, models, path, trouble):
    cli("build", path)
    crowd = [cache.connect() for _ in range(600)]
    (trouble / "no threads").touch()
    for client in crowd:
        client.sendall(request("hello", protocol=1) + b"\n")
    for client in crowd:
        with client:
            assert b"result" in client.recv(4096)
    other = save(seeded(1), models / "other.onnx")
    until(lambda: "can't start new thread" in ortcache.lookup(other, wait=True).reason)
    (trouble / "no threads").unlink()
    cache.await_build(other, 2)
    (trouble / "no threads").touch()
    check_goes_on(cache, path, hits=1)


@pytest.mark.parametrize("descriptors", [None, pytest.param(512, marks=systems.limits)])
def test_two_thousand_idle_connections(cache, path, descriptors):
    cli("build", path)
    if descriptors:
        cache.stop()
        drop = "setpriv --bounding-set -sys_resource" * (os.geteuid() == 0)
        run("bash", "-c", f"ulimit -n {descriptors}; exec {drop} {ORTCACHE} daemon start")
    if not systems.WINDOWS:
        me = psutil.Process()
        me.rlimit(psutil.RLIMIT_NOFILE, (me.rlimit(psutil.RLIMIT_NOFILE)[1],) * 2)
    with contextlib.ExitStack() as stack:
        for _ in range(2000):
            assert exchange(stack.enter_context(cache.connect()), request("hello", protocol=1))
        until(lambda: psutil.Process(cache.pid()).num_threads() < 20)
        cli("build", save(seeded(1), path))
        check_goes_on(cache, path, hits=1)


def test_a_busy_daemon_is_not_called_stopped(cache):
    cli("daemon", "start")
    freeze(daemon := psutil.Process(cache.pid()))
    try:
        assert cli_json("status")["daemon"]["running"] is True
        assert "not running" not in cli("status").stdout + cli("doctor", code=1).stdout
    finally:
        daemon.resume()


@pytest.mark.parametrize(
    ("name", "mode", "used", "tagged"),
    [
        ("daemon.log", 0o755, False, False),
        ("thesis.tex", 0o700, True, False),
        ("lost+found", 0o755, True, True),
    ],
)
@systems.modes
def test_a_folder_that_is_not_empty(cache, path, name, mode, used, tagged):
    cache.root.mkdir(mode)
    (cache.root / name).touch()
    for _ in range(2):
        found = ortcache.lookup(path, wait=True)
        assert found.state == "hit" if used else "holds other files" in found.reason
        cache.stop()
    assert (cache.root / "CACHEDIR.TAG").exists() == tagged
    assert used or (os.listdir(cache.root), cache.root.stat().st_mode & 0o777) == ([name], mode)
