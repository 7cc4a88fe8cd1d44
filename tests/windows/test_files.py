"""Files that others have open: exporters, sessions and virus scanners."""

import _winapi
import contextlib
import gc
import os
import threading
import time

import pytest

import ortcache
from ortcache import host
from ortcache._host.windows import files as reading
from ortcache.model.files import Files
from tests.support.graphs import external, layers, observe, plain, save, seeded
from tests.support.harness import cli, cli_json, until

SHARE_NOTHING, SHARE_READ, SHARE_WRITE = 0, 1, 2

# Windows refuses this, and Wine does not.
STRICT = """
import _winapi, os, sys

def strictly(rename):
    def checked(source, target):
        for folder, _, names in os.walk(source):
            for name in names:
                _winapi.CloseHandle(_winapi.CreateFile(f"{folder}/{name}", 1 << 31, 0, 0, 3, 0, 0))
        return rename(source, target)
    return checked

os.rename, os.replace = strictly(os.rename), strictly(os.replace)
"""


@contextlib.contextmanager
def held(path, share, access=_winapi.GENERIC_READ):
    handle = _winapi.CreateFile(str(path), access, share, 0, _winapi.OPEN_EXISTING, 0, 0)
    try:
        yield
    finally:
        _winapi.CloseHandle(handle)


@pytest.fixture
def strict(cache, tmp_path):
    (folder := tmp_path / "strict").mkdir()
    (folder / "sitecustomize.py").write_text(STRICT)
    cli("daemon", "start", env={"PYTHONPATH": str(folder)})


def check_hit(path):
    session = ortcache.session(path, wait=True)
    assert (session.ortcache.reason, observe(session)) == (None, plain(path))
    return session


def test_a_signature_has_the_file_id_and_the_time_of_change(path):
    before, times = host.signature(path), path.stat()
    assert before[1:4] == (times.st_ino, times.st_size, times.st_mtime_ns)
    until(lambda: time.time_ns() > before[4] + 50_000_000)
    os.utime(save(seeded(1), path), ns=(times.st_atime_ns, times.st_mtime_ns))
    after = host.signature(path)
    assert (after[:4], after[4] > before[4]) == (before[:4], True)


def test_our_reading_stops_no_exporter(path):
    for change in (lambda: save(seeded(1), path), lambda: path.rename(f"{path}.old")):
        with Files(save(seeded(0), path)) as files:
            files.model().read(0, 100)
            change()
            assert not files.trusted
    with Files(save(seeded(0), path)) as files:
        files.model().read(0, 100)
        path.unlink()
    assert not path.exists()


@pytest.mark.parametrize(("level", "is_read"), [(0, True), (1, False)])
def test_whoever_waits_for_a_model_ends_the_reading_of_its_data(
    models, monkeypatch, level, is_read
):
    with Files(save(external(seeded(0)), models / "model.onnx")) as files:
        model, data = files.model(), files.data("model.data")
        oplock = reading.readers[model.fd][1]
        data.open()
        # As the system breaks it, for a write and for a rename. Wine grants none.
        monkeypatch.setattr(oplock, "is_broken", lambda: True)
        oplock._answer[8] = level
        assert [bool(host.read_at(one.fd, 1, 0)) for one in (model, data)] == [False, is_read]


def test_a_file_that_is_open_for_writing_is_not_trusted(cache, path):
    with path.open("r+b"), Files(path) as files:
        assert (files.model().writing, files.trusted) == (True, False)
    with held(path, SHARE_NOTHING, _winapi.GENERIC_WRITE):
        found = ortcache.lookup(path, wait=True)
        assert (found.state, found.reason) == ("building", "it is still open for writing")
    cache.await_build(path, 1)


def test_a_damaged_index_that_is_held_stops_no_start(cache, path):
    check_hit(path)
    cache.stop()
    (index := cache.root / "index.sqlite3").write_bytes(b"junk" * 3000)
    with held(index, SHARE_READ | SHARE_WRITE):
        check_hit(path)
        assert "the index cannot be read" in cache.status()["daemon"]["problems"][0]
    until(lambda: cache.status()["daemon"]["mended"] and not cache.status()["daemon"]["problems"])


def test_what_a_session_has_mapped_goes_when_it_is_closed(cache, models, strict):
    pooled, small = save(layers(0), models / "a.onnx"), save(seeded(0), models / "b.onnx")
    sessions = [check_hit(pooled), check_hit(small)]
    assert cli_json("gc", "--max-size", 0)["spared"] == 2
    cli("clear", "--yes")
    assert list(map(observe, sessions)) == [plain(pooled), plain(small)]
    # The same tensors are needed again while the old files are still mapped.
    sessions.append(check_hit(pooled))
    check_hit(save(layers(0), models / "copy.onnx"))
    cli("clear", "--yes")
    sessions.clear()
    gc.collect()
    folders = ("tensors-v1", "artifacts-v1", "staging-v1")
    until(lambda: not any(os.listdir(cache.root / name) for name in folders))


@pytest.mark.parametrize("share", [SHARE_READ, SHARE_NOTHING])
def test_a_scanner_holds_each_new_file_for_a_moment(cache, models, strict, share):
    stop, seen, opened = threading.Event(), set(), []

    def scan():
        while not stop.wait(0.005):
            for folder, _, names in os.walk(cache.root):
                for file in {os.path.join(folder, name) for name in names} - seen:
                    with contextlib.suppress(OSError):
                        (stack := contextlib.ExitStack()).enter_context(held(file, share))
                        threading.Timer(0.3, stack.close).start()
                        seen.add(file), opened.append(file)

    (scanner := threading.Thread(target=scan)).start()
    try:
        path = save(external(layers(0)), models / "model.onnx")
        cli("build", path)
        made = layers(0)
        made.doc_string = "restamped"
        cli("build", save(external(made), path), save(layers(0, 1), models / "tuned.onnx"))
        cli("pin", path)
    finally:
        stop.set()
        scanner.join()
    assert sum("staging-v1" in file for file in opened) > 10
    counters = cache.status()["counters"]
    assert (counters["builds"], counters["restamps"], counters["build_failures"]) == (2, 1, 0)
    until(lambda: ortcache.session(path).ortcache.state == "hit")
    check_hit(path)
    until(lambda: not cache.staged())
    assert "all intact" in cli("verify").stdout
