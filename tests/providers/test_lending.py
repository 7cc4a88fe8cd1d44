"""Cache folders that are lent to a provider, with OpenVINO, whose own cache serves old weights."""

import contextlib
import os

import pytest
from onnx.helper import make_node as node

from tests.support import systems
from tests.support.graphs import model, rand, save, seeded, tensor, value
from tests.support.harness import cli, cli_json, until
from tests.support.providers import provider


@pytest.fixture
def openvino(cache):
    cli("daemon", "start")
    return provider("openvino")


@pytest.fixture
def unserved(cache, openvino, gate):
    """No build ends, so no request can be served."""
    openvino.env["PYTHONPATH"] = str(gate.folder)
    (gate.folder / "sitecustomize.py").write_text(
        (gate.folder / "sitecustomize.py").read_text().replace("optimized_model_filepath", "open")
    )
    return openvino


def blobs(cache):
    found = (file for folder in cache.folders() if "+" in folder.name for file in folder.iterdir())
    return {blob: blob.stat().st_mtime_ns for one in found for blob in one.glob("*.blob")}


def lent():
    return [line for line in cli("ls").stdout.splitlines() if "a lent folder" in line]


def test_a_request_that_is_not_served_gets_a_folder_for_its_content(
    cache, unserved, path, tmp_path
):
    own = unserved.own_cache(tmp_path / "own")
    first = unserved.session(path, wait=False, own=own)
    assert "lent a cache folder" in first["reason"]
    filled = blobs(cache)
    unserved.session(path, wait=False, own=own)
    assert (len(filled), blobs(cache)) == (1, filled), "it compiled again"
    second = unserved.session(save(seeded(1), path), wait=False, own=own)
    assert second["cached"]["results"] != first["cached"]["results"]
    assert (len(blobs(cache)), len(lent()), os.listdir(tmp_path / "own")) == (2, 2, [])
    assert cache.status()["store"]["bytes"] == sum(blob.stat().st_size for blob in blobs(cache))
    cache.stop()
    cli("gc", "--max-size", "1")
    assert not blobs(cache)


def test_a_request_that_bypasses_keeps_its_own_cache(openvino, path, tmp_path):
    own, entries = openvino.own_cache(tmp_path / "own"), {"session.of_a_later_release": "1"}
    assert openvino.session(path, own=own, entries=entries)["state"] == "bypassed"
    assert list((tmp_path / "own").glob("*.blob"))


def test_without_room_the_app_keeps_its_own_cache(cache, unserved, path, tmp_path):
    cache.configure("[store]\nmin_free = '1000T'")
    cli("gc")
    unserved.session(path, wait=False, own=unserved.own_cache(tmp_path / "own"))
    assert (blobs(cache), len(list((tmp_path / "own").glob("*.blob")))) == ({}, 1)


def test_sessions_at_once_each_have_a_copy_that_gc_spares(cache, unserved, path):
    with contextlib.ExitStack() as apps:
        for _ in range(3):
            apps.enter_context(unserved.living(path, wait=False))
        cli("gc", "--max-size", "1")
        assert len({blob.read_bytes() for blob in blobs(cache)}) == 1
        assert len(blobs(cache)) == 3
    until(lambda: cli("ls") and len(blobs(cache)) == 1)
    before = blobs(cache)
    unserved.session(path, wait=False)
    assert blobs(cache) == before
    cli("clear", "--yes")
    assert not cache.folders()


def test_a_lent_folder_goes_once_an_artifact_serves(cache, unserved, gate, path):
    unserved.session(path, wait=False)
    gate.open()
    unserved.hit(path)
    until(lambda: cli_json("gc") and not blobs(cache))
    assert len(cache.folders()) == 1


def test_a_damaged_folder_costs_only_a_compile(cache, unserved, path):
    unserved.session(path, wait=False)
    for damage in (lambda data: data[: len(data) // 2], lambda data: b""):
        for blob in blobs(cache):
            blob.write_bytes(damage(blob.read_bytes()))
        unserved.session(path, wait=False)


def test_a_model_that_changes_under_the_load_spoils_no_folder(cache, unserved, path, tmp_path):
    newer = save(seeded(1), tmp_path / "newer.onnx")
    found = unserved.session(path, wait=False, swap=str(newer))
    assert "changed meanwhile" in found["reason"]
    unserved.session(save(seeded(0), path), wait=False)


def test_a_folder_artifact_for_free_dimensions_is_never_written_to(cache, openvino, path):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Mul", ["h", "s"], ["y"])]
    save(model(nodes, [tensor("w", rand(0))], [value("x", ("n", 32)), value("s", ())]), path)
    openvino.hit(path)
    with openvino.living(path):
        (built,) = (folder for folder in cache.folders() if "+" not in folder.name)
        assert [blob.name for blob in blobs(cache)] == os.listdir(built / "cache")
    until(lambda: cli("ls") and not blobs(cache))
    assert (cache.counter("builds"), cli_json("verify")["damaged"]) == (1, [])


def test_copies_stay_within_the_cap(cache, unserved, path):
    unserved.session(path, wait=False)
    until(lambda: cache.status()["store"]["bytes"])
    cache.configure(f"[store]\nmax_size = {cache.status()['store']['bytes'] * 5 // 2}")
    cli("gc")
    with contextlib.ExitStack() as apps:
        found = [apps.enter_context(unserved.living(path, wait=False)) for _ in range(3)]
        assert ["lent" in one["reason"] for one in found] == [True, True, False]


def test_a_folder_that_outgrows_the_cap_is_not_lent_again(cache, unserved, path, tmp_path):
    cache.configure(f"[store]\nmax_size = {path.stat().st_size + 100}")
    cli("gc")
    own = unserved.own_cache(tmp_path / "own")
    assert "lent" in unserved.session(path, wait=False, own=own)["reason"]
    until(lambda: cli("gc") and not blobs(cache))
    assert "lent" not in unserved.session(path, wait=False, own=own)["reason"]
    assert list((tmp_path / "own").glob("*.blob"))


def test_what_no_context_can_hold_is_compiled_once(cache, openvino, gate, path):
    openvino.env["PYTHONPATH"] = str(gate.folder)
    hook = gate.folder / "sitecustomize.py"
    hook.write_text(hook.read_text().replace("optimized_model_filepath", "ep.context_enable"))
    gate.open()
    openvino.hit(path)
    before = len(gate.arrivals())
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Mul", ["h", "s"], ["y"])]
    openvino.hit(save(model(nodes, [tensor("w", rand(0))], [value("x"), value("s", ())]), path))
    assert len(gate.arrivals()) == before > 0


# Makes the daemon's stat of anything in a folder called "hung" block while a file exists.
HUNG_MOUNT = """
import os, sys, time
here, stat = os.path.dirname(__file__), os.stat

def hanging(path, *args, **kwargs):
    while os.sep + "hung" + os.sep in str(path) and os.access(here + "/hang", os.F_OK):
        open(here + "/reached", "w").close()
        time.sleep(0.05)
    return stat(path, *args, **kwargs)

if "ortcache.daemon" in sys.orig_argv:
    os.stat = hanging
"""


@systems.unix("the daemon's stat is replaced")
def test_a_loan_on_a_hung_mount_delays_no_other_app(cache, unserved, path, tmp_path):
    (hooks := tmp_path / "hooks").mkdir()
    (hooks / "sitecustomize.py").write_text(HUNG_MOUNT)
    cache.stop()
    cli("daemon", "start", env={"PYTHONPATH": str(hooks)})
    with unserved.living(save(seeded(1), tmp_path / "hung/model.onnx"), wait=False):
        (hooks / "hang").touch()
        try:
            cache.status()  # which reviews the loans
            until((hooks / "reached").exists)
            until(lambda: "lent a cache folder" in unserved.session(path, wait=False)["reason"])
        finally:
            (hooks / "hang").unlink()
