"""What people are told about a miss: the summary, the remedies, and the width of a terminal."""

import os
import re
import sys

import pytest

import ortcache
from ortcache.cli.layout import Name, fitted
from tests.support import systems
from tests.support.environments import APP
from tests.support.graphs import save, seeded, slow
from tests.support.harness import cli, cli_json, on_terminal, until

RUN = ("--", sys.executable, "-c", APP)


def test_a_bypass_comes_with_its_remedy(cache, path):
    cli("daemon", "start")
    options = ortcache.SessionOptions()
    options.optimized_model_filepath = str(path.with_name("out.onnx"))
    found = ortcache.session(path, options).ortcache
    assert found.hint == "leave that option out to have it cached"
    assert cli_json("explain", path)["next"] == found.hint
    assert ortcache.session(path, wait=True).ortcache.hint is None
    code = """import sys, onnxruntime as o
for _ in range(2):
    o.InferenceSession(open(sys.argv[1], "rb").read())"""
    said = cli("run", "--summary", sys.executable, "-c", code, path, env={"ORTCACHE_BYTES": "0"})
    assert said.stderr.count("hint     set ORTCACHE_BYTES=1") == 1


def test_small_models_are_summed_up_and_need_no_hit(cache, models):
    small = [save(seeded(seed), models / f"{seed}.onnx") for seed in range(8)]
    cache.configure('[build]\nmin_saving = "5s"')
    assert cli("run", "--require-hit", *RUN, *small).stderr == ""
    for count, lines in ((3, 4), (8, 1)):
        said = cli("run", "--summary", *RUN, *small[:count]).stderr
        assert (len(said.splitlines()), said.count("build.min_saving")) == (lines, 1)


@pytest.mark.parametrize("flags", [(), ("--python-only",)])
@systems.shell
def test_no_session_names_the_overwritten_variable(cache, path, flags):
    said = cli("run", "--summary", *flags, "--", "env", "PYTHONPATH=/tmp", *RUN[1:], path).stderr
    assert ("PYTHONPATH" in said, "ortcache enable" in said) == (True, True)


def test_a_download_is_called_a_download(cache, make_cache, models, tmp_path, monkeypatch):
    monkeypatch.setenv("ORTCACHE_REMOTE", (tmp_path / "shared").as_uri())
    first, second = (save(slow(seed), models / f"{seed}.onnx") for seed in range(2))
    with make_cache("other").current():
        cli("push", first, second)
    cli("daemon", "start")
    assert "being downloaded" in cli("run", "--summary", *RUN, first).stderr
    code = "import sys, onnxruntime as o; o.InferenceSession(sys.argv[1], wait=True)"
    said = cli("run", "--summary", sys.executable, "-c", code, second).stderr
    assert (said.split()[1], "waited for the download" in said) == ("download", True)


def test_a_dry_run_of_gc_changes_nothing_and_deleted_models_are_no_candidates(cache, models):
    for name in "abc":
        (models / name).mkdir()
        cli("build", save(seeded(ord(name)), models / name / "model.onnx"))
    cache.stop()
    for name in "ab":
        (models / name / "model.onnx").unlink()
    assert cli_json("explain", "model.onnx")["path"] == str(models / "c/model.onnx")
    foreseen = cli_json("gc", "--dry-run")["removed"]
    assert (len(foreseen), cli_json("gc")["removed"]) == (2, foreseen)


@pytest.mark.parametrize(
    ("row", "lines"),
    [
        (["a    ", "one two three four five"], ["a    one two three", "     four five"]),
        (["a    ", Name("/folder/below/model.onnx"), "  note"], ["a    …/model.onnx", "     note"]),
        (["see /folder/below/the/model.onnx"], ["see /folder/below/", "the/model.onnx"]),
        (["x" * 25], ["x" * 20, "x" * 5]),
    ],
)
def test_fitting_a_line(row, lines):
    found = fitted(row, 20)
    assert ["".join(p if isinstance(p, str) else p[0] for p in one) for one in found] == lines


@systems.shell
def test_every_line_fits_a_terminal(cache, models):
    (folder := models / ("a-long-name-for-a-folder-" * 3)).mkdir()
    good = save(seeded(0), folder / "model.onnx")
    (bad := folder / "bad.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    cli("build", good, "-o", "session.disable_quant_qdq=1", "-o", "session.disable_prepacking=1")
    cli("pin", good), cli("watch", folder)
    until(lambda: cache.state(bad) == "invalid")
    commands = [["ls"], ["status"], ["explain", good], ["explain", bad], ["build", bad], ["doctor"]]
    for command in (*commands, ["inspect", good], ["config"], ["run", "--summary", *RUN, good]):
        shown = re.sub(r"\x1b\[[\d;?]*\w", "", on_terminal(*command))
        assert max(map(len, shown.splitlines())) <= 80, shown
    words = set(cli("explain", good).stdout.split())
    shown = re.sub(r"\x1b\[\d*m", "", on_terminal("explain", good)).split()
    assert [w for w in shown if w not in words and not {os.sep, "="} & set(w) and w.isalpha()] == []


def test_require_hit_suggests_waiting_only_if_a_build_would_help(cache, models):
    path = save(slow(0), models / "model.onnx")
    code = """import sys, onnxruntime as o
options = o.SessionOptions()
options.add_session_config_entry("unknown.entry", "1")
o.InferenceSession(sys.argv[1], options)"""
    cli("daemon", "start")
    bypassed = cli("run", "--require-hit", sys.executable, "-c", code, path, code=1).stderr
    assert "leave that entry out" in bypassed and "--wait" not in bypassed
    assert "first run the app with" in cli("run", "--require-hit", *RUN, path, code=1).stderr
