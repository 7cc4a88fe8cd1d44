"""What the real daemon has reported as built or removed stays so, whatever happens to it next."""

import contextlib
import os
import shutil
import sqlite3
import sys

import pytest

import ortcache
from tests.support import systems
from tests.support.graphs import layers, save, seeded, slow
from tests.support.harness import Cache, cli, cli_json, missing, run, until

LOAD = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1])"
# The daemon's main thread never writes a ready record or the index, as if it were always too late.
NO_UPKEEP = """
import sys, threading

if "ortcache.daemon" in sys.orig_argv:
    from ortcache.daemon.ready_records import ReadyRecords
    from ortcache.store.index import Index

    def skipped_in_main_thread(method):
        return lambda self: threading.current_thread() is threading.main_thread() or method(self)

    ReadyRecords.flush = skipped_in_main_thread(ReadyRecords.flush)
    Index.flush = skipped_in_main_thread(Index.flush)
"""


@pytest.fixture
def no_upkeep(cache, tmp_path):
    (hooks := tmp_path / "hooks").mkdir()
    (hooks / "sitecustomize.py").write_text(NO_UPKEEP)
    cli("daemon", "start", env={"PYTHONPATH": str(hooks)})


def kill(cache):
    cache.kill()
    until(lambda: cache.pid() is None)


def records(cache):
    return list(cache.root.glob("ready-v1/*.json"))


def stored_paths():
    return [model["path"] for model in cli_json("status")["models"]]


@contextlib.contextmanager
def locked_index(cache):
    with contextlib.closing(sqlite3.connect(cache.root / "index.sqlite3")) as db:
        db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE")
        yield


@pytest.mark.parametrize("how", ["run --wait", "build", "session"])
def test_a_build_that_was_reported_done_hits_after_a_kill(cache, models, no_upkeep, how):
    path = save(slow(0), models / "model.onnx")
    if how == "run --wait":
        cli("run", "--wait", "--", sys.executable, "-c", LOAD, path)
    elif how == "build":
        cli("build", path)
    else:
        ortcache.session(path, wait=True)
    kill(cache)
    assert stored_paths() == [str(path)]
    assert ortcache.session(path).ortcache.state == "hit"
    cli("daemon", "start")
    assert len(records(cache)) == 1


@pytest.mark.parametrize("command", ["rm", "clear"])
def test_a_removal_survives_a_kill(cache, path, no_upkeep, command):
    cli("build", path)
    cli(command, path if command == "rm" else "--yes")
    kill(cache)
    assert (stored_paths(), records(cache), cache.folders()) == ([], [], [])


def test_clear_is_not_undone_by_a_report_in_the_journal(cache, models, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ortcache._resolvers.launch, "start_in_background", lambda *_: None)
        cli("daemon", "start"), cache.stop()
        assert ortcache.session(save(slow(0), models / "m.onnx")).ortcache.state == "building"
    cache.call("clear")
    until(lambda: not cache.status()["builds"]["running"] and not cache.status()["models"])
    assert not cache.folders()


def test_a_lost_ready_record_comes_back_unasked(cache, path):
    cli("build", path)
    (record,) = records(cache)
    shutil.rmtree(record.parent)
    until(record.exists)
    cache.stop()
    record.unlink()
    cli("daemon", "start")
    until(record.exists)


def test_rm_spares_a_pinned_twin(cache, models):
    one, other = (save(seeded(0), models / name) for name in ("one.onnx", "other.onnx"))
    cli("build", one, other)
    cli("pin", other)
    assert cli_json("rm", one)["removed"] == []
    assert (cli_json("ls")["path"], ortcache.lookup(other).state) == (str(other), "hit")
    assert cache.counter("builds") == 1


def test_an_index_that_was_locked_at_the_start_gets_its_checks_later(cache, models):
    kept, lost, old = (save(seeded(seed), models / f"{seed}.onnx") for seed in range(3))
    folders = [cache.call("build", path=str(one), wait=True)["folder"] for one in (kept, lost, old)]
    cache.stop()
    shutil.rmtree(folders[1])
    with contextlib.closing(sqlite3.connect(cache.root / "index.sqlite3")) as db, db:
        db.execute("UPDATE models SET version = 0 WHERE path = ?", (bytes(old),))
    hashed = cli_json("status")["counters"]["hashed_bytes"]
    with locked_index(cache):
        assert cache.status()["daemon"]["problems"]
        assert len(records(cache)) == 3
        assert "cannot be read" in cli("rm", kept, code=1).stderr
    cache.await_build(lost, 4)
    until(lambda: cache.state(old) == "ready")
    assert cache.counter("hashed_bytes") == hashed + old.stat().st_size
    assert not cache.status()["daemon"]["problems"]


def test_a_locked_index_costs_no_pin_and_no_copy(cache, path, monkeypatch):
    monkeypatch.setenv("ORTCACHE_BYTES", "1")
    assert ortcache.session(seeded(7).SerializeToString(), wait=True).ortcache.state == "hit"
    os.utime(copy := next(cache.root.glob("bytes-v1/*")), (0, 0))
    cli("build", path, "-o", "session.disable_quant_qdq=1")
    cli("pin", path)
    cache.stop()
    with locked_index(cache):
        cli("build", path)
        cli("gc")
    until(lambda: not cache.status()["daemon"]["problems"])
    assert copy.exists()
    until(lambda: cli("gc", "--max-size", "1") and not copy.exists())
    assert len(cache.folders()) == 2


def test_rm_warns_if_the_index_cannot_be_written(cache, path):
    cli("build", path)
    with locked_index(cache):
        assert "may build these again" in cli("rm", path).stderr


@systems.unix("Windows cannot delete a file that is locked")
def test_clear_is_not_undone_by_an_index_that_stays_locked(cache, path):
    cli("build", path)
    cache.stop()
    with locked_index(cache):
        assert len(cli_json("clear", "--yes")["removed"]) == 1
    cache.stop()
    assert (stored_paths(), cache.folders()) == ([], [])


@systems.namespaces
@pytest.mark.parametrize("is_running", [False, True])
def test_clear_on_a_full_disk_is_not_undone(models, tmp_path, is_running):
    (disk := tmp_path / "disk").mkdir()
    if run("mount", "-t", "tmpfs", "-o", "size=16m,mode=700", "tmpfs", disk, code=None).returncode:
        missing("filling a disk needs the right to mount a tmpfs")
    cache = Cache(disk / "cache", tmp_path / "cache.toml")
    try:
        cache.configure("store.min_free = 0")
        with cache.current():
            cli("build", save(layers(0, 1), models / "model.onnx"))
            if not is_running:
                cache.stop()
            run("dd", "if=/dev/zero", f"of={disk}/filler", "bs=4k", code=1)
            assert len(cli_json("clear", "--yes")["removed"]) == 1
            kill(cache)
            (disk / "filler").unlink()
            status = cli_json("status")
            assert (status["models"], status["counters"]["builds"], cache.folders()) == ([], 1, [])
    finally:
        cache.close()
        run("umount", "--lazy", disk)
