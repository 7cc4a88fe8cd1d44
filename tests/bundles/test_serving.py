"""A session from a bundle is right, or else falls through and says why."""

import json
import os
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from onnx.helper import make_node as node

import ortcache
from ortcache import _host
from ortcache._common import bundle_format as bundles
from ortcache._common import content
from ortcache.cli.output import short_path
from tests.support import systems
from tests.support.awkward import (
    folded_in_a_branch,
    returned_by_a_nested_branch,
    shadowed_in_a_branch,
)
from tests.support.graphs import (
    dense,
    external,
    layers,
    model,
    observe,
    plain,
    rand,
    save,
    seeded,
    value,
)
from tests.support.harness import app, cli, cli_json, tool


@pytest.fixture
def export(cache, tmp_path, monkeypatch):
    """Afterwards this process has the bundle, and no daemon to be had."""

    def exported(*arguments, into="bundle"):
        cli("export", tmp_path / into, *arguments, env=cache.env)
        monkeypatch.setenv("ORTCACHE_BUNDLE", str(tmp_path / into))
        monkeypatch.setenv("ORTCACHE_DIR", systems.NO_STORE)
        return tmp_path / into

    return exported


def reason(path, *arguments, **how):
    session = ortcache.session(path, *arguments, **how)
    assert observe(session) == plain(path)
    assert ortcache.lookup(path, *arguments, **how).state == session.ortcache.state
    assert (session.ortcache.state == "hit") == (session.ortcache.reason is None)
    return session.ortcache.reason


def options(entries=(), **attributes):
    made = ortcache.SessionOptions()
    for name, given in attributes.items():
        setattr(made, name, given)
    for entry in dict(entries).items():
        made.add_session_config_entry(*entry)
    return made


def flip(file, at):
    """Its size and times stay."""
    before, data = file.stat(), bytearray(file.read_bytes())
    data[at] ^= 0x40
    file.write_bytes(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("form", [lambda made: made, external], ids=["inline", "external"])
def test_one_changed_bit_is_noticed(export, path, form):
    export(save(form(layers(1, 2, 3)), path))
    assert reason(path) is None
    weights = max(path.parent.iterdir(), key=lambda file: file.stat().st_size)
    for at in (100_003, weights.stat().st_size // 7 + 3):  # between the samples, and in one
        flip(weights, at)
        assert "differs from what was exported" in (said := reason(path))
        assert (weights.name in said) == (weights != path)
        flip(weights, at)
    assert reason(path) is None


def test_fine_tunes_that_look_alike_each_get_their_own(export, models, tmp_path):
    paths = [save(layers(1, 2, 3), models / f"{n}/model.onnx") for n in range(3)]
    for number, path in enumerate(paths):
        flip(path, 100_003 + 4 * number)
    assert len({content.sample(str(path)) for path in paths}) == 1
    export(models)
    assert [reason(path) for path in paths] == [None] * 3
    assert len({ortcache.lookup(path).artifact for path in paths}) == 3


@systems.links
def test_data_that_ort_would_refuse(export, path, tmp_path):
    export(save(external(seeded(0)), path))
    data = path.with_name("model.data")
    data.rename(tmp_path / "outside")
    assert "is missing" in ortcache.lookup(path).reason
    data.symlink_to(tmp_path / "outside")
    with pytest.raises(Exception, match=r"escapes|outside"):
        ortcache.session(path)


def test_options_are_applied_or_named(export, path, monkeypatch):
    export(path)
    free = options({"session.intra_op.allow_spinning": "0"}, intra_op_num_threads=1)
    with pytest.warns(UserWarning, match="CUDA"):
        session = ortcache.session(path, free, ["CUDAExecutionProvider", "CPUExecutionProvider"])
    assert session.ortcache.load_options["session_options"]["intra_op_num_threads"] == 1
    assert session.get_session_options().graph_optimization_level.name == "ORT_ENABLE_ALL"
    basic = options(graph_optimization_level=ort.GraphOptimizationLevel.ORT_ENABLE_BASIC)
    assert "graph_optimization_level is 1, and was 99" in reason(path, basic)
    assert "disable_quant_qdq is 1" in reason(path, options({"session.disable_quant_qdq": "1"}))
    assert "ConstantFolding" in reason(path, disabled_optimizers=["ConstantFolding"])
    weights = ort.OrtValue.ortvalue_from_numpy(rand(0))
    (replaced := options()).add_initializer("w", weights)
    assert "add_initializer" in reason(path, replaced)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert reason(path) is None
    monkeypatch.setenv("ORT_SOMETHING_NEW", "1")
    assert "ORT_SOMETHING_NEW" in reason(path)


def test_the_toolchain_is_named(export, path, monkeypatch):
    export(path, "--python", tool("older"))
    assert f"the runtime is onnxruntime {ort.__version__}, and was onnxruntime 1.22" in reason(path)
    export(path)
    assert reason(path) is None
    features = _host.cpu_features()
    monkeypatch.setattr(_host, "cpu_features", lambda: f"{features} amx_next")
    assert "cpu" in (said := reason(path)) and "amx_next" in said


def test_a_seed_counts_for_random_operators_only(export, path, models, monkeypatch):
    random = save(model([node("RandomNormalLike", ["x"], ["y"])]), models / "random.onnx")
    export(models)
    monkeypatch.setattr(ortcache._ort.describing, "is_seeded", True)
    assert reason(path) is None
    assert "seeded" in ortcache.lookup(random).reason


def test_a_recipe_needs_no_settings(cache, export, models):
    path = save(dense(rand(0, 32, 256), value("x", (2, 32))), models / "model.onnx")
    cache.configure("[recipes.small]\nquantize = 'int8'\n[recipes.basic]\noptimization = 'basic'")
    quantized = observe(ortcache.session(path, recipe="small"))
    assert quantized != plain(path)
    export(path, "--recipe", "basic")
    cache.configure("[recipes.small]\noptimization = 'basic'")
    assert "the settings differ" in ortcache.lookup(path, recipe="small").reason
    cache.config.unlink()
    assert observe(ortcache.session(path, recipe="small")) == quantized
    assert ortcache.lookup(path).state == "bypassed"
    basic = options(graph_optimization_level=ort.GraphOptimizationLevel.ORT_ENABLE_BASIC)
    assert reason(path, basic) is reason(path, recipe="basic") is None
    cache.configure("[recipes.small]\noptimization = 'extended'")
    folder = export(path, "--recipe", "small", "--no-apps")
    cache.config.unlink()
    assert reason(path, recipe="small") is None
    assert cli("verify", folder).stdout.count("(small)") == 1


def test_every_file_may_be_missing_cut_or_damaged(cache, export, path, capfd):
    folder = export(save(layers(1), path))
    files = [file for file in folder.rglob("[!.]*") if file.is_file()]
    whole = {file: file.read_bytes() for file in files}
    for file, data in whole.items():
        for spoiled in (None, b"", data[: len(data) // 2], bytes([data[0] ^ 1]) + data[1:]):
            file.unlink() if spoiled is None else file.write_bytes(spoiled)
            said = reason(path)
            if file.parent.name == "index":
                assert said is None
            else:
                assert file.name in said or (spoiled is None and "has no entry" in said), said
        file.write_bytes(data)
    assert (reason(path), capfd.readouterr()) == (None, ("", ""))
    for file in files:
        if file.name != bundles.MARKER and file.parent.name != "index":
            file.write_bytes(whole[file][:-2])
            assert cli_json("verify", folder, code=1)["damaged"] == 1
            export(path)
    assert {file: file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()} == whole


def test_a_later_format_and_other_folders(export, path, tmp_path, monkeypatch):
    folder = export(path)
    later = Path(shutil.copytree(folder, tmp_path / "later"))
    for file in (*later.glob("entries/*"), later / bundles.MARKER):
        file.write_text(json.dumps({"format": bundles.FORMAT + 1}))
        monkeypatch.setenv("ORTCACHE_BUNDLE", str(later))
        assert "later format" in reason(path)
    assert "later format" in cli("export", later, path, code=1).stderr
    for named, said in ((tmp_path / "absent", "No such file"), (path.parent, "no bundle")):
        monkeypatch.setenv("ORTCACHE_BUNDLE", str(named))
        assert said in reason(path)
        assert said in cli("verify", named, code=1).stderr
        assert said in cli("doctor", code=1).stdout
    monkeypatch.setenv(
        "ORTCACHE_BUNDLE", os.pathsep.join(map(str, (later, "", tmp_path / "absent", folder)))
    )
    assert reason(path) is None


def test_a_miss_goes_on_to_the_daemon_and_the_summary_tells(cache, export, path, models):
    folder = export(path)
    cli("build", other := save(seeded(1), models / "other.onnx"), env=cache.env)
    code = "import sys, onnxruntime as o; [o.InferenceSession(one) for one in sys.argv[1:]]"
    command = ("run", "--summary", "--", sys.executable, "-c", code, path, other)
    first, second = cli(*command, env=cache.env).stderr.splitlines()
    assert f"hit      {short_path(str(path))}  from the bundle {folder}" in first
    assert "hit" in second and "content of the model differs" in second
    assert cache.counter("hits") == 1
    assert "content of the model differs" in cli(*command).stderr


def test_a_frozen_app_is_served(export, path, monkeypatch):
    export(path)
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert reason(path) is None


LARGE = """import json, os, sys, numpy as np, onnxruntime as ort, ortcache
sessions = [ortcache.session(sys.argv[1]), ort.InferenceSession(sys.argv[1])]
ours, plain = (s.run(None, {"x": np.ones((2, 32), "f")})[0].tolist() for s in sessions)
maps = [line for line in open("/proc/self/maps") if line.strip().endswith(sys.argv[1])]
files = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
print(json.dumps([sessions[0].ortcache.reason, ours == plain, maps, sys.argv[1] in files]))"""


@pytest.mark.parametrize("prelude", ["", "import os; os.sched_setaffinity(0, [0])\n"])
def test_several_pieces_while_ort_keeps_the_gil(export, path, prelude):
    save(dense(np.ones((32, 300_000), "f")), path)
    assert path.stat().st_size > content.PIECE_BYTES
    export(path, "--python", python := tool("older"))
    assert app(python, prelude + LARGE, path) == [None, True, [], False]
    for at in (1_000_003, content.PIECE_BYTES + 1_000_003):
        flip(path, at)
        said, *rest = app(python, prelude + LARGE, path)
        assert "content of the model differs" in said and rest == [True, [], False]
        flip(path, at)


def test_under_gevent_no_other_greenlet_runs(export, path):
    export(save(layers(1, 2, 3, 4, 5), path), "--python", python := tool("guests"))
    code = """from gevent import monkey; monkey.patch_all()
import gevent, json, sys, onnxruntime
ran = []
gevent.spawn(ran.append, 1)
print(json.dumps([onnxruntime.InferenceSession(sys.argv[1]).ortcache.state, ran]))"""
    assert json.loads(cli("run", "--", python, "-c", code, path).stdout) == ["hit", []]


OPENED_ENTRIES = """import json, os, sys, ortcache
opened = set()
def note(event, args):
    if event == "open" and os.path.basename(os.path.dirname(str(args[0]))) == "entries":
        opened.add(args[0])
sys.addaudithook(note)
print(json.dumps([ortcache.session(sys.argv[1]).ortcache.state, len(opened)]))"""


@pytest.mark.parametrize("form", [lambda made: made, external], ids=["inline", "external"])
@pytest.mark.parametrize("name", ["{}.onnx", "model.onnx"])
def test_a_session_does_not_read_the_entries_of_other_fine_tunes(export, models, form, name):
    paths = [save(form(seeded(n)), models / str(n) / name.format(n)) for n in range(5)]
    export(*paths[:-1])
    renamed = paths[0].rename(paths[0].with_name(name.format(1)))
    for path, state in ((renamed, "hit"), (paths[3], "hit"), (paths[-1], "bypassed")):
        found, opened = app(sys.executable, OPENED_ENTRIES, path)
        assert (found, opened <= 2) == (state, True)
        assert (reason(path) is None) == (state == "hit")


def test_an_index_that_is_damaged_or_lost_costs_no_hit(export, models):
    paths = [save(seeded(n), models / f"{n}.onnx") for n in range(2)]
    (index,) = export(*paths).glob("index/*")
    paths = [path.rename(path.with_suffix(".renamed")) for path in paths]
    for damage in (partial(flip, index, 80), partial(index.write_bytes, b"\xff"), index.unlink):
        damage()
        assert [reason(path) for path in paths] == [None, None]


@systems.links
@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.parametrize(
    "make", [folded_in_a_branch, returned_by_a_nested_branch, shadowed_in_a_branch]
)
def test_weights_of_branches_load_behind_links(export, path, tmp_path, monkeypatch, make, link):
    shutil.copytree(export(save(make(), path)), installed := tmp_path / "new", copy_function=link)
    monkeypatch.setenv("ORTCACHE_BUNDLE", str(installed))
    assert list(installed.glob("*.tensor"))
    assert reason(path) is None
    assert [entry["state"] for entry in cli_json("verify", installed)["entries"]] == ["hit"]


SLOW_HASHING = """import itertools, sys, time
if "export" in sys.orig_argv:
    time.process_time = itertools.count(step=100).__next__
"""


def test_an_entry_that_is_slower_than_a_plain_load_is_passed_by(
    cache, export, path, tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text(SLOW_HASHING)
    said = cli("export", bundle := tmp_path / "bundle", path, env={"PYTHONPATH": str(tmp_path)})
    assert "takes longer than a plain load" in said.stderr
    assert cli_json("verify", bundle)["entries"][0]["reason"] == bundles.SLOWER
    with monkeypatch.context() as patch:
        patch.setenv("ORTCACHE_BUNDLE", str(bundle))
        patch.setenv("ORTCACHE_DIR", systems.NO_STORE)
        patch.setattr(content.Digests, "begin", lambda *_: pytest.fail("the model was hashed"))
        assert bundles.SLOWER in reason(path)
    cache.configure("[recipes.small]\nquantize = 'int8'")
    slow = {"PYTHONPATH": str(tmp_path)}
    assert not cli("export", tmp_path / "int8", path, "--recipe", "small", env=slow).stderr
    export(path, "--no-apps")
    assert (reason(path), len(list(bundle.glob("entries/*")))) == (None, 1)
