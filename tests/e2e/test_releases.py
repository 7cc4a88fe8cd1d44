"""Under each release of onnxruntime, `ortcache run` gives hits with a plain session's bits."""

import pickle
import random
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from ortcache.model.traversal import tensors
from tests.support import generator
from tests.support.awkward import AWKWARD, feeds_for, grouped_query_decoder
from tests.support.graphs import save, seeded
from tests.support.harness import LONG, cli, download
from tests.support.networks import network
from tests.support.releases import RELEASES, compare, python_of, save_with_feeds

pytestmark = pytest.mark.parametrize("release", RELEASES)

REAL = {
    ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"): {
        "input_ids": np.int64([[101, 7592, 2088, 102]]),
        "attention_mask": np.ones((1, 4), np.int64),
        "token_type_ids": np.zeros((1, 4), np.int64),
    },
    ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"): {
        "input": np.int64([[1, 20, 30, 40, 2]]),
        "input_lengths": np.int64([5]),
        "scales": np.float32([0, 1, 0]),
    },
}


def check(cache, release, paths, least_runnable=1.0):
    verdicts = compare(release, paths, apps=1 + LONG)
    runnable = {path: verdict for path, verdict in verdicts.items() if verdict != "unrunnable"}
    print(f"\n{len(runnable)} of {len(paths)} run under {release}")
    troubles = [f"{p.parent.name}/{p.name} {v}" for p, v in runnable.items() if v != "equal"]
    assert not troubles, "\n".join(troubles)
    assert len(runnable) >= least_runnable * len(paths), verdicts
    for graph in cache.root.rglob("*.onnx"):
        assert not [offset for offset in mapped_offsets(graph) if offset % 64]


def mapped_offsets(graph):
    for tensor in tensors(onnx.load(graph, load_external_data=False)):
        for entry in tensor.external_data:
            if entry.key == "offset":
                yield int(entry.value)
            elif entry.key.startswith("prepacked"):
                yield from map(int, re.findall(r"\|(\d+);", entry.value))


def test_the_main_job(cache, release, models):
    path = save_with_feeds(seeded(0), feeds_for(seeded(0)), models / "model.onnx")
    cli("watch", models, "--python", python_of(release))
    for builds in (1, 2):
        cache.await_build(path, builds)
        check(cache, release, [path])
        assert (cache.counter("hits"), cache.counter("misses")) == (builds, 0)
        save(seeded(builds), path)


def test_models_that_are_hard_to_save(cache, release, models):
    made = {make.__name__: make() for make in AWKWARD}
    paths = [save_with_feeds(m, feeds_for(m), models / n / "m.onnx") for n, m in made.items()]
    check(cache, release, paths)


def test_networks_with_odd_sized_weights(cache, release, models):
    folders = {seed: models / str(seed) for seed in range(60 if LONG else 12)}
    paths = [save_with_feeds(*network(s, at), at / "model.onnx") for s, at in folders.items()]
    check(cache, release, paths, least_runnable=0.7)


def test_random_graphs_with_subgraphs_and_functions(cache, release, models):
    paths = []
    for seed in range(150) if LONG else (0, 1, 2, 83, 148):
        rng = random.Random(seed)
        made = generator.Generator(rng).model()
        for rewrite in rng.sample(generator.REWRITES, seed % 4):
            rewrite(made, rng)
        paths.append(save_with_feeds(made, feeds_for(made), models / f"{seed}.onnx"))
    check(cache, release, paths, least_runnable=0.7)


def test_real_models(cache, release, models):
    paths = [models / f"{number}.onnx" for number in range(len(REAL))]
    for path, (name, feed) in zip(paths, REAL.items(), strict=True):
        path.symlink_to(download(*name))
        Path(f"{path}.feeds").write_bytes(pickle.dumps([feed]))
    check(cache, release, paths)


def test_a_decoder_whose_padded_outputs_are_undefined(cache, models, release):
    for seed in range(2):
        path = save(grouped_query_decoder(seed), models / f"{seed}.onnx")
        cli("build", path, "--python", python_of(release))
        assert " tried: " in cli("explain", path).stdout
