"""Apps that delete their interpreter, their library, their model or their container as they end."""

import os
import shutil
import sys

import pytest

from tests.support import systems
from tests.support.environments import APP, layered, whole
from tests.support.graphs import save, slow
from tests.support.harness import ORTCACHE, cli, cli_json, missing, run, until

pytestmark = systems.shell
ENDS_AT_ONCE = APP + "\nimport shutil; shutil.rmtree(sys.prefix)"
EXPORTS = f"""import os, shutil, sys
os.mkdir(sys.argv[2]); sys.argv[1:] = [shutil.copy(*sys.argv[1:])]
{APP}
shutil.rmtree(os.path.dirname(path))"""


@pytest.fixture
def heavy(models):
    return save(slow(0), models / "slow.onnx")


def summary(*command):
    return cli("run", "--summary", "--", *command).stderr


def await_quiet(cache):
    until(lambda: cache.status()["builds"] == {"running": [], "queued": 0})


def test_an_interpreter_on_lasting_packages_loses_no_build(cache, heavy, tmp_path):
    assert "building" in summary(layered(tmp_path / "first"), "-c", ENDS_AT_ONCE, heavy)
    cache.await_build(heavy, 1)
    assert "ortcache: hit" in summary(layered(tmp_path / "second"), "-c", ENDS_AT_ONCE, heavy)
    save(slow(1), heavy)
    cache.await_build(heavy, 2)


@pytest.mark.parametrize("names", ["abcd", "aaaa"], ids=["new folders", "one folder"])
def test_a_whole_environment(cache, heavy, tmp_path, names):
    def start(name):
        return summary(whole(tmp_path / name), "-c", ENDS_AT_ONCE, heavy)

    cli("daemon", "start")
    start(names[0])
    until(lambda: "was deleted before it could build" in cache.history(heavy))
    assert "was deleted" in cli("explain", heavy).stdout
    assert "waited for the build, since at an earlier start" in start(names[1])
    for name in names[2:]:
        cli("daemon", "restart")
        hashed = cache.counter("hashed_bytes")
        until(lambda: len(cli_json("explain", heavy)["recipes"]) == 1)
        assert "ortcache: hit" in start(name)
        assert (cache.counter("builds"), cache.counter("hashed_bytes")) == (1, hashed)
    assert (cache.state(heavy), cli_json("ls")["current"]) == ("ready", True)


def test_a_pinned_model_that_changes_after_its_interpreter_is_gone(cache, heavy, tmp_path):
    python = whole(tmp_path / "env")
    cli("build", heavy, "--python", python), cli("pin", heavy)
    shutil.rmtree(tmp_path / "env")
    save(slow(1), heavy)
    until(lambda: cache.state(heavy) == "failed")


def test_a_library_that_is_unpacked_for_each_run(cache, heavy, tmp_path):
    code = """import ctypes as c, shutil, sys
folder, model = sys.argv[1:]
W = c.c_void_p
get_base = c.CDLL(folder + "/libonnxruntime.so").OrtGetApiBase
get_base.restype = c.POINTER(W)
api = c.CFUNCTYPE(c.POINTER(W), c.c_uint32)(get_base()[0])(20)
def get(position, *given):
    assert not c.CFUNCTYPE(W, *[W] * (len(given) + 1))(api[position])(*given, c.byref(made := W()))
    return made
get(7, get(3, 3, b"app"), model.encode(), get(10))
shutil.rmtree(folder)"""
    (library,) = (whole(tmp_path / "x").parents[1]).glob(
        "lib/*/*/onnxruntime/capi/libonnxruntime.so.*"
    )
    cli("daemon", "start")
    for number in range(4):
        (folder := tmp_path / f"java{number}").mkdir()
        shutil.copy(library, folder / "libonnxruntime.so")
        said = summary(sys.executable, "-c", code, folder, heavy)
        until(lambda: cache.counter("builds") or "lost" in cache.history(heavy))
        assert number < 2 or "ortcache: hit" in said
    assert cache.counter("builds") == 1


def test_an_environment_that_is_deleted_bit_by_bit(cache, heavy, tmp_path):
    cli("daemon", "start")
    code = APP + "\nimport os; os.unlink(o.__path__[0])"
    summary(whole(tmp_path / "first"), "-c", code, heavy)
    until(
        lambda: (
            "ortcache: building"
            not in summary(whole(tmp_path / os.urandom(4).hex()), "-c", code, heavy)
        )
    )
    assert cache.counter("builds") == 1


def test_a_job_that_exports_its_model_and_keeps_only_the_cache(cache, heavy, tmp_path):
    for number in range(3):
        job = (sys.executable, "-c", EXPORTS, heavy, tmp_path / f"export{number}")
        said = cli("run", "--wait", "--", *job).stdout
        cache.stop()
    assert (said, cli_json("status")["counters"]["builds"]) == ("hit\n", 1)


def export_and_load(cache, source, folder):
    said = summary(sys.executable, "-c", EXPORTS, source, folder)
    await_quiet(cache)
    until(lambda: not cache.status()["models"])
    return said


def test_a_model_in_a_new_folder_at_each_start(cache, heavy, tmp_path):
    cli("daemon", "start")
    said = [export_and_load(cache, heavy, tmp_path / f"export{n}") for n in range(4)]
    assert ("ortcache: pending" in said[0], "the app has deleted it" in said[0]) == (True, True)
    assert ("ortcache: hit" in said[3], cache.counter("builds")) == (True, 1)
    assert cli("ls").stdout.count("deleted") == 1
    cache.stop()
    assert cli_json("status")["models"] == []


def test_an_artifact_that_expired_unused_is_waited_for(cache, heavy, tmp_path):
    cli("daemon", "start")
    for number in range(2):
        export_and_load(cache, heavy, tmp_path / f"export{number}")
    cli("gc")
    assert "ortcache: built" in export_and_load(cache, heavy, tmp_path / "third")
    cli("gc")
    assert "ortcache: hit" in export_and_load(cache, heavy, tmp_path / "fourth")


def test_content_that_never_repeats_causes_no_wait(cache, heavy, tmp_path):
    cli("daemon", "start")
    for seed in range(4):
        said = export_and_load(cache, save(slow(seed), heavy), tmp_path / f"export{seed}")
        assert "ortcache: pending" in said


def test_a_job_is_told_to_wait(cache, heavy):
    container = ("unshare", "--pid", "--fork", "--mount-proc", ORTCACHE, "run")
    if run(*container, "true", code=None).returncode:
        missing("a process namespace needs root")
    job = ("--", sys.executable, "-c", APP, heavy)
    assert "this container ends now" in run(*container, *job).stderr
    found = cli_json("explain", heavy)
    assert (found["state"], "run --wait" in found["next"]) == ("pending", True)
    assert "the last daemon was killed" in summary(*job[1:])
    cli("clear", "--yes"), cache.stop()
    assert run(*container, "--wait", *job).stderr == ""
    done = run(*container, *job)
    assert (done.stdout, done.stderr) == ("hit\n", "")
