"""Crowds, crashes and damage. Every app gets a working session, and an answer."""

import contextlib
import json
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import ortcache
from ortcache._common import VERSION
from ortcache._resolvers import connection
from tests.support import systems
from tests.support.graphs import layers, model, node, observe, plain, save, seeded, tensor
from tests.support.harness import ORTCACHE, Cache, app, cli, cli_json, freeze, missing, run, until

ASK = """import sys, json
from ortcache._resolvers import connection
from ortcache._common import environment
ask = {"env": environment.current()}
reply = connection.call("lookup", {"path": sys.argv[1], "ask": ask, "wait": True})
print(json.dumps([reply["state"], connection.call("status")["daemon"]["pid"]]))"""


def crowd(count, path):
    """Separate processes, which leave importing onnxruntime to the daemon's worker."""
    command = [sys.executable, "-c", ASK, str(path)]
    return [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(count)]


def answers(processes):
    return {tuple(json.loads(process.communicate(timeout=120)[0])) for process in processes}


def waiters(cache):
    return sum(build["waiters"] for build in cache.status()["builds"]["running"])


@pytest.mark.parametrize("kill", [False, True])
def test_sixteen_processes_ask_for_one_cold_model(cache, path, gate, kill):
    processes = crowd(16, path)
    worker = gate.await_arrival()
    until(lambda: waiters(cache) == 16)
    if kill:
        psutil.Process(worker).kill()
        gate.await_arrival(2)
    assert not cache.folders()
    gate.open()
    assert answers(processes) == {("hit", cache.pid())}
    assert (len(gate.arrivals()), cache.counter("builds")) == (1 + kill, 1)
    assert not cache.staged()


@pytest.mark.parametrize("leftover", [False, True])
def test_thirty_two_apps_start_one_daemon(cache, path, leftover):
    if leftover:
        cli("daemon", "start")
        cache.kill()
        until(lambda: cache.pid() is None)
        assert (cache.root / "daemon.sock").exists() or systems.WINDOWS
    assert answers(crowd(32, path)) == {("hit", cache.pid())}
    assert (cache.root / "daemon.log").read_text().count("started as") == 1 + leftover


@contextlib.contextmanager
def daemon_of(cache, **constants):
    lines = "".join(f"c.{name} = c.protocol.{name} = {v!r}; " for name, v in constants.items())
    code = f"import ortcache._common as c, runpy, sys; {lines}"
    # Clients recognize a daemon that is stopping by this module's name among its arguments.
    code += "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
    command = [sys.executable, "-c", code, "ortcache.daemon", "--foreground"]
    with subprocess.Popen(command) as process:
        try:
            until(cache.listens)
            yield process
        finally:
            process.terminate()


def test_an_older_daemon_is_replaced(cache, path):
    with daemon_of(cache, VERSION="0.0.1") as old:
        assert answers(crowd(4, path)) == {("hit", cache.pid())}
        assert old.wait(30) == 0
    assert cache.status()["daemon"]["version"] == VERSION


def test_a_daemon_of_another_protocol_is_explained(cache, path):
    with daemon_of(cache, PROTOCOL=99, VERSION="9.0.0"):
        session = ortcache.session(path)
    assert session.ortcache.state == "bypassed"
    assert "speaks protocol 99" in session.ortcache.reason
    assert observe(session) == plain(path)


def test_a_worker_that_always_dies_is_tried_three_times_and_again_later(cache, path, gate):
    ortcache.lookup(path)
    for attempt in (1, 2, 3):
        psutil.Process(gate.await_arrival(attempt)).kill()
    found = ortcache.lookup(path, wait=True)
    how = "exited with 15" if systems.WINDOWS else "was ended by SIGKILL"
    said = found.reason.replace(f": {systems.WINE_NOISE}", "")
    assert (found.state, said) == ("failed", f"the worker {how}, in 3 attempts")
    gate.open()
    cache.await_build(path, 1)
    assert len(gate.arrivals()) == 4


def test_a_build_has_a_time_limit(cache, path, gate):
    cache.configure("[build]\ntimeout = 0.5")
    assert "did not finish within 0.5 s, in 3 attempts" in ortcache.lookup(path, wait=True).reason
    until(lambda: not cache.workers())
    assert not cache.staged()


def test_a_killed_daemon_takes_its_workers_along_and_its_waiter_goes_on(cache, path, gate):
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(ortcache.session, path, wait=True)
        gate.await_arrival()
        workers = cache.workers()
        for worker in workers:
            worker.suspend()  # so that only the kernel can end it
        cache.kill()
        until(lambda: not set(workers) & set(cache.processes()))
        gate.open()
        assert waiter.result().ortcache.state == "hit"
    assert not cache.staged()


def test_stopping_answers_the_waiters(cache, path, gate):
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(ortcache.session, path, wait=True)
        gate.await_arrival()
        cli("daemon", "stop")
        assert waiter.result().ortcache.reason == "the daemon was stopped"
    assert (cache.pid(), cache.staged()) == (None, [])


def test_a_frozen_daemon_costs_one_deadline(cache, path, monkeypatch):
    ortcache.lookup(path, wait=True)
    daemon = psutil.Process(cache.pid())
    freeze(daemon)
    sent, send = [], connection.Connection.send
    with monkeypatch.context() as patch:
        patch.setattr(
            connection.Connection, "send", lambda *a, **k: sent.append(a) or send(*a, **k)
        )
        sessions = [ortcache.session(path) for _ in range(5)]
    assert {s.ortcache.reason for s in sessions} == {"the daemon did not answer within 2 s"}
    assert len(sent) == 1
    assert observe(sessions[0]) == plain(path)
    daemon.resume()
    until(lambda: ortcache.lookup(path).state == "hit")
    freeze(daemon)
    cli("daemon", "stop")


def test_a_long_build_outlives_its_client_and_holds_up_nobody(cache, models, path, gate):
    gate.open()
    ortcache.lookup(path, wait=True)
    (gate.folder / "closed").touch()
    slow = save(seeded(1), models / "slow.onnx")
    assert ortcache.lookup(slow, wait=1).state == "building"
    gate.await_arrival(2)
    (build,) = cli_json("status")["builds"]["running"]
    assert (build["path"], build["doing"], build["waiters"]) == (str(slow), "compiling", 0)
    assert ortcache.lookup(path).state == "hit"
    gate.open()
    cache.await_build(slow, 2)


def damage(file, how):
    file.chmod(0o600)
    if how == "deleted":
        file.unlink()
    else:
        file.write_bytes(bytes(file.stat().st_size // (2 if how == "truncated" else 1)))


def test_damaged_artifacts_are_noticed_and_rebuilt(cache, path):
    folder = ortcache.lookup(path, wait=True).artifact.parent
    (folder / "weights.bin").touch()
    assert ortcache.lookup(path, wait=True).artifact.parent == folder
    cases = [("weights.bin", "truncated"), ("weights.bin", "zeroed"), ("*.onnx", "deleted")]
    for builds, (name, how) in enumerate(cases, 2):
        damage(next(cache.folders()[0].glob(name)), how)
        assert observe(ortcache.session(path)) == plain(path)
        cache.await_build(path, builds)
        assert ortcache.lookup(path).state == "hit"
    assert cache.status()["miss_reasons"] == {"new": 1, "damaged": 3}


def test_verify_reconciles_the_index_and_the_disk(cache, models):
    paths = [save(seeded(seed), models / f"{seed}.onnx") for seed in range(3)]
    folders = [ortcache.lookup(path, wait=True).artifact.parent for path in paths]
    assert cli_json("verify")["checked"] == 3
    damage(folders[0] / "weights.bin", "zeroed")
    shutil.rmtree(folders[1])
    (folders[0].parent / "stray").mkdir()
    found = cli_json("verify", code=1)
    assert (len(found["damaged"]), found["missing"], found["strays"]) == (1, 1, 1)
    until(lambda: cache.counter("builds") == 5)
    assert "all intact" in cli("verify").stdout


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if run("mount", "-t", "tmpfs", "-o", "size=8m,mode=700", "tmpfs", disk, code=None).returncode:
        missing("filling a disk needs the right to mount a tmpfs")
    cache = Cache(disk / "cache", tmp_path / "cache.toml")
    try:
        with cache.current():
            yield cache
    finally:
        cache.close()
        run("umount", "--lazy", disk)


@systems.namespaces
def test_a_build_keeps_the_floor_at_its_peak_and_evicts_nothing_in_vain(small_disk, models):
    cache, floor, least = small_disk, 2_000_000, [1 << 60]
    cache.configure(f"store.min_free = {floor}")
    # Unpacked it fits; the second is larger than the disk; the third grows as ORT folds it.
    fits, large = (save(layers(*range(n)), models / f"{n}.onnx") for n in (2, 8))
    shape = tensor("shape", np.int64([32, 60_000]))
    nodes = [node("ConstantOfShape", ["shape"], ["w"]), node("MatMul", ["x", "w"], ["y"])]
    growing = save(model(nodes, [shape]), models / "growing.onnx")
    with ThreadPoolExecutor() as pool:
        built = pool.submit(lambda: [ortcache.lookup(p, wait=True) for p in (fits, large, growing)])
        while not built.done():
            least.append(min(least.pop(), shutil.disk_usage(cache.root.parent).free))
    first, *refused = built.result()
    assert all("store.min_free" in found.reason for found in refused)
    assert (first.artifact.exists(), least[0] >= floor) == (True, True)


@systems.namespaces
def test_the_disk_fills_during_a_build(small_disk, models, gate):
    cache, path = small_disk, save(seeded(0, width=4000), models / "model.onnx")
    cache.configure("[store]\nmin_free = '1G'")
    assert "on top of store.min_free" in ortcache.lookup(path, wait=True).reason
    cache.configure("")
    until(lambda: ortcache.lookup(path).state == "building")
    gate.await_arrival()
    filler = cache.root.parent / "filler"
    filler.write_bytes(bytes(shutil.disk_usage(cache.root).free - 200_000))
    gate.open()
    session = ortcache.session(path, wait=True)
    assert (session.ortcache.state, "disk" in session.ortcache.reason) == ("failed", True)
    assert observe(session) == plain(path)
    assert (cache.folders(), cache.staged()) == ([], [])
    filler.unlink()
    cli("build", path)
    assert observe(ortcache.session(path)) == plain(path)


@pytest.mark.parametrize("fault", ["deleted", "corrupt", "locked"])
def test_trouble_with_the_index_at_the_start(cache, models, path, fault):
    cli("watch", models)
    cache.await_build(path, 1)
    cache.stop()
    index = cache.root / "index.sqlite3"
    with contextlib.closing(sqlite3.connect(index)) as db:
        if fault == "locked":
            db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE")
        else:
            db.close()
            index.unlink() if fault == "deleted" else index.write_bytes(b"junk" * 3000)
        assert cli_json("status")["watched"][0]["path"] == str(models)
        assert ortcache.lookup(path, wait=True).state == "hit"
        assert bool(cache.status()["daemon"]["problems"]) == (fault == "locked")
    cache.stop()
    stored = cli_json("status")
    assert (stored["store"]["artifacts"], stored["models"][0]["state"]) == (1, "ready")
    assert stored["counters"]["builds"] == (fault == "locked")


@pytest.mark.parametrize("fault", ["deleted", "corrupt"])
def test_trouble_with_the_index_while_running(cache, path, fault):
    ortcache.lookup(path, wait=True)
    cli("daemon", "restart")
    index = cache.root / "index.sqlite3"
    index.unlink() if fault == "deleted" else index.write_bytes(b"junk" * 3000)
    assert ortcache.lookup(path).state == "hit"
    cache.stop()
    assert cli_json("status")["counters"]["builds"] == 1


@systems.unix("a pipe is no file, and a folder in use cannot be renamed")
def test_the_cache_folder_or_the_socket_is_deleted(cache, path):
    ortcache.lookup(path, wait=True)
    first = cache.pid()
    (cache.root / "daemon.sock").unlink()
    assert app(sys.executable, ASK, path) == ["hit", first]
    cache.root.rename(cache.root.with_name("gone"))
    assert app(sys.executable, ASK, path)[0] == "hit"
    until(lambda: first not in [process.pid for process in cache.processes()])
    assert observe(ortcache.session(path)) == plain(path)


@systems.forks
def test_threads_and_forks_share_no_connection(cache, models):
    paths = [save(seeded(seed), models / f"{seed}.onnx") for seed in range(2)]
    expected = [str(ortcache.lookup(path, wait=True).artifact) for path in paths]
    code = """import os, sys, threading, ortcache
def ask(i):
    for _ in range(200):
        if str(ortcache.lookup(sys.argv[1 + i]).artifact) != sys.argv[3 + i]:
            os._exit(1)
ask(0)
child = os.fork()
threads = [threading.Thread(target=ask, args=[i % 2]) for i in range(8)]
[t.start() for t in threads], [t.join() for t in threads]
os._exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))"""
    run(sys.executable, "-W", "ignore", "-c", code, *paths, *expected)
    assert cache.counter("hits") == 200 * 17


def test_a_folder_with_somebody_elses_files_is_left_alone(cache):
    mine = save(seeded(0), cache.root / "artifacts-v1/mine.onnx")
    assert "is not ortcache's" in cli("daemon", "start", code=1).stderr
    assert list(cache.root.rglob("*")) == [mine.parent, mine]


def test_parts_of_the_store_are_deleted_under_the_daemon(cache, path):
    ortcache.lookup(path, wait=True)
    until(lambda: not cache.staged())
    for name in ("artifacts-v1", "staging-v1", "outlines-v1"):
        shutil.rmtree(cache.root / name)
    assert ortcache.lookup(path, wait=True).state == "hit"


def test_a_vanished_interpreter_spoils_the_key_for_nobody(cache, path):
    ask = ortcache._ort.describing.describe(None, None, None, {}) | {"python": "/gone/python"}
    assert "cannot be run" in cache.call("lookup", path=str(path), ask=ask, wait=True)["reason"]
    until(lambda: ortcache.lookup(path, wait=True).state == "hit")


@systems.limits
def test_inherited_limits_are_reported(cache):
    run("sh", "-c", f"ulimit -f 99999 && {ORTCACHE} daemon start")
    assert "a limit on file size" in cli("status").stdout
