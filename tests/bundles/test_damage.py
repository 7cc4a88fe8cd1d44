"""Damage that stat cannot see never leaves the store by `export` or `push`."""

import contextlib
import hashlib
import json
import mmap
from pathlib import Path

import pytest

import ortcache
from ortcache._common import bundle_format
from ortcache.config.settings import Remote
from ortcache.store import bundles, integrity, remote
from tests.support import systems
from tests.support.graphs import layers, observe, plain, save, seeded
from tests.support.harness import cli, tool

ROT = systems.unix("it relies on a write through a dirty mapping leaving a file's times alone")
# Of each kind of stored file: how to get one, and where it lies.
KINDS = {
    "pooled tensor": (lambda: layers(1), "tensors-v1/*.tensor"),
    "pooled graph": (lambda: layers(1), "tensors-v1/*.onnx"),
    "data file": (lambda: seeded(0), "artifacts-v1/*/weights.bin"),
    "graph": (lambda: seeded(0), "artifacts-v1/*/*.onnx"),
    "compiled binary": (lambda: seeded(0), "artifacts-v1/*/*.bin"),
}


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def flip(file):
    """Change a bit of a file's first tensor."""
    data = bytearray(file.read_bytes())
    data[100] ^= 1
    file.chmod(0o644)
    file.write_bytes(data)


@contextlib.contextmanager
def rotting(file):
    """Change the file after the block, in which the daemon must note its signature."""
    file.chmod(0o600)
    with file.open("r+b") as opened, mmap.mmap(opened.fileno(), 0) as mapped:
        middle = len(mapped) // 2
        mapped[middle] = mapped[middle]
        yield
        mapped[middle] ^= 1


@ROT
@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_artifact_is_built_again(cache, path, tmp_path, monkeypatch, kind):
    make, pattern = KINDS[kind]
    way = [save(make(), path)]
    if kind == "compiled binary":
        way += ["--python", tool("openvino"), "-p", "openvino", "-o", "device_type=CPU"]
    monkeypatch.setenv("ORTCACHE_REMOTE", f"file://{tmp_path}/shared")
    cli("build", *way)
    for builds, command in enumerate((["export", tmp_path / "bundle"], ["push"]), start=2):
        with rotting(min(cache.root.glob(pattern))):
            cli("build", *way)
        cli(*command, *way)
        assert cache.counter("builds") == builds
        cli("verify")


@ROT
def test_new_metadata_does_not_cover_up_a_damaged_graph(cache, path):
    cli("build", path)
    with rotting(min(cache.root.glob("artifacts-v1/*/*.onnx"))):
        cli("build", path)
    cli("build", save(seeded(0, date="today"), path))
    assert (cache.counter("builds"), cache.counter("restamps")) == (2, 0)


@ROT
def test_push_checks_what_the_remote_has_already(cache, path, tmp_path, monkeypatch):
    monkeypatch.setenv("ORTCACHE_REMOTE", f"file://{tmp_path}/shared")
    cli("push", path)
    with rotting(min(cache.root.glob("artifacts-v1/*/weights.bin"))):
        cli("build", path)
    assert "present" in cli("push", path).stdout
    assert cache.counter("downloads") == 1
    flip(max((tmp_path / "shared/v1/files").iterdir(), key=lambda file: file.stat().st_size))
    assert "pushed" in cli("push", path).stdout
    files = contents(tmp_path / "shared/v1/files")
    assert all(hashlib.sha256(data).hexdigest() == name for name, data in files.items())


def seal_in_damage(folder, name):
    """Make a bundle what release 0.2.0 wrote if this tensor was damaged in the store."""
    flip(folder / name)
    described = {}

    def rename(old, suffix):
        digest = hashlib.sha256(data := (folder / old).read_bytes()).hexdigest()
        (folder / old).rename(folder / (new := digest[:32] + suffix))
        described[new] = {"size": len(data), "sha256": [digest]}
        return new

    tensor = rename(name, ".tensor")
    for file in list(folder.glob("entries/*")):
        entry = json.loads(file.read_bytes())
        graph = folder / entry["graph"]
        graph.write_bytes(graph.read_bytes().replace(name.encode(), tensor.encode()))
        del entry["files"][name], entry["files"][graph.name]
        entry["graph"] = rename(graph.name, ".onnx")
        entry["files"] |= {new: described[new] for new in (tensor, entry["graph"])}
        text = json.dumps(entry).encode()
        file.write_bytes(text)
        file.rename(file.with_name(bundle_format.entry_name(entry["source"][0]["size"], text)))


def test_exporting_again_repairs_damage_that_a_bundle_vouches_for(cache, models, tmp_path):
    base, tuned = save(layers(1), models / "base.onnx"), save(layers(1, 2), models / "tuned.onnx")
    cli("export", folder := tmp_path / "bundle", base)
    shared = min(folder.glob("*.tensor")).name
    cli("export", folder, tuned)
    sound = contents(folder)
    seal_in_damage(folder, shared)
    cli("verify", folder)

    done = cli("export", folder, base)
    assert "exported" in done.stdout and "export again: the entry of tuned.onnx" in done.stderr
    assert "1 damaged" in cli("verify", folder, code=1).stdout
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ORTCACHE_BUNDLE", str(folder))
        patch.setenv("ORTCACHE_DIR", systems.NO_STORE)
        for path, state in ((base, "hit"), (tuned, "bypassed")):
            session = ortcache.session(path)
            assert (session.ortcache.state, observe(session)) == (state, plain(path))
    assert not cli("export", folder, tuned).stderr
    assert contents(folder) == sound


def test_an_entry_with_the_right_files_stays(cache, make_cache, path, tmp_path):
    cli("export", folder := tmp_path / "bundle", path)
    before, options = contents(folder), ortcache.SessionOptions()
    options.intra_op_num_threads = 1
    (copy := path.with_name("copy.onnx")).write_bytes(path.read_bytes())
    with make_cache("other").current():
        ortcache.lookup(copy, options, wait=True)
        assert "exported" not in cli("export", folder, copy).stdout
    assert contents(folder) == before


@pytest.fixture
def stored(cache, path):
    """The daemon's answer to `export`, with the daemon stopped so that it notices nothing."""
    reply = cache.call("export", path=str(path), ask={}, wait=True)
    cache.stop()
    return reply


@pytest.mark.parametrize("damage", [flip, lambda file: file.write_bytes(b""), Path.unlink])
def test_damage_after_the_check_does_not_reach_a_bundle(stored, tmp_path, monkeypatch, damage):
    def check_and_then_damage(name, path, expected, check=integrity.check):
        check(name, path, expected)
        path.chmod(0o600)
        damage(path)

    monkeypatch.setattr(integrity, "check", check_and_then_damage)
    artifact = bundles.Stored(Path(stored["folder"]), stored["artifact"], stored["places"])
    wanted = stored["entry"] | {"name": "model.onnx", "source": [{"size": 1}]}
    with pytest.raises(integrity.DamagedFile), bundles.writing(str(tmp_path / "b")) as writer:
        writer.copy(wanted, artifact, clues="")
    assert list(contents(tmp_path / "b")) == [".gitattributes", bundle_format.MARKER]


@pytest.mark.parametrize("part_bytes", [1000, 1 << 20], ids=["in parts", "at once"])
def test_damage_after_the_check_does_not_reach_the_remote(
    stored, tmp_path, monkeypatch, part_bytes
):
    def check_and_then_damage(name, path, *rest, check=remote._checked_blob):
        blob = check(name, path, *rest)
        flip(path)
        return blob

    monkeypatch.setattr(remote, "_checked_blob", check_and_then_damage)
    monkeypatch.setattr(remote, "PART_BYTES", part_bytes)
    monkeypatch.setattr(remote.os, "umask", lambda mask: None)
    shared = remote.SharedCache(Remote(url=f"file://{tmp_path}/shared"))
    with pytest.raises(integrity.DamagedFile):
        shared.push(
            [stored["key"]], Path(stored["folder"]), stored["places"], False, lambda *_: None
        )
    # obstore gives a part that is under way a name with #, which no reader asks for.
    assert [name for name in contents(tmp_path / "shared") if "#" not in name] == []
