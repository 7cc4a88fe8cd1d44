"""Upgrading from the real release 0.2.0, which `make tools` installs.

What that release wrote must serve this one without a build. Its Python client and its C library
stay installed in apps' environments, so they must keep hitting too.
"""

import json

import psutil
import pytest

import ortcache
from ortcache._common import VERSION
from tests.support import native, systems
from tests.support.apps import session_under
from tests.support.awkward import folded_in_a_branch
from tests.support.graphs import external, layers, observe, plain, save, seeded
from tests.support.harness import ROOT, app, cli, cli_json, run, tool, until

pytestmark = systems.unix("release 0.2.0 is installed for Linux only")

OLD = "ortcache-0.2.0"
LOAD_BYTES = """import json, sys, ortcache
with open(sys.argv[1], "rb") as file:
    print(json.dumps(ortcache.session(file.read(), wait=True).ortcache.state))"""


def old_cli(*arguments, **kwargs):
    return run(tool(OLD, "ortcache"), *arguments, **kwargs)


def old_cli_json(*arguments):
    return json.loads(old_cli(*arguments, "--json").stdout)


def assert_new_client_hits(source, **kwargs):
    session = ortcache.session(source, **kwargs)
    assert session.ortcache.state == "hit", session.ortcache.reason
    assert observe(session) == plain(source)
    return session.ortcache.artifact


def assert_old_client_hits(path, **kwargs):
    found = session_under(tool(OLD), path, **kwargs)
    assert found["state"] == "hit", found["reason"]
    assert found["cached"] == found["plain"]
    return found["artifact"]


def stored_tensors(cache):
    """Map each shared tensor to its inode, which changes if the file is written again."""
    return {file.name: file.stat().st_ino for file in cache.root.glob("tensors-v1/*.tensor")}


@pytest.fixture
def family(models):
    """A base model, and a fine-tune with external data that shares its first layer."""
    base = save(layers(0, 1), models / "base.onnx")
    return base, save(external(layers(0, 2)), models / "tuned.onnx")


def test_its_store_opens_whole_without_a_build(cache, family, tmp_path, monkeypatch):
    monkeypatch.setenv("ORTCACHE_BYTES", "1")
    base, tuned = family
    watched = save(seeded(1), tmp_path / "watched/model.onnx")
    as_bytes = save(seeded(2), tmp_path / "bytes.onnx")
    artifacts = {path: old_cli("lookup", path, "--wait").stdout.strip() for path in family}
    old_cli("pin", base)
    old_cli("watch", watched.parent)
    artifacts[watched] = old_cli("lookup", watched, "--wait").stdout.strip()
    assert app(tool(OLD), LOAD_BYTES, as_bytes) == "hit"
    assert old_cli_json("status")["counters"]["builds"] == 4
    old_cli("daemon", "stop")
    folders, tensors = cache.folders(), stored_tensors(cache)
    copies = sorted(cache.root.glob("bytes-v1/*"))
    assert tensors and copies

    cli("daemon", "start")
    # The index knows each model before this release is asked for it.
    until(lambda: all(cache.state(path) == "ready" for path in artifacts))
    for path, artifact in artifacts.items():
        assert str(assert_new_client_hits(path, wait=True)) == artifact
    assert_new_client_hits(as_bytes.read_bytes(), wait=True)
    status = cache.status()
    assert (status["daemon"]["version"], status["counters"]["builds"]) == (VERSION, 4)
    assert [folder["path"] for folder in status["watched"]] == [str(watched.parent)]
    assert (cache.folders(), stored_tensors(cache)) == (folders, tensors)
    assert sorted(cache.root.glob("bytes-v1/*")) == copies
    assert cli_json("verify")["damaged"] == []

    # The folder is still watched, and the base model is still pinned.
    cache.await_build(save(seeded(3), watched), 5)
    cli("unwatch", watched.parent)
    rows = map(json.loads, cli("ls", "--json").stdout.splitlines())
    assert [row["path"] for row in rows if row["pinned"]] == [str(base)]
    # Removing the fine-tune leaves the tensors that it shares with its base.
    cli("rm", tuned)
    assert str(assert_new_client_hits(base, wait=True)) == artifacts[base]
    assert (cache.counter("builds"), cli_json("verify")["damaged"]) == (5, [])


@pytest.mark.parametrize("replaced_by", ["a session", "a command"])
def test_its_running_daemon_is_replaced(cache, path, replaced_by):
    artifact = old_cli("lookup", path, "--wait").stdout.strip()
    assert old_cli_json("status")["daemon"]["version"] == "0.2.0"
    old_daemon = psutil.Process(cache.pid())
    if replaced_by == "a command":
        cli("daemon", "start")
    else:
        assert_new_client_hits(path, wait=True)
    assert old_cli_json("status")["daemon"]["version"] == VERSION
    until(lambda: old_daemon not in cache.processes())
    assert str(assert_new_client_hits(path, wait=True)) == artifact
    assert cache.counter("builds") == 1


def test_its_bundle_serves_this_release(cache, family, tmp_path, monkeypatch):
    bundle = tmp_path / "bundle"
    old_cli("export", bundle, *family)
    old_cli("daemon", "stop")
    cli("verify", bundle)
    monkeypatch.setenv("ORTCACHE_BUNDLE", str(bundle))
    monkeypatch.setenv("ORTCACHE_DIR", systems.NO_STORE)
    for path in family:
        assert assert_new_client_hits(path).is_relative_to(bundle)


def test_its_remote_serves_this_release(cache, make_cache, family, tmp_path, monkeypatch):
    monkeypatch.setenv("ORTCACHE_REMOTE", (tmp_path / "remote").as_uri())
    with make_cache("other").current():
        old_cli("push", *family)
    for path in family:
        assert_new_client_hits(path, wait=True)
    assert (cache.counter("builds"), cache.counter("downloads")) == (0, 2)


def test_its_client_hits_from_a_new_daemon(cache, path, models, monkeypatch):
    cli("build", path)
    daemon = cache.pid()
    assert_old_client_hits(path)
    until(lambda: cache.counter("hits") == 1)
    assert cache.counter("builds") == 1

    # It can also have the new daemon build, from a file or from bytes.
    assert_old_client_hits(save(external(layers(0)), path), wait=True)
    monkeypatch.setenv("ORTCACHE_BYTES", "1")
    assert app(tool(OLD), LOAD_BYTES, save(seeded(1), models / "bytes.onnx")) == "hit"
    status = cache.status()
    assert (status["daemon"]["version"], cache.pid()) == (VERSION, daemon)
    assert status["counters"]["builds"] == 3


def test_its_client_hits_from_a_new_bundle(cache, family, tmp_path):
    bundle = tmp_path / "bundle"
    cli("export", bundle, *family)
    only_bundle = {"ORTCACHE_BUNDLE": str(bundle), "ORTCACHE_DIR": systems.NO_STORE}
    for path in family:
        assert assert_old_client_hits(path, env=only_bundle).startswith(str(bundle))


def test_its_c_library_hits_from_a_new_daemon(cache, path, tmp_path):
    program = native.compile_c(
        tmp_path / "app", ROOT / "tests/native/linked.cc", *native.linked_with_ort(), compiler="c++"
    )
    cache.configure("[build]\nmin_saving = 0")
    cli("build", path, "--python", native.library())
    daemon = cache.pid()
    variables = old_cli_json("env")
    assert OLD in variables["LD_AUDIT"]
    assert run(program, path, env=variables).stdout == run(program, path).stdout
    until(lambda: cache.counter("hits") == 1)

    # The miss that it reports for changed weights leads to a build, and then to a hit.
    expected = run(program, save(seeded(1), path)).stdout
    assert run(program, path, env=variables).stdout == expected
    cache.await_build(path, 2)
    hits = cache.counter("hits")
    assert run(program, path, env=variables).stdout == expected
    until(lambda: cache.counter("hits") == hits + 1)
    assert (cache.status()["daemon"]["version"], cache.pid()) == (VERSION, daemon)


def test_its_weights_in_branches_are_not_called_good_behind_links(cache, path, tmp_path):
    old_cli("export", tmp_path / "bundle", save(folded_in_a_branch(), path))
    old_cli("daemon", "stop")
    assert_new_client_hits(path, wait=True)
    for folder in (tmp_path / "bundle", cache.root / "artifacts-v1"):
        run("cp", "-al", folder, tmp_path / f"linked-{folder.name}")
    (entry,) = cli_json("verify", tmp_path / "linked-bundle", code=1)["entries"]
    assert "ORT refuses for a weight in a branch" in entry["reason"]
    cli("build", path)
    assert_new_client_hits(path)
    assert cache.counter("builds") == 2


def test_an_entry_that_it_adds_to_a_new_bundle_is_found(cache, models, tmp_path, monkeypatch):
    old, *new = (save(seeded(n), models / f"{n}.onnx") for n in range(3))
    cli("export", tmp_path / "bundle", *new)
    old_cli("export", tmp_path / "bundle", old)
    monkeypatch.setenv("ORTCACHE_BUNDLE", str(tmp_path / "bundle"))
    monkeypatch.setenv("ORTCACHE_DIR", systems.NO_STORE)
    for path in (old, *new):
        assert_new_client_hits(path)
