"""Seeing and changing what is stored."""

import json
import os
import sys
import venv

import onnxruntime

import ortcache
from tests.support import systems
from tests.support.graphs import save, seeded
from tests.support.harness import cli, cli_json, missing, on_terminal, run, until


def listed():
    return {row["path"]: row for row in map(json.loads, cli("ls", "--json").stdout.splitlines())}


def test_ls_pin_rm_and_clear(cache, models):
    a, b, c = (str(save(seeded(seed), models / f"{seed}.onnx")) for seed in range(3))
    assert "nothing is stored" in cli("ls").stdout
    assert " kB, " in cli("build", models).stdout
    ortcache.lookup(a)
    cli("lookup", b)
    cli("pin", b)
    cache.stop()
    rows = listed()
    assert [(row["hits"], row["pinned"]) for row in rows.values()] == [
        (1, False),
        (0, True),
        (0, False),
    ]
    assert sum(row["bytes"] for row in rows.values()) == cache.status()["store"]["bytes"]
    assert (cache.counter("hits"), cli_json("status", "--zero")["counters"]["hits"]) == (1, 0)

    assert len(cli_json("rm", c)["removed"]) == 1
    assert (list(listed()), cache.model(c)) == ([a, b], {})
    cli("rm", "", code=2, cwd=models)
    assert "is not stored" in cli("rm", a, c, code=1).stderr
    assert cli_json("gc", "--max-size", 0)["spared"] == 1
    assert (list(listed()), cache.state(a)) == ([b], "evicted")
    cli("unpin", b)
    assert "is not pinned" in cli("unpin", b, code=1).stderr

    assert "--yes" in cli("clear", code=1, input="").stderr
    assert cli_json("clear", "--yes")["bytes"] == 0
    assert (listed(), cache.folders(), cache.status()["models"]) == ({}, [], [])
    assert len(list(models.iterdir())) == 3


def test_a_watched_model_stays_removed_until_it_changes(cache, models, path):
    cli("watch", models)
    cache.await_build(path, 1)
    cli("rm", models)
    cli("daemon", "restart")
    cache.call("watch", folders=[])
    assert (cache.state(path), cache.status()["builds"]["running"]) == ("evicted", [])
    cache.await_build(save(seeded(1), path), 2)


def test_gc_drops_old_revisions_at_once_but_for_the_last(cache, path):
    for seed in range(4):
        cache.call("build", path=str(save(seeded(seed), path)), wait=True)
    assert len(cli_json("gc")["removed"]) == 2
    assert ortcache.lookup(save(seeded(2), path)).state == "hit"
    path.unlink()
    assert len(cli_json("gc")["removed"]) == 1


def test_watch_with_globs_and_its_dry_run(cache, models, path):
    for name in ("a.model", "tmp/b.model", "copy.model"):
        save(seeded(1), models / name)
    globs = ("--include", "*.model", "--exclude", "tmp")
    shown = cli("watch", models, *globs, "--dry-run").stdout.splitlines()
    assert [os.path.basename(line.split()[2]) for line in shown[:-1]] == ["a.model", "copy.model"]
    assert shown[-1].startswith("would build 1 model, about 5.")
    assert not cache.root.exists()
    cli("watch", models, *globs)
    cli("daemon", "restart")
    cli("watch", models, "-o", "session.disable_prepacking=1")
    until(lambda: cache.counter("builds") >= 2 and cache.status()["totals"] == {"ready": 2})


@systems.terminal
def test_every_command_takes_the_names_that_status_prints(cache, tmp_path):
    path = save(seeded(0), tmp_path / "hub/models--org--net/snapshots/abc/onnx/model.onnx")
    long = save(seeded(1), tmp_path / ("folder/" * 15) / "m.onnx")
    cli("build", path, long)
    names = [line.split()[1] for line in on_terminal("status", NO_COLOR="1").splitlines()[-2:]]
    assert (names[0][0], names[1]) == ("…", "org/net/onnx/model.onnx")
    assert [cli_json("explain", name)["path"] for name in names] == [str(long), str(path)]
    for command in ("lookup", "build", "hash", "inspect", "pin", "rm"):
        cli(command, names[1])
    assert list(listed()) == [str(long)]


@systems.terminal
def test_a_narrow_screen_keeps_the_whole_reason(cache, models):
    path = save(seeded(0), models / ("long-" * 12 + ".onnx"))
    reason = cli_json("build", path, "-o", "session.future=1", code=1)["reason"]
    until(lambda: cache.state(path) == "bypassed")
    lines = on_terminal("status", NO_COLOR="1").splitlines()
    assert max(map(len, lines)) <= 80
    assert f"{path.name} {reason}" in " ".join(" ".join(lines).split())


def test_explain_is_short_for_many_sets_of_options(cache, path):
    for size in range(1, 5):
        cache.call("build", path=str(path), ask={"dimensions": {"length": size}}, wait=True)
    shown = cli("explain", path).stdout
    assert ("4 sets of options: dimension.length=1;" in shown, "changed" in shown) == (True, False)
    assert len(shown.splitlines()) <= 8


@systems.links
def test_a_virtual_environment_builds_its_own_models_and_may_vanish(cache, tmp_path):
    venv.create(home := tmp_path / "env", symlinks=True)
    site = next(home.glob("lib/*/site-packages"))
    for package in (onnxruntime, sys.modules["numpy"]):
        for folder in os.scandir(os.path.dirname(package.__path__[0])):
            if folder.name in (package.__name__, f"{package.__name__}.libs"):
                (site / folder.name).symlink_to(folder.path)
    path = save(seeded(0), site / "app/assets/vad.onnx")
    assert cli_json("build", home)["path"] == str(path)
    assert cli_json("explain", path)["recipes"][0]["python"] == str(home / "bin/python")
    cache.stop()
    (home / "bin/python").unlink()
    assert str(home) not in cli("doctor").stdout


@systems.unix("it needs another user")
def test_a_store_of_another_user(cache):
    cache.root.mkdir(mode=0o700)
    if run("chown", "12345", cache.root, code=None).returncode:
        missing("giving a folder away needs root")
    assert "belongs to user 12345" in cli("doctor", code=1).stdout
    complaint = cli("daemon", "start", code=1).stderr
    assert ("belongs to user" in complaint, "doctor" in complaint) == (True, False)


def test_help_and_near_misses():
    assert "ortcache daemon stop" in cli("stop", code=2).stderr
    for command in ("status", "run", "watch", "daemon logs", "daemon install"):
        assert "<" not in cli(*command.split(), "--help").stdout
