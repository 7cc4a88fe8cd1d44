"""What `export` writes, and what `verify` says of it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import onnxruntime as ort
import pytest

import ortcache
from ortcache.store import bundles
from tests.support import systems
from tests.support.apps import session_under
from tests.support.graphs import external, layers, observe, plain, save, seeded
from tests.support.harness import ORTCACHE, cli, cli_json, run, tool

FIXTURE = Path(__file__).with_name("fixture")


def tree(folder):
    return {
        str(part.relative_to(folder)): (
            part.is_file() and part.read_bytes(),
            found.st_mode,
            found.st_mtime,
        )
        for part in (folder, *folder.rglob("*"))
        if (found := part.stat())
    }


def alone(folder):
    return {"ORTCACHE_BUNDLE": str(folder), "ORTCACHE_DIR": systems.NO_STORE}


def by_hand(graph):
    given, options = json.loads(graph.with_suffix(".json").read_text()), ort.SessionOptions()
    for name, value in given["session_options"].items():
        setattr(options, name, type(getattr(options, name))(value))
    for entry in given["config_entries"].items():
        options.add_session_config_entry(*entry)
    return observe(
        ort.InferenceSession(graph, options, given["providers"], given["provider_options"])
    )


@systems.modes
def test_the_same_input_gives_the_same_bytes(cache, make_cache, models, tmp_path):
    base, tuned = (save(layers(1, 2, last), models / f"{last}.onnx") for last in (3, 4))
    small = save(external(seeded(0)), models / "small/model.onnx")
    cli("export", first := tmp_path / "first", models, umask=0o077)
    # In another order the store keeps other packed weights.
    run("cp", "-r", models, tmp_path / "moved")
    with make_cache("other").current():
        for path in (small, tuned, base):
            cli("export", tmp_path / "second", tmp_path / "moved" / path.relative_to(models))
    assert tree(tmp_path / "second") == (written := tree(first))
    assert {mode & 0o777 for _, mode, _ in written.values()} == {0o644, 0o755}
    assert not any(os.fsencode(tmp_path) in data for data, _, _ in written.values() if data)
    assert cli("export", first, models).stdout.count("present") == 3
    assert (tree(first), cache.counter("builds")) == (written, 3)
    for path in (base, tuned, small):
        assert by_hand(Path(cli_json("export", first, path)["artifact"])) == plain(path)


def test_variants_have_each_tensor_once(cache, path, tmp_path):
    size, folder = save(layers(1, 2, 3), path).stat().st_size, tmp_path / "bundle"
    pythons = (sys.executable, tool("older"))
    added = [cli_json("export", folder, path, "--python", one)["added_bytes"] for one in pythons]
    assert added[0] < size * 1.02 and added[1] < size * 0.02
    for python in pythons:
        found = session_under(python, path, env=alone(folder))
        assert (found["state"], found["cached"]) == ("hit", found["plain"])
        rows = cli_json("verify", folder, "--python", python)["entries"]
        assert [row["artifact"] for row in rows if row["state"] == "hit"] == [found["artifact"]]
        (reason,) = (row["reason"] for row in rows if row["reason"])
        assert "the runtime is onnxruntime " in reason
    assert "2 entries: all intact" in cli("verify", folder).stdout


APP = """import sys, onnxruntime as o
options = o.SessionOptions()
options.add_session_config_entry("session.disable_quant_qdq", "1")
o.InferenceSession(sys.argv[1], options)
o.InferenceSession(sys.argv[1], disabled_optimizers=["ConstantFolding"])"""


@pytest.mark.parametrize("min_saving", [0, 10], ids=["built", "too quick"])
def test_an_app_is_captured(cache, path, tmp_path, min_saving):
    cache.configure(f"[build]\nmin_saving = {min_saving}")
    command = ("--", tool("onnxruntime-1.24"), "-c", APP, path)
    cli("run", "--wait", *command)
    cli("build", path, "-o", "session.disable_prepacking=1")
    cache.stop()
    assert len(cli("export", tmp_path / "own", path, "--no-apps").stdout.splitlines()) == 1
    assert (
        "2 of 2"
        in cli("run", "--require-hit", *command, env=alone(tmp_path / "own"), code=1).stderr
    )
    assert len(cli("export", tmp_path / "all", path).stdout.splitlines()) == 3
    cli("run", "--require-hit", *command, env=alone(tmp_path / "all"))
    cli("rm", path)
    cli("run", "--wait", *command, env={"ORTCACHE_BUNDLE": str(tmp_path / "all")})
    assert len(cli("export", tmp_path / "again", path).stdout.splitlines()) == 3
    cli("rm", path)
    assert len(cli("export", tmp_path / "forgotten", path).stdout.splitlines()) == 1


def test_a_way_that_cannot_be_cached_is_left_out_aloud(cache, path, tmp_path):
    options = ortcache.SessionOptions()
    options.add_session_config_entry("unknown.entry", "1")
    ortcache.lookup(path, options)
    said = cli("export", tmp_path / "bundle", path).stderr
    assert "left out" in said and "unknown.entry" in said


def test_variables_count_and_are_not_given_away(cache, path, tmp_path):
    cli("export", folder := tmp_path / "b", path, env={"ORT_VERSION": "1.2", "ORT_KEY": "secret"})
    assert not any(b"secret" in data for data, _, _ in tree(folder).values() if data)
    for value, state in (("secret", "hit"), ("other", "miss")):
        assert cli_json("verify", folder, env={"ORT_KEY": value})["entries"][0]["state"] == state


@systems.links
def test_it_repairs_modes_links_and_the_marker(cache, path, tmp_path):
    cli("export", folder := tmp_path / "bundle", save(layers(1), path))
    whole, (first, second) = tree(folder), folder.glob("*.tensor")
    first.chmod(0o600)
    second.symlink_to(second.rename(tmp_path / "elsewhere"))
    assert "is a link" in cli("verify", folder, code=1).stdout
    (folder / "ortcache-bundle.json").unlink()
    cli("export", folder, path)
    assert tree(folder) == whole
    (folder / "entries/1-later.json").write_text('{"format": 2}')
    assert "later format" in cli("verify", folder).stdout


def test_it_pulls_what_it_can(cache, make_cache, path, tmp_path, monkeypatch):
    monkeypatch.setenv("ORTCACHE_REMOTE", f"file://{tmp_path}/shared")
    cli("push", path)
    cli("export", tmp_path / "bundle", path, env=(other := make_cache("other")).env)
    assert (other.counter("builds"), other.counter("downloads")) == (0, 1)


def test_bad_input_loses_nothing(cache, path, models, tmp_path):
    before = tree(models)
    assert "is no bundle" in cli("export", models, path, code=1).stderr
    assert "is no folder" in cli("export", path, models, code=1).stderr
    cli("export", models / "new", models / "absent.onnx", code=1)
    assert tree(models) == before
    (models / "broken.onnx").write_bytes(b"no model")
    for _ in "twice":  # a bundle among the models is not taken for more of them
        done = cli("export", models / "bundle", models, code=1)
        assert "broken.onnx" in done.stderr and len(done.stdout.splitlines()) == 1
    assert "part of a bundle" in cli("export", *[models / "bundle"] * 2, code=1).stderr
    cli("verify", "--python", sys.executable, code=2)


KILLED = """import os, sys
from pathlib import Path
from ortcache.cli.main import main
left, replace = int(sys.argv.pop(1)), Path.replace
def counted(*arguments):
    global left
    if (left := left - 1) < 0:
        os.kill(os.getpid(), 9)
    return replace(*arguments)
Path.replace = counted
main()"""


def test_an_export_may_be_killed_at_any_step(cache, path, models, tmp_path, monkeypatch):
    folder, other = tmp_path / "bundle", save(layers(1), models / "other.onnx")
    cli("export", tmp_path / "whole", models)
    run(sys.executable, "-c", KILLED, 0, "export", folder, path, code=systems.KILLED_CODE)
    cli("export", folder, path)
    kills = 0
    # Each try gets one file further.
    while run(sys.executable, "-c", KILLED, 1, "export", folder, other, code=None).returncode:
        kills += 1
        with monkeypatch.context() as patch:
            for name, text in alone(folder).items():
                patch.setenv(name, text)
            # Only the index is written after the entry, which serves without it.
            is_entry_there = len(list(folder.glob("entries/*"))) == 2
            expected = ["hit", "hit" if is_entry_there else "bypassed"]
            assert [ortcache.lookup(one).state for one in (path, other)] == expected
    assert kills >= 4 and tree(folder) == tree(tmp_path / "whole")


def test_exports_at_once(cache, models, tmp_path):
    paths = [save(layers(1, seed), models / f"{seed}.onnx") for seed in range(3)]
    exports = [subprocess.Popen([ORTCACHE, "export", tmp_path / "bundle", one]) for one in paths]
    assert [one.wait() for one in exports] == [0] * 3
    assert [row["state"] for row in cli_json("verify", tmp_path / "bundle")["entries"]] == [
        "hit"
    ] * 3


def test_a_model_that_changes_meanwhile_gets_no_entry(cache, path, tmp_path, monkeypatch):
    from ortcache.cli.main import main

    def source(*arguments, real=bundles.source):
        save(seeded(1), path)
        return real(*arguments)

    monkeypatch.setattr(bundles, "source", source)
    monkeypatch.setattr(sys, "argv", ["ortcache", "export", str(tmp_path / "bundle"), str(path)])
    with pytest.raises(SystemExit, match=r"1|True"):
        main()
    assert "has no entry" in cli("verify", tmp_path / "bundle", code=1).stderr


@pytest.mark.parametrize("folder", sorted(FIXTURE.iterdir()), ids=lambda folder: folder.name)
def test_a_bundle_of_an_earlier_release_opens(folder):
    """It was exported under the tool `older`, from `layers(1, width=16)` with external data."""
    (row,) = cli_json("verify", folder / "bundle")["entries"]
    assert by_hand(Path(row["artifact"])) == plain(folder / "model.onnx")
    (entry,) = (json.loads(file.read_text()) for file in folder.glob("bundle/entries/*"))
    cpu, build = (entry["toolchain"][f"toolchain.{name}"] for name in ("cpu", "build"))
    there = f"""import ortcache, onnxruntime
ortcache._host.cpu_features = lambda: {cpu!r}
ortcache._ort.native().get_build_info = lambda: {build!r}
"""
    found = session_under(
        tool("older"), folder / "model.onnx", env=alone(folder / "bundle"), prelude=there
    )
    assert (found["reason"], found["cached"]) == (None, found["plain"])
