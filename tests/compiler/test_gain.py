"""The verdict on an artifact, and how an artifact's small tensors are laid out."""

import pytest

from ortcache import host
from ortcache.compiler import gain
from ortcache.model.datafile import largest_inline
from ortcache.store.records import Cost

KB, MB = 1 << 10, 1 << 20


def cost(seconds, megabytes=100):
    return Cost(seconds, seconds, megabytes * MB)


@pytest.mark.parametrize(
    ("plain", "source", "artifact", "verdict"),
    [
        (cost(1), cost(1), cost(0.2), "gains"),
        (cost(1), cost(1), cost(1, 20), "gains"),
        (cost(1), cost(1), cost(0.9, 90), "no gain"),
        (cost(1), cost(0.3), cost(0.3), "no gain"),
        (cost(1), cost(1), cost(0.2, 300), "no gain"),
        (cost(1, 4), cost(1, 4), cost(1, 1), "no gain"),
        (cost(1, 0), cost(1, 0), cost(0.5, 0), "gains"),
        (cost(1), cost(1), cost(1.1), "no gain"),
        (cost(1), cost(1), cost(1.15, 1), "slower"),
        (cost(1), cost(1), Cost(0.6, 1.2, MB), "gains"),
        (cost(0.001), cost(0.001), cost(0.003), "gains"),
        (cost(0.001), cost(0.001), cost(0.004 + host.CPU_TICK_SECONDS), "slower"),
    ],
)
def test_the_verdict(plain, source, artifact, verdict):
    assert gain.judge(plain=plain, source=source, artifact=artifact) == verdict


@pytest.mark.parametrize(
    ("artifact_seconds", "verdict", "rounds"),
    [([0.2], "gains", 1), ([3, 0.2], "gains", 2), ([3, 1], "no gain", 7), ([0.7], "gains", 7)],
)
def test_only_a_clear_gain_is_believed_at_once(artifact_seconds, verdict, rounds):
    loads = []

    def load(name):
        loads.append(name)
        so_far = artifact_seconds[: loads.count("artifact")]
        return cost(so_far[-1] if name == "artifact" else 1)

    assert (gain.measure("key", load).verdict, len(loads)) == (verdict, 3 * rounds)


@pytest.mark.parametrize(
    ("sizes", "largest"),
    [
        ([2 * KB] * 16, 0),
        ([16 * KB] * 1000, 16 * KB),
        ([16 * KB] * 1000 + [MB], 16 * KB),
        ([2 * KB] * 100 + [MB] * 100, 2 * KB),
        ([2 * KB] * 100 + [32 * KB] * 200 + [MB] * 100, 2 * KB),
        ([2 * KB] * 100 + [256 * KB] * 10, 0),
        ([64 * KB] * 1000, 0),
        ([60 * KB] * 100_000, 0),
    ],
)
def test_which_tensors_go_inside_the_graph(sizes, largest):
    assert largest_inline(sizes) == largest
