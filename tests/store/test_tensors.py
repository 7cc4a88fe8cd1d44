"""Fine-tunes share their weights."""

import json
import shutil

import numpy as np
import onnx
import pytest

import ortcache
from ortcache._common.signature import signature
from ortcache.model import external_data, splitting
from ortcache.store import artifacts
from tests.support.apps import session_under
from tests.support.graphs import (
    branch,
    if_model,
    layers,
    node,
    observe,
    outside,
    plain,
    rand,
    save,
    tensor,
    value,
)
from tests.support.harness import cli, cli_json, run, tool, until
from tests.support.systems import WINDOWS

# The two weights of one layer.
LAYER_BYTES = 2 * 32 * 2048 * 4


@pytest.fixture
def family(cache, models):
    base = save(layers(0, 1, 2, 3), models / "base.onnx")
    return base, save(layers(0, 1, 2, 4), models / "tuned.onnx")


def pool(cache):
    return {file: signature(file) for file in cache.root.glob("tensors-v1/*.tensor")}


def stored(cache):
    return cache.status()["store"]["bytes"]


def hits(path):
    session = ortcache.session(path, wait=True)
    return session.ortcache.state == "hit" and observe(session) == plain(path)


def test_a_fine_tune_costs_its_own_tensors_and_touches_no_other(cache, family):
    base, tuned = family
    assert hits(base)
    before, size = pool(cache), stored(cache)
    assert hits(tuned)
    assert LAYER_BYTES <= stored(cache) - size < LAYER_BYTES + 0.02 * size
    assert before.items() <= pool(cache).items()
    assert stored(cache) < sum(f.stat().st_size for f in cache.root.glob("tensors-v1/*")) + 200
    assert "shared)" in cli("build", tuned).stdout

    onnx.helper.set_model_props(dated := layers(0, 1, 2, 4), {"date": "today"})
    assert hits(save(dated, tuned))
    assert cache.counter("builds") == 2
    freed = cli_json("rm", tuned)["freed_bytes"]
    assert (pool(cache), stored(cache), freed < 1.1 * LAYER_BYTES) == (before, size, True)
    assert len(list(cache.root.glob("tensors-v1/*.onnx"))) == 1
    assert hits(base)
    cli("rm", base)
    assert not list(cache.root.glob("tensors-v1/*"))


def test_a_fine_tunes_own_tensors_are_not_stored_packed_as_well(cache, models):
    def tuned(seed):
        """The table is not packed, so the matrices are."""
        made = layers(0, seed)
        made.graph.initializer.append(tensor("table", rand(0, 1 << 14, 32)))
        made.graph.node.extend(
            [node("ArgMax", ["x"], ["i"]), node("Gather", ["table", "i"], ["z"])]
        )
        made.graph.output.append(value("z", None))
        return save(made, models / f"{seed}.onnx")

    assert hits(base := tuned(1))
    size = stored(cache)
    assert size > base.stat().st_size + LAYER_BYTES
    assert hits(tuned(2))
    assert stored(cache) - size < LAYER_BYTES + 0.02 * base.stat().st_size


def test_a_damaged_tensor_invalidates_each_artifact_that_has_it(cache, family, models):
    cli("build", family[0])
    first = pool(cache)
    cli("build", family[1], other := save(layers(5), models / "other.onnx"))
    second = ortcache.lookup(family[1]).artifact.read_bytes()
    shared = next(file for file in first if file.name.encode() in second)
    for builds, noticed_by in ((5, "a lookup"), (7, "verify")):
        assert all(ortcache.lookup(path).state == "hit" for path in family)
        shared.chmod(0o600)
        shared.write_bytes(bytes(shared.stat().st_size))
        if noticed_by == "verify":
            assert len(cli_json("verify", code=1)["damaged"]) == 2
        else:
            assert observe(ortcache.session(family[0])) == plain(family[0])
        until(lambda n=builds: cache.counter("builds") == n)
        assert all(map(hits, (*family, other)))
    assert "all intact" in cli("verify").stdout


def test_the_pool_outlasts_the_index_and_a_copy_and_loses_its_strays(cache, make_cache, family):
    cli("build", *family)
    size = stored(cache)
    cache.stop()
    shutil.copytree(cache.root, (copy := make_cache("copy")).root)
    (copy.root / "index.sqlite3").unlink()
    for stray in ("0" * 32 + ".tensor", "gone-t12345678-model-0.onnx"):
        (copy.root / "tensors-v1" / stray).write_text("left by a crash")
    with copy.current():
        assert all(map(hits, family))
    assert (copy.counter("builds"), stored(copy)) == (0, size)
    assert {f.name for f in copy.root.glob("tensors-v1/*")} == {
        f.name for f in cache.root.glob("tensors-v1/*")
    }


def test_branches_may_have_large_tensors(cache, path):
    """ORT refuses a branch's data that has a second link."""
    for seed in (1, 2):
        arms = [branch("MatMul", f"w{i}", [tensor(f"w{i}", rand(i, 32, 4096))]) for i in (0, seed)]
        assert hits(save(if_model(*arms), path))
    assert len(pool(cache)) == 3


def test_push_and_pull_move_only_what_is_new(cache, make_cache, family, tmp_path):
    env = {"ORTCACHE_REMOTE": (remote := tmp_path / "remote").as_uri()}
    cli("push", family[0], env=env)
    known = [file for file in remote.glob("v1/files/*") if file.stat().st_size > 100_000]
    sent = cache.call("push", path=str(family[1]), wait=True, remote_env=env)["sent_bytes"]
    assert LAYER_BYTES <= sent < 1.1 * LAYER_BYTES
    with (other := make_cache("other")).current():
        cli("pull", family[0], env=env)
        for file in known:
            file.unlink()
        cli("pull", family[1], env=env)
        assert all(map(hits, family))
    assert (other.counter("builds"), stored(other)) == (0, stored(cache))


def test_a_download_cannot_put_other_bytes_under_a_tensors_name(
    cache, make_cache, family, tmp_path
):
    env = {"ORTCACHE_REMOTE": (remote := tmp_path / "remote").as_uri()}
    cli("push", family[0], env=env)
    manifest = remote / f"v1/manifests/{cache.call('peek', path=str(family[0]))['key']}.json"
    entry = json.loads(manifest.read_text())
    names = sorted(n for n, blob in entry["blobs"].items() if blob["size"] == LAYER_BYTES // 2)
    entry["blobs"] |= dict(zip(names, map(entry["blobs"].get, names[::-1]), strict=True))
    manifest.write_text(json.dumps(entry))
    with make_cache("other").current():
        assert "is not what its name says" in cli("pull", family[0], env=env, code=1).stderr
        assert hits(family[1])


def test_release_010_uses_shared_tensors_and_the_store_that_it_makes_of_them_opens(
    cache, make_cache, family, tmp_path
):
    env, old = {"ORTCACHE_REMOTE": (tmp_path / "remote").as_uri()}, tool("ortcache-0.1.0")
    cli("push", *family, env=env)
    found = session_under(old, family[0], wait=True)
    assert (found["state"], found["cached"]) == ("hit", found["plain"])
    assert "tensors-v1" in found["artifact"]
    with (other := make_cache("other")).current():
        run(tool("ortcache-0.1.0", "ortcache"), "pull", family[0], env=env)
        assert hits(family[0])
    assert other.counter("builds") == 0


@pytest.mark.parametrize(
    ("raw", "packed", "kept"),
    [(90, 43, True), (325, 105, True), (64, 64, False), (0.5, 0.5, True), (500, 300, False)],
)
def test_which_packed_weights_are_kept(raw, packed, kept):
    assert splitting.is_worth_packing(raw * 10**6, packed * 10**6) is kept


@pytest.mark.parametrize("sizes", [[300_000], [300_000, 5000, 300_000, 20_000, 70, 1_000_000]])
def test_splitting_keeps_every_byte(tmp_path, monkeypatch, sizes):
    monkeypatch.setattr(splitting, "STEP_BYTES", 70_000)
    # Equal sizes have equal bytes, and each has a packed form of a tenth of its size.
    raws = [np.random.default_rng(size).bytes(size) for size in sizes]
    data, tensors = bytearray(), []
    for raw in raws:
        form = f"key|{len(data) + len(raw)};{len(raw) // 10};0"
        where = {"offset": len(data), "length": len(raw)} | (
            {"prepacked_0": form} if sizes[1:] else {}
        )
        tensors.append(outside("w", [len(raw)], "saved", **where))
        data += raw + raw[::-1][: len(raw) // 10]
    (tmp_path / "saved").write_bytes(data)
    names = splitting.split(
        tensors, tmp_path / "saved", splitting.Naming(artifacts.tensor_name, tmp_path)
    )
    assert sorted(names) == artifacts.listing(tmp_path)
    # Windows puts the three small ones into one file.
    assert len(names) == (1 if len(sizes) == 1 else 3 if WINDOWS else 4)
    for raw, entry in zip(raws, map(external_data.entry_of, tensors), strict=True):
        content = (tmp_path / entry["location"].value).read_bytes()
        found = [content[at : at + length] for at, length in external_data.spans_of(entry)]
        assert found == [raw, raw[::-1][: len(raw) // 10]][: len(found)]
        assert len(found) == 1 + bool(sizes[1:])
        assert not any(at % 64 for at, _ in external_data.spans_of(entry))
