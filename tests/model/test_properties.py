"""Over random graphs: rewrites that keep the meaning keep the hashes, and other changes do not."""

import random

import numpy as np
import onnx
from hypothesis import given
from hypothesis import strategies as st

from ortcache.model import diff, fingerprint
from tests.support import generator
from tests.support.graphs import plain, save

seeds = st.integers(0, 2**32)


@given(
    seed=seeds,
    rewrites=st.lists(st.sampled_from(generator.REWRITES), min_size=1),
    outside=st.booleans(),
)
def test_rewrites_keep_the_hashes(tmp_path, seed, rewrites, outside):
    rng = random.Random(seed)
    made = generator.Generator(rng).model()
    before = save(made, tmp_path / "a.onnx")
    for rewrite in rewrites:
        rewrite(made, rng)
    (tmp_path / "data").unlink(missing_ok=True)
    onnx.save(
        made,
        tmp_path / "b.onnx",
        save_as_external_data=outside,
        location="data",
        size_threshold=100,
    )
    assert fingerprint(before) == fingerprint(tmp_path / "b.onnx")
    assert not diff(before, tmp_path / "b.onnx").changes


@given(seed=seeds, change=st.sampled_from(generator.CHANGES))
def test_any_other_change_alters_a_hash(tmp_path, seed, change):
    rng = random.Random(seed)
    made = generator.Generator(rng).model()
    before = save(made, tmp_path / "a.onnx")
    expected = change(made, rng)
    found = diff(before, save(made, tmp_path / "b.onnx"))
    assert not found.equivalent
    assert found.changes
    assert not found.metadata
    if expected:
        assert found.structure == (expected == "structure")


def test_onnxruntime_agrees_that_the_rewrites_keep_the_meaning():
    for seed in range(12):
        rng = random.Random(seed)
        made = generator.Generator(rng).model()
        before = plain(made)
        for rewrite in generator.REWRITES:
            rewrite(made, rng)
        after = plain(made)
        assert before[:3] == after[:3]
        np.testing.assert_allclose(before[3:], after[3:], rtol=1e-4, atol=1e-4)
