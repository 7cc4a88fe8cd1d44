"""Paths as people have them, and output as their consoles and pipes take it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import ortcache
from ortcache import host
from tests.support.apps import session_under
from tests.support.graphs import external, observe, plain, save, seeded
from tests.support.harness import ORTCACHE, cli, run, tool

SCREEN = """import _winapi, ctypes, json, subprocess, sys
subprocess.run(sys.argv[2:], stdout=(console := open("CONOUT$", "wb", 0)), stderr=console)
text, read = ctypes.create_unicode_buffer(4000), ctypes.windll.kernel32.ReadConsoleOutputCharacterW
handle = _winapi.CreateFile("CONOUT$", 3 << 30, 3, 0, 3, 0, 0)
read(handle, text, 3999, 0, ctypes.byref(ctypes.c_int()))
json.dump(text.value, open(sys.argv[1], "w"))"""


def check_hit(path, seed=0):
    session = ortcache.session(path, wait=True)
    assert (session.ortcache.reason, observe(session)) == (None, plain(seeded(seed)))


def test_each_spelling_is_one_model(cache, models, monkeypatch):
    path = save(external(seeded(0), "Sub/W.DATA"), models / "My Models" / "Net.onnx")
    (path.parent / "Sub/W.DATA").rename(path.parent / "Sub/w.data")
    cli("watch", str(models).upper().replace("\\", "/"))
    cache.await_build(path, 1)
    monkeypatch.chdir(models)
    name = str(path)
    for written in (
        name.lower(),
        name.replace("\\", "/"),
        "\\\\?\\" + name,
        "my models\\NET.onnx",
        name[2:],
    ):
        check_hit(written)
    assert [model["path"] for model in cache.status()["models"]] == [name]
    save(external(seeded(1), "Sub/W.DATA"), models / "other/Net.onnx")
    (path.parent / "Sub/w.data").write_bytes((models / "other/Sub/W.DATA").read_bytes())
    cache.await_build(path, 2)
    assert len(cli("hash", "*\\*.onnx").stdout.splitlines()) == 2
    cli("unwatch", str(models).lower())


def test_long_paths_shares_and_any_script(make_cache, models, tmp_path):
    long = Path("\\\\?\\" + str(models), *["long folder " * 8 + "模型"] * 3, "é.onnx")
    shared = Path(f"\\\\localhost\\{models.drive[0].lower()}$" + str(models)[2:], "share.onnx")
    if not shared.parent.exists():
        pytest.skip("this drive's share is not available")
    # No longer: under Wine, onnxruntime itself loads no data from a folder beyond 260 characters.
    cache = make_cache("José 猫/".ljust(190 - len(str(tmp_path)), "x"))
    with cache.current():
        for seed, path in enumerate((long, shared)):
            cli("watch", save(external(seeded(seed)), path).parent, "--exclude", "long*")
            cache.await_build(str(path).removeprefix("\\\\?\\"), seed + 1)
            check_hit(path, seed)
        assert len(str(ortcache.lookup(shared).artifact)) > 260
        cli("export", tmp_path / "bundle 包", long)
        cli("push", shared, env={"ORTCACHE_REMOTE": (tmp_path / "team").as_uri()})
        assert list(tmp_path.glob("team/v1/manifests/*"))


def test_openvino_for_a_user_whose_name_is_not_in_the_code_page(make_cache, models):
    providers = [["OpenVINOExecutionProvider", {"device_type": "CPU"}]]
    way = ["--python", tool("openvino"), "-p", "openvino", "-o", "device_type=CPU"]
    with make_cache("José 李/cache").current():
        # Nor is its own name held against a model's content.
        cli("build", named := save(seeded(0), models / "模型.onnx"), *way, code=None)
        found = session_under(way[1], named.rename(models / "model.onnx"), providers, wait=True)
        assert (found["reason"], found["cached"]) == (None, found["plain"])
        assert b"EPContext" in Path(found["artifact"]).read_bytes()
        assert "ASCII" not in cli("doctor").stdout


def test_names_as_they_are_typed(cache, models):
    save(seeded(0), models / "my models/Net.onnx")
    cli("build", f'{models}\\my models"')
    assert "Net.onnx" in cli("pin", "net.ONNX").stdout


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("q:/a/../b.onnx", "Q:\\b.onnx"),
        ("\\\\?\\UNC\\Host\\Share\\a", "\\\\host\\share\\a"),
        ("\\\\?\\Q:\\ends in a dot.", "\\\\?\\Q:\\ends in a dot."),
        ("q:\\", "Q:\\"),
    ],
)
def test_spellings(written, meant):
    assert host.absolute(written) == meant


def test_the_state_and_a_drive_that_is_not_there(monkeypatch, path):
    monkeypatch.delenv("ORTCACHE_DIR")
    monkeypatch.setenv("LOCALAPPDATA", "Q:\\Local")
    assert ortcache._common.paths.cache_dir() == "Q:\\Local\\ortcache"
    assert "there is no Q:\\" in ortcache.session(path, wait=True).ortcache.reason


def test_a_console_and_a_pipe_with_a_legacy_code_page(cache, models, tmp_path):
    path = save(seeded(0), models / "é Ж.onnx")
    cli("build", path)

    def piped(*arguments):
        env = os.environ | {"PYTHONIOENCODING": "cp1252"}
        return subprocess.run(
            [ORTCACHE, *arguments], env=env, capture_output=True, check=True
        ).stdout

    assert b"\xe9 \\u0416.onnx" in piped("status")
    assert json.loads(piped("ls", "--json"))["path"] == str(path)
    assert b"Usage" in piped("--help")
    screen = tmp_path / "screen.json"
    run(
        sys.executable,
        "-c",
        SCREEN,
        screen,
        ORTCACHE,
        "ls",
        creationflags=subprocess.CREATE_NO_WINDOW,
    )
    assert "é Ж.onnx" in json.loads(screen.read_text())
