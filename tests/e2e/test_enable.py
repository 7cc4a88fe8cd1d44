"""`enable` and `disable`, and what `watch` builds for the enabled environments."""

import os
import shutil
import sys
import venv
from pathlib import Path

import pytest

from ortcache._common import paths
from tests.support import systems
from tests.support.environments import APP, files_in, layered, site_of
from tests.support.graphs import save, slow
from tests.support.harness import cli, cli_json, run, tool, until


@pytest.fixture(autouse=True)
def _nothing_active(monkeypatch):
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def python(tmp_path):
    return layered(tmp_path / "app é")


def served(python, *paths, flags=(), **options):
    done = run(python, *flags, "-c", APP, *paths, **options)
    assert done.stderr == ""
    return done.stdout.split()


def test_it_is_turned_on_and_off_without_a_trace(cache, python, path):
    folder = python.parents[1]
    cli("build", path)
    before = files_in(folder)
    for _ in range(2):
        assert "enabled" in cli("enable", env={"VIRTUAL_ENV": str(folder)}).stdout
    assert served(python, path) == ["hit"]
    assert [one["path"] for one in cli_json("status")["enabled"]] == [str(folder)]
    assert folder.name in cli("status").stdout
    assert "disabled" in cli("disable", python).stdout
    assert (files_in(folder), cli_json("status")["enabled"]) == (before, [])
    assert served(python, path) == ["off"]
    assert "was not enabled" in cli("disable", folder).stdout


@systems.shell
def test_an_app_needs_no_variable_and_starts_the_daemon(cache, python, models, tmp_path):
    heavy = save(slow(0), models / "slow.onnx")
    cli("enable", python.parents[1])
    bare = ("env", "-i", f"HOME={tmp_path}/home", python)
    assert run(*bare, "-c", APP, heavy).stdout == "building\n"
    until(cache.listens)
    cache.await_build(heavy, 1)
    (own := tmp_path / "own").mkdir()
    (own / "sitecustomize.py").write_text("print('mine')")
    assert served(python, heavy, env={"PYTHONPATH": str(own)}) == ["mine", "hit"]
    assert served(python, heavy, flags=["-I"], env={"PYTHONHOME": "/nowhere"}) == ["hit"]
    assert served(python, heavy, env={"ORTCACHE_DISABLE": "1"}) == ["off"]
    assert cli("run", "--require-hit", "--", python, "-c", APP, heavy).stdout == "hit\n"


def test_a_program_without_onnxruntime_gets_only_the_hook(cache, python):
    code = "import os, sys; print(sorted(sys.modules), sorted(os.environ), sys.path)"
    before = run(python, "-c", code).stdout
    cli("enable", python)
    assert run(python, "-c", code).stdout.replace(f"'{paths.HOOK}', ", "") == before


def test_bytes_are_treated_as_under_run(cache, python, path):
    code = """import sys, onnxruntime as o
print(o.InferenceSession(open(sys.argv[1], "rb").read(), wait=True).ortcache.state)"""
    cli("enable", python)
    assert run(python, "-c", code, path, env={"ORTCACHE_BYTES": "0"}).stdout == "bypassed\n"
    assert run(python, "-c", code, path).stdout == "hit\n"


def test_a_jupyter_kernel(cache, tmp_path, path):
    python = layered(tmp_path / "notebooks", tool("extensions"))
    cli("enable", python), cli("build", path, "--python", python)
    code = """import sys
from jupyter_client.manager import start_new_kernel
manager, client = start_new_kernel()
cell = f"import onnxruntime; print(onnxruntime.InferenceSession({sys.argv[1]!r}).ortcache.state)"
client.execute_interactive(cell)
manager.shutdown_kernel(now=True)"""
    assert run(python, "-c", code, path, env={"HOME": str(tmp_path)}).stdout.split() == ["hit"]


def test_a_conda_environment(cache, tmp_path, path):
    # A copy, since other tests use the original.
    run("cp", "-a", Path(tool("python3.10")).parents[1], prefix := tmp_path / "conda")
    python = prefix / "bin/python"
    (site_of(python) / "packages.pth").write_text(str(site_of(tool("newer"))))
    cli("enable", env={"CONDA_PREFIX": str(prefix)}), cli("build", path, "--python", prefix)
    assert served(python, path) == ["hit"]


@systems.shell
def test_the_hook_follows_an_upgrade_and_outlives_an_uninstall(cache, python, path, tmp_path):
    cli("build", path)
    ours = layered(tmp_path / "tool")
    shutil.copytree(paths.PACKAGE, package := site_of(ours) / "ortcache")
    run(ours, "-m", "ortcache.cli", "enable", python)
    (later := package.parents[2] / "python3.99/site-packages").mkdir(parents=True)
    package.rename(later / "ortcache")
    assert served(python, path) == ["hit"]
    shutil.rmtree(tmp_path / "tool")
    assert served(python, path) == ["off"]
    assert "no longer finds ortcache" in cli("doctor", code=None).stdout


def test_doctor_and_status_notice_an_environment_that_was_made_anew(cache, python):
    cli("enable", folder := python.parents[1])
    findings = cli_json("doctor", code=None)["findings"]
    assert [(f["level"], f["text"]) for f in findings if f["check"] == "enabled"] == [
        ("ok", str(folder))
    ]
    shutil.rmtree(folder), venv.create(folder)
    assert (cli_json("status")["enabled"], "created again" in cli("doctor", code=None).stdout) == (
        [],
        True,
    )
    shutil.rmtree(folder)
    cli("disable", folder)
    assert not (cache.root / "enabled-v1").exists()


def test_what_cannot_be_enabled(cache, tmp_path, path):
    assert "is active" in cli("enable", code=1).stderr
    assert "does not exist" in cli("enable", tmp_path / "absent", code=1).stderr
    assert "has no Python" in cli("enable", tmp_path, code=1).stderr
    assert "cannot be run" in cli("enable", path, code=1).stderr
    assert "3.10 is needed" in cli("enable", tool("python2.7"), code=1).stderr
    if not os.path.exists(f"{sys.base_prefix}/conda-meta"):
        assert "in no virtual" in cli("enable", os.path.realpath(sys.executable), code=1).stderr


def test_watch_builds_for_the_active_and_the_enabled_environments(cache, models, path, tmp_path):
    active = layered(tmp_path / "active", tool("onnxruntime-1.22"))
    later = layered(tmp_path / "later", tool("onnxruntime-1.24"))
    venv.create(empty := tmp_path / "empty")
    cli("enable", empty)
    said = cli("watch", models, env={"VIRTUAL_ENV": str(active.parents[1])}).stdout
    lines = {line.split()[0]: line for line in said.splitlines()}
    assert ("onnxruntime 1.22" in said, "empty" in lines["skipped"]) == (True, True)
    cache.await_build(path, 2)
    cli("enable", later)
    cache.await_build(path, 3)
    for python in (active, later):
        cli("run", "--require-hit", "--", python, "-c", APP, path)
    assert cache.counter("hits") == 2


def test_watch_with_a_provider_that_only_the_app_has(cache, models, path):
    assert "not available" in cli("watch", models, "-p", "openvino", code=1).stderr
    cli(
        "watch",
        models,
        "-p",
        "openvino",
        env={"VIRTUAL_ENV": str(Path(tool("openvino")).parents[1])},
    )
    cache.await_build(path, 1)


def test_under_uv_run_the_active_environment_is_the_one_that_it_extends(cache, python, tmp_path):
    venv.create(temporary := tmp_path / "temporary")
    with open(temporary / "pyvenv.cfg", "a", encoding="utf-8") as settings:
        print(f"extends-environment = {python.parents[1]}", file=settings)
    assert cli_json("enable", env={"VIRTUAL_ENV": str(temporary)})["python"] == str(python)
